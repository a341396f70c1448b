"""Stands in for the host's functions and tools. They are built-ins, so that they are never taken for variables."""

import builtins
import contextlib
import functools
import inspect
import json
import keyword
import os
import re
import socket
import threading
from typing import Any

from stockade.guest.python.reporter import Reporter
from stockade.linux import descriptors
from stockade.protocol import calls, wire

_SENT_AT_ONCE = 4096  # it fits in any socket's buffer
_JSON_TYPES = {"string": str, "integer": int, "number": float, "boolean": bool, "array": list, "object": dict}

_reporter: Reporter | None = None
_installed: list[str] = []
_doors: dict[int, socket.socket] = {}  # by the thread that is forking
_door: socket.socket | None = None  # of a forked process


def install(reporter: Reporter, listing: str) -> None:
    """In place of any earlier ones, which a restored kernel has."""
    global _reporter
    if _reporter is None:
        os.register_at_fork(before=_open_door, after_in_parent=_close_door, after_in_child=_keep_door)
    _reporter = reporter
    while _installed:
        vars(builtins).pop(_installed.pop(), None)
    functions, servers, _ = json.loads(listing or "[[], [], 0]")
    given: dict[str, object] = {name: _function(name, doc, rest) for name, doc, *rest in functions}
    given |= {"tools": _Tools(servers)} if servers else {}
    vars(builtins).update(given)
    _installed.extend(given)


class _Text(str):
    """Shown in a signature as it is."""

    __repr__ = str.__str__


def _annotation(text: str | None) -> Any:
    found = vars(builtins).get(text or "")
    return inspect.Parameter.empty if text is None else found if isinstance(found, type) else _Text(text)


def _function(name: str, doc: str, signature: Any) -> Any:
    def function(*args: Any, **kwargs: Any) -> Any:
        return _call(name, args, kwargs)

    listed, returns = signature
    parameters = [
        inspect.Parameter(each, kind, annotation=_annotation(hint), default=_default(default))
        for each, kind, hint, default in listed
    ]
    function.__module__ = "builtins"  # so that it pickles, for a pool of processes
    return _described(function, name, doc, inspect.Signature(parameters, return_annotation=_annotation(returns)))


def _default(given: list[Any] | None) -> Any:
    return inspect.Parameter.empty if given is None else given[0] if given else _Text("...")


def _described(function: Any, name: str, doc: str, signature: inspect.Signature) -> Any:
    function.__name__ = function.__qualname__ = name
    function.__doc__, function.__signature__ = doc or None, signature
    function.__annotations__ = {}
    return function


def _call(name: str, args: Any, kwargs: dict[str, Any]) -> Any:
    if _reporter is None or name.partition(".")[0] not in _installed:
        raise NameError(f"This sandbox was not given {name.partition('.')[0]}.")
    try:
        request = memoryview(calls.pack([name, args, kwargs], calls.LONGEST_CALL))
    except (TypeError, ValueError) as error:
        kind = TypeError if isinstance(error, TypeError) else ValueError
        raise kind(f"The call cannot be sent to the host: {error}.") from None
    ours, theirs = socket.socketpair()
    with ours, theirs:
        if ours.gettimeout() is not None:
            ours.settimeout(None)
        try:
            ours.sendall(request[:_SENT_AT_ONCE])
            if _door:
                descriptors.send(_door, b"call", [theirs.fileno()])
            else:
                _reporter.give(theirs.fileno())
            theirs.close()
            if len(request) > _SENT_AT_ONCE:
                ours.sendall(request[_SENT_AT_ONCE:])
            answer = _read(ours)
        except ConnectionError:
            raise InterruptedError(f"The call of {name} was cancelled.") from None
        finally:
            with contextlib.suppress(OSError):  # a process that was forked meanwhile holds it too
                ours.shutdown(socket.SHUT_RDWR)
    if len(answer) == 1:
        return answer[0]
    raise _exception(*answer[:2])(answer[2])


def _read(line: socket.socket) -> Any:
    data, head = bytearray(), wire.COUNT.size
    while len(data) < head or len(data) < head + wire.COUNT.unpack_from(data)[0]:
        if not (piece := line.recv(65536)):
            raise ConnectionResetError
        data += piece
    return calls.unpack(data[head:])


@functools.cache
def _exception(name: str, base: str) -> Any:
    kind = getattr(builtins, base, RuntimeError)
    return kind if name == base else type(name, (kind,), {"__module__": "builtins", "__reduce__": _reduced})


