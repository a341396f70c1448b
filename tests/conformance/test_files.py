import io
import os
import random
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from support.guests import placed
from support.host import TIMEOUT, eventually, made_up_secret, run_client

from stockade import FileError


@pytest.mark.parametrize("size", [0, 1, (256 << 10) + 1, 3 << 20])
def test_bytes_come_back_unchanged(shared_box, size):
    data = random.Random(size).randbytes(size)
    shared_box.files.write("a/b/bytes", data)
    shared_box.files.write("stream", io.BytesIO(data))
    assert shared_box.files.read("/workspace/a/b/bytes") == shared_box.files.read("stream") == data
    assert shared_box.files.stat("stream").size == size


@pytest.mark.parametrize("name", ["with space", "語.txt", "-rf", "$(x);'\"", "new\nline", "\udcff"], ids=ascii)
def test_odd_names_and_line_ends_are_kept(box, name):
    box.files.write(name, "é\r\n")
    assert box.files.read_text(name) == "é\r\n"
    assert [each.name for each in box.files.list()] == [name]


def test_list_stat_move_and_remove(box):
    box.files.write("d/a", "123")
    box.commands.run("ln -s d link")
    listed = [(each.path, each.kind) for each in box.files.list(recursive=True)]
    assert listed == [("d", "dir"), ("d/a", "file"), ("link", "link")]
    assert box.files.stat("link").is_dir
    box.files.remove("link")
    box.files.move("d/a", "e/f/b")
    assert (box.files.exists("d/a"), box.files.read("e/f/b")) == (False, b"123")
    box.files.move("e", "/tmp/e")
    assert box.files.read("/tmp/e/f/b") == b"123"
    box.files.remove("/tmp/e")
    assert [each.path for each in box.files.list()] == ["d"]
    assert not box.files.exists("/tmp/e")


@pytest.mark.parametrize(
    ("builtin", "call"),
    [
        (FileNotFoundError, lambda files: files.read("missing")),
        (FileNotFoundError, lambda files: files.list("missing")),
        (FileNotFoundError, lambda files: files.remove("missing")),
        (FileNotFoundError, lambda files: files.move("missing", "b")),
        (IsADirectoryError, lambda files: files.read("d")),
        (IsADirectoryError, lambda files: files.write("d", "")),
        (NotADirectoryError, lambda files: files.list("d/a")),
        (PermissionError, lambda files: files.write("shut/new", "")),
        (OSError, lambda files: files.read("d/a", max_size=2)),
    ],
)
def test_a_file_error_is_also_the_fitting_builtin(shared_box, builtin, call):
    shared_box.files.write("d/a", "123")
    shared_box.commands.run("mkdir -pm 555 shut")
    with pytest.raises(builtin) as caught:
        call(shared_box.files)
    assert isinstance(caught.value, FileError)


@pytest.mark.parametrize("path", ["pipe", "/dev/zero"])
def test_reading_something_endless_fails_instead_of_hanging(box, path):
    box.commands.run("mkfifo pipe")
    with pytest.raises(FileError):
        box.files.read(path, max_size="4m")


def test_a_file_call_cannot_write_outside_the_sandboxs_own_folders(box, weaker):
    path = placed(box, "/new") if "host_paths_exist" in weaker else "/etc/new"
    with pytest.raises(PermissionError) as caught:
        box.files.write(path, "")
    assert isinstance(caught.value, FileError)


def test_a_failed_write_leaves_the_old_file(make_box):
    box = make_box(max_file_size="1m")
    box.files.write("a", "old")
    with pytest.raises(FileError, match="max_file_size"):
        box.files.write("a", io.BytesIO(bytes(2 << 20)))
    assert box.files.read("a") == b"old"
    assert [each.name for each in box.files.list()] == ["a"]


def test_a_folder_goes_in_and_out_with_its_modes_and_inner_links(box, tmp_path):
    source, copy = tmp_path / "source", tmp_path / "copy"
    for folder in ("bin", "empty", ".git"):
        (source / folder).mkdir(parents=True)
    for name in ("data", "bin/skip.pyc", ".git/HEAD"):
        (source / name).write_text("data")
    (source / "bin/tool").write_text("#!/bin/sh\necho ran")
    (source / "bin/tool").chmod(0o755)
    (source / "bin/link").symlink_to("../data")

    box.files.upload(source, "project", exclude=[".git", "*.pyc"])
    assert box.commands.run("project/bin/tool; cat project/bin/link").stdout == "ran\ndata"
    box.files.download("project", copy)

    found = sorted(str(path.relative_to(copy)) for path in copy.rglob("*"))
    assert found == ["bin", "bin/link", "bin/tool", "data", "empty"]
    assert os.access(copy / "bin/tool", os.X_OK)
    assert not os.access(copy / "data", os.X_OK)
    assert os.readlink(copy / "bin/link") == "../data"


