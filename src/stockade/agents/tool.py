"""What a tool is made of."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Generic, TypeVar

import msgspec
from msgspec import Meta

from stockade.agents.replies import Reply
from stockade.errors import InvalidArgument
from stockade.policy import Policy
from stockade.sandbox.facades import AsyncSandbox

State = TypeVar("State")

PAGE = 20_000  # characters

GuestPath = Annotated[str, Meta(description="Absolute, or relative to the working folder.")]


class Arguments(msgspec.Struct, forbid_unknown_fields=True):
    pass


@dataclass(frozen=True)
class Stateful(Generic[State]):
    """Work that needs something to last between calls. In one Toolbox, tools with the same `make` share it."""

    make: Callable[[], State]
    run: Callable[[State, AsyncSandbox, Any], Awaitable[Reply]]


@dataclass(frozen=True)
class Tool:
    name: str
    purpose: str
    arguments: type[Arguments]
    run: Callable[[AsyncSandbox, Any], Awaitable[Reply]] | Stateful[Any]  # called on the runtime's thread
    rules: Sequence[Callable[[Policy], str]] = ()  # each adds a sentence about the policy to the description
    about_figures: str = ""  # said only where figures reach the model
    is_read_only: bool = False
    has_functions: bool = False  # so its description lists the host's
    suits: Callable[[Policy], bool] = lambda policy: True  # whether it is offered unless it is named
    needs_snapshots: bool = False  # which a desktop lacks


def paged(text: str, offset: int, name: str) -> str:
    if offset and offset >= len(text):
        raise InvalidArgument(f"{name} has only {len(text)} characters.")
    end = offset + PAGE
    more = f"\n[{len(text) - end:,} more characters: continue with offset={end}]" if end < len(text) else ""
    return text[offset:end] + more
