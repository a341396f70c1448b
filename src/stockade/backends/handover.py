"""Starts the guest inside an image's Python. Its code always comes from this package, never from the image."""

import asyncio
import contextlib
import functools
import importlib.util
import marshal
import socket
import zlib
from collections.abc import Mapping, Sequence
from typing import Any

from stockade import wire
from stockade.backends.base import Spec
from stockade.backends.environment import base_environment
from stockade.backends.quoting import one_line
from stockade.errors import BackendUnavailable, PolicyError
from stockade.guest import bundle

# What a backend runs as process 1, as uid 1000, with the channel on stdin and stdout.
# Without `site`, so that no .pth file runs before the guest has confined itself.
COMMAND = ("python", "-S", "-s", "-Xutf8", "-c", bundle.REMOTE_BOOTSTRAP)
# Where a container sees its own count of memory kills.
KILL_COUNTERS = ("/sys/fs/cgroup/memory.events", "/sys/fs/cgroup/memory/memory.oom_control")

_MODULES = ("stockade.wire", "stockade.guest")
NEEDS_PYTHON = (
    "The image needs Python 3.11 or later and IPython; `stockade image build --from IMAGE` adds what is missing."
)
_LONGEST_VERDICT = 16384
_REPORT_PATIENCE = 120
_LONGEST_REPORT = 1 << 20


def settings_for(
    spec: Spec, *, rlimits: Mapping[str, int] = {}, filters: Sequence[bytes] = (), kill_counters: Sequence[str] = ()
) -> dict[str, Any]:
    """`rlimits` go by their names in `resource`, and `filters` are seccomp programs for the guest to load.

    `kill_counters` are files inside the sandbox; the first that exists has an `oom_kill` line.
    """
    env = {**base_environment(spec.cpus), "PATH": "/home/user/.local/bin"}
    return {
        "env": env,
        "template_env": {name: value for name, value in base_environment(1).items() if env[name] != value},
        "cpus": spec.cpus,
        "preload": spec.preload,
        "unchanging": [mount.guest for mount in spec.mounts if not mount.writable],
        "rlimits": {"RLIMIT_FSIZE": spec.max_file_size, "RLIMIT_CORE": 1, "RLIMIT_NOFILE": 8192, **rlimits},
        "filters": list(filters),
        "kill_counters": list(kill_counters),
    }


def parcel(settings: Mapping[str, Any], main: str = "stockade.guest.standalone", also: tuple[str, ...] = ()) -> bytes:
    """What COMMAND reads first: the code, with `also` added, and the settings for the main() of `main`."""
    return bare_parcel(settings, main, (*_MODULES, *also))


def bare_parcel(settings: Mapping[str, Any], main: str, modules: tuple[str, ...]) -> bytes:
    """The same with no code but `modules`."""
    sources, compiled = _code(modules)
    content = marshal.dumps((main, dict(settings), sources, importlib.util.MAGIC_NUMBER, compiled), 4)
    packed = zlib.compress(content, 1)
    return wire.COUNT.pack(len(packed)) + packed


async def exchange(stream: socket.socket, message: bytes) -> bytes:
    """The answer is one line, or whatever came before the other side ended. It is empty if that took too long."""
    try:
        return await _ask(stream, message, _REPORT_PATIENCE, _LONGEST_REPORT)
    except TimeoutError:
        return b""


async def load(stream: socket.socket, content: bytes, patience: float = 120, cure: str = NEEDS_PYTHON) -> None:
    """Sends the parcel over a non-blocking socket, and waits until the guest's template has loaded."""
    try:
        line = await _ask(stream, content, patience, _LONGEST_VERDICT)
    except TimeoutError:
        raise BackendUnavailable(f"The sandbox's Python did not load in {patience:g} s.") from None
    verdict: dict[str, Any] = {"problem": "it ended at once"}
    with contextlib.suppress(TypeError, ValueError):
        verdict = dict(wire.loads(line))
    if "preload" in verdict:
        raise PolicyError(f"preload: {one_line(verdict['preload'])}")
    if "ready" not in verdict:
        raise BackendUnavailable(f"The sandbox's Python did not start: {one_line(verdict.get('problem'))}. {cure}")


async def release(stream: socket.socket) -> None:
    """Lets a loaded guest fork its kernel and start speaking frames."""
    await asyncio.get_running_loop().sock_sendall(stream, b"!")


async def _ask(stream: socket.socket, message: bytes, patience: float, longest: int) -> bytes:
    loop, line = asyncio.get_running_loop(), b""
    with contextlib.suppress(ConnectionError):
        async with asyncio.timeout(patience):
            await loop.sock_sendall(stream, message)
            while b"\n" not in line and len(line) < longest and (more := await loop.sock_recv(stream, 16384)):
                line += more
    return line


@functools.cache
def _code(names: tuple[str, ...]) -> tuple[dict[str, str], bytes]:
    return bundle.sources(names), bundle.pack(names)