def test_upload_follows_no_link_out_of_the_folder(box, tmp_path):
    source, secret = tmp_path / "source", tmp_path / "private/secret"
    source.mkdir()
    secret.parent.mkdir()
    secret.write_text(made_up_secret())
    (source / "file").symlink_to(secret)
    (source / "folder").symlink_to("../private")
    assert (source / "file").read_text() == (source / "folder/secret").read_text()

    assert sorted(box.files.upload(source, "in").skipped) == ["file", "folder"]
    assert box.files.list("in") == []


def test_download_brings_no_link_that_leads_out(box, tmp_path):
    box.commands.run(f"mkdir o; cd o; echo 1 > a; ln -s {tmp_path} absolute; ln -s ../.. relative; mkfifo pipe")
    assert sorted(box.files.download("o", tmp_path / "copy").skipped) == ["absolute", "pipe", "relative"]
    assert os.listdir(tmp_path / "copy") == ["a"]


def test_download_overwrites_only_when_told_and_never_through_a_link(box, tmp_path):
    canary, copy = tmp_path / "canary", tmp_path / "copy"
    canary.write_text("intact")
    copy.mkdir()
    (copy / "a").symlink_to(canary)
    box.files.write("o/a", "new")
    with pytest.raises(FileExistsError, match="overwrite"):
        box.files.download("o", copy)
    box.files.download("o", copy, overwrite=True)
    assert ((copy / "a").read_text(), canary.read_text()) == ("new", "intact")


def test_a_slow_reader_holds_the_writer_back_but_not_other_calls(box, slowness):
    reached, release, sizes = threading.Event(), threading.Event(), []

    def slowly(piece):
        reached.set()
        release.wait(TIMEOUT * slowness)
        sizes.append(len(piece))

    with ThreadPoolExecutor(1) as pool:
        run = pool.submit(box.commands.run, "head -c 32M /dev/zero; touch done", on_stdout=slowly, binary=True)
        assert reached.wait(TIMEOUT)
        # A writer that was not held back would end before this one, which starts later and has more to write.
        assert box.commands.run("head -c 48M /dev/zero", binary=True).outcome == "ok"
        finished_early = box.files.exists("done")
        release.set()
        assert run.result(TIMEOUT).outcome == "ok"
    assert (finished_early, box.files.exists("done"), sum(sizes)) == (False, True, 32 << 20)


def test_input_is_read_only_as_fast_as_the_command_takes_it(box):
    source = io.BytesIO(bytes(32 << 20))
    with ThreadPoolExecutor(1) as pool:
        run = pool.submit(box.commands.run, "until [ -e go ]; do sleep 0.02; done; wc -c", stdin=source)
        assert eventually(source.tell)
        # Input that was not held back would go as fast as this does.
        assert box.commands.run("wc -c", stdin=bytes(32 << 20)).stdout == f"{32 << 20}\n"
        taken_early = source.tell()
        box.files.write("go", "")
        assert run.result(TIMEOUT).stdout == f"{32 << 20}\n"
    assert taken_early < 8 << 20


def test_a_large_file_streams_through_the_host(backend, tmp_path):
    with open(tmp_path / "in", "wb") as file:
        file.truncate(128 << 20)
    code = """
        def peak():
            return next(int(line.split()[1]) >> 10 for line in open("/proc/self/status") if "VmHWM" in line)

        with Sandbox(backend=sys.argv[1]) as box:
            start = peak()
            box.files.upload("in", "big")
            box.files.download("big", "out")
            streamed = peak()
            box.files.read("big")
            print(streamed - start, peak() - start, os.path.getsize("out") >> 20)
        os.remove("out")
    """
    streamed, read_whole, size = map(int, run_client(code, backend, cwd=tmp_path).split())
    assert streamed < 50 < read_whole
    assert size == 128


def test_a_download_leaves_out_what_is_excluded(box, tmp_path):
    box.commands.run(
        "mkdir -p out/node_modules/a out/src/build; cd out; touch node_modules/a/b src/{a.py,a.log,build/c}"
    )
    box.files.download("out", tmp_path / "got", exclude=["node_modules/", "*.log", "/src/bu*"])
    assert sorted(path.name for path in (tmp_path / "got").rglob("*")) == ["a.py", "src"]
