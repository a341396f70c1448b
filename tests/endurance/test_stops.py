"""Processes that are stopped, under a caller that lives on."""

import contextlib
import os
import signal
import time

import pytest
from support.host import descendants, eventually, proc_text, running_client, status_of

pytestmark = pytest.mark.usefixtures("backend")


@contextlib.contextmanager
def stopped(pid):
    os.kill(pid, signal.SIGSTOP)
    try:
        assert eventually(lambda: status_of(pid)["State"][0] == "T")
        yield
    finally:
        os.kill(pid, signal.SIGCONT)


def test_a_caller_that_was_stopped_past_its_deadline_gets_its_result():
    code = """
        from stockade.sandbox import run
        run._BACKSTOP = 0
        with Sandbox(backend="native") as box:
            process = box.commands.start("sleep 0.2; echo done", timeout=3)
            print(flush=True)
            print(process.wait().stdout, box.run_code("1").text)
    """
    with running_client(code) as client:
        client.stdout.readline()
        with stopped(client.pid):
            time.sleep(4)
        assert client.communicate(timeout=60)[0] == "done\n 1\n"


@pytest.mark.parametrize("seconds", [3.5, 6], ids=["before the guest ends itself", "after"])
def test_a_stop_does_not_lengthen_the_lifetime(seconds):
    code = """
        box = Sandbox(backend="native")
        box.set_lifetime(3)
        print(flush=True)
        while box.status == "running":
            time.sleep(0.01)
        print(box.info().close_reason)
    """
    with running_client(code) as client:
        client.stdout.readline()
        with stopped(client.pid):
            time.sleep(seconds)
        assert client.communicate(timeout=60)[0] == "lifetime\n"


def eldest(client, module):
    """Forks share their parent's command line."""
    named = [pid for pid in descendants(client.pid) if f"jail.{module}" in proc_text(pid, "cmdline")]
    if module == "anchor":  # the zygote, which is first in its PID namespace and has the fork server below it
        named = [pid for pid in named if status_of(pid)["NSpid"][-1] == "1" and len(status_of(pid)["NSpid"]) == 2]
    return min(named, key=lambda pid: len(status_of(pid)["NSpid"]))


STARTS_TWICE = """
    from stockade.backends.native import jails
    from stockade.backends.shared import leases
    if sys.argv[1] == "for good":
        jails._SECONDS_BETWEEN_WAKES, leases._BUILD_TIMEOUTS = 1000, (5, 60)
    first = Sandbox(backend=NativeBackend(spares=0))
    first.run_code("kept = 1")
    print(flush=True), input()
    second = Sandbox(backend=NativeBackend(spares=0))
    print(second.run_script("print(2)").stdout.strip(), first.run_code("kept").text)
    if sys.argv[1] != "for good":
        print(first.run_script("print(3)").stdout.strip())
"""


@pytest.mark.parametrize("module", ["anchor", "shared_fork_server"])
@pytest.mark.parametrize(("how", "printed"), [("by a signal", "2 1\n3\n"), ("for good", "2 1\n")])
def test_a_stopped_jail_holds_up_neither_new_sandboxes_nor_open_ones(module, how, printed):
    with running_client(STARTS_TWICE, how) as client:
        client.stdout.readline()
        os.kill(eldest(client, module), signal.SIGSTOP)
        assert client.communicate("\n", timeout=100)[0] == printed


def test_exit_notices_wait_for_a_supervisor_that_is_behind():
    """More interpreters end than the socket has room to report, while the supervisor cannot read."""
    code = """
        import asyncio, signal
        async def main():
            async with AsyncSandbox(backend="native", processes=1000, memory="4g", timeout=100) as box:
                started = asyncio.Semaphore(0)
                script = "import os, time; print(flush=True); time.sleep(1000)"
                runs = (box.run_script(script, on_stdout=lambda _: started.release()) for _ in range(400))
                calls = list(map(asyncio.create_task, runs))
                for _ in calls:
                    await started.acquire()
                print(flush=True)
                print({run.exit_code for run in await asyncio.gather(*calls)}, box.status)
        asyncio.run(main())
    """
    with running_client(code) as client:
        client.stdout.readline()
        server = eldest(client, "shared_fork_server")
        scripts = descendants(server)
        depth = len(status_of(min(scripts))["NSpid"])
        supervisors = [pid for pid in descendants(client.pid) if status_of(pid)["NSpid"][depth - 1 :] == ["1"]]
        with contextlib.ExitStack() as stack:
            for pid in supervisors:
                stack.enter_context(stopped(pid))
            for pid in scripts:
                os.kill(pid, signal.SIGTERM)
            assert eventually(lambda: not descendants(server))
        assert client.communicate(timeout=60)[0] == "{143} running\n"
