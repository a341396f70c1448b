"""One sandbox inside a hosted one."""

import contextlib
import shlex
from typing import TYPE_CHECKING, Annotated, Any

import e2b
import msgspec

from stockade.backends.base import Instance, Spec
from stockade.backends.e2b import rental
from stockade.backends.e2b.rental import Rental
from stockade.backends.e2b.tunnel import GREETING, Tunnel
from stockade.backends.shared import filters, handshake
from stockade.backends.shared.arguments import one_line
from stockade.backends.shared.filters import numbers
from stockade.errors import BackendUnavailable, CloseReason, SandboxClosed, StockadeError
from stockade.policy import Policy
from stockade.policy.values import format_size
from stockade.protocol import wire

if TYPE_CHECKING:
    from stockade.backends.e2b.backend import E2BBackend

_INSIDE = "stockade.backends.e2b.inside"
_DIED_FOR_MEMORY = 99  # the courier's exit code
_COMMAND = f"exec python3 {shlex.join(handshake.COMMAND[1:])}"
# Where the service is Stockade's own, the outer sandbox's relay has this port on 127.0.0.1.
_PROXY_ADDRESS = "127.0.0.2"
_AIMED_CALLS = ("kill", "tkill", "tgkill", "rt_sigqueueinfo", "rt_tgsigqueueinfo", "prlimit64")
# The last is for the whole kernel, which a microVM has to itself.
_KILL_COUNTERS = (*handshake.KILL_COUNTERS, "/proc/vmstat")
_NEEDS_PYTHON = "The template needs `python3`, 3.11 or later, with IPython. Name another as `image`."


class _Report(msgspec.Struct):
    machine: str
    disk: Annotated[int, msgspec.Meta(ge=0, le=1 << 62)] | None  # None without a /workspace to write to


async def start(backend: "E2BBackend", spec: Spec) -> Instance:
    try:
        instance = HostedInstance(spec)
        try:
            await instance.build(backend)
        except BaseException:
            instance.stream.close()
            await instance.destroy()
            raise
    except StockadeError:
        raise
    except Exception as error:
        raise rental.unavailable(error, backend) from error
    return instance


class HostedInstance(Instance):
    backend = "e2b"
    rental: Rental

    def __init__(self, spec: Spec) -> None:
        self._spec = spec
        self._tunnel = Tunnel(self._note_end)
        self.stream = self._tunnel.stream

    async def build(self, backend: "E2BBackend") -> None:
        self.rental = await Rental.take(backend, self._spec)
        held = await self.rental.check(self._spec)
        with contextlib.suppress(e2b.SandboxException):  # the report tells whether there is one
            await self.rental.sandbox.files.make_dir("/workspace", user="user")
        await self._tunnel.open(self.rental.sandbox, _COMMAND)
        report = await self._ask_for_report()
        if report.machine not in filters.AUDIT_ARCHITECTURES:
            raise BackendUnavailable(f"The hosted sandbox must run on {' or '.join(filters.AUDIT_ARCHITECTURES)}.")
        self.limits = {**held, "processes": "rlimit", "disk": self._holder_of(report.disk), "max_file_size": "rlimit"}
        await handshake.load(self.stream, b"+", cure=_NEEDS_PYTHON)
        with contextlib.suppress(ConnectionError):  # the channel reports it
            await handshake.release(self.stream)

    async def destroy(self) -> None:
        try:
            await self._tunnel.close()
        finally:
            if hasattr(self, "rental"):
                await self.rental.end()

    async def _ask_for_report(self) -> _Report:
        line = await handshake.exchange(self.stream, handshake.parcel(self._settings(), _INSIDE, (_INSIDE,)))
        with contextlib.suppress(msgspec.DecodeError):
            return msgspec.json.decode(line, type=_Report)
        said = one_line(self._tunnel.stderr) or (self.ending and self.ending.detail) or "it said nothing"
        raise BackendUnavailable(f"The hosted sandbox's Python did not start: {said}. {_NEEDS_PYTHON}")

    def _settings(self) -> dict[str, Any]:
        rlimits = {"RLIMIT_NPROC": self._spec.processes}
        order = handshake.standalone_order(self._spec, rlimits=rlimits, kill_counters=_KILL_COUNTERS)
        usual, ours = (f"http://{address}:{wire.PROXY_PORT}" for address in ("127.0.0.1", _PROXY_ADDRESS))
        programs = filters.programs()
        env = {name: ours if value == usual else value for name, value in order.settings.env.items()}
        return {
            "order": order._replace(settings=order.settings._replace(env=env, proxy_address=_PROXY_ADDRESS)),
            "greeting": GREETING,
            "died_for_memory": _DIED_FOR_MEMORY,
            "programs": programs,
            "aimed_calls": {machine: [numbers(machine)[name] for name in _AIMED_CALLS] for machine in programs},
        }

    def _holder_of(self, disk: int | None) -> str:
        """A request cannot size the disk. Under the usual `disk` that is reported; a tighter wish is refused."""
        spec = self._spec
        if disk is None:
            raise BackendUnavailable("The template has no /workspace that `user` can write to. Add one to it.")
        if disk > spec.disk and (spec.strict_limits or spec.disk < Policy().disk):
            raise BackendUnavailable(
                f"A hosted sandbox cannot give `disk` below its template's {format_size(disk)}. Raise `disk`, or use "
                "a smaller template."
            )
        return f"the service, at {format_size(disk)}"

    def _note_end(self, error: BaseException | None) -> None:
        if isinstance(error, e2b.CommandExitException):
            if error.exit_code == _DIED_FOR_MEMORY:
                self.ending = SandboxClosed(CloseReason.MEMORY)
        elif problem := self.rental.renewal_problem:
            self.ending = SandboxClosed(CloseReason.CRASHED, f"its lease could not be renewed ({problem})")
        elif error:
            self.ending = SandboxClosed(CloseReason.CRASHED, f"the service ended it ({rental.describe(error)[:300]})")
