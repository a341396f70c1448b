"""Small helpers for processes that fork and confine themselves."""

import os
import sys
import traceback
from collections.abc import Callable, Iterable

if sys.platform == "linux":  # this module also loads on other systems
    from stockade.guest import linux_unsafe


def fork(work: Callable[[], object], keep: Iterable[int]) -> int:
    """Runs `work` in a child that has only the descriptors in `keep`. The child never returns."""
    pid = os.fork()
    if pid:
        return pid
    try:
        close_others(keep)
        work()
        os._exit(0)
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)


def read_file(path: str, folder: int | None = None) -> bytes:
    """For the kernel's own small files, which come in one read."""
    descriptor = os.open(path, os.O_RDONLY, dir_fd=folder)
    try:
        return os.read(descriptor, 4096)
    finally:
        os.close(descriptor)


def write_file(path: str, content: bytes, folder: int | None = None) -> None:
    descriptor = os.open(path, os.O_WRONLY, dir_fd=folder)
    try:
        os.write(descriptor, content)
    finally:
        os.close(descriptor)


def in_memory(content: bytes) -> int:
    """A descriptor from which another process can read `content`."""
    descriptor = linux_unsafe.memfd_create("stockade")
    with open(descriptor, "wb", closefd=False) as file:
        file.write(content)
    os.lseek(descriptor, 0, os.SEEK_SET)
    return descriptor


def read_whole(descriptor: int) -> bytes:
    with open(descriptor, "rb") as file:
        return file.read()


def close_others(kept: Iterable[int]) -> None:
    """Closes every descriptor above 2 that is not in `kept`."""
    start = 3
    for descriptor in sorted(kept):
        if descriptor > start:
            linux_unsafe.close_range(start, descriptor)
        start = max(start, descriptor + 1)
    linux_unsafe.close_range(start, 0x7FFF_FFFF)
