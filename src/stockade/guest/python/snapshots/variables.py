"""Pickles a kernel's variables for a portable snapshot, and loads them in another, perhaps under another Python.

Variables that share an object go into one pickle, and the others each into their own, so that one which cannot be saved
or loaded takes no other along. The stream is frames: OPEN names some variables, and their pickle follows up to an END.
"""

import ast
import contextlib
import functools
import importlib
import importlib.util
import io
import json
import linecache
import marshal
import os
import pickle
import re
import sys
import threading
import types
import warnings
from collections.abc import Iterator, Mapping
from typing import IO, Any

from stockade.guest import files
from stockade.protocol import wire

_LIBRARY = "_stockade_cloudpickle"
_NOT_SHARED = (
    str,
    bytes,
    int,
    float,
    bool,
    complex,
    type(None),
    tuple,
    frozenset,
    type,
    types.ModuleType,
    types.BuiltinFunctionType,
)
_PLAIN = frozenset(_NOT_SHARED)
_FILES = (io.TextIOWrapper, io.BufferedReader, io.BufferedWriter, io.BufferedRandom, io.FileIO)
_CACHED = type(functools.cache(len))
_FUNCTION_PARTS = (
    "__defaults__",
    "__kwdefaults__",
    "__dict__",
    "__doc__",
    "__module__",
    "__qualname__",
    "__annotations__",
)
_NOT_VARIABLES = re.compile(
    r"_{1,3}|In|Out|get_ipython|__(annotat\w+|builtins|conditional_annotations|warningregistry)__"
)


def _namespace() -> dict[str, Any]:
    return vars(sys.modules["__main__"])


def _cloudpickle(source: str) -> Any:
    """The host's own copy, since an image need not have one."""
    if _LIBRARY not in sys.modules:
        module = sys.modules[_LIBRARY] = types.ModuleType(_LIBRARY)
        exec(compile(source, "<stockade.cloudpickle>", "exec"), vars(module))
    return sys.modules[_LIBRARY]


def _why(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}"[:200]


def save(output: IO[bytes], own: Mapping[str, object], environment: Mapping[str, str], library: str) -> list[str]:
    """`own` is what the namespace held before any cell, and `environment` likewise. Gives a line for each loss."""
    values = {
        name: each
        for name, each in _namespace().items()
        if not ((name in own and own[name] is each) or _NOT_VARIABLES.fullmatch(name))
    }
    pickler = _pickler_class(_cloudpickle(library), values)
    with warnings.catch_warnings(action="ignore"):
        groups, failed = _grouped(values, pickler)
        process = {
            "cwd": files.shown(os.path.realpath("/proc/self/cwd")),
            "path": [files.shown(str(each)) for each in sys.path],
            "environment": {
                name: os.environ.get(name)
                for name in {*os.environ, *environment}
                if os.environ.get(name) != environment.get(name) and name != "MPLBACKEND"
            },
            "cells": {
                name: "".join(each[2])
                for name, each in linecache.cache.items()
                if name.startswith("<cell ") and len(each) == 4
            },
            "failed": failed,
        }
        for names, value in (([], process), *((names, [values[name] for name in names]) for names in groups)):
            output.write(wire.frame(wire.OPEN, 0, json.dumps(names).encode()))
            pickler(_Framer(output), protocol=5).dump(value)
            output.write(wire.frame(wire.END, 0))
    threads = [f"the thread {each.name!r}" for each in threading.enumerate() if each is not threading.main_thread()]
    return [*(f"the variable {name}: {why}" for name, why in failed.items()), *threads]


