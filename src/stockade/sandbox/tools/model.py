"""What goes into a tool call and what comes out, for every kind of server."""

import fnmatch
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

    def rule_against(self, names: Sequence[str]) -> str | None:
        """The rule that keeps out the tool with these names, if one does."""

        def matches(patterns: Collection[str]) -> bool:
            return any(name == each or fnmatch.fnmatchcase(name, each) for each in patterns for name in names)

        if matches(self.blocked_tools or ()):
            return "blocked_tools"
        return None if self.allowed_tools is None or matches(self.allowed_tools) else "allowed_tools"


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


def describe(error: BaseException) -> str:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    if isinstance(error, StockadeError):
        return str(error)
    return f"{type(error).__name__}: {error}".removesuffix(": ")
