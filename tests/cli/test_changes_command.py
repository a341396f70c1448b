"""A project's way through the command line: exec, run and shell make changes, and `stockade changes` settles them."""

import json
import subprocess

import pytest
from support.projects import repository, write

pytestmark = pytest.mark.usefixtures("audit_log")

EDIT = "echo new > notes.txt; echo 'export A=1' > .envrc"


@pytest.fixture
def project(tmp_path):
    return write(repository(tmp_path / "shop"), {"notes.txt": "old\n"})


@pytest.fixture
def kept(call):
    return lambda: [each["id"] for each in json.loads(call("changes", "list", "--json").stdout)]


def test_with_no_terminal_changes_are_kept_shown_applied_and_undone(cli, call, kept, project):
    odd = r"; printf '\377\0' > data; printf '\033[2J\r\n' > 'odd name'"
    done = cli("exec", "--project", "shop", "sh", "-c", EDIT + odd)
    (listed,) = json.loads(call("changes", "list", "--json").stdout)
    assert (listed["id"] in done.stderr.decode(), listed["project"]) == (True, str(project))
    short, shown = listed["id"][:8], cli("changes", "show", listed["id"])
    assert b"MARKED" in shown.stderr
    subprocess.run(["git", "apply", "--check"], input=shown.stdout, cwd=project, check=True)
    terminal = cli.on_terminal("changes", "show", short)
    terminal.expect(r"+\x1b[2J\r")

    assert "Left out .envrc" in call("changes", "apply", short).stderr
    assert ((project / "data").read_bytes(), (project / ".envrc").exists()) == (b"\xff\0", False)
    assert call("changes", "undo", short).returncode == 0
    assert (project / "notes.txt").read_text() == "old\n"
    assert call("changes", "apply", short, ".envrc").returncode == 0
    assert ((project / ".envrc").exists(), (project / "data").exists()) == (True, False)
    assert (call("changes", "discard", short).returncode, kept()) == (0, [])
    assert call("changes", "show", short).returncode == 2


def test_apply_leaves_marked_files_out_and_keeps_them(cli, kept, project):
    done = cli("exec", "--project", "shop", "--apply", "sh", "-c", EDIT)
    assert (done.returncode, b"Left out .envrc" in done.stderr) == (0, True)
    assert ((project / "notes.txt").read_text(), (project / ".envrc").exists()) == ("new\n", False)
    (rest,) = kept()
    assert cli("exec", "--project", "shop", "--apply", "touch", "more").returncode == 0
    assert cli("exec", "--project", "shop", "true").stderr == b""
    assert ((project / "more").exists(), kept()) == (True, [rest])


def test_on_a_terminal_each_marked_file_needs_its_own_yes(cli, kept, project):
    script = f"{EDIT}; mkdir .vscode; echo {{}} > .vscode/tasks.json; git add notes.txt; git commit -qm Note"
    terminal = cli.on_terminal("exec", "--project", "shop", "sh", "-c", script)
    for question, answer in [("[d]iscard?", "v"), ("+export", None), ("for more", "q"), ("[d]iscard?", "a")]:
        terminal.expect(question)
        if answer is not None:
            terminal.type(answer + "\n")
    for answer in ("y", ""):
        terminal.expect("[y/N]")
        terminal.type(answer + "\n")
    terminal.expect("on the branch stockade/")
    assert terminal.process.wait(60) == 0
    assert [(project / name).exists() for name in (".envrc", ".vscode")] == [True, False]
    assert ((project / "notes.txt").read_text(), len(kept())) == ("new\n", 1)


@pytest.mark.parametrize(("keys", "left"), [("k\n", 1), ("d\n", 0), ("\x04", 1), ("\x03", 1)])
def test_what_was_typed_before_the_question_does_not_answer_it(cli, kept, project, keys, left):
    script = r"touch new; printf '\033[6n\033[?25l'; exit 3"
    patient = "import stockade.cli.terminal as terminal; terminal._QUIET = 1"  # this test may be slow to type
    terminal = cli.on_terminal("exec", "--project", "shop", "sh", "-c", script, prelude=patient)
    terminal.expect("\x1b[?25h")
    terminal.type("a\n")
    terminal.expect("[d]iscard?")
    terminal.type(keys)
    assert (terminal.process.wait(60), len(kept()), (project / "new").exists()) == (3, left, False)


