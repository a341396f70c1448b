"""What goes into a tool call and what comes out, for every kind of server."""

import fnmatch
import re
from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from stockade.errors import StockadeError
from stockade.sandbox import arguments


@dataclass(frozen=True)
class Context:
    """Whose call it is, and which tools they have. A tool is named as `server__tool`, `tool` or `server`, or by a glob.

    `allowed_tools=None` allows all, and an empty list none. `blocked_tools` wins.
    """

    session_id: str | None = None
    task_id: str | None = None
    allowed_tools: Collection[str] | None = None
    blocked_tools: Collection[str] | None = ()

    def __post_init__(self) -> None:
        for name in ("session_id", "task_id"):
            if (value := getattr(self, name)) is not None:
                arguments.label(name, value)
        for name in ("allowed_tools", "blocked_tools"):
            if (value := getattr(self, name)) is not None:
                listed = list(value) if isinstance(value, set | frozenset) else value
                object.__setattr__(self, name, tuple(arguments.words(name, listed)))

    def blocks(self, names: Sequence[str]) -> bool:
        return _matches(self.blocked_tools or (), names)

    def allows(self, names: Sequence[str]) -> bool:
        return self.allowed_tools is None or _matches(self.allowed_tools, names)


def _matches(patterns: Collection[str], names: Sequence[str]) -> bool:
    return any(name == each or fnmatch.fnmatchcase(name, each) for each in patterns for name in names)


@dataclass(frozen=True)
class ToolImage:
    data: bytes = field(repr=False)
    mime_type: str = "image/png"


@dataclass(frozen=True, kw_only=True)
class ActionResult:
    """How one tool call went. After a failure `content` holds the error too, so it can always go to the model."""

    success: bool
    content: str
    error: str | None = None
    images: list[ToolImage] = field(default_factory=list)
    tool_name: str  # the server
    action_name: str  # its tool
    metadata: dict[str, Any] = field(default_factory=dict)


class Tool(NamedTuple):
    name: str
    description: str
    schema: dict[str, Any]


class Reply(NamedTuple):
    text: str
    images: Sequence[ToolImage] = ()
    structured: Any = None
    is_error: bool = False


class ToolFailure(StockadeError):
    """A server could not be reached, or did not answer as it should. It becomes a failed `ActionResult`."""


class Server(ABC):
    async def connect(self) -> None:  # noqa: B027
        """Called before each request, outside its time limit."""

    @abstractmethod
    async def tools(self) -> list[Tool]: ...

    @abstractmethod
    async def call(self, tool: str, params: dict[str, Any]) -> Reply: ...

    def missed_deadline(self) -> None:  # noqa: B027
        """A request has just been given up."""

    async def close(self) -> None:  # noqa: B027
        """Never raises, and takes a few seconds at most."""


def is_image_type(mime_type: str) -> bool:
    """A server chooses it, and callers put it in URLs and headers."""
    return bool(re.fullmatch(r"image/[A-Za-z0-9.+-]{1,100}", mime_type))


def describe(error: BaseException) -> str:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    if type(error).__name__ == "HTTPStatusError":  # its message quotes the URL, whose path may be a token
        return f"HTTP {getattr(getattr(error, 'response', None), 'status_code', 'error')}"
    if isinstance(error, StockadeError):
        return str(error)
    return f"{type(error).__name__}: {error}".removesuffix(": ")
