"""Finds the values of `env` in text, at a cost that does not grow with how many there have been."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator

MASK = "[masked]"
# Masking a value such as "1" would leave the code unreadable, and hide nothing.
SHORTEST_MASKED = 4

_RECOGNISABLE = 16
# Up to this many different starts, a search for each is quicker than a look at each place in the text.
_FEW = 64
# A message or a table may have shortened a long value to its start and some dots.
_REST_OF_SHORTENED = re.compile(r"\S{0,300}?(?=\.\.\.|…)")


class Masks:
    def __init__(self) -> None:
        self.longest = 0
        self._values: set[str] = set()
        self._lengths: defaultdict[str, list[int]] = defaultdict(list)  # longest first, by the values' first characters
        self._long_starts: set[str] = set()

    def add(self, values: Iterable[str]) -> None:
        for value in values:
            if len(value) >= SHORTEST_MASKED:
                # Also as it looks once a command line or a message has quoted it. repr() escapes an apostrophe only
                # where the text holds a double quote too.
                for form in {value, value.replace("'", "'\"'\"'"), repr(value)[1:-1], repr(f'"{value}')[2:-1]}:
                    self._add(form)

    def forms(self) -> list[str]:
        return list(self._values)

    def masked(self, text: str) -> str:
        pieces, done = [], 0
        for start, end in self.spans(text):
            pieces += [text[done:start], MASK]
            done = end
        return "".join([*pieces, text[done:]]) if pieces else text

    def spans(self, text: str) -> Iterator[tuple[int, int]]:
        """From the left, each the longest match at its place."""
        done = 0
        for start in self._candidates(text):
            if start >= done and (end := self._end_of_match(text, start)):
                yield start, (done := end)

    def _add(self, form: str) -> None:
        self._values.add(form)
        self.longest = max(self.longest, len(form))
        if len(form) not in (lengths := self._lengths[form[:SHORTEST_MASKED]]):
            lengths[:] = sorted([*lengths, len(form)], reverse=True)
        if len(form) > _RECOGNISABLE:
            self._long_starts.add(form[:_RECOGNISABLE])

    def _candidates(self, text: str) -> Iterable[int]:
        if len(self._lengths) > _FEW:
            return (at for at in range(len(text)) if text[at : at + SHORTEST_MASKED] in self._lengths)
        found = []
        for beginning in self._lengths:
            at = -1
            while (at := text.find(beginning, at + 1)) >= 0:
                found.append(at)
        return sorted(found)

    def _end_of_match(self, text: str, start: int) -> int:
        is_long_start = text[start : start + _RECOGNISABLE] in self._long_starts
        for length in self._lengths[text[start : start + SHORTEST_MASKED]]:
            may_match = start + length <= len(text) and (is_long_start or length <= _RECOGNISABLE)
            if may_match and text[start : start + length] in self._values:
                return start + length
        shortened = is_long_start and _REST_OF_SHORTENED.match(text, start + _RECOGNISABLE)
        return shortened.end() if shortened else 0
