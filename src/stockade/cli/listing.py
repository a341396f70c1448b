"""Lays code out for a person to judge, so that neither padding nor a long line can push any of it out of sight."""

import itertools
import re
import shutil
import unicodedata
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from stockade.cli.printing import code_line
from stockade.results import Finding

_CONTEXT = 2  # lines on each side of a flagged one, not counting blank ones
_CONTEXT_ROWS = 3
_PADDING = re.compile(r" {41,}")


class Row(NamedTuple):
    text: str
    is_flagged: bool = False


class Listing:
    def __init__(self, code: str, flagged: Collection[int], width: int) -> None:
        # Not splitlines(), which also breaks where the interpreter does not.
        self._lines = code.removesuffix("\n").split("\n")
        self._flagged = {min(max(number, 1), len(self._lines)) for number in flagged}
        self._digits = len(str(len(self._lines)))
        self._room = max(width - self._digits - 6, 10)

    def whole(self) -> Iterator[Row]:
        for is_blank, group in itertools.groupby(range(1, len(self._lines) + 1), self._is_blank):
            numbers = list(group)
            if is_blank and len(numbers) > 2:
                yield self._note(f"{len(numbers):,} blank lines")
            else:
                for number in numbers:
                    yield from self._rows(number)

    def excerpt(self) -> Iterator[Row]:
        """Every flagged line in full, with its neighbours. Each gap is announced."""
        filled = [number for number in range(1, len(self._lines) + 1) if not self._is_blank(number)]
        places = [place for place, number in enumerate(filled) if number in self._flagged]
        shown = {number for place in places for number in filled[max(place - _CONTEXT, 0) : place + _CONTEXT + 1]}
        previous = 0
        for number in sorted(shown):
            yield from self._gap(previous + 1, number)
            rows = list(self._rows(number))
            if number not in self._flagged and len(rows) > _CONTEXT_ROWS + 1:
                rows[_CONTEXT_ROWS:] = [self._note(f"the rest of line {number} not shown")]
            yield from rows
            previous = number
        yield from self._gap(previous + 1, len(self._lines) + 1)

    def _gap(self, start: int, stop: int) -> Iterator[Row]:
        if not all(map(self._is_blank, range(start, stop))):
            yield self._note(
                f"lines {start} to {stop - 1} not shown" if stop - start > 1 else f"line {start} not shown"
            )
        elif stop - start > 2:
            yield self._note(f"{stop - start:,} blank lines")
        else:
            for number in range(start, stop):
                yield from self._rows(number)

    def _is_blank(self, number: int) -> bool:
        return number not in self._flagged and not self._lines[number - 1].strip(" \t")

    def _rows(self, number: int) -> Iterator[Row]:
        is_flagged = number in self._flagged
        text = _PADDING.sub(lambda run: f" [{len(run[0]):,} spaces] ", code_line(self._lines[number - 1]))
        for index, piece in enumerate(wrapped(text, self._room)):
            yield Row(f"{'>' if is_flagged else ' '} {'' if index else number:>{self._digits}} | {piece}", is_flagged)

    def _note(self, text: str) -> Row:
        """With a margin of its own, so that no code can pass for one."""
        return Row(f"  {'':>{self._digits}} : ({text})")


def findings_from_json(listed: Iterable[Mapping[str, Any]]) -> list[Finding]:
    return [Finding(each["line"], each["rule"], each["severity"], each["message"]) for each in listed]


def whole_code(code: str, findings: Iterable[Finding], indent: int = 0) -> list[str]:
    """For stdout, where it is wrapped only on a terminal."""
    flagged = [finding.line for finding in findings if finding.is_flagged]
    return [row.text for row in Listing(code, flagged, shutil.get_terminal_size((1 << 30, 0)).columns - indent).whole()]


def wrapped(text: str, room: int) -> Iterator[str]:
    start = used = 0
    for index, character in enumerate(text):
        columns = 2 if unicodedata.east_asian_width(character) in "WF" else 1
        if used + columns > room:
            yield text[start:index]
            start, used = index, 0
        used += columns
    yield text[start:]
