"""Checks what callers pass. Each error names the argument."""

import json
import os
import re
from collections.abc import Callable, Mapping, Sequence
from typing import IO, Any, NoReturn

from stockade.errors import InvalidArgument
from stockade.policy import values

Callback = Callable[[Any], object]
Content = str | bytes | bytearray | memoryview | IO[bytes]
PathLike = str | os.PathLike[str]

MAX_CODE = 4 << 20
_MAX_METADATA = 16 << 10
_MAX_PATH = 4095
_LANGUAGES = {
    "python3": "python",
    "py": "python",
    "sh": "bash",
    "shell": "bash",
    "js": "javascript",
    "ts": "typescript",
}
_MOST_KERNELS = 256
# Linux passes a program at most 128 KiB in one argument or variable.
_MAX_WORD = (128 << 10) - 1
_MAX_WORDS = 1280 << 10
_MAX_ENV = 512 << 10


def refuse(name: str, expected: str, value: object) -> NoReturn:
    raise InvalidArgument(f"{name} must be {expected}, not {values.shown(value)}.")


def code(value: object) -> str:
    if not isinstance(value, str):
        refuse("code", "a string", value)
    _encoded("code", value, MAX_CODE, "strict")
    return value


def source(value: object) -> bytes:
    """A script may be bytes, since a file can declare its own encoding."""
    if isinstance(value, str):
        return _encoded("code", value, MAX_CODE, "strict")
    if not isinstance(value, bytes):
        refuse("code", "a string or bytes", value)
    _check_size("code", len(value), MAX_CODE)
    return value


def seconds(name: str, value: object) -> float:
    try:
        return values.seconds(value)
    except ValueError as error:
        refuse(name, str(error).removeprefix("expected "), value)


def path(name: str, value: object) -> str:
    text = os.fspath(value) if isinstance(value, os.PathLike) else value
    if not isinstance(text, str) or not text:
        refuse(name, "a path", value)
    return _word(name, text, _MAX_PATH)


def words(name: str, value: object) -> list[str]:
    if isinstance(value, str | bytes) or not isinstance(value, Sequence):
        refuse(name, "a list of strings", value)
    _check_size(name, len(value) * 9, _MAX_WORDS)
    listed = [_word(name, os.fspath(each) if isinstance(each, os.PathLike) else each) for each in value]
    _check_size(name, sum(len(each) + 9 for each in listed), _MAX_WORDS)
    return listed


def command(value: object) -> str | list[str]:
    checked = _word("cmd", value) if isinstance(value, str) else words("cmd", value)
    if not checked or not checked[0]:
        refuse("cmd", "a shell string or a list that starts with a program", value)
    return checked


def env(value: object) -> dict[str, str]:
    if value is None:
        return {}
    if not isinstance(value, Mapping):
        refuse("env", "a dict of strings", type(value))
    _check_size("env", len(value) * 10, _MAX_ENV)
    for name, text in value.items():
        if not _word("a name in env", name) or "=" in name:
            refuse("a name in env", "a string without '='", name)
        # The value stays out of the message: it may be a secret.
        if not isinstance(text, str) or "\0" in text:
            raise InvalidArgument(f"env[{name!r}] must be a string without NUL characters.")
        _encoded(f"env[{name!r}]", f"{name}={text}", _MAX_WORD)
    _check_size("env", sum(len(name) + len(text) + 10 for name, text in value.items()), _MAX_ENV)
    return dict(value)


def flag(name: str, value: object) -> bool:
    if not isinstance(value, bool):
        refuse(name, "True or False", value)
    return value


def kernel(value: object) -> int:
    if type(value) is not int or not 0 <= value < _MOST_KERNELS:
        refuse("kernel", f"a whole number from 0 to {_MOST_KERNELS - 1}", value)
    return value


def language(value: object) -> str:
    if type(value) is str and value == "python":
        return value
    name = value.strip().lower() if isinstance(value, str) else ""
    if not re.fullmatch(r"[a-z0-9][a-z0-9._+#-]{0,63}", name):
        refuse("language", "python, bash, javascript, typescript, r, or a Jupyter kernel's name", value)
    return _LANGUAGES.get(name, name)


def callback(name: str, value: object) -> Callback | None:
    if value is not None and not callable(value):
        refuse(name, "a function", value)
    return value


def content(name: str, value: object) -> memoryview | IO[bytes]:
    if isinstance(value, str):
        return memoryview(_encoded(name, value, None))
    if isinstance(value, bytes | bytearray):
        return memoryview(value)
    if isinstance(value, memoryview):
        return value.cast("B") if value.c_contiguous else memoryview(value.tobytes())
    if not callable(getattr(value, "read", None)):
        refuse(name, "a string, bytes or a binary file", value)
    return value  # type: ignore[return-value]


def terminal_size(name: str, value: object) -> tuple[int, int]:
    if not (
        isinstance(value, tuple | list) and len(value) == 2 and all(type(n) is int and 0 < n < 10_000 for n in value)
    ):
        refuse(name, "(columns, rows), each from 1 to 9,999", value)
    return value[0], value[1]


def _word(name: str, value: object, longest: int = _MAX_WORD) -> str:
    if not isinstance(value, str) or "\0" in value:
        refuse(name, "text without NUL characters", value)
    _encoded(name, value, longest)
    return value


def _encoded(name: str, text: str, longest: int | None, errors: str = "surrogateescape") -> bytes:
    _check_size(name, len(text), longest)
    try:
        encoded = text.encode("utf-8", errors)
    except UnicodeEncodeError as error:
        raise InvalidArgument(f"{name} is not valid Unicode: it has a lone surrogate at {error.start}.") from None
    _check_size(name, len(encoded), longest)
    return encoded


def _check_size(name: str, size: int, longest: int | None) -> None:
    if longest is not None and size > longest:
        limit = values.format_size(longest)
        raise InvalidArgument(f"{name} is over its limit of {limit}. Put large data in a file with files.write().")


def metadata(value: object) -> dict[str, Any]:
    if value is None:
        return {}
    if not isinstance(value, Mapping) or not all(isinstance(key, str) for key in value):
        refuse("metadata", "a dict with string keys", value)
    as_json("metadata", dict(value))
    return dict(value)


def as_json(name: str, value: dict[str, Any]) -> dict[str, Any]:
    """A copy as the audit log will hold it. A value that JSON lacks, such as a date, becomes its text."""
    if not value:
        return {}
    try:
        text = json.dumps(value, default=str, allow_nan=False)
    except (TypeError, ValueError, RecursionError) as error:
        raise InvalidArgument(f"{name} cannot be written as JSON: {error}.") from None
    if len(text) > _MAX_METADATA:
        raise InvalidArgument(f"{name} is over its limit of {values.format_size(_MAX_METADATA)}.")
    return dict(json.loads(text))


def label(name: str, value: object) -> str:
    if not isinstance(value, str) or not 0 < len(value) <= 200 or not value.isprintable():
        refuse(name, "from 1 to 200 printable characters", value)
    return value
