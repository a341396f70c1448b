"""Globs, matched a name at a time. As one regular expression, a model's pattern could stall the host for hours."""

import fnmatch
import re

from stockade.errors import InvalidArgument

_LONGEST = 1000
_MOST_ALTERNATIVES = 32
_BRACES = re.compile(r"\{([^{}]*)\}")
_MAGIC = re.compile(r"[*?\[{]")


def split(pattern: str) -> tuple[str, str]:
    """The folders at its start that are spelled out, with their last slash, and the rest."""
    magic = _MAGIC.search(pattern)
    end = pattern.rfind("/", 0, magic.start() if magic else None) + 1
    return pattern[:end], pattern[end:]


def matching(pattern: str, paths: list[str]) -> list[str]:
    alternatives = [each.split("/") for each in _expanded(pattern)]
    return [path for path in paths if any(_matches(parts, path.split("/")) for parts in alternatives)]


def _expanded(pattern: str) -> list[str]:
    if len(pattern) > _LONGEST:
        raise InvalidArgument(f"the pattern is over {_LONGEST} characters")
    waiting, done = [pattern], []
    while waiting:
        text = waiting.pop()
        if braces := _BRACES.search(text):
            waiting += [text[: braces.start()] + each + text[braces.end() :] for each in braces[1].split(",")]
        else:
            done.append(text)
        if len(waiting) + len(done) > _MOST_ALTERNATIVES:
            raise InvalidArgument(f"the pattern has over {_MOST_ALTERNATIVES} alternatives")
    return done


def _matches(parts: list[str], names: list[str]) -> bool:
    reached = {0}  # how many names the parts so far can have used
    for part in parts:
        if part == "**":
            for index, name in enumerate(names):
                if index in reached and not name.startswith("."):
                    reached.add(index + 1)
        else:
            reached = {index + 1 for index in reached if index < len(names) and _fits(names[index], part)}
        if not reached:
            return False
    return len(names) in reached


def _fits(name: str, part: str) -> bool:
    return (part.startswith(".") or not name.startswith(".")) and fnmatch.fnmatchcase(name, part)
