"""Says what became of an action or a sandbox. The page only shows these words, so a search can find them all."""

import enum
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Literal

from stockade.backends.shared import owners
from stockade.errors import CloseReason
from stockade.gate.approval import POLICY, UNANSWERED
from stockade.gate.audit import actions
from stockade.gate.audit.log import AuditRecord

# Of a sandbox with no end on record, it is that of the process which made it.
Life = Literal["ended"] | owners.Liveness
Words = dict[str, str]


class Phrase(enum.Enum):
    """Its text, and its tone."""

    ALLOWED = "Allowed", "plain"
    PARTLY_REFUSED = "Refused in part", "warn"
    REFUSED = "Refused by policy", "bad"
    WAITING = "Waiting for approval", "warn"
    UNANSWERED = "Not answered", "plain"
    NO_ANSWER = "No answer recorded", "plain"
    APPROVED = "Approved by {}", "good"
    GRANTED = "Approved for this sandbox by {}", "good"
    DENIED = "Denied by {}", "bad"
    BY = "By {}", "good"

    DID_NOT_RUN = "Did not run", "plain"
    DID_NOT_START = "Did not start", "bad"
    WITHDRAWN = "Withdrawn by the agent", "plain"
    ENDED_FIRST = "The sandbox ended first", "plain"
    RUNNING = "Running", "good"
    OPEN = "Open", "good"
    ORPHANED = "Its caller died", "bad"
    NO_END = "No end recorded", "plain"
    DONE = "Done", "plain"
    SENT = "Sent", "plain"
    OK = "OK", "good"
    FAILED = "Failed", "bad"
    EXITED = "Failed, exit {}", "bad"
    TIMED_OUT = "Timed out", "bad"
    OUT_OF_MEMORY = "Out of memory", "bad"
    CANCELLED = "Cancelled", "plain"
    SIGNALLED = "Killed by {}", "warn"
    FAULTED = "Crashed with {}", "bad"
    KERNEL_EXITED = "The kernel exited", "warn"
    CUT_OFF = "Cut off", "warn"
    CUT_OFF_BY_END = "Cut off as the sandbox ended", "warn"
    CUT_OFF_TO_SAVE = "Cut off as the sandbox was saved", "warn"
    CUT_OFF_BY_RULE = "Cut off by a rule", "bad"

    CLOSED = "Closed", "plain"
    KILLED = "Killed", "warn"
    LOST = "Lost with the server", "bad"
    CRASHED = "Crashed", "bad"
    LIFETIME = "Its time ran out", "plain"
    IDLE = "Closed when idle", "plain"
    OUT_OF_DISK = "Out of disk", "bad"
    UNRESPONSIVE = "Stopped answering", "bad"
    PROTOCOL = "Broke the protocol", "bad"
    EVICTED = "Evicted", "bad"
    PREEMPTED = "Pre-empted", "bad"
    TIME_LIMIT = "At the scheduler's time limit", "bad"
    SAVED = "Put on disk", "plain"
    PAUSED = "Paused", "warn"
    OTHER = "Ended: {}", "plain"

    RULE = "rule {}", "plain"
    SECRETS = "secrets {}", "plain"

    def __call__(self, value: object = "") -> Words:
        text, tone = self.value
        return {"text": text.replace("{}", str(value)), "tone": tone}


_OUTCOMES = {
    "ok": Phrase.OK,
    "timeout": Phrase.TIMED_OUT,
    "memory": Phrase.OUT_OF_MEMORY,
    "closed": Phrase.CUT_OFF,
    "cancelled": Phrase.CANCELLED,
    "refused": Phrase.CUT_OFF_BY_RULE,
}
_CLOSINGS: dict[object, Phrase] = {
    CloseReason.CLOSED: Phrase.CLOSED,
    CloseReason.LIFETIME: Phrase.LIFETIME,
    CloseReason.IDLE: Phrase.IDLE,
    CloseReason.MEMORY: Phrase.OUT_OF_MEMORY,
    CloseReason.DISK: Phrase.OUT_OF_DISK,
    CloseReason.CRASHED: Phrase.CRASHED,
    CloseReason.UNRESPONSIVE: Phrase.UNRESPONSIVE,
    CloseReason.PROTOCOL: Phrase.PROTOCOL,
    CloseReason.EVICTED: Phrase.EVICTED,
    CloseReason.PREEMPTED: Phrase.PREEMPTED,
    CloseReason.TIME_LIMIT: Phrase.TIME_LIMIT,
    CloseReason.SAVED: Phrase.SAVED,
}
_FAULTS = ("SIGSEGV", "SIGBUS", "SIGILL", "SIGFPE", "SIGABRT", "SIGSYS", "SIGTRAP")
_DONE_BY_HAND = ("control", "desktop", "input")
# All that a row may show and its records need not hold.
VOCABULARY = " ".join(
    [*(each.value[0] for each in Phrase), *actions.LISTED_KINDS, actions.PRUNED, actions.CONTINUED, "True False None"]
).casefold()
# Those that a cell, a command or a file call may show where nothing refused it and it did not fail.
_USUAL_PHRASES = (Phrase.ALLOWED, Phrase.OK, Phrase.RUNNING, Phrase.ORPHANED, Phrase.NO_END, Phrase.DONE)
USUAL = "\n".join([*(each.value[0] for each in _USUAL_PHRASES), "code", "command", "file"]).casefold()


