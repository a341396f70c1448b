"""Files, watches and signed URLs, through the real SDK where it can say it."""

import gzip
import io
import random

import httpx
import pytest
from e2b import FileNotFoundException, FileType, NotEnoughSpaceException, RateLimitException, SandboxException

MULTIPART = {"Content-Type": "multipart/form-data; boundary=b"}
PART = b'--b\r\nContent-Disposition: form-data; name="file"; filename="kept"\r\n\r\nnew'


def names(events):
    return [f"{each.type.value} {each.name}" for each in events]


@pytest.mark.parametrize("options", [{}, {"use_octet_stream": True}, {"gzip": True}])
def test_content_comes_back_as_it_went(sandbox, options):
    content = random.Random(1).randbytes(2 << 20) + b"\r\n--" + bytes(1 << 20)
    assert sandbox.files.write("a/b.bin", io.BytesIO(content), **options).path == "/home/user/a/b.bin"
    assert b"".join(sandbox.files.read("~/a/b.bin", format="stream")) == content
    sandbox.files.write("empty", "", **options)
    assert sandbox.files.read("empty") == ""


def test_many_files_with_awkward_names(sandbox):
    paths = ["d/語 é.txt", 'd/say "hi"', "d/a;b=c", "d/back\\slash", "d/100%"]
    sandbox.files.write_files([{"path": path, "data": path} for path in paths])
    assert {each.name: sandbox.files.read(each.path) for each in sandbox.files.list("d")} == {p[2:]: p for p in paths}
    sandbox.commands.run(r"mkdir raw; touch raw/$'\xff'")
    assert [each.name for each in sandbox.files.list("raw")] == ["?"]


def test_entries(sandbox):
    assert sandbox.files.make_dir("top/inner")
    assert not sandbox.files.make_dir("top")
    sandbox.files.write("top/inner/old", "four", metadata={"by": "me"})
    moved = sandbox.files.rename("top/inner/old", "top/inner/new")
    assert (moved.size, moved.permissions, moved.owner, moved.metadata) == (4, "-rw-r--r--", "user", {"by": "me"})
    sandbox.commands.run("ln -s inner top/link; ln -s absent top/loose")
    assert [each.name for each in sandbox.files.list("top")] == ["inner", "link", "loose"]
    assert [each.name for each in sandbox.files.list("top", depth=5)] == ["inner", "new", "link", "loose"]
    link = sandbox.files.get_info("top/link")
    assert (link.symlink_target, link.symlink_target_type) == ("/home/user/top/inner", FileType.DIR)
    sandbox.files.remove("top")
    sandbox.files.remove("top")
    for call in (sandbox.files.read, sandbox.files.list, sandbox.files.get_info, sandbox.files.watch_dir):
        with pytest.raises(FileNotFoundException):
            call("top")
    with pytest.raises(SandboxException, match="the writable folders are"):
        sandbox.files.write("/usr/new", "x")


def test_every_file_call_is_recorded(sandbox, records):
    sandbox.files.make_dir("d")
    sandbox.files.watch_dir("d")
    sandbox.files.write("d/f", "x")
    sandbox.files.read("d/f")
    sandbox.files.list("d")
    sandbox.files.get_info("d")
    sandbox.files.remove("d")
    operations = [each.body["operation"] for each in records(sandbox, "file")]
    assert operations == ["mkdir", "watch", "write", "read", "list", "stat", "remove"]


def test_a_watch_sees_the_apis_changes_and_the_codes(sandbox):
    sandbox.files.make_dir("w")
    deep, flat = sandbox.files.watch_dir("w", recursive=True, include_entry=True), sandbox.files.watch_dir("w")
    sandbox.files.write("w/f", "1")
    events = deep.get_new_events()
    assert names(events) == ["create f", "write f", "chmod f"]
    assert events[0].entry.path == "/home/user/w/f"
    sandbox.files.write("w/f", "2")
    assert names(deep.get_new_events()) == ["write f", "chmod f"]
    sandbox.commands.run("mkdir -p w/a/b; echo > w/a/b/g; mv w/f w/h; rm w/h")
    assert {"create a/b", "write a/b/g", "rename f", "create h", "remove h"} <= set(names(deep.get_new_events()))
    sandbox.commands.run("mv w/a w/z")
    deep.get_new_events()
    sandbox.commands.run("rm w/z/b/g")
    assert names(deep.get_new_events()) == ["remove z/b/g"]
    assert not [each for each in flat.get_new_events() if "/" in each.name]
    flat.stop()
    deep.stop()
    assert sandbox.files.watch_dir("w").get_new_events() == []


