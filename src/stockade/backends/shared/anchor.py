"""Starts an anchor, and talks to it and its mount helper. The native and gVisor backends do both alike."""

import asyncio
import contextlib
import os
import socket
import subprocess
import sys
from collections.abc import Callable, Sequence

from stockade.backends.shared import interpreter
from stockade.errors import BackendUnavailable, PolicyError, StockadeError
from stockade.jail.orders import Fetch, Fetched, Progress, Refused
from stockade.linux import apparmor, descriptors
from stockade.linux.descriptors import in_memory
from stockade.protocol import bundle, wire
from stockade.protocol.messages import NotLoaded

# systemd-run needs these to find its bus, and drops them before our interpreter starts.
_FOR_THE_LAUNCHER = ("XDG_RUNTIME_DIR", "DBUS_SESSION_BUS_ADDRESS")
TEARDOWN_TIMEOUT = 10
_ANSWERS = wire.Reader[Fetched | Refused](Fetched | Refused)
_PROGRESS = wire.Reader[Progress](Progress)


def start(
    launcher: Sequence[str], code: bytes, module: str, given: Sequence[int], log: int, python: Sequence[str] = ()
) -> subprocess.Popen[bytes]:
    """Runs main() of `module` in the bundle `code`. Its arguments are the descriptors in `given`, then our pid.

    Call it on a thread that lasts: the kernel kills the anchor when the thread that started it ends.
    """
    carried = in_memory(code)
    arguments = map(str, (carried, module, *given, os.getpid()))
    env = {name: os.environ[name] for name in _FOR_THE_LAUNCHER if launcher and name in os.environ}
    # Only the landlock backend names its own Python, and it makes no namespace.
    python = python or (*apparmor.launcher(), sys.executable, "-I", "-S", "-Xutf8")
    try:
        return subprocess.Popen(
            [*launcher, *python, "-c", bundle.BOOTSTRAP, *arguments],
            env=env | interpreter.environment(),
            cwd="/",
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=log,
            pass_fds=(carried, *given),
            start_new_session=True,
        )
    finally:
        os.close(carried)


async def hear(control: socket.socket) -> Progress:
    """Preloaded code can write the last of these messages, so its text is all that we take from it."""
    payload, given = await receive(control)
    descriptors.close_all(given)
    with contextlib.suppress(wire.WireError):
        return _PROGRESS.decode(payload)
    return NotLoaded("it ended at once")


def not_loaded(message: NotLoaded, log: int, as_root: bool) -> StockadeError:
    if message.blames_preload:
        return PolicyError(f"preload: {message.problem}")
    said = os.pread(log, 2000, max(0, os.fstat(log).st_size - 2000)).decode(errors="replace")
    cure = _cure(f"{message.problem} {said}", as_root)
    return BackendUnavailable(f"The sandbox's Python did not start: {message.problem}. {cure}\n{said}".rstrip())


def _cure(said: str, as_root: bool) -> str:
    if "shared object file" in said:
        cure = "Put the absolute path of that library's folder in LD_LIBRARY_PATH."
    else:
        cure = f"It needs IPython in the site-packages of {sys.executable}."
    return f"{cure} Under root, all users must be able to read those files (`chmod -R a+rX`)." if as_root else cure


def has_hung_up(line: socket.socket) -> bool:
    try:
        return line.recv(1, socket.MSG_PEEK) == b""
    except BlockingIOError:
        return False
    except OSError:
        return True


async def fetch(
    helper: socket.socket,
    path: str,
    writable: bool,
    guest_id: int | None,
    turn: contextlib.AbstractAsyncContextManager[None] | None = None,
    layers: str | None = None,
) -> wire.Descriptor:
    """A detached copy of a host folder or file. Its owner's files become those of `guest_id`.

    `turn` is the lock on a mount helper that several sandboxes share.
    """
    # The answer has a socket of its own, so that a cancelled request cannot leave it for the next one.
    ours, theirs = descriptors.message_pair()
    with ours:
        with theirs:
            async with turn or contextlib.nullcontext():
                await send_message(helper, Fetch(wire.Descriptor(theirs.fileno()), path, writable, guest_id, layers))
        await readable(ours.fileno())
        answer = descriptors.receive_message(ours, _ANSWERS)
    if not isinstance(answer, Fetched):
        raise BackendUnavailable(f"Cannot mount {path}: {answer.problem if answer else 'the mount helper died'}.")
    return answer.tree


async def readable(descriptor: int) -> None:
    """asyncio's streams cannot wait on a pidfd, or on a socket that carries descriptors."""
    loop = asyncio.get_running_loop()
    await _ready(descriptor, loop.add_reader, loop.remove_reader)


async def wait_for_exit(pidfd: int) -> bool:
    """False if the process still runs after TEARDOWN_TIMEOUT."""
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(TEARDOWN_TIMEOUT):
            await readable(pidfd)
            return True
    return False


async def receive(through: socket.socket, limit: int = 65536) -> tuple[bytes, list[int]]:
    await readable(through.fileno())
    return descriptors.receive(through, limit)


async def send(through: socket.socket, payload: bytes, given: Sequence[int] = ()) -> None:
    """Only one task may wait on a socket at a time."""
    loop = asyncio.get_running_loop()
    while True:
        try:
            return descriptors.send(through, payload, given)
        except BlockingIOError:
            await _ready(through.fileno(), loop.add_writer, loop.remove_writer)


async def send_message(through: socket.socket, message: wire.Message) -> None:
    carried: list[int] = []
    await send(through, wire.encode(message, carried), carried)


async def _ready(descriptor: int, add: Callable[..., None], remove: Callable[[int], bool]) -> None:
    event = asyncio.Event()
    add(descriptor, event.set)
    try:
        await event.wait()
    finally:
        remove(descriptor)
