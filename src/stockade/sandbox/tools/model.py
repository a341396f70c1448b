"""What goes into a tool call and what comes out, for every kind of server, and how tools are named."""

import fnmatch
import hashlib
import json
import re
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from stockade.errors import StockadeError
from stockade.policy import values
from stockade.sandbox import arguments

SEPARATOR = "__"
_LONGEST_NAME = 64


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


class ToolServer(ABC):
    async def connect(self) -> None:  # noqa: B027
        """Called before each request, outside its time limit."""

    @abstractmethod
    async def tools(self) -> list[Tool]: ...

    @abstractmethod
    async def call(self, tool: str, params: dict[str, Any]) -> Reply: ...

    def missed_deadline(self) -> None:  # noqa: B027
        """Called when a request has timed out."""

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


class Request(NamedTuple):
    """One entry of an `action_list`. A model wrote it, so a bad one is a failed call and not an exception."""

    server: str
    tool: str  # empty where `server` is a whole name from list_tools
    params: object

    @classmethod
    def of(cls, action: object) -> "Request":
        given = member(action, "tool_name"), member(action, "action_name")
        server, tool = (each[:300] if isinstance(each, str) else "" for each in given)
        return cls(server, tool, member(action, "params"))

    @property
    def name(self) -> str:
        return f"{self.server}{SEPARATOR}{self.tool}" if self.tool else self.server

    def checked_params(self) -> dict[str, Any]:
        """A copy, so that what is recorded is what is sent. OpenAI's API gives them as a string of JSON."""
        try:
            text = self.params if isinstance(self.params, str) else json.dumps(self.params, default=_as_dict)
            if len(text) > arguments.MAX_CODE:
                limit = values.format_size(arguments.MAX_CODE)
                raise ToolFailure(f"params is over its limit of {limit}. Put large data in a file.")
            params = json.loads(text or "null")
            json.dumps(params, ensure_ascii=False, allow_nan=False).encode()
        except (TypeError, ValueError, RecursionError) as error:
            raise ToolFailure(f"params is not valid JSON: {error}.") from None
        if not isinstance(params, dict | None):
            raise ToolFailure(f"params must be an object, not {values.shown(params)}.")
        return params or {}


def member(item: object, name: str) -> Any:
    """Of a dict, or of an SDK's object of the same shape."""
    return item.get(name) if isinstance(item, Mapping) else getattr(item, name, None)


def _as_dict(value: object) -> dict[Any, Any]:
    if not isinstance(value, Mapping):
        raise TypeError(f"it holds a {type(value).__name__}")
    return dict(value)


def public_name(server: str, tool: str) -> str:
    """As the model APIs require: at most 64 letters, digits, dashes and underscores."""
    name = f"{server}{SEPARATOR}{tool}"
    if re.fullmatch(rf"[A-Za-z0-9_-]{{1,{_LONGEST_NAME}}}", name) and not server.endswith("_"):
        return name
    # The digest keeps two tools apart, whatever was cut or replaced.
    room = _LONGEST_NAME - len(prefix_of(server)) - 9
    return f"{prefix_of(server)}{_plain(tool)[:room]}_{_digest(f'{server} {tool}')}"


def prefix_of(server: str) -> str:
    """How a name that had to be changed starts."""
    is_usable = server == _plain(server) and len(server) <= 30 and not server.endswith("_")
    return (server if is_usable else f"{_plain(server)[:20]}-{_digest(server)}") + SEPARATOR


def _plain(text: str) -> str:
    return re.sub(r"[^A-Za-z0-9_-]+", "-", text)


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:8]
