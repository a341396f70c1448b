"""What one sandbox writes to the log, with the values of its `env` masked and its output bounded."""

import asyncio
import base64
import logging
import os
import re
from collections.abc import Mapping, Sequence
from typing import Any

from stockade.backends.shared import owners
from stockade.errors import AuditError, SandboxClosed
from stockade.gate.actions import Action
from stockade.gate.approval import Decision
from stockade.gate.audit import store, writer
from stockade.gate.audit.masking import MASK, SHORTEST_MASKED, Masks
from stockade.gate.audit.store import new_id
from stockade.gate.screening import Screened
from stockade.policy import Policy
from stockade.protocol import wire
from stockade.redrawing import redrawn, redraws
from stockade.results import Execution

_LONGEST_OUTPUT = 8000
_LONGEST_CALL = 1000
_MOST_REDRAWN = 60_000
_MOST_LISTED = 100
_MOST_FIGURES = 4
_MOST_VALUES = 500
_MOST_CHARACTERS = 1 << 20
_ROOM_FOR_FIGURES = 300_000
# These hold our own words. Masking them for a value such as "error" would change what the record says.
_NEVER_MASKED = frozenset(
    {"outcome", "rule", "severity", "kind", "scope", "language", "operation", "action", "figures", "pid_mark"}
)

_logger = logging.getLogger("stockade")


class Trail:
    def __init__(self, sandbox_id: str, metadata: dict[str, Any]) -> None:
        self.id = new_id()
        self.sandbox_id = sandbox_id
        self.metadata = metadata
        self._path = store.default_path()
        self._masks = Masks()
        self._in_output: dict[str, None] = {}
        self._hidden: dict[str, None] = {}

    def hide(self, env: Mapping[str, str]) -> None:
        """From now on, since the agent may have kept a value that one call gave it."""
        if env:
            self._masks.add(env.values())
            self._hidden.update(dict.fromkeys(env.values()))

    def hide_in_output(self, values: Sequence[str]) -> None:
        """Only in what the sandbox prints, for values that somebody else may have chosen. The last ones count."""
        latest = [each for each in values if len(each) >= SHORTEST_MASKED][-_MOST_VALUES:]
        self._in_output.update({form: None for each in latest for form in (each, repr(each)[1:-1])})

    def hidden_in_output(self) -> list[str]:
        return list(self._in_output)

    def hidden(self) -> list[str]:
        return list(self._hidden)

    async def record(self, kind: str, record_id: str, body: dict[str, Any], decided_by: str = "") -> None:
        text = wire.dumps(self._masked(body) if self._masks.longest else body).decode()
        await writer.commit(self._path, store.Entry(kind, record_id, self.id, self.sandbox_id, decided_by, text))

    async def record_afterwards(self, kind: str, record_id: str, body: dict[str, Any]) -> None:
        """For what has happened already: failing the call now would only lose its result as well."""
        try:
            await self.record(kind, record_id, body)
        except AuditError as error:
            _logger.error("A record of kind %r is missing from the audit log: %s", kind, error.__cause__ or error)

    async def record_start(
        self, policy: Policy, backend: str, env: Mapping[str, str], origin: Mapping[str, str] | None = None
    ) -> None:
        body = {"backend": backend, "profile": policy.profile, "policy": policy.to_dict(), "metadata": self.metadata}
        owner = {"user": store.user_name(), "pid": os.getpid(), "pid_mark": owners.mark_of(os.getpid())}
        owner |= {"origin": origin} if origin else {}
        await self.record("sandbox", self.id, {**body, "env": dict.fromkeys(env, MASK), **owner})

    async def record_action(
        self, action_id: str, action: "Action", screened: "Screened", decision: Decision | None
    ) -> None:
        """With no decision yet, this records the question."""
        body = {"code": screened.text, **action.details, "metadata": self.metadata}
        if action.is_guests:
            body["code"] = self._bounded(screened.text, _LONGEST_CALL)
        body["findings"] = [vars(finding) for finding in screened.findings]
        if action.language:
            body["language"] = action.language
        if action.env:
            body["env"] = {name: value if name in screened.env_as_code else MASK for name, value in action.env.items()}
        if decision is None:
            await self.record("question", action_id, {**body, "action": action.kind})
            return
        body["decision"] = {"allow": decision.allow, "reason": decision.reason, "scope": decision.scope}
        if screened.violation:
            body["decision"]["rule"] = screened.violation.rule
        await self.record(action.kind, action_id, body, decision.by or "")

    async def record_outcome(
        self, action_id: str, result: Execution | BaseException | dict[str, Any], output: Mapping[str, str] = {}
    ) -> None:
        """`output` is what an execution had printed and displayed when it was cut short."""
        if isinstance(result, Execution):
            body = self._summary(result)
        elif isinstance(result, asyncio.CancelledError):
            body = {"outcome": "cancelled"}
        elif isinstance(result, BaseException):
            outcome = "closed" if isinstance(result, SandboxClosed) else "error"
            body = {"outcome": outcome, "error": self._bounded(f"{type(result).__name__}: {result}")}
        else:
            body = {"outcome": "ok", **result}
            if "results" in body:
                body["results"] = self._bounded(body["results"])
            if isinstance(body.get("error"), str):
                body["error"] = self._bounded(body["error"], _LONGEST_CALL)
        await self.record_afterwards(
            "outcome", action_id, body | {name: self._output(text) for name, text in output.items()}
        )

    def _summary(self, run: Execution) -> dict[str, Any]:
        return {
            "outcome": run.outcome,
            "exit_code": run.exit_code,
            "error": run.error and self._bounded(str(run.error)),
            "stdout": self._output(run.stdout),
            "stderr": self._output(run.stderr),
            "results": self._bounded("\n".join(result.text or "" for result in run.results)),
            "duration": round(run.duration, 6),
            "cpu_time": round(run.cpu_time, 6),
            "peak_memory": run.peak_memory,
            "changed_files": [
                {"path": each.path[:500], "kind": each.kind} for each in run.changed_files[:_MOST_LISTED]
            ],
            "denials": [vars(denial) for denial in run.denials],
            **_figures(run),
        }

    def _output(self, text: str) -> str:
        """Exact if it fits. If not, redraws go first, after masking, since one may overwrite half of a value."""
        if len(text) > _LONGEST_OUTPUT and redraws(text):
            text = redrawn(self._masked(self._bounded(text, _MOST_REDRAWN)))
        return self._bounded(text)

    def _bounded(self, text: str, longest: int = _LONGEST_OUTPUT) -> str:
        half = longest // 2
        if values := self.hidden_in_output():
            values += self._masks.forms()
            parts = [(0, len(text))] if len(text) <= longest else [(0, half), (len(text) - half, len(text))]
            return "\n[... cut ...]\n".join(_masked_part(text, start, end, values) for start, end in parts)
        if len(text) <= longest:
            return text
        # Masked before the cut, which could otherwise leave half of a value showing.
        reach = half + self._masks.longest
        head, tail = self._masked_up_to(text[:reach], half), self._masked_from(text[-reach:], half)
        return f"{head}\n[... cut ...]\n{tail}"

    def _masked_up_to(self, text: str, length: int) -> str:
        ends = (end for start, end in self._masks.spans(text) if start < length)
        return str(self._masked(text[: max(length, *ends, 0)]))[:length]

    def _masked_from(self, text: str, length: int) -> str:
        cut = len(text) - length
        starts = (start for start, end in self._masks.spans(text) if end > cut)
        return str(self._masked(text[min(cut, *starts, cut) :]))[-length:]

    def _masked(self, value: Any, own_keys: bool = True) -> Any:
        if isinstance(value, str):
            return self._masks.masked(value)
        if isinstance(value, list | tuple):
            return [self._masked(each, own_keys) for each in value]
        if not isinstance(value, dict):
            return value
        if not own_keys:
            return {self._masked(key): self._masked(each, False) for key, each in value.items()}
        return {
            key: each if key in _NEVER_MASKED else self._masked(each, own_keys=key not in ("metadata", "env"))
            for key, each in value.items()
        }


