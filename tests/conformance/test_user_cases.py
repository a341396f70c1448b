"""Faults that people have reported against other sandboxes.

"Leaked sandboxes" is in test_lifecycle.py, and "User namespaces refused" in native/test_hosts.py.
"""

from datetime import UTC, datetime

import pytest
from support.effort import allowances
from support.guests import pids_in
from support.host import eventually, unique_sleep

from stockade import SandboxClosed


def test_a_timeout_kills_the_whole_tree(make_box, slowness):
    box, control = make_box(), make_box()
    command = "(echo waiting; until [ -e go ]; do sleep 0.05; done; touch late) & wait"
    unlimited = control.commands.start(command)
    for seconds in allowances(slowness):
        if (run := box.commands.run(command, timeout=seconds)).stdout:
            break
    assert (run.outcome, run.stdout) == ("timeout", "waiting\n")
    for each in (box, control):
        each.files.write("go", "")
    unlimited.wait()
    # A survivor would end only once it had made the file.
    assert box.commands.run("while grep -qs 'touch lat[e]' /proc/[0-9]*/cmdline; do sleep 0.05; done").outcome == "ok"
    assert (box.files.exists("late"), control.files.exists("late")) == (False, True)


@pytest.mark.parametrize("verb", ["command", "cell", "script"])
def test_a_timeout_kills_a_child_that_left_the_session(box, verb, slowness):
    sleep, seen = unique_sleep(), []
    command = f"(setsid env -i {' '.join(sleep)} &); echo planted; sleep 99"
    code = f"import subprocess; subprocess.run({command!r}, shell=True)"
    call = {"command": box.commands.run, "cell": box.run_code, "script": box.run_script}[verb]

    def look(_):
        seen.extend(eventually(lambda: pids_in(box, sleep), seconds))

    for seconds in allowances(slowness):
        run = call(command if verb == "command" else code, timeout=seconds, on_stdout=look)
        assert run.outcome == "timeout"
        if seen:
            break
    assert seen
    assert eventually(lambda: not pids_in(box, sleep))


def test_a_timeout_does_not_hang_on_code_that_cannot_be_interrupted(box):
    box.run_code("x = 1")
    run = box.run_code("sum(range(10**13))", timeout=1)
    assert (run.outcome, run.error.name) == ("timeout", "TimeoutError")
    assert box.run_code("1+1").text == "2"
    assert box.run_code("'x' in dir()").text == str(run.state_kept)


def test_output_and_variables_survive_a_timeout(box, slowness):
    box.run_code("x = 1")
    for seconds in allowances(slowness):
        if (run := box.run_code('import time; print("step 1"); time.sleep(999)', timeout=seconds)).stdout:
            break
    assert (run.outcome, run.stdout, run.state_kept) == ("timeout", "step 1\n", True)
    assert box.run_code("x").text == "1"


def test_output_is_not_altered(box):
    run = box.commands.run(r"printf '\nx\r\n\n\ny'; exit 7")
    assert (run.stdout, run.exit_code) == ("\nx\r\n\n\ny", 7)


def test_streams_are_not_merged(box):
    command = "echo '{}'; echo warn >&2"
    for run in (
        box.commands.run(command),
        box.run_code(f"%%bash\n{command}"),
        box.run_code("!echo {{}}; echo warn >&2"),
    ):
        assert (run.stdout, run.stderr) == ("{}\n", "warn\n")


@pytest.mark.parametrize("verb", ["run_code", "run_script"])
def test_characters_stay_whole_and_only_the_bad_byte_is_replaced(box, verb):
    pieces = []
    code = r'import os; print("語"*50000, flush=True); os.write(1, b"\xfe")'
    run = getattr(box, verb)(code, on_stdout=pieces.append)
    assert run.stdout == "".join(pieces) == "語" * 50000 + "\n\ufffd"


def test_nothing_waits_on_stdin(box):
    assert box.run_code('input("name?")').error.name == "EOFError"
    assert box.run_script('input("name?")').error.name == "EOFError"
    assert box.run_code("!cat").outcome == box.commands.run("cat").outcome == "ok"
    assert box.run_script('print(input("name?"))', stdin="Ada\n").stdout == "name?Ada\n"


def test_a_background_job_does_not_hold_the_call(box):
    run = box.commands.run("(while :; do echo tick; sleep 0.1; done) & echo up")
    assert (run.outcome, run.exit_code) == ("ok", 0)
    assert "up\n" in run.stdout
    assert box.commands.run("sleep 0.3; echo next").stdout == "next\n"


@pytest.mark.needs("memory_recovery")
def test_a_hog_does_not_silence_control(make_box):
    box = make_box(memory="128m")
    box.files.write("kept", "")
    run = box.run_code('b = b"x" * (512 << 20)')
    assert [each.name for each in box.files.list()] == ["kept"]
    assert (run.outcome, run.error.name) == ("memory", "MemoryError")
    assert box.run_code("1+1").text == "2"


def test_a_vanished_sandbox_says_why_and_when(make_box):
    box = make_box(lifetime=0.3)
    assert eventually(lambda: box.status == "closed")
    noticed = datetime.now(UTC)
    with pytest.raises(SandboxClosed, match="lifetime") as caught:
        box.run_code("1")
    assert caught.value.reason == "lifetime"
    assert box.info().started_at < caught.value.closed_at <= noticed
    assert f"{caught.value.closed_at:%H:%M:%S}" in str(caught.value)


@pytest.mark.parametrize("preload", [None, pytest.param(["matplotlib.pyplot"], marks=pytest.mark.needs("preload"))])
def test_a_plot_comes_back_exactly_once(make_box, preload, slowness):
    box = make_box(preload=preload, timeout=90 * slowness)
    for ending in ("p.show()", "pass", "p.gcf()"):
        run = box.run_code(f"import matplotlib.pyplot as p; p.plot([3,1,2]); {ending}")
        assert [result.png[:4] for result in run.results if result.png] == [b"\x89PNG"], ending
        assert (run.error, run.stderr) == (None, "")


def test_multiprocessing_works(box):
    assert box.run_code("import multiprocessing as m; m.Pool(2).map(abs, [-4, -5])").text == "[4, 5]"


def test_asyncio_works_with_the_network_off(box):
    run = box.run_code("import asyncio, time; asyncio.run(asyncio.to_thread(time.sleep, 0.5))")
    assert run.error is None
    assert run.duration >= 0.5


def test_changed_files_are_listed_and_one_call_fetches_them(box, tmp_path):
    run = box.commands.run("mkdir -p o/d; echo 1 > o/d/a")
    assert [(each.path, each.kind) for each in run.changed_files] == [("o/d/a", "created")]
    box.files.download("o", tmp_path / "o")
    assert (tmp_path / "o/d/a").read_text() == "1\n"
