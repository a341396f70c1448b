"""The code interpreter: run_code and its contexts."""

import asyncio
import base64
import functools
import json
import stat
import time
from typing import Any

from fastapi import Response

from stockade.results import Execution, Result
from stockade.sandbox.served import ServedCell
from stockade.server.api import access
from stockade.server.api.access import Model, TheSandbox
from stockade.server.api.streaming import Emit, Streamed
from stockade.server.executions import CodeContext
from stockade.server.hosted import Hosted, absolute
from stockade.server.problems import Problem

routes = access.router("interpreter")

_LINES = "application/x-ndjson"
_TEXT_FORMS = {
    "text/plain": "text",
    "text/html": "html",
    "text/markdown": "markdown",
    "text/latex": "latex",
    "image/svg+xml": "svg",
    "application/javascript": "javascript",
}
_BINARY_FORMS = {"image/png": "png", "image/jpeg": "jpeg", "application/pdf": "pdf"}
_JSON_FORMS = {
    "stockade/value": "json",
    "application/json": "json",
    "stockade/table": "data",
    "stockade/chart": "chart",
}
# The JavaScript SDK gives up on a request that has had no status for a minute.
_LONGEST_WAIT_FOR_STATUS = 50


class Execute(Model):
    code: str
    context_id: str | None = None
    language: str | None = None
    env_vars: dict[str, str] | None = None


class NewContext(Model):
    language: str | None = None
    cwd: str | None = None


class ContextInfo(Model):
    id: str
    language: str
    cwd: str


@routes.post("/execute", response_class=Streamed, status_code=200, responses={200: {"content": {_LINES: {}}}})
async def execute(asked: Execute, hosted: TheSandbox) -> Response:
    """The reply has one JSON object a line. Hanging up interrupts the cell."""
    if asked.context_id and asked.language:
        raise Problem(400, "Give context_id or language, not both.")
    contexts = hosted.contexts
    context = contexts.find(asked.context_id) if asked.context_id else contexts.default_for(asked.language)

    def make_cell(emit: Emit, number: int) -> ServedCell:
        return ServedCell(
            code=asked.code,
            folder=context.cwd,
            env=asked.env_vars,
            on_start=lambda: emit(_line("number_of_executions", execution_count=number)),
            on_stdout=lambda text: emit(_output("stdout", text)),
            on_stderr=lambda text: emit(_output("stderr", text)),
            on_result=lambda result: emit(_result(result)),
        )

    async def send_status(emit: Emit) -> None:
        await asyncio.sleep(_LONGEST_WAIT_FOR_STATUS)
        await emit(b"")

    async def produce(emit: Emit) -> bytes:
        late = asyncio.create_task(send_status(emit))
        try:
            return _ending(await contexts.run(context, functools.partial(make_cell, emit)), hosted)
        finally:
            late.cancel()

    return Streamed(produce, {"Content-Type": _LINES, "X-Accel-Buffering": "no"}, _late_failure)


@routes.post("/contexts")
async def create_context(asked: NewContext, hosted: TheSandbox) -> ContextInfo:
    cwd = absolute(asked.cwd or "")
    try:
        if asked.cwd and not stat.S_ISDIR((await hosted.box.files.stat_in_detail(f"{cwd}/.")).mode):
            raise Problem(400, f"cwd {cwd!r} is not a folder.")
    except OSError as error:
        raise Problem(400, f"cwd {cwd!r}: {error.strerror}.") from None
    return _info(hosted.contexts.add(asked.language, cwd))


@routes.get("/contexts")
async def list_contexts(hosted: TheSandbox) -> list[ContextInfo]:
    return [_info(context) for context in hosted.contexts.all]


@routes.post("/contexts/{context_id}/restart", status_code=204)
async def restart_context(context_id: str, hosted: TheSandbox) -> None:
    await hosted.contexts.restart(hosted.contexts.find(context_id))


@routes.delete("/contexts/{context_id}", status_code=204)
async def remove_context(context_id: str, hosted: TheSandbox) -> None:
    await hosted.contexts.remove(hosted.contexts.find(context_id))


def _info(context: CodeContext) -> ContextInfo:
    return ContextInfo(id=context.id, language=context.language, cwd=context.cwd)


def _result(result: Result) -> bytes:
    forms: dict[str, Any] = {}
    extra: dict[str, Any] = {}
    for mime, data in sorted(result.data.items(), reverse=True):  # so an object's own JSON wins over ours
        if mime in _JSON_FORMS or mime.endswith("json"):
            value = Result({"application/json": data}).json
        elif mime in _BINARY_FORMS or (mime.startswith("image/") and mime not in _TEXT_FORMS):
            value = base64.b64encode(data).decode()
        else:
            value = data.decode(errors="replace")
        name = _TEXT_FORMS.get(mime) or _BINARY_FORMS.get(mime) or _JSON_FORMS.get(mime)
        (forms if name else extra)[name or mime] = value
    text = forms.get("text", "")
    if len(text) > 1 and text[0] == text[-1] and text[0] in "'\"":  # the SDKs' users get a string without its quotes
        forms["text"] = text[1:-1]
    try:
        return _line("result", is_main_result=result.is_last_expression, extra=extra, **forms)
    except RecursionError:
        return _line("result", is_main_result=result.is_last_expression, text=forms.get("text"))


def _ending(execution: Execution, hosted: Hosted) -> bytes:
    """The SDKs have no field for what else we know, so it goes to stderr, where a model will see it."""
    error = execution.error
    notes = [each.message for each in execution.denials if not (error and each.message in error.value)]
    if not execution.state_kept:
        notes.append("The kernel was replaced, so earlier variables are gone.")
    if hosted.untold:
        notes.append(f"This sandbox was restored without {'; '.join(hosted.untold)}.")
        hosted.untold = []
    if execution.truncated:
        notes.append("Some results were left out, since they are over the template's `max_output`.")
    lines = [_output("stderr", f"[stockade] {note}\n") for note in notes]
    if error:
        lines.append(_line("error", name=error.name, value=error.value, traceback=error.traceback))
    return b"".join(lines) + _line("end_of_execution")


def _late_failure(problem: Problem) -> bytes | None:
    if problem.status == 502:  # the SDKs take a cut connection, and then a failed /health, for a sandbox's end
        return None
    return _line("error", name="Refused", value=problem.message, traceback="") + _line("end_of_execution")


def _output(name: str, text: str) -> bytes:
    return _line(name, text=text, timestamp=time.time_ns())


def _line(kind: str, /, **fields: object) -> bytes:
    """In ASCII, since a client may split lines wherever Unicode does."""
    return json.dumps({"type": kind, **fields}, separators=(",", ":")).encode() + b"\n"
