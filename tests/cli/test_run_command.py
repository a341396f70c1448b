import json
import os
import signal

import pytest

PNG = b"\x89PNG"
SHOW_IMAGE = "from IPython.display import display; display({'image/png': b'\\x89PNG'}, raw=True)"


def test_a_file_runs_as_python_would_run_it(cli, tmp_path):
    (tmp_path / "job.py").write_bytes(
        b"# coding: latin-1\nimport os, sys\n"
        b"print(__file__, sys.argv[1:], os.environ['A'], os.environ['B'], '\xe9', file=sys.stderr)\n"
        b"sys.stdout.buffer.write(sys.stdin.buffer.read())\nsys.exit(7)"
    )
    data = bytes(range(256)) * 1000
    words = ["--env", "A=1=2", "job.py", "-vc", "--env", "B", "--help", "--", "--json"]
    done = cli("run", *words, stdin=data, env={"B": "passed"})
    assert done.stderr.decode() == "/workspace/job.py ['-vc', '--help', '--json'] 1=2 passed é\n"
    assert (done.returncode, done.stdout) == (7, data)


def test_a_script_from_stdin_gives_one_json_object(cli):
    done = cli("run", "-", "word", "--json", stdin=b"import sys; print(sys.argv[1]); 1 / 0")
    result = json.loads(done.stdout)
    assert (done.returncode, result["stdout"], result["error"]["name"]) == (1, "word\n", "ZeroDivisionError")


@pytest.mark.parametrize("flags", [("--upload", "project"), ("--mount", "project:project")])
def test_a_script_imports_the_siblings_that_came_with_it(cli, tmp_path, flags):
    (tmp_path / "project").mkdir()
    (tmp_path / "project/main.py").write_text("import sibling; print(__file__, sibling.VALUE)")
    (tmp_path / "project/sibling.py").write_text("VALUE = 5")
    done = cli("run", "project/main.py", *flags)
    assert (done.stdout, done.stderr) == (b"/workspace/project/main.py 5\n", b"")


def test_a_script_is_not_saved_over_its_namesake_in_a_writable_mount(cli, tmp_path):
    (tmp_path / "shared").mkdir()
    (tmp_path / "shared/main.py").write_text("canary")
    (tmp_path / "main.py").write_text("open('made', 'w').close()")
    assert cli("run", "main.py", "--mount", "shared:/workspace:rw", "--output", "out").returncode == 0
    assert (tmp_path / "shared/main.py").read_text() == "canary"
    assert (tmp_path / "shared/made").exists()


@pytest.mark.parametrize(
    ("code", "flags", "status", "reason"),
    [
        ("import time; time.sleep(50)", ["--timeout", "0.3"], 124, b"--timeout"),
        ("import time; b = b'x' * (200 << 20); time.sleep(25)", ["--memory", "64m"], 137, b"--memory"),
        ("import os; os.abort()", [], 134, b"SIGABRT"),
    ],
)
def test_it_says_why_a_script_was_stopped(cli, code, flags, status, reason):
    done = cli("run", "-c", code, *flags)
    assert done.returncode == status
    assert reason in done.stderr.splitlines()[-1]


@pytest.mark.parametrize(
    ("words", "status", "named"),
    [
        ([], 2, "FILE"),
        (["missing[/b].py"], 2, "missing[/b].py"),
        (["--memroy", "1g", "x.py"], 2, "--memory"),
        (["-c", "1", "--memory", "lots"], 2, "memory"),
        (["-c", "1", "--timeout"], 2, "--timeout"),
        (["-c", "1", "--mount", "nowhere"], 2, "HOST:GUEST"),
        (["-c", "1", "--upload", "absent"], 2, "absent"),
        (["-c", "1", "--policy", "data_analist"], 2, "data_analyst"),
        (["-c", "1", "--review", "never"], 2, "review"),
        (["-c", "1", "--metadata", "agent"], 2, "KEY=VALUE"),
        (["-c", "1", "--package", "--no-index"], 2, "packages"),
        (["-c", "1", "--backend", "nonesuch"], 125, "nonesuch"),
    ],
)
def test_a_failure_is_one_line_and_also_json(call, words, status, named):
    done = call("run", "--json", *words)
    (line,) = done.stderr.splitlines()
    assert done.returncode == status
    assert named in line
    assert named in json.loads(done.stdout)["error"]["value"]


def test_a_malformed_mount_is_named_a_usage_error(call):
    assert json.loads(call("run", "--json", "-c", "1", "--mount", "nowhere").stdout)["error"]["name"] == "UsageError"


