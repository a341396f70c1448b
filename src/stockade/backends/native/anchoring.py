"""Starts an anchor, and asks its porter for mounts. The native and gVisor backends do both alike."""

import contextlib
import os
import socket
import subprocess
import sys
from collections.abc import Sequence

from stockade import wire
from stockade.backends.native import waiting
from stockade.errors import BackendUnavailable
from stockade.guest import bundle, descriptors
from stockade.guest.forking import in_memory

# systemd-run needs these to find its bus, and drops them before our interpreter starts.
_FOR_THE_LAUNCHER = ("XDG_RUNTIME_DIR", "DBUS_SESSION_BUS_ADDRESS")


def start(launcher: Sequence[str], code: bytes, module: str, given: Sequence[int], log: int) -> subprocess.Popen[bytes]:
    """Runs main() of `module` in the bundle `code`. Its arguments are the descriptors in `given`, then our pid.

    Call it on a thread that lasts: the kernel kills the anchor when the thread that started it ends.
    """
    carried = in_memory(code)
    arguments = map(str, (carried, module, *given, os.getpid()))
    try:
        return subprocess.Popen(
            [*launcher, sys.executable, "-I", "-S", "-Xutf8", "-c", bundle.BOOTSTRAP, *arguments],
            env={name: os.environ[name] for name in _FOR_THE_LAUNCHER if launcher and name in os.environ},
            cwd="/",
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=log,
            pass_fds=(carried, *given),
            start_new_session=True,
        )
    finally:
        os.close(carried)


async def fetch(
    porter: socket.socket,
    path: str,
    writable: bool,
    guest_id: int | None,
    turn: contextlib.AbstractAsyncContextManager[None] | None = None,
) -> int:
    """A detached copy of a host folder or file. Its owner's files become those of `guest_id`.

    `turn` is the lock on a porter that several sandboxes share.
    """
    request = {"host": path, "writable": writable, "guest_id": guest_id}
    # The answer has a socket of its own, so that a cancelled request cannot leave it for the next one.
    ours, theirs = descriptors.message_pair()
    with ours:
        with theirs:
            async with turn or contextlib.nullcontext():
                await waiting.send(porter, wire.dumps(request), [theirs.fileno()])
        payload, trees = await waiting.receive(ours)
    if not trees:
        problem = wire.loads(payload)["problem"] if payload else "the porter died"
        raise BackendUnavailable(f"Cannot mount {path}: {problem}.")
    return trees[0]
