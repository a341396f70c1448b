"""Runs a script as a cell, among a snapshot's variables, with a script's arguments, input and verdict."""

import asyncio
import contextlib
import dataclasses
import importlib.util
import posixpath
import re
import uuid
from collections.abc import AsyncIterator, Mapping, Sequence
from typing import IO

from stockade.errors import InvalidArgument, StockadeError
from stockade.linux import signals
from stockade.results import Execution, ExecutionError, Outcome
from stockade.sandbox import arguments
from stockade.sandbox.arguments import Callback
from stockade.sandbox.facades import AsyncSandbox, placed

_SPARE_TIME = 30  # for our own steps, which a short `timeout` must not cut off
_KILLED = 128 + 9
# In a function, so that it binds none of the snapshot's names.
_SET_UP = """\
def _stockade_set_up(argv, stdin, folder):
    global open
    import io, os, sys
    if getattr(open, "__wrapped__", None) is io.open:  # IPython's, which refuses open(0)
        open = io.open
    sys.argv = argv
    if folder and folder not in sys.path:
        sys.path.insert(0, folder)
    if stdin:
        with io.open(stdin, "rb") as file:
            os.dup2(file.fileno(), 0)
        sys.stdin = io.open(0, encoding="utf-8", errors="surrogateescape", newline="\\n", closefd=False)
_stockade_set_up({!a}, {!a}, {!a})
del _stockade_set_up
"""
_MAKE_PIPE = """\
def _stockade_make_pipe():
    import os
    os.mkfifo({!a})
_stockade_make_pipe()
del _stockade_make_pipe
"""
_FEED = """\
import os, sys
with open(sys.argv[1], "wb") as pipe:
    while data := os.read(0, 65536):
        pipe.write(data)
        pipe.flush()
"""


async def run_as_cell(
    box: AsyncSandbox,
    code: str | bytes,
    *,
    args: Sequence[str] = (),
    stdin: str | bytes | IO[bytes] | None = None,
    filename: str | None = None,
    timeout: float | None = None,
    env: Mapping[str, str] | None = None,
    on_stdout: Callback | None = None,
    on_stderr: Callback | None = None,
) -> Execution:
    """`filename` is absolute, and the caller has put the script there."""
    filename = filename and await placed(box, filename)
    text, argv = _decoded(code), [filename or "", *arguments.words("args", args)]
    async with _offered(box, stdin) as path:
        set_up = _SET_UP.format(argv, path, filename and posixpath.dirname(filename))
        await _own_cell(box, set_up + (f"__file__ = {filename!a}" if filename else ""))
        if path:
            await box.files.remove(path)
        ran = await box.run_code(text, timeout=timeout, env=env, on_stdout=on_stdout, on_stderr=on_stderr)
    judged = _as_script(ran)
    if on_stderr and (last_words := judged.stderr[len(ran.stderr) :]):
        on_stderr(last_words)
    return judged


async def forget_input(box: AsyncSandbox) -> None:
    """Before a snapshot, whose children are to have arguments and input of their own."""
    await _own_cell(box, _SET_UP.format([""], "/dev/null", None))


def _decoded(code: str | bytes) -> str:
    try:
        return code if isinstance(code, str) else importlib.util.decode_source(code)
    except (SyntaxError, UnicodeError, LookupError) as error:
        raise InvalidArgument(f"code cannot be read as text ({error}). Save it as UTF-8.") from None


async def _own_cell(box: AsyncSandbox, code: str) -> None:
    if error := (await box.run_code(code, timeout=_SPARE_TIME)).error:
        raise StockadeError(f"The script's arguments and input could not be set: {error.name}: {error.value[:300]}")


@contextlib.asynccontextmanager
async def _offered(box: AsyncSandbox, stdin: str | bytes | IO[bytes] | None) -> AsyncIterator[str | None]:
    """A path at which the input can be read. A stream goes through a named pipe, since it may never end."""
    path = await placed(box, f"/tmp/.stdin-{uuid.uuid4().hex}")
    if stdin is None:
        yield None
    elif isinstance(stdin, str | bytes):
        await box.files.write(path, stdin)
        yield path
    else:
        await _own_cell(box, _MAKE_PIPE.format(path))
        feeding = asyncio.ensure_future(
            box.run_script(_FEED, args=[path], stdin=stdin, timeout=box.policy.max_lifetime)
        )
        try:
            yield path
        finally:
            feeding.cancel()
            await asyncio.wait([feeding])
            if not feeding.cancelled():
                feeding.result()


def _as_script(ran: Execution) -> Execution:
    """A cell has no exit code, prints no traceback, and counts any exit of its process as a crash."""
    error = ran.error
    if error is None:
        return dataclasses.replace(ran, exit_code=0)
    if ran.outcome == Outcome.TIMEOUT or (ran.outcome == Outcome.MEMORY and not error.traceback):
        return dataclasses.replace(ran, exit_code=_KILLED)
    if ran.outcome == Outcome.CRASHED:
        if exited := re.fullmatch(r"The kernel exited with code ([0-9]{1,3})\.", error.value):
            return _exited(ran, int(exited[1]))
        name = error.value.rstrip(".").rpartition(" ")[2]
        is_signal = error.name == "Killed" and name in signals.NUMBERS
        return dataclasses.replace(ran, exit_code=128 + signals.NUMBERS[name] if is_signal else 1)
    if error.name != "SystemExit":
        return dataclasses.replace(ran, exit_code=1, stderr=ran.stderr + error.traceback)
    if re.fullmatch(r"-?[0-9]{1,18}", error.value):
        return _exited(ran, int(error.value) & 0xFF)
    return _exited(dataclasses.replace(ran, stderr=f"{ran.stderr}{error.value}\n"), 1)


def _exited(ran: Execution, status: int) -> Execution:
    error = ExecutionError("ExitError", f"The process exited with code {status}.") if status else None
    return dataclasses.replace(ran, exit_code=status, error=error, outcome=Outcome.ERROR if status else Outcome.OK)
