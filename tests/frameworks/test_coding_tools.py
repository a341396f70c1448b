import asyncio
import os
import random
import subprocess

import pytest
from support import backends
from support.agents import png
from support.host import eventually, pids_running, unique_sleep

from stockade import InvalidArgument, Mount, Policy, Sandbox
from stockade.agents import SharedFile, Toolbox
from stockade.agents.anthropic import MessagesTools
from stockade.agents.command_tools import MOST_JOBS
from stockade.agents.editing import replaced
from stockade.agents.toolbox import define
from stockade.agents.tools import TOOLS


@pytest.fixture(scope="module")
def strict():
    """It allows no program, no other module and nothing that is flagged."""
    with Sandbox(backend=backends.require("native"), review="block", commands=[], modules=[]) as box:
        yield Toolbox(box)


def say(tools, name, **arguments):
    return tools.call(name, arguments).text


def make_tree(top, files):
    for name, content in files.items():
        (top / name).parent.mkdir(parents=True, exist_ok=True)
        (top / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return top


@pytest.mark.parametrize(
    ("before", "old", "new", "after"),
    [
        (b"a\r\nb\r\nc\r\n", "a\nb", "x\ny\nz", b"x\r\ny\r\nz\r\nc\r\n"),
        (b"a\r\nb", "b", "b\nc", b"a\r\nb\r\nc"),
        (b"a\r\nb\r\n", "\nb\n", "", b"a"),
        (b"a\nb\n", "a\r\nb", "x\r\ny", b"x\ny\n"),
        (b"a\r\nb\nc\r\n", "b", "1\n2", b"a\r\n1\n2\nc\r\n"),
        (b"\xef\xbb\xbfa\n", "\ufeffa", "b", b"\xef\xbb\xbfb\n"),
        (b"\xef\xbb\xbfa\n", "a", "b", b"\xef\xbb\xbfb\n"),
        (b"caf\xe9 = 1\r\xff", "= 1", "= \\1 é", b"caf\xe9 = \\1 \xc3\xa9\r\xff"),
        (b"", "", "new\n", b"new\n"),
    ],
)
def test_an_edit_leaves_every_other_byte(strict, before, old, new, after):
    strict.sandbox.files.write("edited", before)
    assert say(strict, "edit_file", path="edited", old_text=old, new_text=new).startswith("Edited edited at line")
    assert strict.sandbox.files.read("edited") == after


def test_replacing_agrees_with_str_replace_under_either_line_end():
    pick = random.Random(1)
    for _ in range(3000):
        text, old, new = ("".join(pick.choices("ab\n", k=pick.randint(1, most))) for most in (30, 3, 4))
        for end in ("\n", "\r\n") if old in text and "\n" in text else ():
            edited = replaced(text.replace("\n", end).encode(), old, new, True, 1000)
            assert (edited.data.decode(), edited.count) == (text.replace(old, new).replace("\n", end), text.count(old))


@pytest.mark.parametrize(
    ("old", "new", "told"),
    [
        ("total", "x", "multiple times, at line 2, 3."),
        ("aa", "x", "multiple times, at line 4."),
        ("    total = sum(items)\n    return total", "x", "white space from:\n2\t\ttotal = sum(items)\n3\t\treturn"),
        ("total = sum(item_list)", "x", "The closest is:\n2\t\ttotal = sum(items)"),
        ("2\t\ttotal = sum(items)", "x", "Leave out the number"),
        ("return tota\n", "x", "The closest is:\n3\t"),
        ("caf\ufffd", "x", "not UTF-8"),
        ("zzz", "def price(items):", "there already, at line 1"),
        ("", "x", "is empty"),
        ("def", "def", "the same"),
        ("\ud800", "x", "surrogate"),
    ],
    ids=ascii,
)
def test_a_miss_changes_nothing_and_says_what_to_try(strict, old, new, told):
    content = b"def price(items):\n\ttotal = sum(items)\n\treturn total\n# caf\xe9 aaa\n"
    strict.sandbox.files.write("missed.py", content)
    reply = strict.call("edit_file", {"path": "missed.py", "old_text": old, "new_text": new})
    assert reply.is_error and told in reply.text
    assert strict.sandbox.files.read("missed.py") == content


def test_an_edit_is_bounded():
    with pytest.raises(InvalidArgument, match="too large"):
        replaced(b"a" * 1000, "a", "b" * 1000, True, 100_000)
    with pytest.raises(InvalidArgument, match="over 100,000 times"):
        replaced(b"a" * 200_000, "a", "b", True, 1 << 20)


async def test_edits_side_by_side_all_last_and_keep_the_mode_and_a_link(box):
    box.commands.run("seq -f '<%g>' 10 > real; chmod 750 real; ln -s real link")
    tools = Toolbox(box)
    edits = [{"path": "link", "old_text": f"<{each}>", "new_text": "done"} for each in range(1, 11)]
    await asyncio.gather(*(tools.acall("edit_file", each) for each in edits))
    assert "in 10 places" in say(tools, "edit_file", path="link", old_text="done", new_text="x", replace_all=True)
    assert box.files.read("real") == b"x\n" * 10 and box.files.stat("real").mode == 0o750


@pytest.mark.parametrize("count", [9000, 2_000_000], ids=["fetched", "read in place"])
def test_lines_are_read_by_range(strict, count):
    strict.sandbox.files.write("lines", b"".join(b"line %d\r\n" % each for each in range(1, count)) + b"x" * 5000)
    assert say(strict, "read_file", path="lines", end_line=2) == "1\tline 1\n2\tline 2"
    near_end = say(strict, "read_file", path="lines", start_line=count - 1).splitlines()
    assert near_end == [f"{count - 1}\tline {count - 1}", f"{count}\t{'x' * 2000} [the rest of this line is left out]"]
    *page, note = say(strict, "read_file", path="lines", start_line=5).splitlines()
    assert note == f"[more lines: continue with start_line={5 + len(page)}]" and len(page) < 2000
    assert say(strict, "read_file", path="lines", start_line=10**30) == f"[error] lines: It ends at line {count}."
    assert "before start_line" in say(strict, "read_file", path="lines", start_line=5, end_line=4)
    assert "not both" in say(strict, "read_file", path="lines", start_line=5, offset=4)


TREE = {
    ".gitignore": "*.log\n!keep.log\n/build/\nsrc/made/*\r\n",
    "src/.gitignore": "local.py\n!debug.log\n",
    **dict.fromkeys(["a.py", "a.log", "keep.log", "build/b.py", "local.py", ".github/ci.yml"], "hay\nneedle\n"),
    **dict.fromkeys(["src/local.py", "src/debug.log", "src/x.log", "src/build/c.py", "src/made/d.py"], "needle"),
}


@pytest.mark.parametrize("is_repository", [True, False])
def test_a_search_leaves_out_what_git_does(strict, tmp_path, is_repository):
    top, place = make_tree(tmp_path / "tree", TREE), f"tree-{is_repository}"
    subprocess.run(["git", "init", "-q", top], check=True)
    if is_repository:
        make_tree(top, {".git/info/exclude": "a.py\n", ".git/note": "needle"})
    listing = ["git", "-C", top, "-c", "core.excludesFile=", "ls-files", "--others", "--exclude-standard"]
    expected = [f"{place}/{each}" for each in subprocess.check_output(listing, text=True).split()]
    strict.sandbox.files.upload(top, place, exclude=[] if is_repository else [".git"])
    assert sorted(say(strict, "search_files", path=place).split()) == expected
    found = say(strict, "search_files", pattern="needle", path=f"{place}/src")
    assert found == f"{place}/src/debug.log:1:needle\n{place}/src/build/c.py:1:needle"
    assert say(strict, "search_files", path=place, glob="src/**/*.py") == f"{place}/src/build/c.py"
    assert len(say(strict, "search_files", pattern="needle", path=place, include_ignored=True).split()) == 11
    assert say(strict, "search_files", pattern="needle", path=f"{place}/a.log") == f"{place}/a.log:2:needle"


@pytest.mark.parametrize("pattern", ["$(rm -rf x)", "'); import os #", "--help", ".env", "a.*(", "{path}", "語\\"])
def test_a_pattern_is_only_text(strict, pattern):
    strict.sandbox.files.write("odd/it's", f"other\n<{pattern}>\r\n")
    assert say(strict, "search_files", pattern=pattern, path="odd/it's") == f"odd/it's:2:<{pattern}>"


def test_a_search_is_bounded_and_says_what_is_wrong(make_box):
    box = make_box(review="block", timeout=3)
    tools = Toolbox(box)
    box.files.write("fnmatch.py", "raise SystemExit('the project stood in for a module')")
    box.commands.run(
        r"seq 400000 > many; mkfifo pipe .gitignore; ln -s . loop; printf 'pin\0' > bin; echo Pin >$'a\nb'"
    )
    box.files.write("wide", "a" * 100_000 + "pin" + "b" * 100_000)
    assert say(tools, "search_files", pattern="pin", ignore_case=True).splitlines() == [
        r"'a\nb':1:Pin",
        f"wide:1:...{'a' * 100}pin{'b' * 197}...",
    ]
    assert say(tools, "search_files", pattern="^39{5}$", regex=True) == "many:399999:399999"
    *matches, note = say(tools, "search_files", pattern="1").splitlines()
    assert len(matches) == 200 and "more matches" in note
    assert "no regular expression" in say(tools, "search_files", pattern="(", regex=True)
    assert say(tools, "search_files", path="absent") == "[error] absent: No such file or directory."
    assert "Not a regular file" in say(tools, "search_files", pattern="a", path="pipe")
    assert "sensitive-path" in say(tools, "search_files", pattern="a", path=".env")
    assert "[timeout]" in say(tools, "search_files", pattern="(a+)+c", regex=True, path="wide")
    assert say(tools, "search_files", pattern="absent") == "[no matches]"


def test_a_command_has_a_folder_and_no_more_time_than_the_policy_gives(make_box):
    tools = Toolbox(make_box(timeout=2))
    assert say(tools, "run_command", command="pwd", cwd="/tmp") == "/tmp"
    assert "No such file" in say(tools, "run_command", command="pwd", cwd="absent")
    assert "limit of 0.1 s" in say(tools, "run_command", command="sleep 60", timeout=0.1)
    assert "more than 2 s" in say(tools, "run_command", command="sleep 60", timeout=1e30)
    assert "Bad arguments" in say(tools, "run_command", command="true", timeout="nan")
    assert "is running" in say(tools, "start_job", command="sleep 600", wait=1e30)


def test_a_job_gives_each_piece_of_output_once(box):
    tools, heard = Toolbox(box), []
    command = "pwd; until test -e /tmp/go; do sleep 0.05; done; echo late >&2; exit 3"
    heard.append(say(tools, "start_job", command=command, cwd="/tmp", wait=0))
    assert eventually(lambda: heard.append(say(tools, "read_job", job=1, wait=0.1)) or "/tmp" in "".join(heard))
    assert say(tools, "read_job", job=1, wait=0) == "[no new output]\n[job 1 is running]"
    box.files.write("/tmp/go", "")
    reply = tools.call("read_job", {"job": 1, "wait": 30})
    assert (
        reply.is_error and reply.text.startswith("[stderr]\nlate\n") and reply.text.endswith("ended with exit code 3]")
    )
    assert "no such job" in say(tools, "read_job", job=1)
    flood = say(tools, "start_job", command="seq 500000", wait=30)
    assert len(flood) < 21_000 and flood.startswith("1\n2\n") and "cut" in flood and "\n500000\n" in flood


async def test_jobs_are_counted_stopped_and_held_to_the_policy(make_box, strict):
    tools, sleep = Toolbox(make_box()), unique_sleep()
    start = {"command": f"{' '.join(sleep)} & seq 100000; wait", "wait": 0}
    started = await asyncio.gather(*(tools.acall("start_job", start) for _ in range(MOST_JOBS + 2)))
    assert sum("run already" in each.text for each in started) == 2
    for number in range(1, MOST_JOBS + 1):
        assert say(tools, "stop_job", job=number).endswith(f"[job {number} was stopped]")
    assert eventually(lambda: not pids_running(sleep))
    call = asyncio.create_task(tools.acall("start_job", {**start, "wait": 30}))
    assert await asyncio.to_thread(eventually, lambda: pids_running(sleep))
    call.cancel()
    assert await asyncio.to_thread(eventually, lambda: not pids_running(sleep))
    assert "`commands` rule" in say(strict, "start_job", command="sleep 1")


def test_changes_are_shown_and_never_applied(make_box, tmp_path):
    project = make_tree(tmp_path / "shop", {"src/a.py": "VAT = 19\n", "b.txt": "b\n", "c.txt": "c\n"})
    box = make_box(project=project, workdir="src")
    tools = Toolbox(box)
    assert say(tools, "show_changes") == f"In {project}:\nno changes"
    say(tools, "edit_file", path="a.py", old_text="19", new_text="21")
    box.commands.run(r"cd ..; rm b.txt; echo mine > c.txt; printf '\0\1' > bin; seq 900000 > huge; seq 9000 > long")
    (project / "c.txt").write_text("written on the host later\n")
    assert say(tools, "show_changes", path="a.py").endswith("+++ b/src/a.py\n@@ -1 +1 @@\n-VAT = 19\n+VAT = 21")
    assert "no changes at that path" in say(tools, "show_changes", path="a")
    assert "kept only in" in say(tools, "show_changes", path="/usr")
    summary = say(tools, "show_changes", patch=False)
    assert "deleted  b.txt" in summary and "CONFLICT" in summary and "diff" not in summary
    pages = [say(tools, "show_changes", offset=offset) for offset in (0, 20_000, 40_000)]
    assert pages[0].endswith("continue with offset=20000]")
    assert "[binary]\ndiff --git a/long" in pages[0] and "no patch for 2 files" in pages[2]
    assert "host later" not in "".join(pages)
    assert (project / "src/a.py").read_text() == "VAT = 19\n" and sorted(os.listdir(project)) == [
        "b.txt",
        "c.txt",
        "src",
    ]


def test_descriptions_follow_the_project(tmp_path):
    policy = Policy(project=tmp_path, workdir="src", mounts=[Mount(tmp_path, "/mnt/lib", copy_on_write=True)])
    for tool in TOOLS:
        definition = define(tool, policy)
        assert "/workspace" not in str(definition.schema) and "read-only" not in definition.description
        if {"path", "cwd"} & definition.schema["properties"].keys():
            assert f"start at {tmp_path}/src." in definition.description
    assert f"at {tmp_path}, /mnt/lib, as a writable copy" in define(TOOLS[0], policy).description


def test_a_shared_file_has_a_name_that_is_safe_to_save(strict):
    for path, name, kind in [
        ("out/report.csv", "report.csv", "text/csv"),
        ("-.\\..\\a\nb.tar.gz", "_.._a_b.tar.gz", "application/octet-stream"),
        ("...", "file", "application/octet-stream"),
    ]:
        strict.sandbox.files.write(path, b"\xff")
        assert strict.call("share_file", {"path": path}).files == (SharedFile(name, b"\xff", kind),)
    strict.sandbox.files.write("large", bytes(9 << 20))
    assert "Over 8 MiB" in say(strict, "share_file", path="large")
    assert "unknown field" in say(strict, "share_file", path="...", to="/tmp/x")


def test_an_adapter_shares_files_only_if_something_takes_them(strict):
    strict.sandbox.files.write("plot", png())
    taken, call = [], {"type": "tool_use", "id": "1", "name": "share_file", "input": {"path": "plot"}}
    MessagesTools(strict.sandbox, on_file=taken.append).dispatch([call])
    assert taken == [SharedFile("plot", png(), "image/png")]
    assert "share_file" not in MessagesTools(strict.sandbox).names
    with pytest.raises(InvalidArgument, match="on_file"):
        MessagesTools(strict.sandbox, ["share_file"])
