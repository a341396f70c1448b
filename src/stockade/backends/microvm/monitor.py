"""The monitor's process on the host: unprivileged, with an empty environment, and unable to outlive its owner."""

import asyncio
import contextlib
import os
import subprocess
from collections.abc import Sequence
from pathlib import Path

from stockade.backends.microvm import tools
from stockade.backends.shared import anchor
from stockade.backends.shared.arguments import one_line
from stockade.linux import host

KVM = "/dev/kvm"
_KEPT_OUTPUT = 16384
_QUOTED_OUTPUT = 1200
_MOST_OUTPUT = 1 << 20
_TEARDOWN_TIMEOUT = 10


class Monitor:
    """Make it on the runtime's thread: the kernel kills the process when the thread that started it ends."""

    def __init__(
        self, command: Sequence[str], given: Sequence[int] = (), folder: Path | None = None, keep_root: bool = False
    ) -> None:
        setpriv = tools.find("setpriv", "Install util-linux 2.33 or later.")
        # A change of user clears the death signal, so one program must do both, in that order.
        launcher = [setpriv, *([] if keep_root else _leaving_root()), "--no-new-privs", "--pdeathsig", "KILL", "--"]
        self._process = subprocess.Popen(
            [*launcher, *command],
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

            self._handle = syscalls_unsafe.pidfd_open(self.pid)
        except OSError:
            with self._process:
                self._process.kill()
            raise
        host.make_room_for_descriptors(self._handle)
        os.set_blocking(self._pipe.fileno(), False)
        asyncio.get_running_loop().add_reader(self._pipe, self._read)

    @property
    def has_ended(self) -> bool:
        return self._process.poll() is not None

    def last_words(self) -> str:
        """From the monitor and the VM's console, without the dump that the kernel adds when its init has ended."""
        before, panic, after = self._output.partition(b"Kernel panic")
        return one_line((before + panic + after.partition(b"\n")[0])[-_QUOTED_OUTPUT:])

    async def kill(self) -> None:
        if self._pipe.closed:
            return
        self._process.kill()
        try:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_TEARDOWN_TIMEOUT):
                    await anchor.readable(self._handle)
        finally:
            self._process.poll()
            self._read()
            asyncio.get_running_loop().remove_reader(self._pipe)
            self._pipe.close()
            os.close(self._handle)

    def _read(self) -> None:
        with contextlib.suppress(BlockingIOError):
            data = os.read(self._pipe.fileno(), 65536)
            self._output = (self._output + data)[-_KEPT_OUTPUT:]
            self._received += len(data)
            # A VM that floods its console stalls itself, and not our loop.
            if not data or self._received > _MOST_OUTPUT:
                asyncio.get_running_loop().remove_reader(self._pipe)


def _leaving_root() -> list[str]:
    user = host.guest_id()
    if user is None:
        return []
    kvm_group = os.stat(KVM).st_gid if os.path.exists(KVM) else 0
    groups = f"--groups={kvm_group}" if kvm_group else "--clear-groups"
    return [f"--reuid={user}", f"--regid={user}", groups, "--inh-caps=-all"]
