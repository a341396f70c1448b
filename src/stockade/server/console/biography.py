"""What the log and the disk hold of one sandbox: its runs, its family, its ports and its changes. It blocks."""

import contextlib
import dataclasses
import sys
from typing import Any

from stockade.errors import StockadeError
from stockade.gate.audit.log import AuditRecord
from stockade.sandbox.snapshot import PORTABLE_FORM
from stockade.server.console import states
from stockade.server.console.history import History, Row
from stockade.server.hosted import ID_PATTERN

_MOST_LISTED = 50
_TAKES = "take the snapshot "
_MOST_FILES, _MOST_BYTES = 500, 2 << 20  # in a diff


def summary(history: History, name: str) -> dict[str, Any] | None:
    """The latest sandbox with that id or label. A server's has a run, and a trail, for each time that it resumed."""
    last = history.last(sandbox=name)
    if last is None or not last.sandbox:
        return None
    starts = _starts(history, last)
    found = {"sandbox": last.sandbox, "sandbox_id": last.sandbox_id, "first": 1, "metadata": {}, "ending": None}
    if not starts:
        end = history.last(sandbox=last.sandbox, kinds=["closed"])
        ended = (
            {"state": states.closing(end.body), "ending": {**end.body, "time": end.time}} if end else {"state": None}
        )
        return found | ended | {"is_pruned": history.seqs.start > 1}
    ((row, story),) = history.rows(history.stories_of(starts[:1]).values())
    origin, is_pruned = starts[-1].body.get("origin"), _is_resumed(starts[-1])
    return found | {
        "sandbox": last.sandbox_id if _is_served(starts[0]) else story.opening.sandbox,
        "is_served": _is_served(starts[0]),
        "first": 1 if is_pruned else starts[-1].seq,
        "is_pruned": is_pruned,
        "started_at": None if is_pruned else starts[-1].time,
        "origin": None if is_pruned else origin,
        **{key: story.opening.body.get(key) for key in ("backend", "policy", "metadata")},
        "state": row["result"],
        "may_change": row["may_change"],
        "ending": story.ending and {**story.ending.body, "time": story.ending.time},
    }


def _starts(history: History, last: AuditRecord) -> list[AuditRecord]:
    """The newest first. A label of the library's may be that of other sandboxes too."""
    own = history.last(ids=[last.sandbox], kinds=["sandbox"])
    if own and not _is_served(own):
        return [own]
    found: list[AuditRecord] = []
    for start in history.since(1, None, sandbox=last.sandbox_id, kinds=["sandbox"]):
        if own or _is_served(start):
            found.append(start)
        if not _is_resumed(start):
            break
    return found


def _is_served(start: AuditRecord) -> bool:
    return bool(ID_PATTERN.fullmatch(start.sandbox_id)) and "api_key" in start.body.get("metadata", {})


def _parent_of(start: AuditRecord) -> str | None:
    return (start.body.get("origin") or {}).get("sandbox_id")


def _is_resumed(start: AuditRecord) -> bool:
    return _is_served(start) and _parent_of(start) == start.sandbox_id


def surroundings(history: History, about: dict[str, Any]) -> dict[str, Any]:
    """`about` is its summary."""
    origin = about.get("origin") or {}
    parent = _parent(history, about) if origin else None
    siblings = _children(history, parent or {"sandbox_id": origin["sandbox_id"], "first": 1}) if origin else []

    def controls(text: str) -> list[tuple[Row, states.Story]]:
        found = history.since(about["first"], _MOST_LISTED, sandbox=about["sandbox"], kinds=["control"], text=text)
        return history.rows(history.stories_of(found).values())

    return {
        "sandbox_id": about["sandbox_id"],
        "is_served": about.get("is_served"),
        "parent": {"sandbox": parent and parent["sandbox"], **origin} if origin else None,
        "siblings": [each for each in siblings if each["sandbox_id"] != about["sandbox_id"]],
        "children": _children(history, about),
        "snapshots": [
            {"name": row["first_line"].split()[-1], "time": row["time"], "size": story.ending.body.get("size")}
            for row, story in controls(_TAKES)
            if story.ending and row["outcome"] == "ok"
        ],
        "ports": [
            {"port": story.opening.body["port"], "host_port": story.opening.body.get("host_port")}
            for row, story in controls(" port ")
            if row["is_live"] and "port" in story.opening.body
        ],
        "most": _MOST_LISTED,
    }


def _parent(history: History, about: dict[str, Any]) -> dict[str, Any] | None:
    """By the snapshot, since the library's sandboxes may share a label."""
    label, snapshot = about["origin"]["sandbox_id"], about["origin"]["snapshot"]
    taking = history.last(sandbox=label, kinds=["control"], text=_TAKES + snapshot)
    return summary(history, taking.sandbox if taking and not about["is_served"] else label)


def _children(history: History, parent: dict[str, Any]) -> list[dict[str, str]]:
    found = history.since(parent["first"], _MOST_LISTED, kinds=["sandbox"], parent=parent["sandbox_id"])
    if found and parent.get("is_served") is False:
        own = history.since(parent["first"], None, sandbox=parent["sandbox"], kinds=["control"], text=_TAKES)
        taken = {each.body["code"].removeprefix(_TAKES) for each in own}
        found = [each for each in found if each.body["origin"]["snapshot"] in taken]
    return [
        {"sandbox": each.sandbox, "sandbox_id": each.sandbox_id}
        for each in found
        if each.body.get("metadata") != {"purpose": PORTABLE_FORM}
    ]


def changes(trail_id: str) -> list[dict[str, Any]]:
    """For each of its copy-on-write folders whose changes are on the disk."""
    if sys.platform == "win32":
        return []
    from stockade.sandbox.project.changes import Changes
    from stockade.sandbox.project.store import Store

    own = []
    for store in Store.all():
        with contextlib.suppress(StockadeError):  # another's that is damaged
            own += [store] * (store.origin.trail_id == trail_id)
    found = []
    for store in own:
        taken, shown, room = Changes(store), [], _MOST_BYTES
        for each in sorted(taken, key=lambda each: not (each.mark or each.conflict))[:_MOST_FILES]:
            if fits := (size := taken.size_of(each.path)) <= room:
                room -= size
            shown.append({**dataclasses.asdict(each), "is_in_patch": fits})
        found.append(
            {
                "id": taken.id,
                "project": taken.project,
                "is_applied": store.has("applied"),
                "total": len(taken),
                "files": shown,
                "patch": taken.patch_of([each["path"] for each in shown if each["is_in_patch"]]),
                "commits": [f"{each.id[:10]} {each.subject}" for each in taken.commits[:_MOST_FILES]],
                "left_out": list(taken.left_out.items())[:_MOST_FILES],
            }
        )
    return found
