"""Tool schemas and dispatchers for OpenAI's two APIs, and for servers that speak them."""

from typing import Any

from stockade.agents.replies import Reply
from stockade.agents.toolbox import Definition, Dispatcher, ToolCall
from stockade.sandbox.tools.model import member


def _function(definition: Definition) -> dict[str, Any]:
    return {"name": definition.name, "description": definition.description, "parameters": definition.schema}


class ChatTools(Dispatcher):
    """For Chat Completions. A tool's message holds only text there, so figures follow in a user message."""

    _ITEMS = "message.tool_calls"

    def _schema(self, definition: Definition) -> dict[str, Any]:
        return {"type": "function", "function": _function(definition)}

    def _call_in(self, item: object) -> ToolCall | None:
        if (function := member(item, "function")) is None:
            return None
        return ToolCall(member(item, "id"), member(function, "name"), member(function, "arguments"))

    def _messages(self, answered: list[tuple[str, Reply]]) -> list[dict[str, Any]]:
        messages: list[dict[str, Any]] = []
        images: list[dict[str, Any]] = []
        for call_id, reply in answered:
            messages.append({"role": "tool", "tool_call_id": call_id, "content": reply.text})
            if reply.figures:
                images.append({"type": "text", "text": f"Output of tool call {call_id}, not written by the user:"})
                images += [{"type": "image_url", "image_url": {"url": figure.url}} for figure in reply.figures]
        return [*messages, {"role": "user", "content": images}] if images else messages


class ResponsesTools(Dispatcher):
    """For the Responses API."""

    _ITEMS = "response.output"

    def _schema(self, definition: Definition) -> dict[str, Any]:
        return {"type": "function", **_function(definition), "strict": False}  # some arguments are optional

    def _call_in(self, item: object) -> ToolCall | None:
        if member(item, "type") != "function_call":
            return None
        return ToolCall(member(item, "call_id"), member(item, "name"), member(item, "arguments"))

    def _messages(self, answered: list[tuple[str, Reply]]) -> list[dict[str, Any]]:
        return [
            {"type": "function_call_output", "call_id": call_id, "output": _output(reply)}
            for call_id, reply in answered
        ]


def _output(reply: Reply) -> str | list[dict[str, Any]]:
    images = [{"type": "input_image", "image_url": figure.url} for figure in reply.figures]
    return [{"type": "input_text", "text": reply.text}, *images] if images else reply.text
