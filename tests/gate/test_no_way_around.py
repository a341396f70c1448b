"""Every public method leaves a record, and does nothing when it cannot. A new method fails here until it is listed."""

import asyncio
import inspect
import signal

import pytest

from gate.logs import records_of, unwritable
from stockade import AsyncSandbox, AuditError, AuditLog, Sandbox
from stockade.gate.audit import store
from stockade.protocol.channel import Stream
from stockade.protocol.wire import CREDIT, OPEN, loads

TOUCH = "open('made', 'w').close()"

# The kind of record, and the arguments, in which a `~` stands for a folder on the host.
ACTIONS = {
    "box.run_code": ("code", TOUCH),
    "box.run_python": ("code", TOUCH),
    "box.run_script": ("code", TOUCH),
    "box.restart": ("control",),
    "box.stop_kernel": ("control", 1),
    "box.set_lifetime": ("control", 500),
    "commands.run": ("command", "touch made"),
    "commands.start": ("command", "touch made"),
    "files.write": ("file", "made", ""),
    "files.read": ("file", "old"),
    "files.read_text": ("file", "old"),
    "files.list": ("file",),
    "files.stat": ("file", "old"),
    "files.exists": ("file", "old"),
    "files.move": ("file", "old", "made"),
    "files.remove": ("file", "old"),
    "files.upload": ("file", "~/mine", "made"),
    "files.download": ("file", "old", "~/made"),
    "process.write": ("input", "text"),
    "process.send_signal": ("control", signal.SIGTERM),
}
LOCAL_STATE = {
    *("box.sandbox_id", "box.metadata", "box.policy", "box.status", "box.info", "box.files", "box.commands"),
    *("box.timeout", "box.logger", "box.mcpservers", "box.usage"),
    *("process.pid", "process.running", "process.read", "process.wait"),
}
TESTED_ELSEWHERE = {
    "box.snapshot",
    "box.fork",
    "box.rollback",
    "box.pause",
    "box.resume",
    "box.set_network",
    "box.changes",
    "box.expose",
}  # tests/project, tests/ports
ALWAYS_POSSIBLE = {"box.close", "box.cleanup", "box.remove", "process.kill", "process.resize", "process.close_stdin"}


@pytest.fixture(autouse=True)
def own_log(tmp_path, monkeypatch):
    """Unlike another STOCKADE_HOME, this leaves the backend's prepared sandboxes usable."""
    monkeypatch.setattr(store, "default_path", lambda: str(tmp_path / "log/audit.db"))


async def settled(value):
    return await value if inspect.isawaitable(value) else value


@pytest.fixture(params=[Sandbox, AsyncSandbox])
async def parts(request, backend):
    box = request.param(backend=backend)
    await settled(box.files.write("old", "text"))
    yield {
        "box": box,
        "files": box.files,
        "commands": box.commands,
        "process": await settled(box.commands.start("cat")),
    }
    await settled(box.close())


@pytest.fixture
def sent(monkeypatch):
    """Each frame that goes to a guest, but for credit and the question of where a path leads."""
    frames, send = [], Stream.send

    def watched(stream, kind, payload=b""):
        if kind != CREDIT and not (kind == OPEN and loads(payload)["op"] == "locate"):
            frames.append((stream._channel, payload))
        send(stream, kind, payload)

    monkeypatch.setattr(Stream, "send", watched)
    return lambda box: [payload for channel, payload in frames if channel is channel_of(box)]


def channel_of(box):
    return box._core._guest.channel


async def test_every_public_name_is_accounted_for(parts):
    public = {f"{owner}.{name}" for owner, part in parts.items() for name in dir(part) if not name.startswith("_")}
    assert public - {"box.start"} == {*ACTIONS, *LOCAL_STATE, *ALWAYS_POSSIBLE, *TESTED_ELSEWHERE}


@pytest.mark.parametrize("name", ACTIONS)
async def test_an_action_is_recorded_or_does_not_happen(parts, sent, tmp_path, name):
    (tmp_path / "mine").write_text("")
    box, (owner, method), (kind, *arguments) = parts["box"], name.split("."), ACTIONS[name]
    arguments = [each.replace("~", str(tmp_path)) if isinstance(each, str) else each for each in arguments]
    call = getattr(parts[owner], method)
    expiry, frames = box.info().expires_at, sent(box)
    with unwritable(AuditLog().path), pytest.raises(AuditError, match="did not run"):
        await settled(call(*arguments))
    assert (sent(box), box.info().expires_at) == (frames, expiry)
    assert [each.name for each in await settled(box.files.list())] == ["old"]
    assert not (tmp_path / "made").exists()

    frames, before = sent(box), len(records_of(box, kind))
    await settled(call(*arguments))
    assert len(sent(box)) > len(frames)
    assert len(records_of(box, kind)) == before + 1


async def test_stopping_needs_no_log(parts):
    box = parts["box"]
    terminal = await settled(box.commands.start("cat", terminal=True))
    with unwritable(AuditLog().path):
        await settled(terminal.resize(100, 30))
        assert (await settled(terminal.kill())).exit_code == 137
        await settled(parts["process"].close_stdin())
        assert (await settled(parts["process"].wait())).exit_code == 0
        await settled(box.close())
    assert box.status == "closed"


def test_no_sandbox_starts_without_a_record(make_echo_box):
    make_echo_box()
    started = []
    with unwritable(AuditLog().path), pytest.raises(AuditError):
        make_echo_box({"start": lambda guest, request: started.append(guest.end(request))})
    assert started == []


def test_an_async_sandbox_does_not_start_without_a_record(make_echo_box, backend):
    make_echo_box()
    box = AsyncSandbox(backend=backend)
    with unwritable(AuditLog().path), pytest.raises(AuditError):
        asyncio.run(box.start())
    assert box.status == "created"
