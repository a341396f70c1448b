"""A real node agent, as a child process. It cannot import the installed Stockade: its packages come with no path."""

import asyncio
import dataclasses
import os
import signal
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import backends
from support.host import alive, descendants, eventually, pids_running, unique_sleep

from stockade import BackendUnavailable, CloseReason, Mount, PolicyError, Sandbox, SandboxClosed, run_many, runtime
from stockade.backends.base import Backend
from stockade.backends.shared import handshake
from stockade.backends.shared.node_agent import caller
from stockade.backends.shared.node_agent.caller import COMMAND, NodeAgent
from stockade.backends.shared.node_agent.fleet import Allocation, Fleet
from stockade.backends.shared.node_agent.protocol import Multiplexer

# As on a node that has neither installed.
BARE = """
import sys
class Absent:
    def find_spec(self, name, path=None, target=None):
        if name.partition(".")[0] in ("stockade", "pyseccomp", "msgspec", "platformdirs", "uv"):
            raise ModuleNotFoundError(name)
sys.meta_path.insert(0, Absent())
"""
HOG = "import time; held = b'x' * (256 << 20); time.sleep(100)"


class Nodes:
    def __init__(self, shares=(1,), pipes=False, **options):
        self.shares, self.pipes, self.options = shares, pipes, options
        self.processes, self.agents, self.writers, self.takes = [], [], [], 0
        self.fleet = fleet = Fleet(self.take)

        @dataclasses.dataclass(frozen=True)
        class Far(Backend):
            name = "far"

            async def start(self, spec):
                return await fleet.start(spec)

        self.backend = Far(spares=0)

    async def take(self, spec):
        self.takes += 1
        return Allocation({await self.open(): share for share in self.shares}, lambda: asyncio.sleep(0))

    async def open(self):
        ours, theirs = socket.socketpair()
        command = [sys.executable, *COMMAND[1:-1], BARE + COMMAND[-1]]
        if self.pipes:
            command = ["/bin/sh", "-c", 'cat | "$@" | cat', "sh", *command]
        with theirs:
            self.processes.append(subprocess.Popen(command, stdin=theirs, stdout=theirs, env={}))
        reader, writer = await asyncio.open_connection(sock=ours)
        self.writers.append(writer)
        self.agents.append(await NodeAgent.over(reader, writer, backend="far", **self.options))
        return self.agents[-1]

    def box(self, **keys):
        return Sandbox(backend=self.backend, **keys)

    def __enter__(self):
        backends.require("native")
        return self

    def __exit__(self, *_):
        runtime.run_blocking(self.fleet.close())
        for process in self.processes:
            process.kill()
            process.wait()


@pytest.fixture(scope="module")
def nodes():
    with Nodes() as nodes:
        yield nodes


@pytest.fixture
def counting_silence(monkeypatch):
    """The caller sends heartbeats, but counts the unanswered ones only once this is set. A start may be slow."""
    counting, wait = threading.Event(), Multiplexer.wait_for_silence

    async def wait_once_counting(mux, seconds, each_beat):
        while not counting.is_set():
            each_beat()
            await asyncio.sleep(0.2)
        await wait(mux, seconds, each_beat)

    monkeypatch.setattr(Multiplexer, "wait_for_silence", wait_once_counting)
    return counting


def on_loop(function):
    runtime.current().loop.call_soon_threadsafe(function)


def plant(box):
    sleep = unique_sleep()
    box.commands.start(sleep)
    found = eventually(lambda: pids_running(sleep))
    assert found
    return found


def test_many_sandboxes_share_one_stream_and_nothing_else(nodes):
    def echo(number):
        content = os.urandom(3 << 20)
        with nodes.box() as box:
            box.files.write(f"{number}", content)
            return [each.name for each in box.files.list()] == [f"{number}"] and box.files.read(f"{number}") == content

    with ThreadPoolExecutor(6) as threads:
        assert all(threads.map(echo, range(12)))
    assert (nodes.takes, nodes.agents[0].load) == (1, 0)


def test_a_sandbox_that_is_not_read_holds_up_no_other(nodes):
    with nodes.box() as stuck, nodes.box() as other:
        transport = stuck._core._guest.channel._transport
        floods = [stuck.commands.start("read go; head -c 4M /dev/zero", binary=True) for _ in range(4)]
        on_loop(transport.pause_reading)
        for flood in floods:
            flood.write("\n")
        tunnel = stuck._core._guest.instance._tunnel
        assert eventually(lambda: tunnel._owed >= 1 << 19)
        assert other.commands.run("head -c 4M /dev/zero").stdout == "\0" * (4 << 20)
        assert tunnel._transport.get_write_buffer_size() < 2 << 20
        on_loop(transport.resume_reading)
        assert stuck.run_code("1").text == "1"


def test_a_memory_kill_and_a_bad_policy_are_reported_as_at_home(nodes):
    with nodes.box(memory="96m") as box:
        assert box.run_script(HOG, timeout=120).outcome == "memory"
        assert box.run_script("import os; os.kill(os.getpid(), 9)").outcome == "crashed"
    with pytest.raises(PolicyError, match="paths"):
        nodes.box(paths=[f"{number}{'x' * 200}" for number in range(400)])
    assert nodes.agents[0].load == 0


def test_a_node_without_our_files_refuses_mounts_and_packages(nodes, tmp_path):
    for keys in ({"mounts": [Mount(tmp_path, "in")]}, {"packages": ["six"]}):
        with pytest.raises(BackendUnavailable, match=f"cannot give `{next(iter(keys))}`"):
            nodes.box(**keys)


