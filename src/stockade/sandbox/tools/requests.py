"""Reads one entry of an `action_list`. A model wrote it, so a bad one is a failed call and not an exception."""

import json
from collections.abc import Mapping
from typing import Any, NamedTuple

from stockade.policy import values
from stockade.sandbox import arguments
from stockade.sandbox.tools import naming
from stockade.sandbox.tools.model import ToolFailure


class Request(NamedTuple):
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
        return f"{self.server}{naming.SEPARATOR}{self.tool}" if self.tool else self.server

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
