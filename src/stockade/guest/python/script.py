"""Makes a fork of the template behave as `python file.py` does, from the first line to the exit code."""

import atexit
import builtins
import contextlib
import gc
import os
import signal
import sys
import threading
import traceback
import types
import warnings
from importlib.machinery import SourceFileLoader
from typing import NoReturn

from stockade import wire
from stockade.guest import linux_unsafe
from stockade.guest.python import failures
from stockade.guest.python.reporter import Reporter
from stockade.guest.python.shell import flush_streams


def run_script(reporter: Reporter, argv: list[str], folder: str) -> NoReturn:
    inherited_modules = set(sys.modules) - {"__main__"}
    module = _become_plain_python(argv, folder)
    reporter.begin()
    report: dict[str, object] = {}
    status = 0
    try:
        with open(argv[0], "rb") as file:
            code = compile(file.read(), argv[0], "exec", dont_inherit=True)
        exec(code, module.__dict__)
    except SystemExit as request:
        status = _status_of(request)
    except BaseException as error:
        status = -signal.SIGINT if isinstance(error, KeyboardInterrupt) else 1
        report = {"error": failures.describe(error), "out_of_memory": isinstance(error, MemoryError)}
        _print_uncaught(error)
    _shut_down(inherited_modules)
    with contextlib.suppress(OSError):
        reporter.send(wire.END, wire.dumps({**report, "truncated": reporter.truncated}))
    if status == -signal.SIGINT:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        signal.raise_signal(signal.SIGINT)
    os._exit(status & 0xFF)


def _become_plain_python(argv: list[str], folder: str) -> types.ModuleType:
    module = sys.modules["__main__"] = types.ModuleType("__main__")
    module.__dict__.update(
        __file__=argv[0],
        __cached__=None,
        __builtins__=builtins,
        __annotations__={},
        __loader__=SourceFileLoader("__main__", argv[0]),
    )
    sys.argv = argv
    sys.orig_argv = [sys.executable, *argv]
    sys.path[0] = folder
    for name in ("get_ipython", "display", "__IPYTHON__"):
        builtins.__dict__.pop(name, None)
    for name in ("ps1", "ps2", "ps3"):
        sys.__dict__.pop(name, None)
    warnings.filterwarnings("default", category=DeprecationWarning, module="__main__")
    signal.signal(signal.SIGINT, signal.default_int_handler)
    return module


def _status_of(request: SystemExit) -> int:
    if request.code is None or isinstance(request.code, int):
        return (request.code or 0) & 0xFF
    with contextlib.suppress(Exception):
        print(request.code, file=sys.stderr)
    return 1


def _print_uncaught(error: BaseException) -> None:
    flush_streams()
    error.__traceback__ = error.__traceback__.tb_next if error.__traceback__ else None
    try:
        sys.excepthook(type(error), error, error.__traceback__)
    except BaseException:
        traceback.print_exc()


def _shut_down(inherited_modules: set[str]) -> None:
    """The part of the interpreter's exit that a program can observe. Tearing down the libraries is skipped."""
    with contextlib.suppress(BaseException):
        threading._shutdown()  # type: ignore[attr-defined]
    atexit._run_exitfuncs()
    flush_streams()
    # Dropping the script's globals closes the files that it left open and runs its __del__ methods.
    own = [module for name, module in sys.modules.items() if name not in inherited_modules and _is_own(module)]
    for module in own:
        namespace = vars(module)
        for name, value in list(namespace.items()):
            if not name.startswith("__") and not isinstance(value, types.ModuleType | types.FunctionType | type):
                namespace[name] = None
    value = None
    gc.collect()
    flush_streams()
    linux_unsafe.flush_c_streams()


def _is_own(module: object) -> bool:
    path = vars(module).get("__file__") if isinstance(module, types.ModuleType) else None
    return isinstance(path, str) and failures.is_the_agents(path)
