"""`stockade snapshots`. Anyone may have written their files, so all that they say is printed as plain text."""

import contextlib
import json
import os
from datetime import datetime
from typing import Annotated, Any

from stockade.cli import exits
from stockade.cli.flags import JsonList, Name, command_group, flag
from stockade.cli.printing import one_line
from stockade.errors import SnapshotError

snapshots_app = command_group("List, show and remove saved snapshots.")

_LONGEST_VALUE = 1000


@snapshots_app.command("list")
def list_snapshots(as_json: JsonList = False) -> None:
    """List the saved snapshots. Only `show` checks their content."""
    with exits.reporting_failures(as_json) as printer:
        from stockade.sandbox.state import stored

        found = []
        for name in stored.names():
            try:
                about = _described(name, checks_parts=False)
                found.append({key: about[key] for key in ("name", "id", "taken_at", "size", "exact", "problem")})
            except SnapshotError as error:
                unknown = dict.fromkeys(("id", "taken_at", "exact"))
                found.append({"name": name, **unknown, "size": _size(name), "problem": str(error)})
        if as_json:
            printer.json(found)
            return
        rows = [(each["name"], _local(each["taken_at"]), _mebibytes(each["size"]), _kind(each)) for each in found]
        printer.table(("NAME", "TAKEN", "SIZE", "KIND"), rows, if_empty="No snapshots are saved. See --save.")
        for each in (each for each in found if each["problem"]):
            printer.notice(each["problem"])


@snapshots_app.command()
def show(name: Name, as_json: Annotated[bool, flag("--json", None, "Print one JSON object.")] = False) -> None:
    """Check a snapshot, and say what it holds. The values of its `env` are left out."""
    with exits.reporting_failures(as_json) as printer:
        require_saved(name)
        about = _described(name, checks_parts=True)
        if as_json:
            printer.json(about)
            return
        rows = [(key, about[key]) for key in ("name", "id", "sandbox_id")]
        rows += [("taken", _local(about["taken_at"])), ("size", _mebibytes(about["size"])), ("kind", _kind(about))]
        rows += [("policy", f"{key} = {json.dumps(value)}") for key, value in about["policy"].items()]
        rows += [(key, each) for key in ("not_passed_on", "env", "lost") for each in about[key]]
        lines = (f"{key.replace('_', ' '):<15}{one_line(value[:_LONGEST_VALUE])}" for key, value in rows)
        printer.stdout.write_line("\n".join(lines))


@snapshots_app.command()
def remove(name: Name) -> None:
    """Remove a saved snapshot, also a damaged one. Sandboxes that came from it run on."""
    with exits.reporting_failures() as printer:
        from stockade.sandbox.snapshot import Snapshot

        require_saved(name)
        Snapshot.remove(name)
        printer.notice(f"Removed {name}.")


def require_saved(name: str) -> None:
    from stockade.sandbox.state import stored

    if not os.path.lexists(stored.path_of(name)):
        raise exits.UsageError(f"There is no snapshot {name!r}. See `stockade snapshots list`.")


def _described(name: str, checks_parts: bool) -> dict[str, Any]:
    from stockade.sandbox import snapshot as snapshots
    from stockade.sandbox.state import carrying, stored

    state, about = stored.load(name, checks_parts=checks_parts)
    snapshot = snapshots.Snapshot(state, about)
    policy, is_outdated = snapshots.policy_of(snapshot), bool(state.kernels) and state.build != carrying.build()
    return {
        "name": name,
        "id": snapshot.id,
        "sandbox_id": snapshot.sandbox_id,
        "taken_at": snapshot.taken_at,
        "size": _size(name),
        "exact": snapshot.exact and not is_outdated,
        "lost": snapshot.lost + (state.lost_if_portable if is_outdated else []),
        "policy": {key: value for key, value in policy.to_dict().items() if policy.sets(key)},
        "not_passed_on": snapshots.not_passed_on(snapshot, policy),
        "env": list(about.env),
        "problem": None,
    }


def _size(name: str) -> int:
    from stockade.sandbox.state import stored

    with contextlib.suppress(OSError):
        return os.path.getsize(stored.path_of(name))
    return 0


def _mebibytes(size: int) -> str:
    return f"{size / (1 << 20):,.1f} MiB"


def _kind(about: dict[str, Any]) -> str:
    return "damaged" if about["problem"] else "exact" if about["exact"] else "portable"


def _local(time: str | None) -> str:
    with contextlib.suppress(ValueError, OverflowError, OSError):
        return datetime.fromisoformat(time or "").astimezone().strftime("%Y-%m-%d %H:%M")
    return "?"
