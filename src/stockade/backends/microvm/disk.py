"""Turns an image's root filesystem into a disk, with no need of root."""

import functools
import inspect
import os
from pathlib import Path

from stockade import runtime
from stockade.backends.microvm import cache, tools
from stockade.backends.microvm.init import connect
from stockade.guest import bundle

INIT = "/.stockade-init"

_CURE = "Install e2fsprogs 1.43 or later, and check that the cache's disk has room."
_BLOCK = 4096
_MOUNT_POINTS = ("/dev", "/proc", "/tmp", "/workspace", "/home", "/home/user")


async def from_rootfs(rootfs: Path) -> Path:
    def build(folder: Path) -> None:
        entries, blocks = _measure(rootfs)
        size = f"{(blocks + blocks // 10 + entries // 8 + 8192) * _BLOCK >> 10}k"
        layout = "-t", "ext4", "-b", str(_BLOCK), "-N", str(entries + 1024), "-m", "0", "-O", "^has_journal"
        tools.run("mke2fs", "-q", *layout, "-d", f"{rootfs}/", "disk", size, folder=folder, cure=_CURE)
        _add_our_files(folder, rootfs)

    key = rootfs.name, _our_files(), _MOUNT_POINTS
    return await cache.entry("disk", key, lambda folder: runtime.in_thread(lambda: build(folder))) / "disk"


@functools.cache
def _our_files() -> dict[str, str]:
    """A container engine would supply those in /etc."""
    return {
        INIT: f"#!/usr/bin/env python\n{inspect.getsource(connect)}\nconnect()\n{bundle.REMOTE_BOOTSTRAP}",
        "/etc/hosts": "127.0.0.1 localhost stockade\n::1 localhost\n",
        "/etc/hostname": "stockade\n",
        "/etc/resolv.conf": "",
    }


def _measure(rootfs: Path) -> tuple[int, int]:
    sizes = [
        os.lstat(os.path.join(parent, name)).st_size
        for parent, folders, files in os.walk(rootfs)
        for name in (*folders, *files)
    ]
    return len(sizes), sum(size // _BLOCK + 1 for size in sizes)


def _add_our_files(folder: Path, rootfs: Path) -> None:
    commands = [f"mkdir {path}" for path in _MOUNT_POINTS if not os.path.lexists(f"{rootfs}{path}")]
    sources = []
    for index, (path, text) in enumerate(_our_files().items()):
        sources.append(source := folder / f"file-{index}")
        source.write_text(text)
        source.chmod(0o755 if path == INIT else 0o644)
        parent, name = os.path.split(path)
        commands += [f"cd {parent}", f"rm {name}", f"write {source.name} {name}"]
    tools.run("debugfs", "-w", "-f", "-", "disk", folder=folder, given="\n".join(commands).encode(), cure=_CURE)
    for source in sources:
        source.unlink()
