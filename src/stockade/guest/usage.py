"""What the sandbox is using now, by its own /proc."""

import contextlib
import os

from stockade.guest.context import WORKSPACE
from stockade.guest.forking import read_file
from stockade.guest.link import Message


def measure() -> Message:
    memory = ticks = 0
    for pid in filter(str.isdigit, os.listdir("/proc")):
        with contextlib.suppress(OSError, IndexError):
            fields = read_file(f"/proc/{pid}/stat").rpartition(b")")[2].split()
            ticks += sum(map(int, fields[11:15]))
            memory += _share_of(pid) or int(fields[21]) * os.sysconf("SC_PAGE_SIZE")
    disk = os.statvfs(WORKSPACE)
    used = (disk.f_blocks - disk.f_bfree) * disk.f_frsize
    return {"memory": memory, "cpu_time": ticks / os.sysconf("SC_CLK_TCK"), "disk": used}


def _share_of(pid: str) -> int:
    """The resident size would count the template's pages in full, though every sandbox shares them."""
    with contextlib.suppress(OSError, ValueError):
        words = read_file(f"/proc/{pid}/smaps_rollup").split()
        return int(words[words.index(b"Pss:") + 1]) << 10
    return 0
