"""Makes a fork of the fork server behave as `python file.py` does, from the first line to the exit code."""

import _signal  # type: ignore[import-not-found]
import atexit
import builtins
import contextlib
import gc
import io
import itertools
import os
import re
import signal
import sys
import threading
import traceback
import types
import warnings
from importlib.machinery import SourceFileLoader
from typing import NoReturn

from stockade.guest.interpreters import Summary
from stockade.guest.python import streams
from stockade.guest.python.reporter import Reporter, describe, is_the_agents
from stockade.protocol import wire

_OUTPUT_LOST = 120
_MAIN = re.compile("__main__")  # here, so that each fork finds it in re's cache
_LOADED_AT_START = {"__main__", "abc", "codecs", "encodings", "genericpath", "io", "os", "posixpath", "site", "stat"}


def run_script(reporter: Reporter, argv: list[str], folder: str) -> NoReturn:
    _become_plain_python(argv, folder)
    last_inherited = next(reversed(sys.modules))
    reporter.begin()
    raised, out_of_memory = None, False
    status = 0
    try:
        with open(argv[0], "rb") as file:
            code = compile(file.read(), argv[0], "exec", dont_inherit=True)
        exec(code, vars(sys.modules["__main__"]))
    except SystemExit as request:
        status = _status_of(request)
    except BaseException as error:
        status = -signal.SIGINT if isinstance(error, KeyboardInterrupt) else 1
        raised, out_of_memory = describe(error), isinstance(error, MemoryError)
        _print_uncaught(error)
    if not _shut_down(last_inherited):
        status = _OUTPUT_LOST
    with contextlib.suppress(OSError):
        reporter.send(wire.END, wire.encode(Summary(raised, out_of_memory, reporter.truncated)))
    if status == -signal.SIGINT:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        signal.raise_signal(signal.SIGINT)
    os._exit(status & 0xFF)


def _become_plain_python(argv: list[str], folder: str) -> None:
    module = sys.modules["__main__"] = types.ModuleType("__main__")
    module.__dict__.update(
        __file__=argv[0],
        __cached__=None,
        __builtins__=builtins,
        __loader__=SourceFileLoader("__main__", argv[0]),
    )
    if sys.version_info < (3, 14):
        module.__annotations__ = {}
    sys.argv = argv
    sys.orig_argv = [sys.executable, *argv]
    sys.path[0] = folder
    remove_signs_of_ipython()
    warnings.filterwarnings("default", category=DeprecationWarning, module=_MAIN.pattern)
    _signal.signal(_signal.SIGINT, _signal.default_int_handler)
    _make_way_for_siblings(folder)


def remove_signs_of_ipython() -> None:
    for name in ("get_ipython", "display", "__IPYTHON__"):
        builtins.__dict__.pop(name, None)
    for name in ("ps1", "ps2", "ps3"):
        sys.__dict__.pop(name, None)


def _make_way_for_siblings(folder: str) -> None:
    """A module beside the script wins over one of the same name that only the fork server has loaded."""
    with contextlib.suppress(OSError):
        names = {name.removesuffix(".py") for name in os.listdir(folder)} - _LOADED_AT_START
        for name in [each for each in names if each in sys.modules and each not in sys.builtin_module_names]:
            if os.path.isfile(f"{folder}/{name}.py") or os.path.isfile(f"{folder}/{name}/__init__.py"):
                for loaded in [each for each in sys.modules if each.partition(".")[0] == name]:
                    del sys.modules[loaded]


def _status_of(request: SystemExit) -> int:
    if request.code is None or isinstance(request.code, int):
        return (request.code or 0) & 0xFF
    with contextlib.suppress(Exception):
        print(request.code, file=sys.stderr)
    return 1


def _print_uncaught(error: BaseException) -> None:
    streams.flush()
    BaseException.with_traceback(error, error.__traceback__ and error.__traceback__.tb_next)
    try:
        sys.excepthook(type(error), error, error.__traceback__)
    except BaseException:
        traceback.print_exc()


def _shut_down(last_inherited: str) -> bool:
    """The part of the interpreter's exit that a program can observe. False if its last output was lost."""
    with contextlib.suppress(BaseException):
        threading._shutdown()  # type: ignore[attr-defined]
    atexit._run_exitfuncs()
    all_written = streams.flush()
    # Before the collection too, which may close a file's descriptor ahead of its buffer.
    _flush_open_files()
    # From the newest back: a walk over the fork server's modules would copy each page that holds one.
    imported = list(itertools.takewhile(last_inherited.__ne__, reversed(sys.modules)))
    for name in ("__main__", *reversed(imported)):
        if _is_own(sys.modules.get(name)):
            del sys.modules[name]
    gc.collect()
    _flush_open_files()
    streams.flush()
    return all_written


def _flush_open_files() -> None:
    """The fork server's objects are frozen, so this walks only what the script made."""
    for each in gc.get_objects():
        if type(each) in (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom):
            with contextlib.suppress(Exception):
                each.flush()


def _is_own(module: object) -> bool:
    path = vars(module).get("__file__") if isinstance(module, types.ModuleType) else None
    return isinstance(path, str) and is_the_agents(path)
