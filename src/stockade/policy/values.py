"""Reads a policy's values as people type them. Each reader raises ValueError with what it expected."""

import difflib
import os
import posixpath
import re
import reprlib
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from stockade.errors import InvalidArgument

T = TypeVar("T")

_SIZE = re.compile(r"(\d{1,19}(?:\.\d{1,9})?|\.\d{1,9})\s*(?:([kmgt])i?)?b?", re.IGNORECASE | re.ASCII)
_REQUIREMENT = re.compile(r"[A-Za-z0-9][\w.-]*(\[[\w., -]+\])?( *,? *(===?|[~!<>]=|[<>]) *[\w.*+!]+)*", re.ASCII)
_LARGEST_SIZE = 1 << 50
_LONGEST_WAIT = 10 * 365 * 86400
_MOST_ITEMS = 1000


def size(value: object, least: int = 1) -> int:
    """Every unit is a power of 1,024, as in Docker."""
    if isinstance(value, str) and (match := _SIZE.fullmatch(" ".join(value.split()))):
        number = int(float(match[1]) * 1024 ** " kmgt".index((match[2] or " ").lower()))
    elif type(value) is int or (isinstance(value, float) and value.is_integer()):
        number = int(value)
    else:
        raise ValueError('expected a size such as "512m", "512 MB" or "1GiB"')
    if not least <= number <= _LARGEST_SIZE:
        bare = " (a number with no unit is bytes)" if 0 <= number < least and str(value).strip().isdigit() else ""
        raise ValueError(f"expected a size from {format_size(least)} to {format_size(_LARGEST_SIZE)}{bare}")
    return number


def format_size(number: int) -> str:
    for power, unit in ((40, "TiB"), (30, "GiB"), (20, "MiB"), (10, "KiB")):
        if number >= 1 << power:
            return f"{number / (1 << power):.4g} {unit}"
    return f"{number} B"


def number(value: object, least: float, most: float, what: str = "a number") -> float:
    if isinstance(value, bool) or not isinstance(value, int | float) or not least <= value <= most:
        raise ValueError(f"expected {what} from {least:g} to {most:,.0f}")
    return value


def whole_number(value: object, least: int, most: int) -> int:
    if type(value) is not int or not least <= value <= most:
        raise ValueError(f"expected a whole number from {least} to {most:,}")
    return value


def seconds(value: object) -> float:
    return number(value, 0.001, _LONGEST_WAIT, "a number of seconds")


def flag(value: object) -> bool:
    if not isinstance(value, bool):
        raise ValueError("expected true or false")
    return value


def items(value: object, read: Callable[[object], T]) -> tuple[T, ...]:
    if not isinstance(value, list | tuple | set | frozenset):
        raise ValueError(f"expected a list, such as [{value!r}]" if isinstance(value, str) else "expected a list")
    if len(value) > _MOST_ITEMS:
        raise ValueError(f"expected at most {_MOST_ITEMS:,} items")
    ordered = sorted(value, key=str) if isinstance(value, set | frozenset) else value
    return tuple(dict.fromkeys(map(read, ordered)))


def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """An `object_pairs_hook`, since `json` would keep the last value without a word."""
    found: dict[str, Any] = {}
    for key, value in pairs:
        if key in found:
            raise InvalidArgument(f"It has the key {shown(key)} twice.")
        found[key] = value
    return found


def module_name(value: object) -> str:
    if not isinstance(value, str) or not all(part.isidentifier() for part in value.strip().split(".")):
        raise ValueError(f"{value!r} is not a name to import, such as `sklearn` or `matplotlib.pyplot`")
    return value.strip()


def workspace_folder(value: object) -> str:
    """Relative to /workspace."""
    if isinstance(value, str) and "\0" not in value:
        path = posixpath.normpath(posixpath.join("/workspace", value.strip().removesuffix("/*")))
        if path.startswith("/workspace/") and not re.search(r"[*?\\]", path):
            return path.removeprefix("/workspace/")
    raise ValueError(f'{value!r} is not a folder under /workspace, such as "data" or "/workspace/data/*"')


def path(value: object) -> str:
    text = os.fspath(value) if isinstance(value, os.PathLike) else value
    if not isinstance(text, str) or not text or "\0" in text or len(text) > 4000:
        raise ValueError("expected a path")
    os.fsencode(text)
    return text


def globs(value: object) -> tuple[str, ...]:
    """Their order counts, so a repeat stays. One that git would read as matching nothing is refused."""

    def one(item: object) -> str:
        if not isinstance(item, str) or not 0 < len(text := item.strip()) <= 1000 or not text.isprintable():
            raise ValueError(f'{item!r} is not a glob, such as "*.sqlite" or "secrets/"')
        if text.startswith(("#", "~/")) or re.search(r"\\\w|(^|/)\.\.(/|$)", text):
            raise ValueError(f"{item!r} would match nothing; start from the project's root, and use / between names")
        return re.sub(r"^(!?)\./", r"\1/", text)

    items(value, one)
    assert isinstance(value, Iterable)
    return tuple(map(one, sorted(value) if isinstance(value, set | frozenset) else value))


def writable_workspace(paths: Iterable[str] | None) -> list[str]:
    """`paths` as the guest sees them, which is all of /workspace where they are None."""
    return ["/workspace"] if paths is None else [f"/workspace/{path}" for path in paths]


def shown(value: object) -> str:
    """A value as an error message quotes it."""
    try:
        return reprlib.repr(value)
    except ValueError:  # an integer with too many digits to print
        return "a value this large"


def suggestion(word: object, choices: Iterable[str]) -> str:
    """The nearest valid spelling, or all of them where none is near."""
    choices = list(choices)
    nearest = difflib.get_close_matches(str(word)[:100].lower(), choices, n=1, cutoff=0.5)
    return f"Did you mean `{nearest[0]}`?" if nearest else f"Choose from: {', '.join(choices)}."


def program_name(value: object) -> str:
    if not isinstance(value, str) or not re.fullmatch(r"[\w.+\[/-]+", value.strip()):
        raise ValueError(f"{value!r} is not a program's name, such as `pytest`; leave out any arguments")
    return value.strip()


def requirement(value: object) -> str:
    """No option, path or URL can get through to the installer."""
    text = value.strip() if isinstance(value, str) else ""
    if len(text) > 200 or not _REQUIREMENT.fullmatch(text) or text.endswith((".whl", ".zip", ".tar.gz")):
        raise ValueError(f"{value!r} is not a package and version, such as `polars` or `polars>=1.2`")
    return text


def choice(value: object, choices: tuple[str, ...]) -> str:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"it is not a choice. {suggestion(value, choices)}")
    return value