def _figures(run: Execution) -> dict[str, Any]:
    kept: list[dict[str, str]] = []
    room, dropped = _ROOM_FOR_FIGURES, 0
    for result in run.results:
        image = result.png or result.jpeg
        if image and len(image) <= room and len(kept) < _MOST_FIGURES:
            room -= len(image)
            kept.append({"mime": "image/png" if result.png else "image/jpeg", "data": base64.b64encode(image).decode()})
        elif image or result.svg:
            dropped += 1
    return {name: each for name, each in (("figures", kept), ("figures_dropped", dropped)) if each}


class ClientTrail(Trail):
    """For a sandbox whose `env` comes from the agent's side, as it does in the server.

    Values are masked only in what the sandbox prints, which it could have kept back anyway. Masking them everywhere
    would let a client blank out its own code, paths and hosts by passing them as values.
    """

    def __init__(self, sandbox_id: str, metadata: dict[str, Any]) -> None:
        super().__init__(sandbox_id, metadata)
        self._lasting: set[str] | None = None  # the sandbox's own, which come first
        self._recent: dict[str, None] = {}

    def hide(self, env: Mapping[str, str]) -> None:
        values = [each for each in env.values() if len(each) >= SHORTEST_MASKED]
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

    def hidden_in_output(self) -> list[str]:
        return [*super().hidden_in_output(), *self._recent, *(self._lasting or ())]


def _masked_part(text: str, start: int, end: int, values: Sequence[str]) -> str:
    """Also masks the half of a value that lies across either end. No choice of values makes it slow."""
    hidden = bytearray(end - start)
    for value in values if text else ():
        at = max(0, start - len(value) + 1)
        while (at := text.find(value, at, end + len(value) - 1)) >= 0:
            first, last = max(at, start) - start, min(at + len(value), end) - start
            hidden[first:last] = b"\1" * (last - first)
            at += len(value)
    runs = re.finditer(b"(\1+)|\0+", hidden)
    return "".join(MASK if run[1] else text[start + run.start() : start + run.end()] for run in runs)
