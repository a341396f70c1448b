"""What the fork server has loaded, and the life of each fork of it."""

import atexit
import contextlib
import gc
import importlib
import math
import os
import signal
import site
import sys
import tempfile
import time
import weakref
from collections.abc import Callable, Mapping, Sequence
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any, NoReturn

from stockade.guest import children
from stockade.guest.interpreters import CellOrder, ScriptOrder, Setup, Summary
from stockade.guest.python import guard, libraries, streams, warmup
from stockade.guest.python.kernel import INLINE_FIGURES, Kernel, create_shell
from stockade.guest.python.reporter import Reporter
from stockade.guest.python.script import run_script
from stockade.guest.python.snapshots import renewal
from stockade.guest.python.warmup import Footprint
from stockade.linux import descriptors, syscalls_unsafe
from stockade.linux.processes import limit_open_files
from stockade.protocol import wire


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
        self._setup: Setup | None = None
        self._has_run_a_cell = False
        self._run_cell: Callable[[str, Mapping[str, str]], Summary] = self._kernel.run
        libraries.install()
        if shared:  # a fork takes several times as long over an import
            for name in ("served", "snapshots.errands", "snapshots.image_unsafe"):
                importlib.import_module(f"stockade.guest.python.{name}")
        for name in preload:
            _preload(name)
        warmup.warm_up(self._kernel)
        _require_one_thread("the preloaded modules")
        if shared:
            _refuse_shared_memory()
        LatePackages.install()
        self._environment = dict(os.environ)
        self._kernel.own_names = dict(shell.user_ns)
        signal.signal(signal.SIGINT, self._reporter.on_sigint)
        # Without this, the first collection in each fork would copy every page that holds an object.
        gc.collect()
        gc.freeze()
        self._footprint = Footprint(lambda: warmup.rehearse(self._kernel)) if shared and preload else None

    def serve(self, control: int, peak_reset: int) -> NoReturn:
        """Runs in a confined fork. The first order makes it a kernel or a script."""
        renewal.reseed()
        limit_open_files(0)
        reporter = self._reporter
        reporter.connect(control)
        reporter.roles |= {"peak": peak_reset} if peak_reset >= 0 else {}
        if self._footprint:
            self._footprint.fault_in_until_readable(control)
        for order, given in reporter.orders():
            if not self._setup:
                reporter.note_identities()
            if not isinstance(order, CellOrder | ScriptOrder):
                from stockade.guest.python.snapshots.errands import Errands  # most kernels are never saved

                answer = Errands(self._kernel, reporter, self._set_up).carry_out(order, given, self._setup)
                reporter.send(wire.END, wire.encode(answer))
                continue
            children.set_tag(order.tag)
            if order.setup:
                self._set_up(order.setup)
            if isinstance(order, ScriptOrder):
                run_script(reporter, order.argv, order.folder)
            if order.jupyter and not self._has_run_a_cell:
                from stockade.guest.python.jupyter.client import JupyterClient  # most kernels run Python

                self._run_cell = JupyterClient(reporter, order.jupyter).run
            if not self._has_run_a_cell and sys.version_info >= (3, 14):
                libraries.when_imported("multiprocessing.context", libraries.fork_by_default)
            self._has_run_a_cell = True
            with contextlib.suppress(OSError):
                os.write(peak_reset, b"5")
            reporter.send(wire.END, wire.encode(self._run_cell(order.code, order.env)))
        os._exit(0)

    def _set_up(self, setup: Setup) -> None:
        """In a restored kernel, only what differs from its last sandbox's."""
        last, self._setup = self._setup, setup
        env, before = setup.env, last.env if last else self._environment
        if setup == last:
            return
        self._reporter.max_output = setup.max_output
        if not last or last.workdir != setup.workdir:
            with contextlib.suppress(OSError):  # the agent has locked or removed it, and needs a kernel to undo that
                os.chdir(setup.workdir)
        for name, value in env.items():
            if before.get(name) != value and (name, value) != ("MPLBACKEND", "Agg"):
                os.environ[name] = value
        if not last and env.get("HOME") != before.get("HOME"):
            LatePackages.move()
        if env.get("TMPDIR") != before.get("TMPDIR"):
            tempfile.tempdir = None
        if "TZ" in env:
            time.tzset()
        if env.get("PYTHONPATH") not in (None, before.get("PYTHONPATH")):
            sys.path[1:1] = [os.path.abspath(each) for each in env["PYTHONPATH"].split(":")]
        if self._preloaded and setup.cpus > 1 and not last:
            _size_thread_pools(math.ceil(setup.cpus))
        if folder := setup.served_from:
            from stockade.guest.python import served  # only the server asks for it

            served.prepare(None if last else folder)
        if setup.functions != (last.functions if last else ""):
            from stockade.guest.python import functions  # most sandboxes are given none

            functions.install(self._reporter, setup.functions)
        guard.install(self._reporter, setup.modules, setup.commands)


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
    syscalls_unsafe.buffer_c_stdout_by_line()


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


def _size_thread_pools(threads: int) -> None:
    """The fork server loaded its libraries with pools of one thread."""
    with contextlib.suppress(ImportError):
        import threadpoolctl

        threadpoolctl.threadpool_limits(threads)


class LatePackages:
    """Lets a running kernel import what `pip install` has just put in the user's site-packages.

    It is the last finder to be asked. The folder did not exist when the fork server looked, and Python remembers that.
    """

    def __init__(self) -> None:
        self._folder = site.getusersitepackages()
        self._seen = 0

    @classmethod
    def install(cls) -> None:
        finder = cls()
        sys.path.append(finder._folder)
        sys.meta_path.append(finder)

    @classmethod
    def move(cls) -> None:
        """To the home that the guest turns out to have."""
        old = next(each for each in sys.meta_path if isinstance(each, cls))
        sys.meta_path.remove(old)
        sys.path[:] = [each for each in sys.path if each != old._folder]
        site.USER_BASE = site.USER_SITE = None
        cls.install()

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        try:
            changed = os.stat(self._folder).st_mtime_ns
        except OSError:
            return None
        if changed == self._seen:
            return None
        self._seen = changed
        sys.path_importer_cache.pop(self._folder, None)
        site.addsitedir(self._folder)
        return PathFinder.find_spec(name, path, target)