def test_a_conflict_keeps_the_changes(cli, kept, project):
    terminal = cli.on_terminal("exec", "--project", "shop", "sh", "-c", "echo new > notes.txt")
    terminal.expect("[d]iscard?")
    (project / "notes.txt").write_text("mine\n")
    terminal.type("a\n")
    terminal.expect("Nothing was written")
    assert (terminal.process.wait(60), len(kept()), (project / "notes.txt").read_text()) == (125, 1, "mine\n")


def test_a_home_lasts_for_its_project_alone(cli, project, tmp_path):
    leave = "import os, socket; os.chdir(os.environ['HOME']); open('note', 'w').write('kept'); os.mkfifo('pipe')"
    leave += "; socket.socket(socket.AF_UNIX).bind('socket')"
    assert cli("exec", "--project", "shop", "--home", "a", "python", "-c", leave).returncode == 0
    read = ["sh", "-c", "cat ~/note && rm -f ~/other"]  # flagged, so it would be refused if review had turned to asking
    assert cli("exec", "--project", "shop", "--home", "a", *read).stdout == b"kept"
    (tmp_path / "other").mkdir()
    for folder, name in ("shop", "b"), ("other", "a"):
        assert cli("exec", "--project", folder, "--home", name, *read).returncode == 1


def test_run_and_shell_work_in_the_project_and_keep_its_changes(cli, call, kept, project, tmp_path):
    job = "import sys, sibling; print(sys.argv[1:], open('in/a').read()); open('made', 'w'); open('made.log', 'w')"
    job += "; open('/workspace/aside', 'w'); open('.git/hooks/pre-commit', 'w')"
    write(project, {"tools/job.py": job, "tools/sibling.py": ""})
    write(tmp_path, {"in/a": "figures", "in/b.log": ""})
    flags = ["--project", "shop", "--upload", "in", "--exclude", "*.log", "--output", "out"]
    done = cli("run", *flags, "shop/tools/job.py", "--project", "its-own", "--timeout", "50")
    assert (done.returncode, done.stdout) == (0, b"['--project', 'its-own'] figures\n"), done.stderr
    assert sorted(path.name for path in (tmp_path / "out").iterdir()) == ["aside", "made"]
    (first,) = kept()
    assert first in done.stderr.decode()
    summary = call("changes", "show", first).stderr
    assert ("in/a" in summary, "b.log" in summary, "job.py" in summary) == (True, False, False)

    done = cli("shell", "--project", "shop", "--output", "out", stdin=b"open('cell', 'w').close()\n")
    assert (done.stderr.count(b"Saved out/cell\n"), b"are kept" in done.stderr, len(kept())) == (1, True, 2)
    assert cli("run", "--project", "shop", "--output", "shop", "-c", "1").returncode == 2


@pytest.mark.parametrize("workdir", ["/workspace/deep", "/tmp/job"])
def test_files_follow_the_workdir(cli, tmp_path, workdir):
    write(tmp_path, {"job.py": "print(__file__); open('copy', 'w').write(open('a').read())", "a": "figures"})
    done = cli("run", "--workdir", workdir, "--upload", "a", "--output", "out", "job.py")
    assert (done.returncode, done.stdout.decode()) == (0, f"{workdir}/job.py\n"), done.stderr
    assert {path.name: path.read_text() for path in (tmp_path / "out").iterdir()} == {"copy": "figures"}


def test_each_job_of_a_batch_has_its_own_copy_and_none_is_kept(cli, kept, project):
    code = "print(open('notes.txt').read()); open('notes.txt', 'w').write('job')"
    jobs = "".join(json.dumps({"id": each, "code": code}) + "\n" for each in "ab")
    done = cli("batch", "-", "--project", "shop", stdin=jobs.encode())
    assert [json.loads(line)["stdout"] for line in done.stdout.splitlines()] == ["old\n\n"] * 2
    assert (kept(), (project / "notes.txt").read_text()) == ([], "old\n")