def test_watchers_are_bounded_and_one_that_falls_behind_says_so(sandbox):
    behind = sandbox.files.watch_dir(".")
    sandbox.run_code("import os\nfor _ in range(15_000): os.mkdir('n' * 250); os.rmdir('n' * 250)")
    with pytest.raises(SandboxException, match="some are lost"):
        while behind.get_new_events():
            pass
    for _ in range(31):
        sandbox.files.watch_dir(".")
    with pytest.raises(RateLimitException, match="32 watchers"):
        sandbox.files.watch_dir(".")


def test_signed_urls_open_one_path_one_way(sandbox, create):
    other = create()
    other.files.write("page.html", "the other's")
    with httpx.Client(trust_env=False) as browser:
        up, down = sandbox.upload_url("page.html"), sandbox.download_url("page.html", use_signature_expiration=100)
        assert browser.post(up, files={"file": ("elsewhere", "<script>1</script>")}).status_code == 200
        answer = browser.get(down)
        assert answer.text == "<script>1</script>"
        assert answer.headers["Content-Type"] == "application/octet-stream"
        assert answer.headers["Content-Security-Policy"].startswith("sandbox")
        assert not sandbox.files.exists("elsewhere")
        assert browser.get(up).status_code == browser.post(down, content="x").status_code == 401
        for altered in (down.replace("page", "pagf"), down + "0", down.partition("&signature_exp")[0]):
            assert browser.get(altered).status_code == 401
        expired = browser.get(sandbox.download_url("page.html", use_signature_expiration=-5))
        assert expired.json() == {"code": 401, "message": "signature is already expired"}
        sandbox.kill()
        assert browser.get(down).status_code == 401


@pytest.mark.parametrize(
    ("content", "headers", "status", "cause"),
    [
        (lambda: gzip.compress(bytes(50 << 20), 1), {"Content-Encoding": "gzip"}, 413, "`max_file_size` is 2 MiB"),
        (lambda: iter([bytes(1 << 20)] * 5), {}, 413, "`max_file_size` is 2 MiB"),
        (lambda: bytes(4 << 20), {}, 413, "over its limit"),
        (lambda: gzip.compress(b"new" * 999)[:-9], {"Content-Encoding": "gzip"}, 400, "middle of its gzip"),
        (lambda: b"not gzip at all", {"Content-Encoding": "gzip"}, 400, "not valid gzip"),
        (lambda: b"new", {"Content-Encoding": "br"}, 415, "gzip"),
        (lambda: PART, MULTIPART, 400, "before its closing boundary"),
        (lambda: b"--b\r\n: no name\r\n\r\n", MULTIPART, 400, "not valid multipart"),
        (lambda: PART, {"Content-Type": "multipart/form-data"}, 400, "needs a boundary"),
    ],
)
def test_an_upload_that_fails_leaves_the_old_file(create, direct, content, headers, status, cause):
    sandbox = create("small")
    sandbox.files.write("d/kept", "old")
    answer = direct(sandbox).post("/files?path=d/kept", content=content(), headers=headers)
    assert answer.status_code == status
    assert cause in answer.json()["message"]
    assert {each.name: sandbox.files.read(each.path) for each in sandbox.files.list("d")} == {"kept": "old"}


def test_a_full_disk_is_the_sdks_own_error(create):
    sandbox = create("small")
    with pytest.raises(NotEnoughSpaceException, match="`disk` is 4 MiB"):
        for name in "abc":
            sandbox.files.write(name, bytes(2 << 20))


def test_review_refuses_a_sensitive_path_as_it_does_in_a_command(create):
    sandbox = create("strict")
    for call in (sandbox.files.read, sandbox.files.remove, lambda path: sandbox.files.write(path, "x")):
        with pytest.raises(SandboxException, match="sensitive-path"):
            call(".env")
