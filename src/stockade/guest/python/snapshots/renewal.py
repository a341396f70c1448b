"""What a copy of a process must not share with its original: random numbers, and processes that it never started."""

import contextlib
import gc
import os
import signal
import sys
from collections.abc import Mapping
from types import ModuleType


def reseed(modules: Mapping[str, ModuleType] = sys.modules) -> None:
    """The generators that a program uses without naming one. OpenSSL renews its own on seeing another pid."""
    if "numpy.random" in modules:
        modules["numpy.random"].seed(memoryview(os.urandom(32)).cast("I").tolist())
    if "torch" in modules:
        modules["torch"].seed()
    if "multiprocessing.process" in modules:
        modules["multiprocessing.process"].current_process().authkey = os.urandom(32)
    if "tempfile" in modules:
        modules["tempfile"]._name_sequence = None  # type: ignore[attr-defined]


def has_children() -> bool:
    with contextlib.suppress(ChildProcessError):
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
        return True
    return False


def bury_children() -> None:
    """Or Popen would take a process that it cannot find for one that ended well, and a Pool would wait for ever."""

    def kinds(*names: str) -> tuple[type, ...]:
        parts = (name.rpartition(".") for name in names)
        return tuple(getattr(sys.modules[module], name) for module, _, name in parts if module in sys.modules)

    processes, pools = kinds("subprocess.Popen", "multiprocessing.popen_fork.Popen"), kinds("multiprocessing.pool.Pool")
    for each in gc.get_objects():
        if issubclass(type(each), processes) and getattr(each, "returncode", 0) is None:
            each.returncode = -signal.SIGKILL
        elif issubclass(type(each), pools) and each._state == "RUN":
            each._state = each._worker_handler._state = "TERMINATE"
            each._terminate.cancel()
            for number, job in list(each._cache.items()):
                job._success, job._value = False, ChildProcessError("A snapshot did not carry this pool's processes.")
                with contextlib.suppress(AttributeError):
                    job._event.set()
                    del each._cache[number]
