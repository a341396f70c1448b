"""Names the hardware and software that the figures belong to."""

import contextlib
import os
import platform
from pathlib import Path

import stockade
from stockade.bench.report import Machine


def describe() -> Machine:
    return Machine(
        processor=_processor(),
        cores=len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1,
        memory=os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") if hasattr(os, "sysconf") else None,
        system=f"{platform.system()} {platform.release()}",
        python=platform.python_version(),
        stockade=stockade.__version__,
        is_root=hasattr(os, "geteuid") and os.geteuid() == 0,
    )


def _processor() -> str:
    with contextlib.suppress(OSError):
        for line in Path("/proc/cpuinfo").read_text().splitlines():
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.machine()
