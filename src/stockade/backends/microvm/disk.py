"""Turns an image's root filesystem into a disk, with no need of root."""

import functools
import inspect
import os
from pathlib import Path

from stockade import runtime
from stockade.backends.microvm import cache, tools
from stockade.backends.microvm.init import connect
from stockade.protocol import bundle

INIT = "/.stockade-init"

_CURE = "Install e2fsprogs 1.43 or later, and check that the cache's disk has room."
_BLOCK = 4096


async def from_rootfs(rootfs: Path) -> Path:
    """An image already has the mount points and the files of /etc, so it lacks only INIT."""

    def build(folder: Path) -> None:
        entries, blocks = _measure(rootfs)
        size = f"{(blocks + blocks // 10 + entries // 8 + 8192) * _BLOCK >> 10}k"
        layout = "-t", "ext4", "-b", str(_BLOCK), "-N", str(entries + 1024), "-m", "0", "-O", "^has_journal"
        tools.run("mke2fs", "-q", *layout, "-d", f"{rootfs}/", "disk", size, folder=folder, cure=_CURE)
        _add_init(folder)

    key = rootfs.name, _init()
    return await cache.entry("disk", key, lambda folder: runtime.in_thread(lambda: build(folder))) / "disk"


@functools.cache
def _init() -> str:
    return f"#!/usr/bin/env python\n{inspect.getsource(connect)}\nconnect()\n{bundle.REMOTE_BOOTSTRAP}"


def _measure(rootfs: Path) -> tuple[int, int]:
    sizes = [
        os.lstat(os.path.join(parent, name)).st_size
        for parent, folders, files in os.walk(rootfs)
        for name in (*folders, *files)
    ]
    return len(sizes), sum(size // _BLOCK + 1 for size in sizes)


def _add_init(folder: Path) -> None:
    (source := folder / INIT[1:]).write_text(_init())
    source.chmod(0o755)
    commands = f"rm {source.name}\nwrite {source.name} {source.name}"
    tools.run("debugfs", "-w", "-f", "-", "disk", folder=folder, given=commands.encode(), cure=_CURE)
    source.unlink()
