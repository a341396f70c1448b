"""envd's process service: commands and terminals."""

import base64
import signal
from functools import partial
from typing import Annotated, Any, Literal

from fastapi import Request, Response
from pydantic import Field

from stockade.errors import StockadeError
from stockade.results import Execution, Outcome
from stockade.server.api import access, streaming
from stockade.server.api.access import CamelModel, Empty, TheSandbox
from stockade.server.api.streaming import Emit
from stockade.server.executions import Listener, Process
from stockade.server.hosted import Hosted, absolute
from stockade.server.problems import Problem, malformed, sudo_refusal

Side = Annotated[int, Field(ge=1, le=9999)]
routes = access.router("commands", "/process.Process")


class Size(CamelModel):
    cols: Side
    rows: Side


class Terminal(CamelModel):
    size: Size


class Program(CamelModel):
    cmd: str
    args: list[str] = Field(default_factory=list)
    envs: dict[str, str] = Field(default_factory=dict)
    cwd: Annotated[str, Field(max_length=4095)] | None = None  # it is kept as given, for List


class Start(CamelModel):
    process: Program
    pty: Terminal | None = None
    tag: Annotated[str, Field(max_length=200)] | None = None
    stdin: bool = True


class Selector(CamelModel):
    pid: int | None = None
    tag: str | None = None


class Selection(CamelModel):
    process: Selector

    def within(self, hosted: Hosted) -> Process:
        return hosted.processes.find(self.process.pid, self.process.tag)


class Input(CamelModel):
    stdin: str | None = None  # in base64
    pty: str | None = None


class Data(CamelModel):
    input: Input


class SendInput(Selection, Data):
    pass


class StreamInput(CamelModel):
    start: Selection | None = None
    data: Data | None = None


class SendSignal(Selection):
    signal: Literal["SIGNAL_SIGTERM", "SIGNAL_SIGKILL", 15, 9]


class Update(Selection):
    pty: Terminal | None = None


@routes.post("/Start", **streaming.DESCRIPTION)
async def start(request: Request, hosted: TheSandbox) -> Response:
    asked = await streaming.only_message(request, Start)
    program, size, longest = asked.process, asked.pty and asked.pty.size, hosted.box.policy.timeout
    timeout, keepalive = min(streaming.timeout_of(request) or longest, longest), streaming.keepalive_of(request)
    process = Process(program.model_dump(), asked.tag, is_terminal=size is not None, has_stdin=asked.stdin)
    command = _command(program)
    launch = partial(
        hosted.box.start_command,
        command,
        partial(process.pass_on, "pty" if size else "stdout"),
        partial(process.pass_on, "stderr"),
        cwd=absolute(program.cwd or ""),
        env=program.envs,
        timeout=timeout,
        has_stdin=asked.stdin,
        terminal=(size.cols, size.rows) if size else None,
        refusal=sudo_refusal(command),
    )

    async def produce(emit: Emit) -> bytes:
        with process.listening() as listener:
            try:
                await hosted.processes.start(process, launch)
            except (FileNotFoundError, NotADirectoryError) as error:
                raise Problem(400, f"cwd {error.filename!r}: {error.strerror}.") from None
            return await _relay(process, listener, emit, keepalive)

    return streaming.reply(produce)


@routes.post("/Connect", **streaming.DESCRIPTION)
async def connect(request: Request, hosted: TheSandbox) -> Response:
    asked, keepalive = await streaming.only_message(request, Selection), streaming.keepalive_of(request)

    async def produce(emit: Emit) -> bytes:
        process = asked.within(hosted)
        with process.listening() as listener:
            return await _relay(process, listener, emit, keepalive)

    return streaming.reply(produce)


