"""Globs in gitignore's syntax. Standard library only, and no glob can make matching slow."""

import fnmatch
import re
from collections.abc import Callable, Iterable
from typing import NamedTuple

_Matcher = Callable[[str], object]

_TOKEN = re.compile(r"\\(.)|\[[!^]?+\]?+(?:\[:[a-z]{5,6}:\]|\\.|[^\]])*+\]|\[", re.DOTALL)
_CLASSES = {"alpha": "a-zA-Z", "digit": "0-9", "alnum": "a-zA-Z0-9", "lower": "a-z", "upper": "A-Z", "space": " \t"}
_CLASSES |= {"xdigit": "0-9a-fA-F", "blank": " \t", "cntrl": "\x01-\x1f\x7f", "print": " -~"}
_CLASSES |= {"graph": '"!#-~', "punct": '"!#-/:-@[-`{-~'}  # a leading ! would negate them
_LONGEST = 1000


class _Glob(NamedTuple):
    is_negated: bool
    only_folders: bool
    is_anchored: bool
    parts: list[_Matcher | None]  # None for **
    literal: str  # text that every name which it matches holds


class Globs:
    def __init__(self, lines: Iterable[str]) -> None:
        self._globs = [glob for line in lines if (glob := _parse(line))][::-1]
        self.literals = {glob.literal for glob in self._globs if not glob.is_negated}

    def verdict(self, path: str, is_folder: bool) -> bool | None:
        """By the last glob that matches `path` itself, or None. What holds for its folder is the caller's to add."""
        names = path.split("/")
        for glob in self._globs:
            may_fit = glob.literal in names[-1] and (is_folder or not glob.only_folders)
            if may_fit and _fits(glob.parts, names if glob.is_anchored else names[-1:]):
                return not glob.is_negated
        return None


def _parse(line: str) -> _Glob | None:
    text = line.rstrip(" ")
    text += " " * (text.endswith("\\") and text != line)
    if text.startswith("#") or len(text) > _LONGEST:
        return None
    is_negated, only_folders = text.startswith("!"), text.endswith("/")
    text = text.removeprefix("!").removesuffix("/")
    if not text:
        return None
    names = text.removeprefix("/").split("/")
    if "/" in text and names[-1] == "**":
        names.append("*")  # all that is inside, but not the folder
    parts = [None if name == "**" else _matcher(name) for name in names]
    literal = max(re.split(r"[*?]", _TOKEN.sub("*", names[-1])), key=len)
    return _Glob(is_negated, only_folders, "/" in text, parts, literal)


def _matcher(name: str) -> _Matcher:
    def for_fnmatch(token: re.Match[str]) -> str:
        if token[1] or token[0] == "[":
            return f"[{token[0][-1]}]" if token[0][-1] in "*?[" else token[0][-1]
        listed = re.sub(r"\[:([a-z]+):\]|\\(.)", lambda each: each[2] or _CLASSES.get(each[1], ""), token[0])
        return f"[!{listed[2:]}" if listed.startswith("[^") else listed

    if not re.search(r"[*?\[\\]", name):
        return name.__eq__
    return re.compile(fnmatch.translate(_TOKEN.sub(for_fnmatch, name))).match


def _fits(parts: list[_Matcher | None], names: list[str]) -> bool:
    reached = {0}
    for part in parts:
        if part is None:
            reached = set(range(min(reached), len(names) + 1))
        elif not (reached := {at + 1 for at in reached if at < len(names) and part(names[at])}):
            return False
    return len(names) in reached
