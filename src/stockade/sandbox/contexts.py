"""Cells for the server's contexts: Python with a folder of its own, and bash that keeps its state between cells."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

from stockade import runtime
from stockade.findings import Denial
from stockade.gate.actions import Action
from stockade.repairs import repair_cell
from stockade.results import Execution
from stockade.sandbox import arguments
from stockade.sandbox.arguments import Callback
from stockade.sandbox.commands import RelayedOrder, launch_relayed
from stockade.sandbox.session import Session

# Each cell is a shell of its own, so it can be stopped like any command. It reads the variables, functions and
# folder that the last one saved. The arguments: that file, the cell, and the names in this call's `env`, whose
# values hold for this cell only. It is one line, so that the cell's lines keep their numbers.
_BASH = r"""
__file=$1 __cell=$2; shift 2; __once=("$@"); set --;
__declared() { local __name; for __name; do declare -p -- "$__name"; done 2>/dev/null; };
__given=$(__declared "${__once[@]}"); unset -v -- "${__once[@]}" 2>/dev/null;
[ -r "$__file" ] && . "$__file" 2>/dev/null;
__kept=$(__declared "${__once[@]}"); eval "$__given";
trap '{ set +eux; unset -v IFS "${__once[@]}"; eval "$__kept";
    for __name in $(compgen -v); do case $__name in
        __file|__cell|__once|__given|__kept|__name|_|BASH*|COMP_WORDBREAKS|DIRSTACK|EPOCH*|EUID|FUNCNAME) ;;
        GROUPS|HISTCMD|LINENO|PIPESTATUS|PPID|PWD|RANDOM|SECONDS|SHELLOPTS|SHLVL|SRANDOM|UID) ;;
        *) declare -p -- "$__name" ;;
    esac; done; declare -f; printf "cd -- %q\n" "$PWD"; } 2>/dev/null >|"$__file"' EXIT;
eval "$__cell"
""".replace("\n", " ")


@dataclass(frozen=True, kw_only=True)
class Cell:
    code: str
    folder: str  # where the context starts
    env: Mapping[str, str] | None
    on_start: Callable[[], object]  # once the gate has admitted it
    on_stdout: Callback
    on_stderr: Callback
    on_result: Callback


class _PythonOrder(RelayedOrder):
    def as_action(self) -> Action:
        """The client chose the context's folder, and it decides what a relative path means."""
        action = super().as_action()
        return replace(action, details={**action.details, "cwd": self.request["served_from"]})


@dataclass
class _BashOrder(RelayedOrder):
    cell: str = ""

    def as_action(self) -> Action:
        """The cell is what is judged and recorded. The lines around it are always the same."""
        return replace(super().as_action(), code=self.cell)


async def run_python(session: Session, cell: Cell, kernel: int) -> Execution:
    """The caller sends a kernel one cell at a time."""
    request = {"op": "cell", "kernel": kernel, "code": repair_cell(arguments.code(cell.code))}
    order = session.order({**request, "served_from": cell.folder}, None, cell.env, cell.on_stdout, cell.on_stderr)
    order.on_result = cell.on_result
    return await _run(session, _PythonOrder(**vars(order)), cell)


async def run_bash(session: Session, cell: Cell, state_file: str, refusal: Denial | None) -> Execution:
    code = arguments.words("code", [cell.code.replace("\r\n", "\n")])[0]
    # Only these can be variables of the shell, which would run what it finds in a name such as `a[$(...)]`.
    names = [name for name in arguments.env(cell.env) if name.isascii() and name.isidentifier()]
    command = ["/bin/bash", "-c", _BASH, "bash", state_file, code, *names]
    request = {"op": "command", "command": command, "cwd": cell.folder}
    order = session.order(request, None, cell.env, cell.on_stdout, cell.on_stderr)
    return await _run(session, _BashOrder(**vars(order), refusal=refusal, cell=code), cell)


async def _run(session: Session, order: RelayedOrder, cell: Cell) -> Execution:
    run = await launch_relayed(session, order)
    runtime.call_back(cell.on_start)  # not awaited: once launched, only complete() may take a cancellation
    execution = await run.complete()
    # All of the text has been passed on, so only results can be missing.
    if execution.truncated and run.stdout.size + run.stderr.size > session.policy.max_output:
        return replace(execution, truncated=False)
    return execution
