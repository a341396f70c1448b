"""A running VM, and the process of its monitor, whichever that is."""

import asyncio
import contextlib
import functools
import logging
import os
import signal
import socket
import subprocess
import time
from collections.abc import AsyncIterator, Sequence
from pathlib import Path

from stockade import open_files, runtime
from stockade.backends.base import Instance, Spec
from stockade.backends.microvm.boot import Plan, find_program
from stockade.backends.microvm.lines import BOOTED, Applied, GuestEnded, LateLimits, NotApplied, Renewal
from stockade.backends.shared import anchor, handshake, layout
from stockade.backends.shared.arguments import one_line
from stockade.errors import BackendUnavailable
from stockade.linux import host
from stockade.protocol import wire
from stockade.protocol.channel import parse

KVM = "/dev/kvm"
TIMEOUT = 300  # an emulated boot that preloads pandas, on a busy host
_LONGEST_ANSWER = 4096
_KEPT_OUTPUT = 16384
_QUOTED_OUTPUT = 1200
_MOST_OUTPUT = 1 << 20
# No id is mapped, so the monitor gains no capability and can make no further user namespace.
_APART = ("--user", "--pid", "--net", "--ipc", "--uts", "--kill-child", "--")


async def own_namespaces(are_required: bool) -> tuple[str, ...]:
    """What goes before a monitor's command to give it them. Nothing, with a warning, where the host refuses."""
    try:
        return await runtime.in_thread(_try_namespaces)
    except subprocess.CalledProcessError as error:
        problem = f"This host refuses the VM's monitor namespaces of its own ({one_line(error.stderr)})"
    if are_required:
        raise BackendUnavailable(f"{problem}. Allow unprivileged user namespaces, or turn `require_namespaces` off.")
    warn_once(f"{problem}, so it shares the host's network and processes.")
    return ()


@functools.cache
def _try_namespaces() -> tuple[str, ...]:
    words = (find_program("unshare", "Install util-linux."), *_APART)
    subprocess.run([*_launcher(), *words, "/bin/true"], cwd="/", env={}, capture_output=True, check=True)
    return words


@functools.cache
def warn_once(message: str) -> None:
    logging.getLogger("stockade").warning(message)


class Monitor:
    """Its process on the host: unprivileged, with an empty environment, and unable to outlive its owner.

    Make it on the runtime's thread: the kernel kills the process when the thread that started it ends.
    """

    def __init__(
        self,
        apart: Sequence[str],
        command: Sequence[str],
        given: Sequence[int] = (),
        folder: Path | None = None,
        keep_root: bool = False,
    ) -> None:
        self.is_apart = bool(apart)
        self._process = subprocess.Popen(
            [*_launcher(keep_root), *apart, *command],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            pass_fds=given,
            cwd=folder or "/",
            env={},
            start_new_session=True,
        )
        assert self._process.stdout
        self.pid = self._process.pid
        self._pipe = self._process.stdout
        self._output = b""
        self._received = 0
        try:
            from stockade.linux import syscalls_unsafe  # this module also loads on other systems

            self._pidfd = syscalls_unsafe.pidfd_open(self.pid)
        except OSError:
            with self._process:
                self._process.kill()
            raise
        open_files.make_room(self._pidfd)
        os.set_blocking(self._pipe.fileno(), False)
        asyncio.get_running_loop().add_reader(self._pipe, self._read)

    @property
    def has_ended(self) -> bool:
        return self._process.poll() is not None

    @contextlib.asynccontextmanager
    async def starting(self, timeout: float = TIMEOUT) -> AsyncIterator[None]:
        """Gives the steps inside a deadline, and kills the process if they fail."""
        try:
            async with asyncio.timeout(timeout):
                yield
        except BaseException as error:
            await self.kill()
            if isinstance(error, TimeoutError):
                problem = f"The VM did not start in {timeout:g} s."
            elif isinstance(error, OSError):
                problem = f"The VM's monitor failed: {error}."
            elif isinstance(error, BackendUnavailable):
                problem = str(error)
            else:
                raise
            raise BackendUnavailable(f"{problem} Its last output: {self._last_output() or 'none'}") from error

    def _last_output(self) -> str:
        """From the monitor and the VM's console, without the dump that the kernel adds when its init has ended."""
        output = self._output.partition(b"unshare: sigprocmask")[0]  # its complaint that we killed its child
        before, panic, after = output.partition(b"Kernel panic")
        return one_line((before + panic + after.partition(b"\n")[0])[-_QUOTED_OUTPUT:])

    async def kill(self) -> None:
        if self._pipe.closed:
            return
        if not self._kill_child():
            self._process.kill()
        try:
            await anchor.wait_for_exit(self._pidfd)
        finally:
            self._process.poll()
            self._read()
            asyncio.get_running_loop().remove_reader(self._pipe)
            self._pipe.close()
            os.close(self._pidfd)

    def _kill_child(self) -> bool:
        """`unshare` then reaps it and ends, so that its end means that the VM is gone."""
        with contextlib.suppress(OSError, ValueError):
            if self.is_apart and not self.has_ended:
                os.kill(int(Path(f"/proc/{self.pid}/task/{self.pid}/children").read_text()), signal.SIGKILL)
                self._process.send_signal(signal.SIGCONT)
                return True
        return False

    def _read(self) -> None:
        with contextlib.suppress(BlockingIOError):
            data = os.read(self._pipe.fileno(), 65536)
            self._output = (self._output + data)[-_KEPT_OUTPUT:]
            self._received += len(data)
            # A VM that floods its console stalls itself, and not our loop.
            if not data or self._received > _MOST_OUTPUT:
                asyncio.get_running_loop().remove_reader(self._pipe)