def test_max_output_bounds_what_is_printed_but_keeps_the_traceback(cli):
    done = cli("run", "--max-output", "1k", "-c", "print('x' * 100_000); 1 / 0")
    assert done.stdout == b"x" * 1024
    assert b"--max-output" in done.stderr
    assert b"ZeroDivisionError" in done.stderr


def test_it_streams_both_ways_and_does_not_wait_for_stdin_to_close(cli):
    process = cli.start("run", "-c", "print('ready'); print(input().upper())")
    assert process.stdout.readline() == b"ready\n"
    os.write(process.stdin.fileno(), b"hello\n")
    assert process.wait(60) == 0
    assert (process.stdout.read(), process.stderr.read()) == (b"HELLO\n", b"")


def test_ctrl_c_ends_it(cli):
    process = cli.start("run", "-c", "import time; print('ready'); time.sleep(25)")
    process.stdout.readline()
    os.killpg(process.pid, signal.SIGINT)
    assert process.wait(60) == 130
    assert process.stderr.read() == b"stockade: Interrupted.\n"


def test_a_closed_pipe_ends_it_quietly(cli):
    process = cli.start("run", "-c", "for _ in range(1_000_000): print('y')")
    process.stdout.readline()
    process.stdout.close()
    assert (process.wait(60), process.stderr.read()) == (141, b"")


def test_a_terminal_gets_colours_but_no_other_control(cli):
    terminal = cli.on_terminal("run", "-c", r"print('\x1b]0;title\x07\x1b[31m[bold]' + input())")
    terminal.type("typed\n")
    terminal.expect("\\x1b]0;title\\x07\x1b[31m[bold]typed\r\n\x1b[0m")
    assert terminal.process.wait(60) == 0


def test_output_brings_back_figures_and_changed_files_and_replaces_nothing(cli, tmp_path):
    out = tmp_path / "out"
    out.mkdir()
    for name in ("out/kept.txt", "out/figure-1.png", "edited", "untouched"):
        (tmp_path / name).write_text("old")
    (tmp_path / "job.py").write_text(
        "import os, matplotlib.pyplot as plt\nplt.plot([3, 1, 2]); plt.show()\nos.mkdir('deep')\n"
        "for name in ('kept.txt', 'edited', 'deep/new'): open(name, 'a').write('new')"
    )
    done = cli("run", "job.py", "--output", "out", "--upload", "edited", "--upload", "untouched")
    saved = {str(path.relative_to(out)): path.read_bytes() for path in out.rglob("*") if path.is_file()}
    assert done.returncode == 0
    assert b"kept-2.txt" in done.stderr
    assert saved.pop("figure-2.png").startswith(PNG)
    assert saved == {
        "kept.txt": b"old",
        "kept-2.txt": b"new",
        "figure-1.png": b"old",
        "edited": b"oldnew",
        "deep/new": b"new",
    }


def test_overwrite_replaces_files_but_writes_through_no_link(cli, tmp_path):
    out, canaries = tmp_path / "out", tmp_path / "canaries"
    out.mkdir()
    canaries.mkdir()
    (canaries / "file").write_text("canary")
    (out / "folder").symlink_to(canaries)
    (out / "file").symlink_to(canaries / "file")
    code = "import os; os.mkdir('folder')\nfor name in ('file', 'folder/file'): open(name, 'w').write('new')"
    done = cli("run", "-c", code, "--output", "out", "--overwrite")
    assert ((canaries / "file").read_text(), (out / "file").read_text()) == ("canary", "new")
    assert done.returncode == 125
    assert b"Could not save folder/file" in done.stderr


def test_output_is_bounded_by_disk_even_for_sparse_files(cli, tmp_path):
    code = "for n in range(5): open(str(n), 'w').truncate(1 << 20)"
    assert cli("run", "-c", code, "--disk", "2m", "--output", "out").returncode == 125
    assert len(list((tmp_path / "out").iterdir())) == 2


def test_output_leaves_a_writable_mounts_files_where_they_are(cli, tmp_path):
    (tmp_path / "shared").mkdir()
    code = "for name in ('/mnt/r/f', 'g'): open(name, 'w').close()"
    done = cli("run", "-c", code, "--mount", "shared:/mnt/r:rw", "--output", "out", "--json")
    assert [each["path"] for each in json.loads(done.stdout)["changed_files"]] == ["g", "/mnt/r/f"]
    assert (done.returncode, os.listdir(tmp_path / "out"), os.listdir(tmp_path / "shared")) == (0, ["g"], ["f"])


def test_output_saves_the_rest_when_review_refuses_one_file(cli, tmp_path):
    code = "for name in ('vne.', 'z'): open(name[::-1], 'w').close()"
    done = cli("run", "-c", code, "--review", "block", "--output", "out")
    assert (done.returncode, os.listdir(tmp_path / "out")) == (125, ["z"])
    assert b"Could not save .env" in done.stderr


