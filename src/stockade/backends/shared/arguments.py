"""Checks the arguments of a backend's class.

Quotes what an engine, a node or a guest has said, in a message of ours.
"""

import os
from typing import Any

from stockade.errors import InvalidArgument
from stockade.policy.values import shown


def require(holds: object, name: str, wanted: str, value: object) -> None:
    if not holds:
        raise InvalidArgument(f"{name} must be {wanted}, not {shown(value)}.")


def is_text(value: object) -> bool:
    return isinstance(value, str) and bool(value) and value.isprintable()


def is_path(value: object) -> bool:
    path = unwrapped(value)
    return isinstance(path, str) and bool(path) and "\0" not in path


def unwrapped(value: Any) -> Any:
    """A path object's text. Anything else stays as it is."""
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def one_line(text: object, longest: int = 2000) -> str:
    """Bounded, and with nothing that a terminal would act on."""
    if isinstance(text, bytes):
        text = text.decode(errors="replace")
    return " ".join("".join(each if each.isprintable() else " " for each in str(text)[:longest]).split())
