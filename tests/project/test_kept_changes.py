"""Changes lie on disk, within `disk`, and only close() gives them up."""

import contextlib
import gc
import signal
import subprocess
import sys

import pytest
from support.host import eventually
from support.projects import git, kinds, sh

from stockade import AsyncSandbox, InvalidArgument, Sandbox, SandboxClosed, StockadeError
from stockade.sandbox import kept

WORK = "echo 2 > app.py; git commit -qam Second; echo 3 > new"
CALLER = """
import os, sys, stockade
box = stockade.Sandbox(project=sys.argv[1], backend="native", strict_limits=False)
box.commands.run(sys.argv[2])
if sys.argv[3] == "kill":
    os.kill(os.getpid(), 9)
"""
NO_OVERLAY = """
from stockade.backends.native import layers
def refuse(*_): raise OSError(22, "No overlay in this test")
layers.prepare = refuse
"""


def check_kept(project):
    (found,) = kept.listed()
    changes = kept.load(found.id)
    assert (found.project, kinds(changes)) == (str(project), {"app.py": "modified", "new": "created"})
    changes.apply()
    assert git(project, "log", "-1", "--format=%s", f"stockade/{found.id}") == "Second"
    assert kept.listed() == []
    changes.undo()
    assert kinds(kept.load(kept.listed()[0].id)) == kinds(changes)


def test_close_discards_them(open_project, project, state):
    box = open_project(project)
    sh(box, WORK)
    box.close()
    assert list(state.glob("changes/*")) == []
    with pytest.raises(SandboxClosed):
        box.changes()


def test_close_keeps_them_if_told(open_project, project):
    box = open_project(project, keep_changes=True)
    sh(box, WORK)
    assert kept.listed()[0].is_running
    with pytest.raises(StockadeError, match="still runs"):
        kept.discard(box.sandbox_id)
    box.close()
    check_kept(project)


@pytest.mark.parametrize("work", ["true", "touch app.py a.log; git status", WORK])
def test_nothing_is_kept_when_nothing_is_left_to_apply(open_project, project, state, work):
    box = open_project(project, keep_changes=True)
    sh(box, work)
    box.changes().apply()
    box.close()
    assert list(state.glob("changes/*")) == []


@pytest.mark.parametrize("prelude", ["", NO_OVERLAY], ids=["overlay", "copy"])
@pytest.mark.parametrize("end", ["kill", "exit"])
def test_they_outlast_the_caller(project, backend, prelude, end):
    done = subprocess.run([sys.executable, "-c", prelude + CALLER, project, WORK, end], capture_output=True)
    assert done.returncode == (-signal.SIGKILL if end == "kill" else 0), done.stderr
    check_kept(project)


def test_a_killed_caller_that_changed_nothing_leaves_nothing(project, backend, state):
    subprocess.run([sys.executable, "-c", CALLER, project, "git status", "kill"])
    assert (kept.listed(), list(state.glob("changes/*"))) == ([], [])


def test_they_outlast_the_lifetime(open_project, project, caplog):
    box = open_project(project)
    sh(box, WORK)
    box.set_lifetime(0.001)
    assert eventually(lambda: box.status == "closed")
    box.close()
    assert kinds(box.changes()) == {"app.py": "modified", "new": "created"}
    assert f"stockade changes show {box.sandbox_id}" in caplog.text
    check_kept(project)


def test_they_outlast_a_sandbox_that_is_forgotten(project, backend):
    sh(Sandbox(project=project, backend=backend), WORK)
    gc.collect()
    assert eventually(lambda: not kept.listed()[0].is_running)
    check_kept(project)


async def test_they_outlast_an_exception(project, backend):
    with contextlib.suppress(ZeroDivisionError):
        async with AsyncSandbox(project=project, backend=backend) as box:
            await box.commands.run(WORK)
            assert len(await box.changes()) == 2
            raise ZeroDivisionError
    check_kept(project)


def test_a_command_that_writes_past_disk_is_stopped_and_the_sandbox_goes_on(make_box, project):
    box = make_box(project=project, disk="8m")
    run = box.commands.run("for n in $(seq 100); do head -c 1M /dev/zero > a$n.log; sleep 0.1; done")
    assert (run.exit_code, [each.rule for each in run.denials]) == (137, ["disk"])
    assert sh(box, "rm *.log; ! fallocate -n -l 100M b.log; echo fine") == "fine"


def test_writing_on_in_the_background_ends_the_sandbox_and_keeps_the_changes(make_box, project, monkeypatch):
    monkeypatch.setattr("stockade.sandbox.project.copies._LEAST_OVERSHOOT", 0)
    box = make_box(project=project, disk="4m")
    sh(box, f"{WORK}; (sleep 0.2; for n in $(seq 40); do head -c 1M /dev/zero > a$n.log; done) >/dev/null 2>&1 &")
    assert eventually(lambda: box.status == "closed")
    assert box.info().close_reason == "disk"
    box.close()
    check_kept(project)


def test_a_damaged_store_is_listed_explained_and_can_be_discarded(make_box, project, state):
    box = make_box(project=project, keep_changes=True)
    sh(box, WORK)
    box.close()
    record = state / "changes" / box.sandbox_id / "record.json"
    record.write_text(record.read_text().replace('"version": 1', '"version": 2'))
    with pytest.raises(StockadeError, match="format 2"):
        kept.load(box.sandbox_id)
    record.write_text("{")
    with pytest.raises(StockadeError, match="cannot be read"):
        kept.load(box.sandbox_id)
    kept.discard(kept.listed()[0].id)
    for name in (box.sandbox_id, "", "../changes"):
        with pytest.raises(InvalidArgument, match="There are no kept changes"):
            kept.load(name)
