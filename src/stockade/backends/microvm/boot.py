"""What a VM boots from: a kernel, its initramfs, a disk made of the image, and init's code. None of it needs root."""

import dataclasses
import functools
import hashlib
import inspect
import lzma
import math
import os
import re
import shutil
import stat
import struct
import subprocess
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from stockade import runtime
from stockade.backends import images
from stockade.backends.base import Spec
from stockade.backends.images.definition import PATH
from stockade.backends.microvm import cache, lines
from stockade.backends.shared import handshake
from stockade.backends.shared.arguments import one_line
from stockade.errors import BackendUnavailable
from stockade.linux import filters
from stockade.protocol import bundle

_INIT_SCRIPT = "/.stockade-init"
_INIT_MODULE = "stockade.backends.microvm.init"
_INIT_CODE = (_INIT_MODULE, lines.__name__, "stockade.jail.rootfs")
_NO_FILE_LIMIT = 1 << 62
_MOST_PIDS = 1 << 22
_COMMAND_LINE = (
    f"console=ttyS0 loglevel=2 panic=-1 root=/dev/vda ro rootfstype=ext4 devtmpfs.mount=1 init={_INIT_SCRIPT} "
    "random.trust_cpu=on transparent_hugepage=madvise cryptomgr.notests "
    f"PATH={PATH} HOME=/home/user LANG=C.UTF-8 PYTHONUTF8=1"
)

_BLOCK = 4096
_DISK_CURE = "Install e2fsprogs 1.43 or later, and check that the cache's disk has room."

_KERNEL_PACKAGE = "linux-image-cloud-amd64"
_KERNEL_CURE = (
    "On Debian the kernel is fetched with apt, which must reach its sources. Elsewhere give the backend one of your "
    "own with `kernel=`; docs/microvm.md lists what it must have."
)
_DECOMPRESSORS = {b"\x02\x21\x4c\x18": "lz4", b"\xfd7zXZ": "xz", b"\x28\xb5\x2f\xfd": "zstd", b"\x1f\x8b": "gzip"}

# In the order in which they load. One that a kernel has no file for is built into it.
_DRIVERS = {
    "always": ("virtio_ring", "virtio", "virtio_mmio", "virtio_blk"),
    "serial": ("virtio_console",),
    "vsock": ("vsock", "vmw_vsock_virtio_transport_common", "vmw_vsock_virtio_transport"),
}
_INITRAMFS_SCRIPT = f"""#!/busybox sh
set -e
for module in /always/* /"$STOCKADE_LINES"/*; do
    if [ -f "$module" ]; then /busybox insmod "$module"; fi
done
/busybox mount -t devtmpfs dev /dev
until [ -b /dev/vda ]; do /busybox usleep 5000; done
/busybox mount -t ext4 -o ro /dev/vda /root
/busybox mount -o move /dev /root/dev
exec /busybox switch_root /root {_INIT_SCRIPT}
"""


class KernelFiles(NamedTuple):
    image: Path
    initrd: Path | None