def _reduced(error: Exception) -> Any:
    return _raised, (type(error).__name__, type(error).__mro__[1].__name__, error.args)


def _raised(name: str, base: str, args: Any) -> Any:
    return _exception(name, base)(*args)


def _open_door() -> None:
    """A forked process must keep off its parent's line to the supervisor."""
    if _installed and _reporter and _reporter.in_own_process:
        with contextlib.suppress(OSError):
            _doors[threading.get_ident()], theirs = descriptors.message_pair()
            with theirs:
                _reporter.give(theirs.fileno())


def _close_door() -> None:
    if door := _doors.pop(threading.get_ident(), None):
        door.close()


def _keep_door() -> None:
    global _door
    _door = _doors.pop(threading.get_ident(), _door)


def _as_identifier(name: str) -> str:
    plain = re.sub(r"\W|^(?=\d)", "_", name)
    return plain + "_" * keyword.iskeyword(plain)


class _Members:
    """Each is an attribute, with `_` for what no name can hold, and an item under its exact name."""

    _title: str

    def _members(self) -> dict[str, Any]:
        raise NotImplementedError

    def __getitem__(self, name: str) -> Any:
        return self._members()[name]

    def __iter__(self) -> Any:
        return iter(self._members())

    def __dir__(self) -> list[str]:
        return [_as_identifier(name) for name in self._members()]

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") and not name[1:2].isdigit():  # as pickle and IPython ask
            raise AttributeError(name)
        members = self._members()
        for each in (name, *members):
            if each in members and name in (each, _as_identifier(each)):
                return members[each]
        raise AttributeError(f"{self._title} has no {name!r} that is open to this sandbox. It has {dir(self)}.")


class _Tools(_Members):
    """The host's tools, as tools.SERVER.NAME(...). print(tools.SERVER) lists those of a server."""

    _title = "tools"

    def __init__(self, servers: list[str]) -> None:
        self._servers = {name: _Server(name) for name in servers}

    def _members(self) -> dict[str, Any]:
        return self._servers

    def __repr__(self) -> str:
        return f"<tools of {', '.join(dir(self))}; print(tools.SERVER) lists them>"


class _Server(_Members):
    """It is asked for its tools at first use, so that no server starts for a sandbox that never needs it."""

    def __init__(self, name: str) -> None:
        self._name, self._title = name, f"tools.{_as_identifier(name)}"
        self._tools: dict[str, Any] | None = None

    def __reduce__(self) -> Any:
        return _Server, (self._name,)

    def _members(self) -> dict[str, Any]:
        if self._tools is None:
            self._tools = {each[0]: _tool(self._name, *each) for each in _call(calls.LIST_TOOLS, [self._name], {})}
        return self._tools

    def __repr__(self) -> str:
        return "\n".join(
            f"{self._title}.{tool.__name__}{tool.__signature__}\n    {tool.__doc__ or ''}".rstrip()
            for tool in self._members().values()
        )


def _tool(server: str, name: str, doc: str, schema: dict[str, Any]) -> Any:
    properties, required = schema.get("properties"), schema.get("required")
    properties, required = properties if type(properties) is dict else {}, required if type(required) is list else []
    order = sorted(properties, key=lambda each: each not in required)
    exact = {_as_identifier(each): each for each in order}

    def tool(*args: Any, **kwargs: Any) -> Any:
        by_name = {key if key in order else exact.get(key, key): value for key, value in kwargs.items()}
        if len(args) > len(order) or by_name.keys() & order[: len(args)]:
            raise TypeError(f"{name}() takes {list(exact)}, each once.")
        return _call(calls.CALL_TOOL, [server, name, dict(zip(order, args, strict=False)) | by_name], {})

    parameters, lines = [], [doc]
    for shown, each in exact.items():
        about = properties[each] if type(properties[each]) is dict else {}
        default = None if each in required else [about["default"]] if "default" in about else []
        hint = _JSON_TYPES.get(str(about.get("type")), inspect.Parameter.empty)
        lines += [f"    {shown}: {about['description']}"] if "description" in about else []
        with contextlib.suppress(ValueError):  # then only ** can give it
            kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
            parameters.append(inspect.Parameter(shown, kind, annotation=hint, default=_default(default)))
    parameters.sort(key=lambda each: each.default is not each.empty)
    return _described(tool, _as_identifier(name), "\n".join(lines), inspect.Signature(parameters))
