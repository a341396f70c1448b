"""The tools, for LangChain and LangGraph."""

# ruff: noqa: E402
from typing import Any

from stockade.errors import require_extra

require_extra("langchain_core", "langchain")

from langchain_core.tools import BaseTool, StructuredTool, ToolException

from stockade.agents.replies import Reply
from stockade.agents.toolbox import AdapterToolbox, Choice, Definition, OnFile, Toolbox
from stockade.sandbox.facades import AsyncSandbox, Sandbox

_Content = str | list[dict[str, Any]]


def sandbox_tools(
    sandbox: Sandbox | AsyncSandbox, tools: Choice = None, *, figures: bool = True, on_file: OnFile | None = None
) -> list[BaseTool]:
    """`tools` names those to offer, by default all. With `on_file`, the model can hand files to the user.

    Turn `figures` off for a model that takes no images in a tool's message; they stay in the message's `artifact`."""
    toolbox = AdapterToolbox(sandbox, tools, figures, on_file)
    return [_adapted(toolbox, definition, figures) for definition in toolbox.definitions]


def _adapted(toolbox: Toolbox, definition: Definition, figures: bool) -> BaseTool:
    def run(**arguments: Any) -> tuple[_Content, dict[str, Any] | None]:
        return _message(toolbox.call(definition.name, arguments), figures)

    async def arun(**arguments: Any) -> tuple[_Content, dict[str, Any] | None]:
        return _message(await toolbox.acall(definition.name, arguments), figures)

    return StructuredTool(
        name=definition.name,
        description=definition.description,
        args_schema=definition.schema,
        func=run,
        coroutine=arun,
        response_format="content_and_artifact",
        handle_tool_error=True,
    )


def _message(reply: Reply, figures: bool) -> tuple[_Content, dict[str, Any] | None]:
    if reply.is_plain_error:
        raise ToolException(reply.text)
    artifact = reply.execution.to_dict() if reply.execution else None  # plain, so that a checkpointer can store it
    if not (figures and reply.figures):
        return reply.text, artifact
    images = [{"type": "image", "base64": figure.base64, "mime_type": figure.mime_type} for figure in reply.figures]
    return [{"type": "text", "text": reply.text}, *images], artifact
