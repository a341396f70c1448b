"""Reads a policy's keys from a TOML file or a profile, and from whatever that extends."""

import codecs
import os
import re
import unicodedata
from collections.abc import Callable
from typing import Any

from stockade.errors import PolicyError
from stockade.policy import values
from stockade.policy.mounts import Mount
from stockade.policy.profile_packages import EXTRAS

_LARGEST_FILE = 1 << 20
_LONGEST_CHAIN = 16
# tomllib's cost grows with the square of a key's parts, and each part takes a table.
_MOST_KEY_PARTS, _MOST_DOTS = 8, 20_000
_LONG_KEY = re.compile(rf"(?:\.[^.=,\n\[\]]*+){{{_MOST_KEY_PARTS}}}")
_STRING_OR_COMMENT = re.compile(
    r'"""(?:[^"\\]|\\.|"(?!""))*+"{0,5}|"(?:[^"\\\n]|\\.)*+"?|' r"'''(?:[^']|'(?!''))*+'{0,5}|'[^'\n]*+'?|#.*?$",
    re.DOTALL | re.MULTILINE,
)
_MOUNT_KEYS = ("host", "guest", "writable", "copy_on_write", "hide")


def read_keys(
    source: str | os.PathLike[str], read_value: Callable[[str, object], object], chain: tuple[str, ...] = ()
) -> tuple[dict[str, Any], str | None]:
    """The keys, each checked by `read_value`, and the profile that they start from, if any."""
    profile = source if isinstance(source, str) and not source.lower().endswith(".toml") else None
    if profile is not None and profile not in EXTRAS:
        hint = values.suggestion(profile, EXTRAS)
        raise PolicyError(f"There is no profile {profile[:100]!r}. {hint} A policy file's name must end in .toml.")
    path = (
        os.path.join(os.path.dirname(__file__), "profiles", f"{profile}.toml")
        if profile
        else os.path.expanduser(source)
    )
    try:
        table = parse(path)
        if os.path.realpath(path) in chain or len(chain) >= _LONGEST_CHAIN:
            raise PolicyError(f"extends: the files extend each other in a circle, or over {_LONGEST_CHAIN} deep.")
        keys: dict[str, Any] = {}
        folder = os.path.dirname(os.path.abspath(path))
        if "extends" in table:
            keys, profile = read_keys(
                beside(table.pop("extends"), folder), read_value, (*chain, os.path.realpath(path))
            )
        if isinstance(table.get("mounts"), list):
            table["mounts"] = [read_mount(each, folder) for each in table["mounts"]]
        if isinstance(table.get("project"), str) and table["project"]:
            table["project"] = os.path.join(folder, os.path.expanduser(table["project"]))
        return keys | {key: read_value(key, value) for key, value in table.items()}, profile
    except PolicyError as error:
        raise PolicyError(f"{path}: {error}") from None


def parse(path: str) -> dict[str, Any]:
    """Of the server's config too."""
    try:
        with open(path, "rb") as file:
            content = file.read(_LARGEST_FILE + 1)
    except (OSError, ValueError) as error:
        raise PolicyError(f"cannot read the file: {getattr(error, 'strerror', error)}.") from None
    if len(content) > _LARGEST_FILE:
        raise PolicyError(f"the file may be at most {values.format_size(_LARGEST_FILE)}.")
    # Windows PowerShell writes UTF-16 when output is redirected to a file.
    encoding = "utf-16" if content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"
    try:
        text = content.decode(encoding).replace("\r\n", "\n").replace("\r", "\n")
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise PolicyError(f"line {line} is not UTF-8. Save the file as UTF-8.") from None
    bare = _STRING_OR_COMMENT.sub(lambda match: "\n" * match[0].count("\n"), text)
    if bare.count(".") > _MOST_DOTS or _LONG_KEY.search(bare):
        raise PolicyError(
            f"a key may have {_MOST_KEY_PARTS} dotted parts, and the file {_MOST_DOTS:,} dots outside its strings."
        )
    import tomllib  # most programs read no policy file

    try:
        return tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        raise PolicyError(f"not valid TOML: {error}. {_likely_cause(bare, str(error))}") from None


def _likely_cause(bare: str, problem: str) -> str:
    """`bare` has no strings or comments."""
    if "```" in bare:
        return "Remove the ``` lines, which are Markdown."
    odd = re.search(r"[^\t\n -~]", bare)
    if odd is None and problem.startswith("Cannot"):  # tomllib's word for a key or table that is given twice
        return "Give each key and table once."
    if odd is None or unicodedata.category(odd[0]) in ("Pi", "Pf"):  # curly quotes
        return 'Text needs straight quotes, as in memory = "512m".'
    line, name = bare.count("\n", 0, odd.start()) + 1, unicodedata.name(odd[0], "control character").lower()
    cure = "Type a plain space there." if odd[0].isspace() else "Remove it, or put the text in straight quotes."
    return f"Line {line} has U+{ord(odd[0]):04X} ({name}). {cure}"


def beside(extends: object, folder: str) -> str:
    if not isinstance(extends, str):
        raise PolicyError("extends: expected one profile's name or one .toml file's path.")
    return os.path.join(folder, os.path.expanduser(extends)) if extends.lower().endswith(".toml") else extends


def read_mount(table: object, folder: str) -> Mount:
    if isinstance(table, dict):
        for key in table.keys() - _MOUNT_KEYS:
            raise PolicyError(f"mounts: {key[:100]!r} is not a key of a mount. {values.suggestion(key, _MOUNT_KEYS)}")
    if (
        not isinstance(table, dict)
        or not isinstance(table.get("host"), str)
        or not table["host"]
        or "guest" not in table
    ):
        raise PolicyError('mounts: expected tables such as { host = "./in", guest = "/workspace/in" }.')
    return Mount(
        os.path.join(folder, os.path.expanduser(table["host"])), **{key: table[key] for key in table.keys() - {"host"}}
    )
