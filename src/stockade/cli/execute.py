"""`stockade exec`."""

import contextlib
import shlex
import shutil
import signal
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer.core import TyperCommand

from stockade.cli import exits
from stockade.cli.converting import PlainFlags
from stockade.cli.flags import SingleOptions, flag, with_options
from stockade.cli.printing import Printer
from stockade.cli.run import own_stdin
from stockade.errors import StockadeError

if TYPE_CHECKING:
    from stockade.results import Execution

_NOT_FOUND = 127
_MOST_SUGGESTED = 20
_OWN_HELP = {
    "--memory": "Memory for all processes together (half of the host's).",
    "--cpus": "Processor cores; may be a fraction (all).",
    "--processes": "Processes and threads (4096).",
    "--disk": "Space for files (a quarter of what is free).",
    "--max-output": "Output printed on each stream (no limit).",
    "--timeout": "Time for the command (no limit but the sandbox's day).",
    "--keep-changes": "Keep the project's changes for `stockade changes`, without asking.",
}


@with_options(SingleOptions)
def execute(
    options: SingleOptions,
    words: Annotated[list[str] | None, typer.Argument(metavar="[--] COMMAND [ARG]...", hidden=True)] = None,
    home: Annotated[str | None, flag("--home", "NAME", "Keep a writable home of this name, for this project.")] = None,
    apply: Annotated[bool, flag("--apply", None, "Apply the changes without asking, except marked ones.")] = False,
) -> None:
    """Run any command in a new sandbox, on this terminal or between pipes.

    With --project it works on a copy, and you then choose to view, apply, keep or discard its changes.
    Ctrl-] three times ends a command that will not end.

    The exit status is the command's, or 124 for a timeout, 137 for the memory limit, 126 if the policy or a person
    refused it, and 125 if Stockade failed or the changes could not be applied.
    """
    with exits.reporting_failures() as printer:
        if sys.platform == "win32":
            raise exits.UsageError("`stockade exec` needs Linux or macOS. Use WSL 2.")
        if not words:
            raise exits.UsageError("Nothing to run. Give a command, as in `stockade exec --project . -- bash`.")
        if not Path(shutil.which(words[0]) or "/").is_relative_to(Path.home()):  # that needs a jail which shows it
            options.load_ahead("commands")
        from stockade.cli import coding, launch
        from stockade.cli.attaching import Attachment

        attachment, given = Attachment(printer, own_stdin() is not None), launch.read_options(options, printer)
        if apply and not any(mount.copy_on_write for mount in given.policy.all_mounts):
            raise exits.UsageError("--apply needs --project, or a mount with :cow.")
        if {"idle_pause", "idle_timeout"} & options.policy_keys.keys():
            printer.notice("A sandbox is never idle while its command runs. To end the command, pass --timeout.")
        may_ask = attachment.is_on_terminal and not given.policy.keep_changes
        given = coding.with_defaults(given, can_ask=attachment.prompt.approver is not None)
        given, command = coding.with_command(given._replace(policy=given.policy.replace(keep_changes=True)), words)
        kept_ids: list[str] = []
        with (
            coding.with_home(given, home) as given,
            launch.open_sandbox(options, printer, attachment.prompt, given, kept_ids.append, "commands") as box,
        ):
            execution = attachment.run(box, command, given.env)
            status = _explain(execution, attachment.stopped_by, command[0], printer)
            if execution:
                from_policy = (
                    () if "allowed_domains" in options.policy_keys else given.policy.given().get("allowed_domains")
                )
                _suggest_flags(execution, from_policy or (), printer)
            if_stopped = 128 + attachment.stopped_by if attachment.stopped_by else 0
            launch.save_snapshot(box, options.save, status or if_stopped, printer)
        was_cut_short = attachment.stopped_by or status in (exits.INTERRUPTED, exits.TIMEOUT, exits.MEMORY)
        may_ask &= attachment.stopped_by in (None, signal.SIGKILL) and not apply
        for kept_id in kept_ids:
            if not _settle(kept_id, apply and not was_cut_short, may_ask, printer):
                status = status or exits.OWN_FAILURE
    raise typer.Exit(status)


def _explain(execution: "Execution | None", stopped_by: int | None, name: str, printer: Printer) -> int:
    with contextlib.suppress(OSError):  # the terminal may have hung up
        if execution is None:
            printer.notice(f"{name} did not end by itself, so it was killed.")
        elif execution.exit_code == _NOT_FOUND and execution.stderr.startswith(f"{name}: command not found"):
            printer.notice(f"The sandbox has no {name}. If the host has it, pass --program {name}.")
        elif execution.denials or execution.exit_code not in (exits.INTERRUPTED, 128 + (stopped_by or 0)):
            exits.explain_ending(printer, execution)
    return 128 + (stopped_by or 0) if execution is None else exits.status_of(execution)


def _suggest_flags(execution: "Execution", from_policy: Sequence[str], printer: Printer) -> None:
    """The flag replaces a policy's own list, so that is repeated."""
    missing = list(dict.fromkeys(entry for denial in execution.denials for entry in denial.missing))
    flags = [f"--allow-domain {shlex.quote(entry)}" for entry in (*from_policy, *missing[:_MOST_SUGGESTED])]
    more = f" ({len(missing) - _MOST_SUGGESTED} more are left out)" * (len(missing) > _MOST_SUGGESTED)
    with contextlib.suppress(OSError):
        if missing:
            printer.notice(f"If you trust what was refused{more}, add: {' '.join(flags)}")
        for rule in sorted({"max_connections", "max_transfer"} & {denial.rule for denial in execution.denials}):
            printer.notice(f"To allow more, raise `{rule}` in a --policy file.")


def _settle(kept_id: str, apply: bool, may_ask: bool, printer: Printer) -> bool:
    """False if the changes were to be applied, and could not be."""
    from stockade.cli import reviewing
    from stockade.sandbox import kept

    try:
        if apply:
            reviewing.apply(kept.load(kept_id), printer)
            return True
        if may_ask:
            return reviewing.ask(kept.load(kept_id), printer)
    except StockadeError as error:
        printer.notice(exits.describe(error))
    reviewing.say_kept(kept_id, printer)
    return not (apply or may_ask)


class _ExecCommand(PlainFlags, TyperCommand):
    """Every word from the command's name on is the command's."""

    def __init__(self, *args: Any, **settings: Any) -> None:
        super().__init__(*args, **settings)
        self.context_settings = {**self.context_settings, "allow_interspersed_args": False}
        options: list[Any] = self.params
        for option in (each for each in options if each.opts[0] in _OWN_HELP):
            option.help = _OWN_HELP[option.opts[0]]


COMMAND_CLASS = _ExecCommand
