"""The flags that `list` and `export` share."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import TYPE_CHECKING, Annotated

from stockade.cli.audit.times import parse_day, parse_moment
from stockade.cli.exits import UsageError
from stockade.cli.flags import flag, parse_metadata

if TYPE_CHECKING:
    from stockade.gate.audit.actions import Query
    from stockade.gate.audit.log import AuditLog


@dataclass(frozen=True)
class Filters:
    since: Annotated[str | None, flag("--since", "WHEN", "From this time on.")] = None
    until: Annotated[str | None, flag("--until", "WHEN", "Before this time.")] = None
    on: Annotated[str | None, flag("--on", "DAY", "On this local day: a date, today, yesterday or a weekday.")] = None
    sandbox: Annotated[str | None, flag("--sandbox", "ID", "In this sandbox; the start of its id will do.")] = None
    by: Annotated[str | None, flag("--by", "PERSON", "Decided by this person, or by `policy`.")] = None
    kind: Annotated[
        list[str] | None, flag("--kind", "KIND", "Such as code, command, file, connection or sandbox. Repeatable.")
    ] = None
    metadata: Annotated[
        list[str] | None, flag("--metadata", "KEY=VALUE", "In sandboxes with this label. Repeatable.")
    ] = None

    def query(self, log: "AuditLog | None", valid_kinds: Sequence[str]) -> "Query":
        from stockade.cli.audit.lookup import full_sandbox_name
        from stockade.gate.audit.actions import Query

        since, until = self._period()
        kinds = [kind for each in self.kind or () for kind in each.split(",")]
        for kind in kinds:
            if kind not in valid_kinds:
                raise UsageError(f"--kind {kind}: expected one of {', '.join(valid_kinds)}.")
        sandbox = full_sandbox_name(log, self.sandbox) if log and self.sandbox else self.sandbox
        metadata = parse_metadata(self.metadata)
        return Query(since=since, until=until, sandbox=sandbox, by=self.by, kinds=kinds, metadata=metadata)

    def _period(self) -> tuple[datetime | None, datetime | None]:
        if self.on is not None:
            if self.since is not None or self.until is not None:
                raise UsageError("--on names a whole day, so it cannot go with --since or --until.")
            return parse_day("--on", self.on)
        since = None if self.since is None else parse_moment("--since", self.since)
        until = None if self.until is None else parse_moment("--until", self.until)
        if since and until and since >= until:
            raise UsageError("--since is not before --until, so nothing can match. For one whole day, use --on.")
        return since, until
