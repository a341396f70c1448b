"""The VM's kernel: Debian's cloud kernel, or the caller's own."""

import re
import shutil
import struct
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from stockade import runtime
from stockade.backends.microvm import cache, initramfs, tools
from stockade.errors import BackendUnavailable

_PACKAGE = "linux-image-cloud-amd64"
_CURE = (
    "On Debian the kernel is fetched with apt, which must reach its sources. Elsewhere give the backend one of your "
    "own with `kernel=`; docs/microvm.md lists what it must have."
)
_DECOMPRESSORS = {b"\x02\x21\x4c\x18": "lz4", b"\xfd7zXZ": "xz", b"\x28\xb5\x2f\xfd": "zstd", b"\x1f\x8b": "gzip"}


class Kernel(NamedTuple):
    image: Path
    initrd: Path | None


async def obtain(image: str | None, initrd: str | None) -> Kernel:
    """The caller's files are copied, since the unprivileged monitor may have no right to read them."""
    if image is None:
        return await _cached((_PACKAGE, initramfs.MODULES, initramfs.SCRIPT), _fetch_debians)
    sources = {"kernel": image, **({"initrd": initrd} if initrd else {})}
    for name, path in sources.items():
        if not Path(path).is_file():
            raise BackendUnavailable(f"{name}={path!r} is not a file.")

    def copy(folder: Path) -> None:
        for name, path in sources.items():
            shutil.copyfile(path, folder / name)

    return await _cached([(name, cache.identity(path)) for name, path in sources.items()], copy)


async def as_elf(kernel: Kernel) -> Kernel:
    def unpack(folder: Path) -> None:
        (folder / "kernel").write_bytes(_elf_within(kernel.image.read_bytes()))

    return Kernel((await _cached(("elf", cache.identity(kernel.image)), unpack)).image, kernel.initrd)


async def _cached(key: object, build: Callable[[Path], None]) -> Kernel:
    folder = await cache.entry("kernel", key, lambda folder: runtime.in_thread(lambda: build(folder)))
    return Kernel(folder / "kernel", folder / "initrd" if (folder / "initrd").exists() else None)


def _fetch_debians(folder: Path) -> None:
    work = folder / "work"
    (work / "lists" / "partial").mkdir(parents=True)
    # Package lists of our own need no root, and the system's are often absent or stale.
    private = "-o", f"Dir::State::Lists={work}/lists", "-o", f"Dir::Cache={work}", "-o", "Acquire::Languages=none"
    tools.run("apt-get", *private, "update", cure=_CURE)
    dependencies = tools.run("apt-cache", *private, "depends", _PACKAGE, cure=_CURE).decode()
    package = re.search(r"Depends: (linux-image-\S+)", dependencies)
    if package is None:
        raise BackendUnavailable(f"apt knows no package {_PACKAGE}. {_CURE}")
    tools.run("apt-get", *private, "download", package[1], "busybox-static", folder=work, cure=_CURE)
    for archive in list(work.glob("*.deb")):
        tools.run("dpkg-deb", "-x", archive, work / archive.name.partition("_")[0], cure=_CURE)
    image = next(work.rglob("vmlinuz*"), None)
    busybox = next(work.rglob("bin/busybox"), None)
    if image is None or busybox is None:
        raise BackendUnavailable(f"{package[1]} or busybox-static has an unknown layout. {_CURE}")
    shutil.copyfile(image, folder / "kernel")
    (folder / "initrd").write_bytes(initramfs.build(busybox, work / package[1]))
    shutil.rmtree(work)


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
            return tools.run(program, "-dc", given=stream, cure=f"Install {program}. Or: {cure}")
    raise BackendUnavailable(f"The kernel is compressed in an unknown way. {cure}")
