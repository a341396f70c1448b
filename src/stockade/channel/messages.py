"""The shape of everything that a guest may say."""

from typing import Annotated, Literal, TypeVar, cast

import msgspec
from msgspec import Meta, Struct

from stockade import wire

T = TypeVar("T")

Amount = Annotated[int, Meta(ge=0, le=1 << 62)]
Seconds = Annotated[float, Meta(ge=0, le=1e12)]
Path = Annotated[str, Meta(max_length=20_000)]
Sentence = Annotated[str, Meta(max_length=5000)]


class Done(Struct):
    pass


class Failure(Struct):
    errno: Annotated[str, Meta(max_length=30)]
    message: Sentence


class Started(Struct, tag_field="event", tag="started"):
    pid: Amount


class Denied(Struct, tag_field="event", tag="denied"):
    rule: Literal["modules", "commands"]
    target: Annotated[str, Meta(max_length=200)]
    message: Annotated[str, Meta(max_length=2000)]


class Raised(Struct):
    name: Annotated[str, Meta(max_length=2000)]
    value: Annotated[str, Meta(max_length=30_000)]
    traceback: Annotated[str, Meta(max_length=130_000)]


class Ending(Struct):
    duration: Seconds
    stopped_by: Literal["timeout", "cancel"] | None
    changes: Annotated[list[tuple[Path, Literal["created", "modified", "deleted"], bool]], Meta(max_length=1000)]
    changes_cut: bool
    status: Annotated[int, Meta(ge=-128, le=255)] | None = None  # None for a cell whose kernel lives on
    cpu_time: Seconds = 0.0
    peak_memory: Amount = 0
    error: Raised | None = None
    out_of_memory: bool = False
    saw_memory_kill: bool = False
    truncated: bool = False
    state_kept: bool = True
    problem: Sentence = ""


class Entry(Struct):
    name: Path
    kind: Literal["file", "dir", "link", "other"]
    size: Amount
    mode: Annotated[int, Meta(ge=0, le=0o7777)]
    modified: float
    target: Path | None = None
    leads_to: Path | None = None  # where a link ends up, if that is inside the listed folder
    unreadable: bool = False


class Usage(Struct):
    memory: Amount
    cpu_time: Seconds
    disk: Amount


class Details(Struct):
    """An entry as the server shows it. A link has a `target`, and the rest is that target's where it exists."""

    name: Path
    mode: Annotated[int, Meta(ge=0, le=0o177777)]  # with the bits for the type
    size: Amount
    modified: float
    owner: Annotated[str, Meta(max_length=256)]
    group: Annotated[str, Meta(max_length=256)]
    attributes: dict[str, str]
    target: Path | None = None


class Change(Struct):
    kind: Literal["create", "write", "remove", "rename", "chmod", "mark"]  # a mark is the echo of one that we sent
    name: Path
    entry: Details | None = None


class Location(Struct):
    path: Path
    exists: bool
    is_folder: bool
    holds_content: bool


def parse_event(payload: bytes) -> Started | Denied:
    return parse(payload, cast(type[Started | Denied], Started | Denied))


def parse(payload: bytes, shape: type[T]) -> T:
    try:
        return msgspec.convert(wire.loads(payload), shape)
    except (msgspec.ValidationError, UnicodeError, OverflowError) as error:
        raise wire.WireError(f"a message has the wrong shape ({str(error)[:200]!a})") from error