def test_a_mount_must_be_the_same_folder_on_the_node(tmp_path, monkeypatch):
    describe, folder = caller._describe, tmp_path / "in"
    folder.mkdir()

    async def describe_then_swap(*arguments):
        described = await describe(*arguments)
        folder.rename(tmp_path / "old")
        folder.mkdir()
        return described

    with Nodes(shares_files=True) as nodes:
        nodes.box(mounts=[Mount(folder, "in")]).close()
        monkeypatch.setattr(caller, "_describe", describe_then_swap)
        with pytest.raises(BackendUnavailable, match="the node does not see"):
            nodes.box(mounts=[Mount(folder, "in")])


def test_it_runs_from_source_over_pipes(monkeypatch):
    """As under another version of Python, which cannot use our compiled code."""
    monkeypatch.setattr(caller, "_code", caller._code.__wrapped__)
    handshake._code(("stockade.protocol.wire", "stockade.guest", *caller._MODULES))
    with Nodes(pipes=True) as nodes:
        code = caller._code

        def foreign(*arguments):
            with monkeypatch.context() as patch:
                patch.setattr("importlib.util.MAGIC_NUMBER", b"none")
                return code(*arguments)

        monkeypatch.setattr(caller, "_code", foreign)
        with nodes.box() as box:
            assert box.run_code("6 * 7").text == "42"
        on_loop(nodes.writers[0].close)


@pytest.mark.parametrize("how", ["dismissed", "cut off", "unheard"])
def test_it_ends_with_its_sandboxes_when_it_loses_its_owner(how, tmp_path, counting_silence):
    marker = tmp_path / "abandoned"
    with Nodes(silence=8 if how == "unheard" else 120, if_abandoned=("/bin/mkdir", str(marker))) as nodes:
        box = nodes.box()
        planted = plant(box)
        everything = descendants(nodes.processes[0].pid)
        assert planted <= everything
        if how == "dismissed":
            runtime.run_blocking(nodes.fleet.close())
        elif how == "cut off":
            on_loop(nodes.writers[0].transport.abort)
        else:
            nodes.writers[0].write = lambda data: None
        assert nodes.processes[0].wait(120) == 0
        assert eventually(lambda: not alive(everything))
        assert marker.exists() == (how != "dismissed")
        with pytest.raises(SandboxClosed):
            box.run_code("1")


def test_a_silent_node_closes_its_sandboxes(counting_silence):
    with Nodes(silence=8) as nodes:
        box = nodes.box()
        nodes.processes[0].send_signal(signal.SIGSTOP)
        counting_silence.set()
        with pytest.raises(SandboxClosed, match="silent for 8 s") as caught:
            box.run_code("1")
        assert caught.value.reason == "unresponsive"


def test_a_fleet_fills_nodes_by_their_share_and_is_replaced_before_those_left_are_crowded():
    async def evicted():
        return SandboxClosed(CloseReason.EVICTED, "for the test")

    with Nodes(shares=(1, 3), explain=evicted) as nodes:
        boxes = [nodes.box() for _ in range(4)]
        assert [agent.load for agent in nodes.agents] == [1, 3]
        nodes.processes[1].kill()
        assert eventually(lambda: [box.info().close_reason for box in boxes].count("evicted") == 3)
        nodes.shares = (1,)
        (survivor,) = (box for box in boxes if box.status == "running")
        survivor.close()
        survivor = nodes.box()
        assert nodes.takes == 1
        later = nodes.box()
        assert (nodes.takes, nodes.agents[0].load, survivor.run_code("1").text) == (2, 1, "1")
        survivor.close()
        assert nodes.processes[0].wait(120) == 0

        nodes.processes[2].kill()
        assert eventually(lambda: later.status == "closed")
        assert (nodes.box().run_code("1").text, nodes.takes) == ("1", 3)
    with pytest.raises(BackendUnavailable, match="given back"):
        nodes.box()


def test_a_fleet_with_no_quota_for_old_and_new_together_waits_for_the_old_to_finish():
    refused = []

    class Rationed(Nodes):
        async def take(self, spec):
            if any(agent.is_open for agent in self.agents):
                refused.append(spec)
                raise BackendUnavailable("quota")
            return await super().take(spec)

    with ThreadPoolExecutor(1) as threads, Rationed(shares=(1, 1)) as nodes:
        survivor = nodes.box()
        nodes.processes[1].kill()
        assert eventually(lambda: not nodes.agents[1].is_open)
        nodes.shares = (1,)
        later = threads.submit(nodes.box)
        assert eventually(lambda: refused)
        assert survivor.run_code("1").text == "1"
        survivor.close()
        assert later.result(60).run_code("1").text == "1"


def test_no_job_is_blamed_when_the_memory_of_a_whole_allocation_runs_out():
    async def out_of_memory():
        return SandboxClosed(CloseReason.MEMORY, "the job went over its memory")

    sleep = unique_sleep()

    def work():
        yield {"id": "bystander", "code": f"import subprocess; subprocess.run({sleep})", "timeout": 100}
        assert eventually(lambda: pids_running(sleep))
        nodes.processes[0].kill()

    with Nodes(shares=(2,), explain=out_of_memory) as nodes:
        (result,) = run_many(work(), backend=nodes.backend)
    assert result.outcome == "unavailable"
    assert "the job went over its memory" in result.error.value


async def test_a_fleet_does_not_ask_a_cluster_again_that_has_just_refused():
    asked = []

    async def refuse(spec):
        asked.append(spec)
        raise BackendUnavailable("no room")

    async def start_five():
        return await asyncio.gather(*(fleet.start("spec") for _ in range(5)), return_exceptions=True)

    fleet = Fleet(refuse)
    errors = await runtime.run_awaiting(start_five()) + await runtime.run_awaiting(start_five())
    assert ([str(error) for error in errors], asked) == (["no room"] * 10, ["spec"])