class Machine(Instance):
    """Its life: `load`, unless a snapshot has been through it; then `release` and `destroy`."""

    def __init__(
        self, backend: str, monitor: Monitor, channel: socket.socket, control: socket.socket, emulated: bool = False
    ) -> None:
        self.backend = backend
        self._vcpus = "emulated vCPUs" if emulated else "vCPUs"
        self.stream = channel
        self.host_pid = monitor.pid
        self._monitor = monitor
        self._control = control
        self._ended_by_memory = False

    async def await_boot(self) -> None:
        for line in (self.stream, self._control):
            if await asyncio.get_running_loop().sock_recv(line, 1) != BOOTED:
                raise BackendUnavailable("The VM ended as it booted. Check the kernel, and that the image has Python.")

    async def load(self, plan: Plan) -> None:
        await self.await_boot()
        await handshake.load(self.stream, plan.code, TIMEOUT)

    async def release(self, spec: Spec) -> None:
        await self._order(LateLimits(spec.cpus, spec.processes, spec.max_file_size, layout.scratch(spec)))
        # Only now is the VM known to be running, so that the time is not stale when it arrives.
        await self._order(Renewal(os.urandom(64).hex(), time.time_ns()))
        await handshake.release(self.stream)
        self.limits = {
            "memory": "VM size, guest kernel",
            "cpus": f"{self._vcpus}, guest kernel" if spec.cpus % 1 else self._vcpus,
            "processes": "guest kernel",
            "disk": "tmpfs",
            "max_file_size": "rlimit",
            "monitor": "namespaces of its own" if self._monitor.is_apart else "no namespaces",
        }

    def memory_kills(self) -> int:
        """While the supervisor lives it does the counting. Init speaks only once the supervisor has died."""
        with contextlib.suppress(OSError, wire.WireError):
            self._ended_by_memory |= parse(self._control.recv(_LONGEST_ANSWER), GuestEnded).by_memory
        return int(self._ended_by_memory)

    async def destroy(self) -> None:
        try:
            await self._monitor.kill()
        finally:
            self._control.close()

    @contextlib.asynccontextmanager
    async def starting(self, timeout: float = TIMEOUT) -> AsyncIterator[None]:
        """As the monitor's, and it closes the lines too."""
        try:
            async with self._monitor.starting(timeout):
                yield
        except BaseException:
            self.stream.close()
            self._control.close()
            raise

    async def _order(self, order: LateLimits | Renewal) -> None:
        await asyncio.get_running_loop().sock_sendall(self._control, wire.encode(order) + b"\n")
        answer: Applied | NotApplied = NotApplied("it ended")
        with contextlib.suppress(wire.WireError):
            answer = parse(await read_line(self._control), Applied | NotApplied)
        if isinstance(answer, NotApplied):
            raise BackendUnavailable(f"The VM could not apply the policy: {one_line(answer.problem)}.")


async def read_line(line: socket.socket) -> bytes:
    """Takes nothing beyond the newline, which is missing if the other side ended or went on for too long."""
    text = b""
    while not text.endswith(b"\n") and len(text) < _LONGEST_ANSWER:
        if not (more := await asyncio.get_running_loop().sock_recv(line, 1)):
            break
        text += more
    return text


def _launcher(keep_root: bool = False) -> list[str]:
    setpriv = find_program("setpriv", "Install util-linux 2.33 or later.")
    # A change of user clears the death signal, so one program must do both, in that order.
    return [setpriv, *([] if keep_root else _leaving_root()), "--no-new-privs", "--pdeathsig", "KILL", "--"]


def _leaving_root() -> list[str]:
    user = host.guest_id()
    if user is None:
        return []
    kvm_group = os.stat(KVM).st_gid if os.path.exists(KVM) else 0
    groups = f"--groups={kvm_group}" if kvm_group else "--clear-groups"
    return [f"--reuid={user}", f"--regid={user}", groups, "--inh-caps=-all"]
