"""The trail of a sandbox whose `env` comes from the agent's side, as it does in the server."""

import re
from collections.abc import Mapping
from typing import Any

from stockade.gate.audit import trail

_MOST_VALUES = 500
_MOST_CHARACTERS = 1 << 20


class ClientTrail(trail.Trail):
    """Values are masked only in what the sandbox prints, which it could have kept back anyway.

    Masking them everywhere would let a client blank out its own code, paths and hosts by passing them as values.
    """

    def __init__(self, sandbox_id: str, metadata: dict[str, Any]) -> None:
        super().__init__(sandbox_id, metadata)
        self._lasting: set[str] | None = None  # the sandbox's own, which come first
        self._recent: dict[str, None] = {}

    def hide(self, env: Mapping[str, str]) -> None:
        values = [each for each in env.values() if len(each) >= trail._SHORTEST_MASKED]
        forms = [form for each in values for form in (each, repr(each)[1:-1])]
        if self._lasting is None:
            self._lasting = set(forms)
            return
        for form in forms:
            self._recent[form] = self._recent.pop(form, None)
        size = sum(map(len, self._recent)) if forms else 0
        while len(self._recent) > _MOST_VALUES or size > _MOST_CHARACTERS:
            oldest = next(iter(self._recent))
            size -= len(oldest)
            del self._recent[oldest]

    def _bounded(self, text: str) -> str:
        if len(text) <= trail._LONGEST_OUTPUT:
            return self._part(text, 0, len(text))
        half = trail._LONGEST_OUTPUT // 2
        return f"{self._part(text, 0, half)}\n[... cut ...]\n{self._part(text, len(text) - half, len(text))}"

    def _part(self, text: str, start: int, end: int) -> str:
        """Also masks the half of a value that lies across either end."""
        hidden = bytearray(end - start)
        for value in (*(self._lasting or ()), *self._recent) if text else ():
            at = max(0, start - len(value) + 1)
            while (at := text.find(value, at, end + len(value) - 1)) >= 0:
                first, last = max(at, start) - start, min(at + len(value), end) - start
                hidden[first:last] = b"\1" * (last - first)
                at += len(value)
        runs = re.finditer(b"(\1+)|\0+", hidden)
        return "".join(trail.MASK if run[1] else text[start + run.start() : start + run.end()] for run in runs)