@dataclass(frozen=True)
class Plan:
    """What is fixed once a VM has booted. The rest of a spec is applied later, so many policies share a snapshot."""

    kernel: KernelFiles
    disk: Path
    memory_mib: int
    vcpus: int
    code: bytes
    contents: tuple[lines.InitOrder, str]  # of `code`, whose bytes differ from one process to the next

    @classmethod
    async def for_spec(cls, spec: Spec, kernel: KernelFiles) -> "Plan":
        root = await runtime.in_thread(lambda: images.rootfs(spec.image, spec.packages))
        disk = await _derived("disk", (root.name, _init_script()), functools.partial(_make_disk, root)) / "disk"

        def assemble() -> Plan:
            vcpus = math.ceil(spec.cpus)
            guest = handshake.standalone_order(
                dataclasses.replace(spec, cpus=vcpus, max_file_size=_NO_FILE_LIMIT),
                rlimits={"RLIMIT_NPROC": _MOST_PIDS},  # the cgroup holds `processes`
                filters=[filters.program(name) for name in ("allowlist", "refusals", "sandbox")],
                kill_counters=["/proc/vmstat"],
            )
            order = lines.InitOrder(guest, spec.memory)
            code = handshake.parcel(order, _INIT_MODULE, also=_INIT_CODE)
            # The VM's kernel and init take 96 MiB, and the kernel's tables grow with the memory that they describe.
            memory_mib = 96 + math.ceil((spec.memory + spec.memory // 32) / (1 << 20))
            return cls(kernel, disk, memory_mib, vcpus, code, (order, _code_digest()))

        return await runtime.in_thread(assemble)

    def command_line(self, kind_of_lines: str, extra: str) -> str:
        return f"{_COMMAND_LINE} STOCKADE_LINES={kind_of_lines} {extra}"

    def identity(self) -> object:
        # A disk that is built again has another layout, which a snapshot's page cache would contradict.
        files = [cache.identity(path) for path in (*self.kernel, self.disk) if path]
        return files, self.memory_mib, self.vcpus, self.contents


async def obtain_kernel(image: str | None, initrd: str | None) -> KernelFiles:
    """The caller's files are copied, since the unprivileged monitor may have no right to read them."""
    if image is None:
        return await _cached_kernel((_KERNEL_PACKAGE, _DRIVERS, _INITRAMFS_SCRIPT), _fetch_debians_kernel)
    sources = {"kernel": image, **({"initrd": initrd} if initrd else {})}
    for name, path in sources.items():
        if not Path(path).is_file():
            raise BackendUnavailable(f"{name}={path!r} is not a file.")

    def copy(folder: Path) -> None:
        for name, path in sources.items():
            shutil.copyfile(path, folder / name)

    return await _cached_kernel([(name, cache.identity(path)) for name, path in sources.items()], copy)


async def as_elf(kernel: KernelFiles) -> KernelFiles:
    def unpack(folder: Path) -> None:
        (folder / "kernel").write_bytes(_elf_within(kernel.image.read_bytes()))

    return KernelFiles((await _cached_kernel(("elf", cache.identity(kernel.image)), unpack)).image, kernel.initrd)


def find_program(name: str, cure: str) -> str:
    # A plain user's PATH often lacks the folders that hold mke2fs.
    path = shutil.which(name, path=f"{os.environ.get('PATH', os.defpath)}:/usr/sbin:/sbin")
    if path is None:
        raise BackendUnavailable(f"A microVM needs `{name}`, which was not found. {cure}")
    return os.path.abspath(path)


@functools.cache
def _code_digest() -> str:
    return hashlib.sha256(repr(bundle.sources((*bundle.STANDALONE, *_INIT_CODE))).encode()).hexdigest()


@functools.cache
def _init_script() -> str:
    """The only code of ours on the disk. It opens the lines to the host, on which everything else then comes."""
    arguments = {lines.CHANNEL_PORT: (0, 1), lines.CONTROL_PORT: (lines.CONTROL,)}, lines.VSOCK_BASE, lines.BOOTED
    return f"#!/usr/bin/env python\n{inspect.getsource(lines.connect)}\nconnect{arguments}\n{bundle.REMOTE_BOOTSTRAP}"


def _make_disk(root: Path, folder: Path) -> None:
    """An image already has the mount points and the files of /etc, so it lacks only init's script."""
    paths = (os.path.join(parent, name) for parent, folders, files in os.walk(root) for name in (*folders, *files))
    lengths = [os.lstat(path).st_size for path in paths]
    entries, blocks = len(lengths), sum(length // _BLOCK + 1 for length in lengths)
    size = f"{(blocks + blocks // 10 + entries // 8 + 8192) * _BLOCK >> 10}k"
    layout = "-t", "ext4", "-b", str(_BLOCK), "-N", str(entries + 1024), "-m", "0", "-O", "^has_journal"
    _run("mke2fs", "-q", *layout, "-d", f"{root}/", "disk", size, folder=folder, cure=_DISK_CURE)
    (source := folder / _INIT_SCRIPT[1:]).write_text(_init_script())
    source.chmod(0o755)
    commands = f"rm {source.name}\nwrite {source.name} {source.name}"
    _run("debugfs", "-w", "-f", "-", "disk", folder=folder, given=commands.encode(), cure=_DISK_CURE)
    source.unlink()


def _fetch_debians_kernel(folder: Path) -> None:
    work = folder / "work"
    (work / "lists" / "partial").mkdir(parents=True)
    # Package lists of our own need no root, and the system's are often absent or stale.
    private = "-o", f"Dir::State::Lists={work}/lists", "-o", f"Dir::Cache={work}", "-o", "Acquire::Languages=none"
    _run("apt-get", *private, "update", cure=_KERNEL_CURE)
    dependencies = _run("apt-cache", *private, "depends", _KERNEL_PACKAGE, cure=_KERNEL_CURE).decode()
    package = re.search(r"Depends: (linux-image-\S+)", dependencies)
    if package is None:
        raise BackendUnavailable(f"apt knows no package {_KERNEL_PACKAGE}. {_KERNEL_CURE}")
    _run("apt-get", *private, "download", package[1], "busybox-static", folder=work, cure=_KERNEL_CURE)
    for archive in list(work.glob("*.deb")):
        _run("dpkg-deb", "-x", archive, work / archive.name.partition("_")[0], cure=_KERNEL_CURE)
    image = next(work.rglob("vmlinuz*"), None)
    busybox = next(work.rglob("bin/busybox"), None)
    if image is None or busybox is None:
        raise BackendUnavailable(f"{package[1]} or busybox-static has an unknown layout. {_KERNEL_CURE}")
    shutil.copyfile(image, folder / "kernel")
    (folder / "initrd").write_bytes(_initramfs(busybox, work / package[1]))
    shutil.rmtree(work)


def _initramfs(busybox: Path, modules: Path) -> bytes:
    """Debian's virtio drivers are modules. This loads them and enters the root disk."""
    members = dict.fromkeys(("dev", "root", *_DRIVERS), (stat.S_IFDIR, b""))
    members["init"] = stat.S_IFREG, _INITRAMFS_SCRIPT.encode()
    members["busybox"] = stat.S_IFREG, busybox.read_bytes()
    files = {path.name.partition(".")[0]: path for path in modules.rglob("*.ko*")}
    for group, names in _DRIVERS.items():
        for position, name in enumerate(names):
            if path := files.get(name):
                code = lzma.decompress(path.read_bytes()) if path.suffix == ".xz" else path.read_bytes()
                members[f"{group}/{position}-{name}.ko"] = stat.S_IFREG, code
    members["TRAILER!!!"] = 0, b""
    return b"".join(_cpio_member(inode, name, *rest) for inode, (name, rest) in enumerate(members.items(), 1))


def _cpio_member(inode: int, name: str, kind: int, content: bytes) -> bytes:
    """One file in cpio's "newc" format."""
    fields = inode, kind | 0o755, 0, 0, 1, 0, len(content), 0, 0, 0, 0, len(name) + 1, 0
    header = b"070701" + b"".join(b"%08X" % each for each in fields) + name.encode() + b"\0"
    return b"".join(part + bytes(-len(part) % 4) for part in (header, content))


def _elf_within(image: bytes) -> bytes:
    if image.startswith(b"\x7fELF"):
        return image
    cure = "Give `kernel=` an uncompressed vmlinux."
    # The x86 boot protocol's header says where a bzImage keeps the compressed kernel.
    if image[0x202:0x206] != b"HdrS" or len(image) < 0x250:
        raise BackendUnavailable(f"The kernel is neither an ELF file nor a bzImage. {cure}")
    offset, length = struct.unpack_from("<II", image, 0x248)
    payload = image[(image[0x1F1] + 1) * 512 + offset :][:length]
    for magic, program in _DECOMPRESSORS.items():
        if payload.startswith(magic):
            # The last four bytes give the size, and only gzip counts them as its own.
            stream = payload if program == "gzip" else payload[:-4]
            return _run(program, "-dc", given=stream, cure=f"Install {program}. Or: {cure}")
    raise BackendUnavailable(f"The kernel is compressed in an unknown way. {cure}")


async def _cached_kernel(key: object, build: Callable[[Path], None]) -> KernelFiles:
    folder = await _derived("kernel", key, build)
    return KernelFiles(folder / "kernel", folder / "initrd" if (folder / "initrd").exists() else None)


async def _derived(kind: str, key: object, build: Callable[[Path], None]) -> Path:
    return await cache.entry(kind, key, lambda folder: runtime.in_thread(lambda: build(folder)))


def _run(*command: str | Path, cure: str, folder: Path | None = None, given: bytes = b"") -> bytes:
    """Blocks, and gives the program's output."""
    program = find_program(str(command[0]), cure)
    env = {**os.environ, "LC_ALL": "C"}
    done = subprocess.run([program, *command[1:]], cwd=folder, env=env, input=given, capture_output=True, check=False)
    if done.returncode:
        raise BackendUnavailable(f"`{command[0]}` failed: {one_line(done.stderr[-1000:])}. {cure}")
    return done.stdout