@routes.post("/StreamInput", **streaming.DESCRIPTION)
async def stream_input(request: Request, hosted: TheSandbox) -> Response:
    process = None
    async for message in streaming.stream_of(request, StreamInput):
        if message.start:
            process = message.start.within(hosted)
        elif message.data and process is None:
            raise malformed("data", "A `start` must come before it")
        elif message.data and process:
            hosted.processes.require_awake()
            await _write(process, message.data.input)
    return Response(streaming.frame({}) + streaming.last_frame(), media_type=streaming.CONTENT_TYPE)


@routes.post("/List")
async def list_processes(hosted: TheSandbox) -> dict[str, list[dict[str, Any]]]:
    return {"processes": [{"pid": p.pid, "tag": p.tag, "config": p.config} for p in hosted.processes.running()]}


@routes.post("/SendInput")
async def send_input(asked: SendInput, hosted: TheSandbox) -> Empty:
    await _write(asked.within(hosted), asked.input)
    return Empty()


@routes.post("/CloseStdin")
async def close_stdin(asked: Selection, hosted: TheSandbox) -> Empty:
    process = asked.within(hosted)
    if process.is_terminal:
        raise Problem(400, "A terminal has no stdin to close. Send it Ctrl-D (0x04).")
    await process.handle.close_stdin()
    process.has_stdin = False
    return Empty()


@routes.post("/SendSignal")
async def send_signal(asked: SendSignal, hosted: TheSandbox) -> Empty:
    process = asked.within(hosted)
    if asked.signal in ("SIGNAL_SIGKILL", 9):
        process.stop_waiting()
        await process.handle.kill()
    else:
        await process.handle.send_signal(signal.SIGTERM)
    return Empty()


@routes.post("/Update")
async def update(asked: Update, hosted: TheSandbox) -> Empty:
    process = asked.within(hosted)
    if asked.pty and not process.is_terminal:
        raise Problem(400, "The process has no terminal to resize.")
    if asked.pty:
        await process.handle.resize(asked.pty.size.cols, asked.pty.size.rows)
    return Empty()


def _command(program: Program) -> str | list[str]:
    """The SDKs wrap everything in a login shell. Its profile would reset PATH, and run where the gate cannot read."""
    match [program.cmd, *program.args]:
        case ["/bin/bash", "-l", "-c", line]:
            return line or ":"
        case ["/bin/bash", "-i", "-l"]:
            return ["/bin/bash", "-i"]
    return [program.cmd, *program.args]


async def _write(process: Process, given: Input) -> None:
    text = given.pty if process.is_terminal else given.stdin
    if text is None:
        raise Problem(400, f"This process takes its input as `{'pty' if process.is_terminal else 'stdin'}`.")
    if not (process.has_stdin or process.is_terminal):
        raise Problem(400, "The process's stdin is closed. To send it input, start it with stdin=True.")
    try:
        data = base64.b64decode(text + "=" * (-len(text) % 4), altchars=b"-_", validate=True)
    except ValueError:
        raise malformed("input", "It must be in base64") from None
    await process.handle.write(data)


async def _relay(process: Process, listener: Listener, emit: Emit, keepalive: float) -> bytes:
    await emit(_event("start", {"pid": process.pid}))
    while not isinstance(event := await listener.next(keepalive), Execution):
        if isinstance(event, StockadeError):
            raise event
        data = {event[0]: base64.b64encode(event[1]).decode()} if event else {}
        await emit(_event("data" if event else "keepalive", data))
    if event.outcome == Outcome.TIMEOUT and event.error:
        raise Problem(408, event.error.value)
    status = -1 if event.exit_code is None else event.exit_code
    end = {
        "exitCode": status,
        "exited": event.outcome in (Outcome.OK, Outcome.ERROR),
        "status": f"exit status {status}",
    }
    if causes := [*([event.error.value] if event.error else []), *(denial.message for denial in event.denials)]:
        end["error"] = " ".join(causes).encode(errors="replace").decode()
    return _event("end", end) + streaming.last_frame()


def _event(name: str, content: object) -> bytes:
    return streaming.frame({"event": {name: content}})
