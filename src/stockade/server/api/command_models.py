"""The requests of envd's process service."""

from typing import Annotated, Literal

from pydantic import Field

from stockade.server.api.schema import CamelModel
from stockade.server.hosted import Hosted
from stockade.server.processes import Process

Side = Annotated[int, Field(ge=1, le=9999)]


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
