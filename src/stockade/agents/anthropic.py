"""Tool schemas and a dispatcher for Anthropic's Messages API."""

from typing import Any

from stockade.agents.replies import Reply
from stockade.agents.toolbox import Definition, Dispatcher, ToolCall
from stockade.sandbox.tools.model import member


class MessagesTools(Dispatcher):
    """All the results of a turn go back in one user message."""

    _ITEMS = "message.content"

    def _schema(self, definition: Definition) -> dict[str, Any]:
        return {"name": definition.name, "description": definition.description, "input_schema": definition.schema}

    def _call_in(self, item: object) -> ToolCall | None:
        if member(item, "type") != "tool_use":
            return None
        return ToolCall(member(item, "id"), member(item, "name"), member(item, "input"))

    def _messages(self, answered: list[tuple[str, Reply]]) -> list[dict[str, Any]]:
        return [{"role": "user", "content": [_result(call_id, reply) for call_id, reply in answered]}]


def _result(call_id: str, reply: Reply) -> dict[str, Any]:
    images = [
        {"type": "image", "source": {"type": "base64", "media_type": figure.mime_type, "data": figure.base64}}
        for figure in reply.figures
    ]
    content = [{"type": "text", "text": reply.text}, *images]
    return {"type": "tool_result", "tool_use_id": call_id, "content": content, "is_error": reply.is_plain_error}
