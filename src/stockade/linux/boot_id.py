"""A native guest's own boot id. The host's would show which sandboxes share a machine, and not their restarts."""

import contextlib
import os

from stockade.linux import syscalls_unsafe
from stockade.linux.descriptors import read_file, write_file

PATH = "/proc/sys/kernel/random/boot_id"


def mount_new(folder: int) -> None:
    """Covers Linux's file with one in `folder`, a tmpfs. The guest may write it, and nothing outside believes it."""
    file = os.open("boot_id", os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o644, dir_fd=folder)
    os.write(file, read_file("/proc/sys/kernel/random/uuid"))
    syscalls_unsafe.mount(f"/proc/self/fd/{file}", PATH, flags=syscalls_unsafe.MS_BIND)
    os.close(file)


def read() -> str:
    with contextlib.suppress(OSError):
        return read_file(PATH)[:36].decode("ascii", "replace")
    return ""


def go_on_with(boot_id: str) -> None:
    with contextlib.suppress(OSError):  # on other backends it is the kernel's
        write_file(PATH, boot_id.encode())
