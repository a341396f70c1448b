"""Starts the guest inside an image's Python. Its code always comes from this package, never from the image.

    host                                  first process
    the code, and a backend's order  ->
                                     <-   a report on the walls that the engine built
    the Standalone order, or REFUSAL ->
                                     <-   Loaded or NotLoaded, from the fork server
    one byte, to release the guest   ->

A backend that builds the walls itself needs no report, and sends its Standalone order with the code.
"""

import asyncio
import contextlib
import functools
import importlib.util
import marshal
import socket
import zlib
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import TypeVar

from stockade.backends.base import Spec
from stockade.backends.shared.arguments import one_line
from stockade.backends.shared.layout import HOME_PATH, base_environment
from stockade.errors import BackendUnavailable, PolicyError
from stockade.jail.orders import Standalone
from stockade.linux.filters import for_containers
from stockade.linux.seccomp import MACHINES
from stockade.protocol import bundle, wire
from stockade.protocol.messages import Loaded, NotLoaded, Settings

R = TypeVar("R")

# What a backend runs as process 1, as uid 1000, with the channel on stdin and stdout.
# Without `site`, so that no .pth file runs before the guest has confined itself.
COMMAND = ("python", "-S", "-s", "-Xutf8", "-c", bundle.REMOTE_BOOTSTRAP)
# Where a container sees its own count of memory kills.
KILL_COUNTERS = ("/sys/fs/cgroup/memory.events", "/sys/fs/cgroup/memory/memory.oom_control")
REFUSAL = wire.COUNT.pack(0)  # an empty order

NEEDS_PYTHON = (
    "The image needs Python 3.11 or later and IPython; `stockade image build --from IMAGE` adds what is missing."
)
_FOR_THE_REPORT = "stockade.backends.shared.first_process"
_LONGEST_VERDICT = 16384
_REPORT_TIMEOUT = 120
_LONGEST_REPORT = 1 << 20
_VERDICTS = wire.Reader[Loaded | NotLoaded](Loaded | NotLoaded)


def standalone_order(
    spec: Spec, *, rlimits: Mapping[str, int] = {}, filters: Sequence[bytes] = (), kill_counters: Sequence[str] = ()
) -> Standalone:
    env = {**base_environment(spec.cpus), "PATH": HOME_PATH}
    return Standalone(
        Settings(env, spec.cpus, [mount.guest for mount in spec.mounts if not mount.writable], kill_counters),
        {name: value for name, value in base_environment(1).items() if env[name] != value},
        spec.preload,
        {"RLIMIT_FSIZE": spec.max_file_size, "RLIMIT_CORE": 1, "RLIMIT_NOFILE": 8192, **rlimits},
        filters,
    )


def container_order(
    spec: Spec, title: str, machine: str, rlimits: Mapping[str, int], is_gvisor: bool = False, has_ip: bool = True
) -> Standalone:
    """With the seccomp filter for the `machine` that a report named. `title` names the engine in a refusal."""

    if machine not in MACHINES:
        raise BackendUnavailable(f"{title} must run on {' or '.join(MACHINES)}.")
    program = for_containers(is_gvisor, has_ip)[machine]
    return standalone_order(spec, rlimits=rlimits, filters=[program], kill_counters=KILL_COUNTERS)


def parcel(order: wire.Message, main: str, also: tuple[str, ...] = ()) -> bytes:
    """What COMMAND reads first: the code, with `also` added, and the order for the main() of `main`."""
    return bare_parcel(order, main, (*bundle.STANDALONE, *also))


def bare_parcel(order: wire.Message, main: str, modules: tuple[str, ...]) -> bytes:
    """The same with no code but `modules`."""
    sources, compiled = _code(modules)
    content = marshal.dumps((main, wire.to_plain(order), sources, importlib.util.MAGIC_NUMBER, compiled), 4)
    packed = zlib.compress(content, 1)
    return wire.COUNT.pack(len(packed)) + packed


async def shake_hands(
    stream: socket.socket,
    order: wire.Message,
    shape: type[R],
    judge: Callable[[R], Awaitable[Standalone]],
    no_report: Callable[[bytes], str],
    explain: Callable[[BackendUnavailable], BackendUnavailable] = lambda problem: problem,
    cure: str = NEEDS_PYTHON,
    also: tuple[str, ...] = (),
) -> None:
    """The whole handshake. `order` goes to the main() of the module that defines it, which may import `also`.

    `judge` raises if the report shows a wall missing, and otherwise gives the guest's own order.
    `no_report` words the failure from what came instead. `explain` may swap a failure for a cause that the engine gave.
    """
    from stockade.protocol.channel import parse  # needs msgspec, and a node agent imports this module

    main = type(order).__module__
    line = await exchange(stream, parcel(order, main, (main, _FOR_THE_REPORT, *also)))
    try:
        report = parse(line, shape)
    except wire.WireError:
        raise explain(BackendUnavailable(f"{no_report(line)}. {cure}")) from None
    answer = marshal.dumps(wire.to_plain(await judge(report)), 4)
    try:
        await load(stream, wire.COUNT.pack(len(answer)) + answer, cure=cure)
    except BackendUnavailable as problem:
        raise explain(problem) from None
    with contextlib.suppress(ConnectionError):  # the channel reports it
        await release(stream)


async def exchange(stream: socket.socket, message: bytes) -> bytes:
    """The answer is one line, or whatever came before the other side ended. It is empty if that took too long."""
    try:
        return await _ask(stream, message, _REPORT_TIMEOUT, _LONGEST_REPORT)
    except TimeoutError:
        return b""


async def load(stream: socket.socket, content: bytes, timeout: float = 120, cure: str = NEEDS_PYTHON) -> None:
    """Sends `content` over a non-blocking socket, and waits until the guest's fork server has loaded."""
    try:
        line = await _ask(stream, content, timeout, _LONGEST_VERDICT)
    except TimeoutError:
        raise BackendUnavailable(f"The sandbox's Python did not load in {timeout:g} s.") from None
    verdict: Loaded | NotLoaded = NotLoaded("it ended at once")
    with contextlib.suppress(wire.WireError):
        verdict = _VERDICTS.decode(line)
    if isinstance(verdict, NotLoaded) and verdict.blames_preload:
        raise PolicyError(f"preload: {one_line(verdict.problem)}")
    if isinstance(verdict, NotLoaded):
        raise BackendUnavailable(f"The sandbox's Python did not start: {one_line(verdict.problem)}. {cure}")


async def release(stream: socket.socket) -> None:
    """Lets a loaded guest fork its kernel and start speaking frames."""
    await asyncio.get_running_loop().sock_sendall(stream, b"!")


async def _ask(stream: socket.socket, message: bytes, timeout: float, longest: int) -> bytes:
    loop, line = asyncio.get_running_loop(), b""
    with contextlib.suppress(ConnectionError):
        async with asyncio.timeout(timeout):
            await loop.sock_sendall(stream, message)
            while b"\n" not in line and len(line) < longest and (more := await loop.sock_recv(stream, 16384)):
                line += more
    return line


@functools.cache
def _code(names: tuple[str, ...]) -> tuple[dict[str, str], bytes]:
    return bundle.sources(names), bundle.pack(names)
