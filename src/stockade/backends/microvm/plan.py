"""What is fixed once a VM has booted. The rest of a spec is applied later, so that many policies share a snapshot."""

import dataclasses
import functools
import hashlib
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from stockade import runtime
from stockade.backends import images
from stockade.backends.base import Spec
from stockade.backends.images.definition import PATH
from stockade.backends.microvm import cache, disk, kernels
from stockade.backends.shared import handshake
from stockade.errors import BackendUnavailable, CannotIsolate
from stockade.linux import seccomp
from stockade.protocol import bundle
from stockade.protocol.wire import GUEST_ID

_INIT = "stockade.backends.microvm.init"
_NO_FILE_LIMIT = 1 << 62
_MOST_PIDS = 1 << 22
_COMMAND_LINE = (
    f"console=ttyS0 loglevel=2 panic=-1 root=/dev/vda ro rootfstype=ext4 devtmpfs.mount=1 init={disk.INIT} "
    "random.trust_cpu=on transparent_hugepage=madvise cryptomgr.notests "
    f"PATH={PATH} HOME=/home/user LANG=C.UTF-8 PYTHONUTF8=1"
)


@dataclass(frozen=True)
class Plan:
    kernel: kernels.Kernel
    disk: Path
    memory_mib: int
    vcpus: int
    settings: dict[str, Any]
    parcel: bytes
    code_digest: str

    @classmethod
    async def for_spec(cls, spec: Spec, kernel: kernels.Kernel) -> "Plan":
        root = await disk.from_rootfs(await runtime.in_thread(lambda: images.rootfs(spec.image, spec.packages)))

        def assemble() -> Plan:
            vcpus = math.ceil(spec.cpus)
            order = handshake.standalone_order(
                dataclasses.replace(spec, cpus=vcpus, max_file_size=_NO_FILE_LIMIT),
                rlimits={"RLIMIT_NPROC": _MOST_PIDS},  # the cgroup holds `processes`
                filters=_filters(),
                kill_counters=["/proc/vmstat"],
            )
            settings = {"order": order, "memory": spec.memory, "user": GUEST_ID}
            parcel = handshake.parcel(settings, main=f"{_INIT}.main", also=(_INIT,))
            return cls(kernel, root, memory_mib(spec.memory), vcpus, settings, parcel, _code_digest())

        return await runtime.in_thread(assemble)

    def command_line(self, lines: str, extra: str) -> str:
        return f"{_COMMAND_LINE} STOCKADE_LINES={lines} {extra}"

    def identity(self) -> object:
        # A disk that is built again has another layout, which a snapshot's page cache would contradict.
        files = [cache.identity(path) for path in (*self.kernel, self.disk) if path]
        return files, self.memory_mib, self.vcpus, self.settings, self.code_digest


def memory_mib(memory: int) -> int:
    """The VM's kernel and init take 96 MiB, and the kernel's tables grow with the memory that they describe."""
    return 96 + math.ceil((memory + memory // 32) / (1 << 20))


def _filters() -> list[bytes]:
    try:
        compiled = seccomp.filters()
    except CannotIsolate as error:
        raise BackendUnavailable("A microVM needs libseccomp on the host: `apt install libseccomp2`.") from error
    return [compiled[name] for name in ("allowlist", "refusals", "sandbox")]


@functools.cache
def _code_digest() -> str:
    return hashlib.sha256(repr(bundle.sources((*bundle.STANDALONE, _INIT))).encode()).hexdigest()