def _grouped(values: Mapping[str, object], pickler: Any) -> tuple[list[list[str]], dict[str, str]]:
    """By a trial, which also finds those that cannot be pickled."""
    holders: dict[int, tuple[str, object]] = {}  # it keeps each object, so that no other gets its id
    groups: dict[str, list[str]] = {}
    failed = {}

    class Trial(pickler):  # type: ignore[misc]
        def persistent_id(self, each: object) -> None:
            if type(each) not in _PLAIN and not isinstance(each, type) and not _is_by_name(each):
                met.add(holders.setdefault(id(each), (name, each))[0])

    for name, value in values.items():
        met = {name}
        try:
            Trial(_Framer(None), protocol=5).dump(value)
        except Exception as error:
            failed[name] = _why(error)
            for key in [key for key, (holder, _) in holders.items() if holder == name]:
                del holders[key]
            continue
        groups[name] = [name]
        joined = sorted({id(groups[each]): groups[each] for each in met}.values(), key=len)
        for smaller in joined[:-1]:
            joined[-1] += smaller
            groups.update(dict.fromkeys(smaller, joined[-1]))
    return list({id(each): each for each in groups.values()}.values()), failed


def _is_by_name(each: object) -> bool:
    """A library's own function or constant, which two variables may share with no harm in parting them."""
    if isinstance(each, types.FunctionType):
        return each.__globals__ is not _namespace() and not each.__closure__
    return type(each).__module__ == "numpy.dtypes" or isinstance(each, types.CodeType)


def _pickler_class(cloudpickle: Any, values: Mapping[str, object]) -> Any:
    numpy = sys.modules.get("numpy")
    arrays = {id(each) for each in values.values() if numpy and type(each) is numpy.ndarray}

    def reduce(each: Any) -> Any:
        """Where cloudpickle would go wrong without a word."""
        kind = type(each)
        if kind is types.FunctionType and each.__globals__ is _namespace():  # it would get a copy of the globals
            parts = {name: getattr(each, name) for name in _FUNCTION_PARTS}
            return _function, (each.__code__, each.__name__, each.__closure__), (None, parts)
        if kind is types.CodeType:
            place = each.co_filename, each.co_qualname, each.co_firstlineno, each.co_freevars
            return _code, (importlib.util.MAGIC_NUMBER, marshal.dumps(each), *place)
        if kind is types.CellType:  # two closures would each get their own
            with contextlib.suppress(ValueError):
                return _cell, (), (None, {"cell_contents": each.cell_contents})
            return _cell, ()
        if kind is _CACHED and each.__module__ == "__main__":
            return _cached, (each.__wrapped__, each.cache_parameters())
        if kind in _FILES and each not in (sys.stdout, sys.stderr):  # it would become a StringIO
            return _file, _place_of(each)
        if id(each) in arrays and id(each.base) in arrays and each.base.flags.forc:  # a view would leave its base
            offset = each.__array_interface__["data"][0] - each.base.__array_interface__["data"][0]
            return _view, (each.shape, each.dtype, each.base, offset, each.strides)
        return NotImplemented

    class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
        def reducer_override(self, each: object) -> Any:
            found = reduce(each)
            return super().reducer_override(each) if found is NotImplemented else found

    return Pickler


def _place_of(file: Any) -> tuple[Any, ...]:
    if not file.closed and not (isinstance(file.name, str) and os.path.isfile(file.name)):
        raise TypeError("it is open on a pipe, or on a file that has no name")
    if file.closed:
        return os.devnull, "r", None, None
    file.flush()
    mode = "r+" if file.writable() and "a" not in file.mode else file.mode.replace("b", "")
    return os.path.abspath(file.name), mode + "b" * ("b" in file.mode), getattr(file, "encoding", None), file.tell()


def _file(path: str, mode: str, encoding: str | None, offset: int | None) -> IO[Any]:
    file = open(path, mode, encoding=encoding)  # noqa: SIM115
    if offset is None:
        file.close()
    else:
        file.seek(offset)
    return file


def _function(code: types.CodeType, name: str, closure: Any) -> types.FunctionType:
    return types.FunctionType(code, _namespace(), name, None, closure)


def _cell() -> types.CellType:
    return types.CellType()