@dataclass
class Story:
    """The records of one action, or of one sandbox's start and end."""

    opening: AuditRecord  # its decision, or else its question
    was_asked: bool
    ending: AuditRecord | None = None

    @property
    def is_sandbox(self) -> bool:
        return self.opening.kind == "sandbox"

    @property
    def decision(self) -> dict[str, Any] | None:
        return self.opening.body.get("decision")

    @property
    def is_over(self) -> bool:
        was_refused = self.decision is not None and not self.decision.get("allow")
        return bool(self.ending or was_refused or actions.is_instant(self.opening))

    @property
    def life(self) -> Life:
        """For a sandbox's."""
        body = self.opening.body
        return "ended" if self.ending else owners.liveness_of(body.get("pid"), body.get("pid_mark"))


def opens(record: AuditRecord) -> bool:
    return record.kind == "question" or record.kind in actions.LISTED_KINDS


def stories_in(records: Iterable[AuditRecord]) -> dict[str, Story]:
    found: dict[str, Story] = {}
    for record in sorted(records, key=lambda each: each.seq):
        story = found.get(record.id)
        if opens(record):
            found[record.id] = Story(record, was_asked=bool(story) or record.kind == "question")
        elif story and record.kind == "backend":  # "auto" has chosen, or a rollback has revived it
            story.opening.body.update(record.body)
            story.ending = None
        elif story and record.kind in actions.ENDINGS:
            story.ending = record
    return found


def verdict(story: Story, life: Life) -> Words | None:
    by, decision = story.opening.decided_by, story.decision
    if story.opening.kind == "question":
        still = {} if story.ending else {"alive": Phrase.WAITING, "unknown": Phrase.NO_ANSWER}
        return still.get(life, Phrase.UNANSWERED)()
    if decision is None:
        return Phrase.BY(by) if by else None
    if not decision.get("allow"):
        if by not in (POLICY, ""):
            return Phrase.DENIED(by)
        return Phrase.UNANSWERED() if str(decision.get("reason")).startswith(UNANSWERED) else Phrase.REFUSED()
    if by in (POLICY, ""):
        return Phrase.PARTLY_REFUSED() if story.ending and story.ending.body.get("denials") else Phrase.ALLOWED()
    if decision.get("scope") == "sandbox":
        return Phrase.GRANTED(by)
    return Phrase.BY(by) if story.opening.kind in _DONE_BY_HAND and not story.was_asked else Phrase.APPROVED(by)


def result(story: Story, life: Life) -> Words | None:
    opening, ending = story.opening, story.ending and story.ending.body
    if story.is_sandbox:
        return closing(ending) if ending else _unended(Phrase.RUNNING, life)
    if opening.kind == "question":
        if ending:
            return Phrase.WITHDRAWN() if ending.get("outcome") == "cancelled" else Phrase.ENDED_FIRST()
        return Phrase.ORPHANED() if life == "gone" else Phrase.DID_NOT_RUN() if life == "ended" else None
    if story.decision is not None and not story.decision.get("allow"):
        return Phrase.DID_NOT_RUN()
    if ending:
        return _outcome(ending)
    if actions.is_instant(opening):
        return Phrase.SENT() if opening.kind in ("connection", "input") else Phrase.DONE()
    return _unended(Phrase.OPEN if opening.kind == "connection" or "port" in opening.body else Phrase.RUNNING, life)


def notes(story: Story) -> list[str]:
    """The rule that decided it, the secrets that it used, and a refusal that a person's yes would hide."""
    decision, secrets = story.decision or {}, story.opening.body.get("secrets")
    rule, was_refused = decision.get("entry") or decision.get("rule"), story.ending and story.ending.body.get("denials")
    found = [
        rule and Phrase.RULE(rule),
        secrets and Phrase.SECRETS(", ".join(secrets)),
        was_refused and story.opening.decided_by != POLICY and Phrase.PARTLY_REFUSED(),
    ]
    return [each["text"] for each in found if each]


def _unended(going_on: Phrase, life: Life) -> Words:
    return {"alive": going_on, "gone": Phrase.ORPHANED}.get(life, Phrase.NO_END)()


def _outcome(ending: dict[str, Any]) -> Words:
    outcome, error = str(ending.get("outcome")), str(ending.get("error"))
    if outcome == "error":
        return Phrase.EXITED(ending["exit_code"]) if ending.get("exit_code") else Phrase.FAILED()
    if outcome == "closed" and "error" in ending:
        return Phrase.CUT_OFF_TO_SAVE() if "put it on disk" in error else Phrase.CUT_OFF_BY_END()
    if outcome == "crashed":
        if signal := re.match(r"Killed: .* by (\w+)", error):
            return (Phrase.FAULTED if signal[1] in _FAULTS else Phrase.SIGNALLED)(signal[1])
        causes = {"StartError": Phrase.DID_NOT_START, "ExitError": Phrase.KERNEL_EXITED}
        return causes.get(error.partition(":")[0], Phrase.CRASHED)()
    return _OUTCOMES.get(outcome, Phrase.OTHER)(outcome)


def closing(ending: dict[str, Any]) -> Words:
    reason, detail = ending.get("reason"), str(ending.get("detail") or "")
    if "outcome" in ending:
        return Phrase.DID_NOT_START()
    if reason == CloseReason.CRASHED and detail.startswith("the server stopped"):
        return Phrase.LOST()
    if reason == CloseReason.CLOSED and detail:  # by anyone but its caller
        return Phrase.KILLED()
    return _CLOSINGS.get(reason, Phrase.OTHER)(reason)
