"""What the fork server has loaded, and the life of each fork of it."""

import atexit
import contextlib
import functools
import gc
import importlib
import marshal
import os
import signal
import site
import sys
import time
import weakref
from collections.abc import Callable, Mapping, Sequence
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import TYPE_CHECKING, Any, NoReturn

from stockade.guest import children
from stockade.guest.footprint import Footprint
from stockade.guest.interpreters import CellOrder, Order, ScriptOrder, Setup, Summary
from stockade.guest.python import guard, libraries, streams
from stockade.guest.python.reporter import Reporter
from stockade.guest.python.script import remove_signs_of_ipython, run_script
from stockade.guest.python.snapshots import renewal
from stockade.linux import descriptors, syscalls_unsafe
from stockade.linux.processes import limit_open_files
from stockade.protocol import bundle, wire

if TYPE_CHECKING:
    from stockade.guest.python.hidden import HiddenLibraries
    from stockade.guest.python.kernel import Kernel

_INLINE_FIGURES = "module://matplotlib_inline.backend_inline"


class PreloadError(Exception):
    pass


class LoadedInterpreter:
    def __init__(self, preload: Sequence[str], learned: Sequence[str], use: str, shared: bool) -> None:
        sys.argv = [""]
        os.environ["MPLBACKEND"] = _INLINE_FIGURES
        _open_standard_streams()
        self._reporter = Reporter()
        self._preload = preload
        self._setup: Setup | None = None
        self._run_cell: Callable[[str, Mapping[str, str]], Summary] | None = None
        self._hidden: HiddenLibraries | None = None
        self._footprint: Footprint | None = None
        libraries.install()
        if use == "cells" or preload or learned:
            self._load(learned, shared)
        LatePackages.install()
        self._environment = dict(os.environ)
        signal.signal(signal.SIGINT, self._reporter.on_sigint)
        if is_warmed := shared and use == "cells":
            from stockade.guest.python import warmup

            warmup.warm_up_the_line(self._set_up_and_forget)
        # Without this, the first collection in each fork would copy every page that holds an object.
        gc.collect()
        gc.freeze()
        if is_warmed and (preload or learned):
            self._footprint = Footprint(lambda: warmup.rehearse(self._kernel, self._set_up, [*preload, *learned]))

    def _load(self, learned: Sequence[str], shared: bool) -> None:
        from stockade.guest.python import warmup

        kernel = self._kernel
        _forget_finalizers()
        if shared:  # a fork takes several times as long over an import
            for name in ("served", "snapshots.errands", "snapshots.image_unsafe"):
                importlib.import_module(f"stockade.guest.python.{name}")
        for name in self._preload:
            _preload(name)
        warmup.warm_up(kernel)
        if learned:
            from stockade.guest.python.hidden import HiddenLibraries

            self._hidden = HiddenLibraries(learned)
            warmup.warm_up(kernel)
            self._hidden.hide()
        _require_one_thread("the preloaded modules")
        if shared:
            _refuse_shared_memory()

    @functools.cached_property
    def _kernel(self) -> "Kernel":
        from stockade.guest.python.kernel import Kernel, create_shell

        shell = create_shell(self._reporter)
        atexit.unregister(shell.atexit_operations)
        return Kernel(shell)

    def _show_scripts_figures(self, ipython: ModuleType) -> None:
        """For a script that has just imported IPython, as matplotlib does to show a figure."""
        script, path = sys.modules["__main__"], list(sys.path)
        _ = self._kernel
        sys.modules["__main__"], sys.path[:] = script, path
        remove_signs_of_ipython()

    def serve(self, control: int, peak_reset: int, first: Order | None = None) -> NoReturn:
        """Runs in a confined fork. The first order makes it a kernel or a script."""
        renewal.reseed()
        limit_open_files(0)
        reporter = self._reporter
        reporter.connect(control, peak_reset)
        if not first:
            reporter.send(wire.EVENT, b"%d" % os.getpid())
        if self._footprint:
            self._footprint.fault_in_until_readable(control)
        for order, given in reporter.orders(first):
            if not self._setup and self._hidden and _might_differ(self._hidden, order):
                self._start_afresh(control, peak_reset, order)
            if not isinstance(order, CellOrder | ScriptOrder):
                from stockade.guest.python.snapshots.errands import Errands  # most kernels are never saved

                answer = Errands(self._kernel, reporter, self._set_up).carry_out(order, given, self._setup)
                reporter.send(wire.END, wire.encode(answer))
                continue
            children.set_tag(order.tag)
            if isinstance(order, ScriptOrder):
                if "IPython" not in sys.modules:
                    libraries.when_imported("IPython", self._show_scripts_figures)
                self._set_up(order.setup)
                run_script(reporter, order.argv, order.folder)
            run_cell = self._run_cell = self._run_cell or self._become_kernel(order)
            if order.setup:
                self._set_up(order.setup)
            with contextlib.suppress(OSError):
                os.write(peak_reset, b"5")
            reporter.send(wire.END, wire.encode(run_cell(order.code, order.env)))
        os._exit(0)

    def _become_kernel(self, order: CellOrder) -> Callable[[str, Mapping[str, str]], Summary]:
        kernel = self._kernel
        if order.jupyter:
            from stockade.guest.python.jupyter.client import JupyterClient  # most kernels run Python

            return JupyterClient(self._reporter, order.jupyter).run
        if sys.version_info >= (3, 14):
            libraries.when_imported("multiprocessing.context", libraries.fork_by_default)
        return kernel.run

    def _start_afresh(self, control: int, peak_reset: int, order: Order) -> NoReturn:
        """As a new Python with nothing learned, in this same process. It goes on in main()."""
        news = marshal.dumps((control, peak_reset, list(self._preload), wire.encode(order)))
        code, told = map(_in_a_file, (bundle.pack(bundle.GUEST), news))
        for descriptor in {code, told, control, peak_reset} - {-1}:
            os.set_inheritable(descriptor, True)
        os.execv(sys.executable, [sys.executable, "-c", bundle.BOOTSTRAP, str(code), __name__, str(told)])

    def _set_up_and_forget(self, setup: Setup) -> None:
        """For a warm-up, whose set-up changes nothing."""
        self._set_up(setup)
        self._setup = None

    def _set_up(self, setup: Setup) -> None:
        """In a restored kernel, only what differs from its last sandbox's."""
        last, self._setup = self._setup, setup
        env, before = setup.env, last.env if last else self._environment
        if setup == last:
            return
        self._reporter.max_output = setup.max_output
        for name, value in env.items():
            if before.get(name) != value and (name, value) != ("MPLBACKEND", "Agg"):
                os.environ[name] = value
        if not last and env.get("HOME") != before.get("HOME"):
            LatePackages.move()
        if env.get("TMPDIR") != before.get("TMPDIR") and "tempfile" in sys.modules:
            sys.modules["tempfile"].tempdir = None  # type: ignore[attr-defined]
        if "TZ" in env:
            time.tzset()
        if self._preload and setup.cpus > 1 and not last:
            libraries.size_thread_pools()
        if setup.functions != (last.functions if last else ""):
            from stockade.guest.python import functions  # most sandboxes are given none

            functions.install(self._reporter, setup.functions)
        # Only now, or an agent's file could stand in for a module that is imported above.
        if not last or last.workdir != setup.workdir:
            with contextlib.suppress(OSError):  # the agent has locked or removed it, and needs a kernel to undo that
                os.chdir(setup.workdir)
        if env.get("PYTHONPATH") not in (None, before.get("PYTHONPATH")):
            sys.path[1:1] = [os.path.abspath(each) for each in env["PYTHONPATH"].split(":")]
        if folder := setup.served_from:
            from stockade.guest.python import served  # only the server asks for it

            served.prepare(None if last else folder)
        guard.install(self._reporter, setup.modules, setup.commands)