def test_output_finds_more_files_than_a_result_can_list(cli, tmp_path):
    (tmp_path / "job.py").write_text("for n in range(300): open(f'{n:0250}', 'w').close()")
    done = cli("run", "job.py", "--output", "out", "--json")
    assert json.loads(done.stdout)["changed_files_truncated"]
    assert len(list((tmp_path / "out").iterdir())) == 300


def test_it_mentions_figures_that_go_unsaved(cli):
    assert b"--output" in cli("run", "-c", SHOW_IMAGE).stderr


def test_help_loads_neither_the_sandbox_nor_rich(cli):
    done = cli("--help", env={"PYTHONPROFILEIMPORTTIME": "1"})
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.decode().splitlines()}
    assert all(command in done.stdout for command in (b"run", b"shell", b"check", b"audit", b"doctor", b"bench"))
    assert "typer" in imported
    assert not imported & {"asyncio", "IPython", "rich.console", "sqlite3", "stockade.sandbox"}


@pytest.mark.parametrize("words", [("run", "-c", "print(1)"), ("exec", "echo", "1")])
def test_plain_flags_need_no_pydantic(cli, words):
    flags = ("--timeout", "30.5", "--processes", "64", "--env", "A=1", "--memory", "512m")
    done = cli(words[0], *flags, *words[1:], env={"PYTHONPROFILEIMPORTTIME": "1"})
    assert (done.stdout, b" typer\n" in done.stderr, b"pydantic" in done.stderr) == (b"1\n", True, False)


def test_a_number_that_is_none_is_refused_by_its_flag(call):
    done = call("run", "--processes", "1.5", "-c", "pass")
    assert (done.returncode, "--processes" in done.stderr) == (2, True)


def test_no_commands_help_or_usage_error_loads_the_sandbox(cli):
    every_command = """
import atexit, contextlib, sys
from stockade.cli.app import COMMANDS, app
atexit.register(lambda: print(*sys.modules))
for name in COMMANDS:
    for word in ("--help", "--no-such-flag"):
        with contextlib.suppress(SystemExit):
            app([name, word])
"""
    imported = set(cli("--version", prelude=every_command).stdout.decode().splitlines()[-1].split())
    assert {"stockade.cli.run", "stockade.cli.bench"} <= imported
    assert not imported & {"asyncio", "IPython", "prompt_toolkit", "rich.console", "sqlite3", "stockade.sandbox"}


def test_no_uploaded_module_runs_while_the_policys_rules_are_set_up(cli, tmp_path):
    (tmp_path / "p.toml").write_text('modules = ["json"]')
    (tmp_path / "canary.py").write_text("print('canary')")
    done = cli("run", "--policy", "p.toml", "--upload", "canary.py:dataclasses.py", "-c", "print(1)")
    assert (done.returncode, done.stdout) == (0, b"1\n"), done.stderr


# Prints whether each jail was made before the sandbox was imported, and whether all are stopped.
WATCH_JAILS = """
import atexit, gc, sys
from stockade.backends.native import jails
made, make = {}, jails.Jail.__init__
jails.Jail.__init__ = lambda it, *args: made.update({it: "stockade.cli.launch" not in sys.modules}) or make(it, *args)
atexit.register(lambda: print([*made.values()], all(each._anchor.poll() is not None for each in made), gc.isenabled()))
"""


@pytest.mark.parametrize(
    ("words", "is_ahead"),
    [
        ("run -c pass", True),
        ("exec true", True),
        ("exec --project work true", True),
        ("run --preload json -c pass", False),
        ("exec own-tool", False),
    ],
)
def test_the_one_jail_loads_ahead_where_it_is_known_which(cli, tmp_path, words, is_ahead):
    tools = tmp_path / "home/bin"
    for folder in (tools, tmp_path / "work"):
        folder.mkdir(parents=True)
    (tools / "own-tool").write_text("#!/bin/sh\n")
    (tools / "own-tool").chmod(0o755)
    env = {"STOCKADE_BACKEND": "native", "HOME": str(tools.parent), "PATH": f"{tools}:{os.environ['PATH']}"}
    done = cli(*words.split(), prelude=WATCH_JAILS, env=env)
    assert (done.returncode, done.stdout.decode()) == (0, f"[{is_ahead}] True True\n"), done.stderr


def test_it_is_stopped_if_a_flag_is_then_refused(cli):
    done = cli("run", "--memory", "much", "-c", "pass", prelude=WATCH_JAILS, env={"STOCKADE_BACKEND": "native"})
    assert done.stdout.startswith(b"[True] True") and len(done.stderr.splitlines()) == 1, done.stderr
