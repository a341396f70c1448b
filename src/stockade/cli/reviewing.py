"""Shows a project's changes, asks what to do with them, and says what was done."""

import contextlib
import sys
from collections.abc import Iterator, Sequence

from stockade.cli.exits import describe
from stockade.cli.listing import Row, wrapped
from stockade.cli.printing import Printer, code_line, one_line
from stockade.cli.prompt import Dialogue
from stockade.errors import Conflict, StockadeError
from stockade.sandbox import kept
from stockade.sandbox.project.changes import Change, Changes


def kept_by(sandbox_id: str) -> list[str]:
    return [each.id for each in kept.listed() if each.sandbox_id == sandbox_id]


def say_kept(kept_id: str, printer: Printer) -> None:
    with contextlib.suppress(OSError):  # the terminal may have gone, and `stockade changes list` has it too
        printer.notice(f"The changes are kept as {kept_id}. See `stockade changes show {kept_id[:8]}`.")


def summary(changes: Changes) -> list[str]:
    return [one_line(f"Changes to {changes.project}:"), *(f"  {one_line(line)}" for line in str(changes).split("\n"))]


def patch_lines(changes: Changes) -> Iterator[str]:
    """For a person. Not splitlines(), which would let a file's line pass for the patch's own."""
    return map(code_line, changes.patch.split("\n")[:-1])


def apply(changes: Changes, printer: Printer, paths: Sequence[str] | None = None) -> None:
    _report(changes, changes.apply(paths), paths is None, printer)


def ask(changes: Changes, printer: Printer) -> bool:
    """False if applying failed. Whatever is not applied or discarded stays kept."""
    has_failed = False
    with contextlib.suppress(EOFError, KeyboardInterrupt):
        dialogue = Dialogue(0, sys.stdout)
        dialogue.show(Row(""), *map(Row, summary(changes)))
        while (answer := dialogue.read("[v]iew, [a]pply, [k]eep or [d]iscard? ")) not in ("k", "keep"):
            try:
                if answer in ("v", "view"):
                    dialogue.page_through(_rows(changes, dialogue.columns))
                elif answer in ("a", "apply"):
                    _apply_asking(changes, dialogue, printer)
                    return True
                elif answer in ("d", "discard"):
                    kept.discard(changes.id)
                    printer.notice("Discarded.")
                    return True
            except StockadeError as error:
                printer.notice(describe(error))
                if has_failed := answer in ("a", "apply"):
                    break
    say_kept(changes.id, printer)
    return not has_failed


def _rows(changes: Changes, columns: int) -> Iterator[Row]:
    """The rest of a long line has a margin, so that it cannot pass for a line of the patch."""
    for line in patch_lines(changes):
        for index, piece in enumerate(wrapped(line, max(columns - 2, 10))):
            yield Row(f"\\ {piece}" if index else piece)


def _apply_asking(changes: Changes, dialogue: Dialogue, printer: Printer) -> None:
    if conflicts := [each.path for each in changes if each.conflict and not each.mark]:
        raise Conflict(conflicts)
    marked, agreed = [each for each in changes if each.mark], []
    for change in marked:
        dialogue.show(Row(one_line(str(change)), is_flagged=True))
        if dialogue.read("Apply this one too? [y/N] ") in ("y", "yes"):
            agreed.append(change.path)
    if len(agreed) in (0, len(marked)):
        written = changes.apply(marked=bool(agreed))
    else:  # the files in one step, and then the commits
        written = changes.apply([*agreed, *(each.path for each in changes if not each.mark)]) + changes.apply()
    _report(changes, written, True, printer)


def _report(changes: Changes, written: list[Change], with_commits: bool, printer: Printer) -> None:
    short, branches = changes.id[:8], changes.branches if with_commits else []
    if written or branches:
        count = f"{len(written):,} change{'s' * (len(written) != 1)}"
        printer.notice(f"Applied {count} to {changes.project}. `stockade changes undo {short}` takes that back.")
    else:
        printer.notice("Nothing was applied.")
    if branches:
        printer.notice(f"The commits are on the branch {' and '.join(branches)}.")
    done = set(written)
    rest = [each for each in changes if each not in done]
    for change in (each for each in rest if each.mark):
        printer.notice(f"Left out {change.path}, which is marked: {change.mark}.")
    if any(each.mark for each in rest):
        printer.notice(f"Read what is marked, then name it: `stockade changes apply {short} PATH`.")
    if changes.left_out:
        printer.notice(f"{len(changes.left_out):,} more cannot be applied, such as {next(iter(changes.left_out))}.")
    if rest or changes.left_out or branches != changes.branches:
        printer.notice(f"The rest is kept as {changes.id}. See `stockade changes show {short}`.")