def main() -> NoReturn:
    control, peak_reset, preload, order = marshal.loads(descriptors.read_whole(int(sys.argv[3])))
    for descriptor in {control, peak_reset} - {-1}:
        os.set_inheritable(descriptor, False)
    if sys.version_info >= (3, 13):
        os.process_cpu_count = os.cpu_count  # as in the fork server
    interpreter = LoadedInterpreter(preload, (), "scripts", shared=False)
    interpreter.serve(control, peak_reset, wire.Reader[Order](Order).decode(order))


def _in_a_file(content: bytes) -> int:
    """One with no name. Where a watchdog holds `memory`, there is no memfd."""
    with open(os.open("/tmp", os.O_TMPFILE | os.O_RDWR, 0o600), "r+b") as file:
        file.write(content)
        file.seek(0)
        return os.dup(file.fileno())


def _might_differ(hidden: "HiddenLibraries", order: Order) -> bool:
    if isinstance(order, CellOrder):
        return not order.jupyter and hidden.might_differ(
            order.code, {**(order.setup.env if order.setup else {}), **order.env}
        )
    if isinstance(order, ScriptOrder):
        with (
            contextlib.suppress(OSError),
            open(os.path.join(order.setup.workdir, order.argv[0]), encoding="latin-1") as file,
        ):
            return hidden.might_differ(file.read(), order.setup.env)
    return False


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
