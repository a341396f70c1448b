"""A healthy sandbox is never destroyed, no call hangs, and work that is cut short leaves its output in the log."""

import asyncio
import contextlib
import gc
import threading
import weakref

import pytest
from support import backends
from support.host import TIMEOUT, eventually

from stockade import AsyncSandbox, AuditLog, Sandbox, SandboxClosed

PRINTS_AND_WAITS = "import sys, time; print('so far', flush=True); print('warned', file=sys.stderr); time.sleep(1000)"


async def test_a_burst_of_scripts_all_get_their_results(backend, slowness):
    async with AsyncSandbox(backend=backend, processes=1000, memory="4g", timeout=100 * slowness) as box:
        runs = await asyncio.gather(*(box.run_script(f"print({number})") for number in range(300)))
        assert [(run.outcome, run.stdout) for run in runs] == [("ok", f"{number}\n") for number in range(300)]
        assert box.status == "running"


def test_code_that_stops_its_parent_still_gets_its_result(box):
    stop = "import os, signal; os.getppid() > 1 and os.kill(os.getppid(), signal.SIGSTOP)"
    assert box.run_code(f"kept = 1; {stop}").outcome == "ok"
    assert box.run_script(f"{stop}; print('done')").stdout == "done\n"
    assert box.run_code("kept").text == "1"


def test_the_end_of_input_reaches_a_terminal_that_is_behind_in_reading(request, box):
    if "ctrl_c" in backends.VARIANTS[request.node.callspec.params["backend"]].cannot:
        pytest.skip("this old gVisor's terminals have no end of input either")
    process = box.commands.start("stty -echo; echo ready; until [ -e go ]; do sleep 0.05; done; wc -l", terminal=True)
    assert "ready" in process.read(TIMEOUT)
    process.write(("x" * 99 + "\n") * 2000)
    process.close_stdin()
    box.files.write("go", "")
    assert process.wait(TIMEOUT).stdout.split()[-1] == "2000"


def test_an_approver_that_refers_to_its_sandbox_does_not_keep_it_alive(backend):
    class Agent:
        def __init__(self):
            self.box = Sandbox(backend=backend, approver=self.approve, review="always")

        def approve(self, request):
            return self.box.status == "running"

    agent = Agent()
    gc.collect()
    assert agent.box.run_code("1").text == "1"
    sandbox_id, box = agent.box.sandbox_id, weakref.ref(agent.box)
    del agent
    assert eventually(lambda: gc.collect() is not None and box() is None)
    assert eventually(lambda: list(AuditLog().records(sandbox=sandbox_id, kinds=["closed"])))


def outcome_of(box):
    (action,) = AuditLog().records(sandbox=box.sandbox_id, kinds=["code", "command"])
    return eventually(lambda: list(AuditLog().records(id=action.id, kinds=["outcome"])))[0].body


@pytest.mark.parametrize("way", ["cancelled", "closed"])
async def test_work_that_is_cut_short_leaves_its_output_in_the_log(backend, way):
    async with AsyncSandbox(backend=backend, timeout=1000) as box:
        printed, warned = asyncio.Event(), asyncio.Event()
        code = f"display(6 * 7); {PRINTS_AND_WAITS}"
        call = asyncio.create_task(
            box.run_code(code, on_stdout=lambda _: printed.set(), on_stderr=lambda _: warned.set())
        )
        await printed.wait(), await warned.wait()
        call.cancel() if way == "cancelled" else await box.close()
        with contextlib.suppress(asyncio.CancelledError, SandboxClosed):
            await call
    body = outcome_of(box)
    assert [body[name] for name in ("outcome", "stdout", "stderr", "results")] == [way, "so far\n", "warned\n", "42"]


def test_a_background_command_whose_callback_is_stuck_has_its_outcome_once_the_sandbox_is_closed(make_box):
    called, released = threading.Event(), threading.Event()
    box = make_box(env={"TOKEN": "made-up-value"})
    box.commands.start("echo $TOKEN; sleep 1000", on_stdout=lambda _: called.set() or released.wait())
    try:
        assert called.wait(TIMEOUT)
        box.close()
        kinds = [record.kind for record in AuditLog().records(sandbox=box.sandbox_id)]
    finally:
        released.set()
    assert kinds[-2:] == ["outcome", "closed"]
    assert (outcome_of(box)["outcome"], outcome_of(box)["stdout"]) == ("closed", "[masked]\n")


@pytest.mark.needs("memory_recovery")
def test_a_kill_by_the_caller_is_not_blamed_on_an_earlier_lack_of_memory(make_box):
    box = make_box(memory="200m")
    process = box.commands.start("sleep 1000")
    assert box.run_script("kept = [b'x' * (10 << 20) for _ in range(60)]").outcome == "memory"
    assert process.kill().outcome == "crashed"
