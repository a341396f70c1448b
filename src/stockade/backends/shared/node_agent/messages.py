"""The shape of everything that a node may say. It is believed no more than a guest is."""

from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from stockade.backends.shared.arguments import one_line
from stockade.errors import BackendUnavailable, CannotIsolate, PolicyError, StockadeError
from stockade.protocol import wire

_Word = Annotated[str, Meta(max_length=60, pattern=r"\A[ -~]*\Z")]


class Started(Struct, tag_field="event", tag="started"):
    limits: Annotated[dict[_Word, _Word], Meta(max_length=20)]


class Killed(Struct, tag_field="event", tag="killed"):
    count: Annotated[int, Meta(ge=0, le=1 << 62)]


class _Refusal(Struct):
    kind: Literal["policy", "isolation", "other"]
    message: Annotated[str, Meta(max_length=5000)]


def event(payload: bytes) -> Started | Killed:
    parsed: Started | Killed = _parse(payload, Started | Killed)
    return parsed


def refusal(payload: bytes) -> StockadeError:
    said: _Refusal = _parse(payload, _Refusal)
    if said.kind == "policy":
        return PolicyError(one_line(said.message))
    kind = CannotIsolate if said.kind == "isolation" else BackendUnavailable
    return kind(f"On the node: {one_line(said.message)}")


def _parse(payload: bytes, shape: Any) -> Any:
    try:
        return msgspec.convert(wire.loads(payload), shape)
    except (msgspec.ValidationError, UnicodeError, OverflowError) as error:
        raise wire.WireError("a message has the wrong shape") from error
