"""The loaded template, and the life of each fork of it."""

import atexit
import contextlib
import gc
import importlib
import math
import os
import signal
import sys
import time
import weakref
from collections.abc import Sequence
from typing import Any, NoReturn

from stockade import wire
from stockade.guest import children, descriptors, linux_unsafe, tags
from stockade.guest.python import guard, streams, warmup
from stockade.guest.python.footprint import Footprint
from stockade.guest.python.kernel import Kernel
from stockade.guest.python.late_packages import LatePackages
from stockade.guest.python.reporter import Reporter
from stockade.guest.python.script import run_script
from stockade.guest.python.shell import INLINE_FIGURES, create_shell


class PreloadError(Exception):
    pass


class LoadedInterpreter:
    def __init__(self, preload: Sequence[str], shared: bool) -> None:
        sys.argv = [""]
        os.environ["MPLBACKEND"] = INLINE_FIGURES
        _open_standard_streams()
        self._reporter = Reporter()
        shell = create_shell(self._reporter)
        atexit.unregister(shell.atexit_operations)
        _forget_finalizers()
        self._kernel = Kernel(shell)
        self._preloaded = bool(preload)
        for name in preload:
            _preload(name)
        warmup.warm_up(self._kernel)
        _require_one_thread("the preloaded modules")
        if shared:
            _refuse_shared_memory()
        LatePackages.install()
        self._environment = dict(os.environ)
        signal.signal(signal.SIGINT, self._reporter.on_sigint)
        # Without this, the first collection in each fork would copy every page that holds an object.
        gc.collect()
        gc.freeze()
        self._footprint = Footprint(lambda: warmup.rehearse(self._kernel)) if shared and preload else None

    def serve(self, control: int, peak_reset: int) -> NoReturn:
        """Runs in a confined fork. The first order makes it a kernel or a script."""
        _reseed()
        children.limit_open_files(0)
        with contextlib.suppress(PermissionError):  # the agent took its own rights away, and may want them back
            os.chdir("/workspace")
        reporter = self._reporter
        reporter.connect(control)
        if self._footprint:
            self._footprint.fault_in_until_readable(control)
        for order in reporter.orders():
            tags.set_tag(order["tag"])
            if "setup" in order:
                self._set_up(order["setup"])
            if "argv" in order:
                run_script(reporter, order["argv"], order["folder"])
            with contextlib.suppress(OSError):
                os.write(peak_reset, b"5")
            reporter.send(wire.END, wire.dumps(self._kernel.run(order["code"], order["env"])))
        os._exit(0)

    def _set_up(self, setup: dict[str, Any]) -> None:
        self._reporter.max_output = setup["max_output"]
        env, before = setup["env"], self._environment
        for name, value in env.items():
            if before.get(name) != value and (name, value) != ("MPLBACKEND", "Agg"):
                os.environ[name] = value
        if "TZ" in env:
            time.tzset()
        if env.get("PYTHONPATH") != before.get("PYTHONPATH"):
            sys.path[1:1] = [os.path.abspath(each) for each in env["PYTHONPATH"].split(":")]
        if self._preloaded and setup["cpus"] > 1:
            _size_thread_pools(math.ceil(setup["cpus"]))
        if folder := setup.get("served_from"):
            from stockade.guest.python import served  # only the server asks for it

            served.prepare(folder)
        if setup["guard"]:
            guard.install(self._reporter, **setup["guard"])


def _open_standard_streams() -> None:
    """A stream remembers whether it can seek, so each is made over a pipe, which is what the forks will have."""
    pipe = os.pipe()
    for number in range(3):
        original = os.dup(number)
        os.dup2(pipe[bool(number)], number)
        streams.open_standard(number)
        os.dup2(original, number)
        os.close(original)
    descriptors.close_all(pipe)
    linux_unsafe.buffer_c_stdout_by_line()


def _forget_finalizers() -> None:
    """So far only IPython has any, for a history that we do not keep. Each script would pay to run them at its exit."""
    finalize: Any = weakref.finalize
    for each in list(finalize._registry):
        each.detach()
    atexit.unregister(finalize._exitfunc)
    finalize._registered_with_atexit = False


def _preload(name: str) -> None:
    try:
        importlib.import_module(name)
    except BaseException as error:
        raise PreloadError(f"cannot import {name!r}: {type(error).__name__}: {error}") from error
    _require_one_thread(repr(name))


def _require_one_thread(culprit: str) -> None:
    """A lock that another thread holds at the fork would stay locked in the sandbox for good."""
    deadline = time.monotonic() + 0.5
    while len(os.listdir("/proc/self/task")) > 1:
        if time.monotonic() > deadline:
            raise PreloadError(f"{culprit} left a thread running, so it is not safe to fork; import it in a cell")
        time.sleep(0.01)


def _refuse_shared_memory() -> None:
    with open("/proc/self/maps", "rb") as maps:
        if any(line.split()[1] in (b"rw-s", b"rwxs") for line in maps):
            raise PreloadError("a module mapped shared memory, which all sandboxes would see; import it in a cell")


def _reseed() -> None:
    """Forks share random state. The `random` module renews its own."""
    modules = sys.modules
    if "numpy.random" in modules:
        modules["numpy.random"].seed(memoryview(os.urandom(32)).cast("I").tolist())
    if "torch" in modules:
        modules["torch"].seed()
    if "multiprocessing.process" in modules:
        modules["multiprocessing.process"].current_process().authkey = os.urandom(32)
    if "tempfile" in modules:
        modules["tempfile"]._name_sequence = None  # type: ignore[attr-defined]


def _size_thread_pools(threads: int) -> None:
    """The template loaded its libraries with pools of one thread."""
    with contextlib.suppress(ImportError):
        import threadpoolctl

        threadpoolctl.threadpool_limits(threads)
