import io
import os
import signal

import pytest
from support.guests import pids_in, placed
from support.host import TIMEOUT, eventually, unique_sleep

from stockade import InvalidArgument, SandboxClosed, StockadeError


def read_until(process, wanted):
    seen = ""
    while wanted not in seen:
        piece = process.read(TIMEOUT)
        assert piece, f"{wanted!r} never came, only {seen!r}"
        seen += piece
    return seen


def test_a_string_has_a_shell_and_a_list_has_none(box):
    assert box.commands.run("echo {a,b} | tr a-z A-Z").stdout == "A B\n"
    assert box.commands.run(["printf", "%s|", "$HOME; *", ""]).stdout == "$HOME; *||"


def test_who_and_where_a_command_is(box, weaker):
    name, number, here, home = box.commands.run("id -un; id -u; pwd; echo ~").stdout.split()
    assert (name, here, home) == ("user", box.info().workspace, placed(box, "/home/user"))
    if "host_ids" in weaker:
        assert int(number) == os.getuid() if os.getuid() else int(number) > 0
    else:
        assert (number, here) == ("1000", "/workspace")


@pytest.mark.parametrize(
    ("command", "outcome", "code"),
    [
        ("true", "ok", 0),
        ("exit 124", "error", 124),
        ("exit 137", "error", 137),
        ("no-such-program", "error", 127),
        (["no-such-program"], "error", 127),
        (["/etc/passwd"], "error", 126),
        ("kill -KILL $$", "crashed", 137),
    ],
)
def test_how_a_command_ended(shared_box, command, outcome, code):
    run = shared_box.commands.run(command)
    assert (run.outcome, run.exit_code, run.error is None) == (outcome, code, outcome == "ok")


def test_cwd_is_for_one_command(box):
    box.commands.run("mkdir sub; cd sub")
    assert box.commands.run("pwd", cwd="sub").stdout == placed(box, "/workspace/sub\n")
    assert box.commands.run("pwd").stdout == placed(box, "/workspace\n")
    with pytest.raises(FileNotFoundError, match="missing"):
        box.commands.run("pwd", cwd="missing")


def test_stdin_is_text_bytes_or_a_file(box):
    assert box.commands.run("cat", stdin="語").stdout == "語"
    assert box.commands.run("wc -c", stdin=bytes(3 << 20)).stdout == f"{3 << 20}\n"
    assert box.commands.run("cat", stdin=io.BytesIO(b"file")).stdout == "file"
    assert box.commands.run("head -c 1", stdin=b"x" * (8 << 20)).stdout == "x"


def test_binary_callbacks_get_the_exact_bytes(box):
    data, pieces = bytes(range(256)) * 4096, []
    box.commands.run("cat", stdin=data, on_stdout=pieces.append, binary=True)
    assert b"".join(pieces) == data


def test_python_in_a_command_has_the_same_packages(box):
    assert box.commands.run("python -c 'import matplotlib_inline; print(1)'").stdout == "1\n"


def test_a_failing_callback_stops_the_command(box):
    sleep = unique_sleep()
    with pytest.raises(ZeroDivisionError):
        box.commands.run(f"echo go; {' '.join(sleep)}", on_stdout=lambda _: 1 / 0)
    assert eventually(lambda: not pids_in(box, sleep))
    assert box.commands.run("echo on").stdout == "on\n"


def test_a_background_process_holds_a_conversation(box):
    process = box.commands.start('while read -r line; do echo "got $line"; done; exit 3')
    assert process.running
    assert process.read(0.05) == ""
    process.write("one\n")
    assert read_until(process, "\n") == "got one\n"
    with pytest.raises(TimeoutError):
        process.wait(0.05)
    process.close_stdin()
    run = process.wait(TIMEOUT)
    assert (run.exit_code, run.stdout, process.running, process.read()) == (3, "got one\n", False, "")
    with pytest.raises(StockadeError, match="ended"):
        process.write("two\n")


def test_a_background_server_outlasts_the_timeout_and_a_restart(make_box):
    box = make_box(timeout=0.2)
    box.files.write("page", "served")
    server = box.commands.start("python -m http.server --bind 127.0.0.1 8000")
    read_until(server, "Serving")
    box.commands.run("sleep 9")
    box.restart()
    fetch = "import urllib.request as u; u.urlopen('http://localhost:8000/page').read()"
    assert box.run_code(fetch, timeout=TIMEOUT).text == "b'served'"


def test_a_background_process_can_have_a_timeout(box):
    assert box.commands.start("sleep 99", timeout=0.2).wait(TIMEOUT).outcome == "timeout"


def test_a_signal_reaches_a_background_process(box):
    process = box.commands.start("trap 'echo bye; exit 9' USR1; echo ready; while :; do sleep 0.05; done")
    read_until(process, "ready")
    process.send_signal(signal.SIGUSR1)
    run = process.wait(TIMEOUT)
    assert (run.exit_code, run.stdout) == (9, "ready\nbye\n")


def test_kill_takes_the_children_that_ran_away_and_no_others(box):
    runaway, other = unique_sleep(), box.commands.start("cat")
    process = box.commands.start(f"(setsid {' '.join(runaway)} &); cat")
    assert eventually(lambda: pids_in(box, runaway))
    assert process.kill().exit_code == 137
    assert eventually(lambda: not pids_in(box, runaway))
    assert other.running


def test_closing_the_sandbox_ends_a_wait(box):
    process = box.commands.start("cat")
    box.close()
    with pytest.raises(SandboxClosed):
        process.wait(TIMEOUT)


@pytest.mark.needs("ctrl_c")
def test_a_terminal_has_a_size_and_job_control(box):
    shell = box.commands.start(["bash", "--norc"], terminal=(100, 30))
    # Bash writes back the size that it has just read before each prompt, which could undo a resize. So it waits.
    shell.write("stty size; read; stty size >&2\n")
    read_until(shell, "30 100")
    shell.resize(60, 20)
    shell.write("\n")
    read_until(shell, "20 60")
    # Python acts on a signal that comes just before a sleep only once that sleep is over.
    shell.write("python -c 'import time; print(6 * 7, \"asleep\"); [time.sleep(.1) for _ in range(990)]'\n")
    read_until(shell, "42 asleep")
    shell.write("\x03")
    read_until(shell, "KeyboardInterrupt")
    shell.write("exit 4\n")
    run = shell.wait(TIMEOUT)
    assert (run.exit_code, run.stderr) == (4, "")


def test_only_a_terminal_is_a_terminal(box):
    check = "test -t 0 && test -t 1 && test -t 2"
    assert box.commands.start(check, terminal=True).wait(TIMEOUT).exit_code == 0
    assert box.commands.run(check).exit_code == 1


@pytest.mark.parametrize(
    ("name", "call"),
    [
        ("cmd", lambda box: box.commands.run([])),
        ("timeout", lambda box: box.commands.run("true", timeout=-1)),
        ("env", lambda box: box.commands.run("true", env={"A": 1})),
        ("terminal", lambda box: box.commands.start("true", terminal=(0, 0))),
        ("code", lambda box: box.run_code(None)),
        ("args", lambda box: box.run_script("", args="abc")),
        ("path", lambda box: box.files.read("a\0b")),
    ],
)
def test_a_bad_argument_is_named_and_harms_nothing(shared_box, name, call):
    with pytest.raises(InvalidArgument, match=name):
        call(shared_box)
    assert shared_box.run_code("1").text == "1"