def _cached(function: Any, parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(function)


def _view(*parts: Any) -> Any:
    return importlib.import_module("numpy").ndarray(*parts)


def _code(magic: bytes, compiled: bytes, filename: str, *place: Any) -> Any:
    """Another Python's bytecode would crash this one, so the cell is compiled again."""
    if magic == importlib.util.MAGIC_NUMBER:
        return marshal.loads(compiled)
    pending = [compile("".join(linecache.getlines(filename)), filename, "exec", flags=0x2000)]  # top-level await
    found = []
    while pending:
        each = pending.pop()
        found += [each] * ((each.co_qualname, each.co_firstlineno, each.co_freevars) == place)
        pending += [inner for inner in each.co_consts if isinstance(inner, types.CodeType)]
    if len(found) != 1:
        raise ValueError(f"{place[0]} was compiled by another Python, and its source is not known")
    return found[0]


def load(source: IO[bytes], library: str) -> tuple[dict[str, str], list[str]]:
    """Gives the reason for each variable that is missing, and the lines for those that went missing only here."""
    _cloudpickle(library)
    namespace, missing, lost = _namespace(), dict[str, str](), list[str]()
    for names, pickled in _pickles(source):
        try:
            with warnings.catch_warnings(action="ignore"):
                value = pickle.load(pickled)
        except Exception as error:
            missing |= dict.fromkeys(names, _why(error))
            lost += [f"the variable {name}: {_why(error)}" for name in names] or [f"its settings: {_why(error)}"]
            continue
        if names:
            namespace.update(zip(names, value, strict=True))
        else:
            missing |= value["failed"]
            _become(value)
    return missing, lost


def _become(process: dict[str, Any]) -> None:
    with contextlib.suppress(OSError):
        os.chdir(files.placed(process["cwd"]))
    # An interpreter's own folders are not carried, since this one may be another.
    added = [
        each
        for each in map(files.placed, process["path"])
        if each not in sys.path and not re.search(r"/python3[\d.t]*(/|\.zip|$)", each)
    ]
    sys.path[1:1] = added
    for name, value in process["environment"].items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value
    for name, text in process["cells"].items():
        linecache.cache[name] = len(text), None, text.splitlines(keepends=True), name
        for module in _dotted_imports(text):  # the variable holds only its first part
            with contextlib.suppress(Exception):
                importlib.import_module(module)


def _dotted_imports(source: str) -> Iterator[str]:
    with contextlib.suppress(SyntaxError):
        imports = (each for each in ast.parse(source).body if isinstance(each, ast.Import))
        yield from (each.name for node in imports for each in node.names if "." in each.name and not each.asname)


class _Framer:
    def __init__(self, output: IO[bytes] | None) -> None:
        self._output = output

    def write(self, data: Any) -> None:
        view = data.raw() if isinstance(data, pickle.PickleBuffer) else memoryview(data)
        for start in range(0, len(view), wire.CHUNK) if self._output else ():
            assert self._output
            self._output.write(wire.frame(wire.DATA, 0, bytes(view[start : start + wire.CHUNK])))


class _Unframer(io.RawIOBase):
    """One pickle."""

    def __init__(self, source: IO[bytes]) -> None:
        self._source = source
        self._left: int | None = 0  # of the present frame; None after the last

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        if self._left == 0:
            kind, _, size = wire.HEADER.unpack(self._source.read(wire.HEADER.size))
            self._left = size if kind == wire.DATA else None
        if self._left is None:
            return 0
        data = self._source.read(min(self._left, len(buffer)))
        buffer[: len(data)] = data
        self._left -= len(data)
        return len(data)


def _pickles(source: IO[bytes]) -> Iterator[tuple[list[str], IO[bytes]]]:
    while header := source.read(wire.HEADER.size):
        names = json.loads(source.read(wire.HEADER.unpack(header)[2]))
        yield names, (pickled := io.BufferedReader(_Unframer(source), wire.CHUNK))
        while pickled.read(wire.CHUNK):
            pass
