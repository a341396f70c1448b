"""The tools, for CrewAI."""

# ruff: noqa: E402
from collections.abc import Callable
from types import GenericAlias
from typing import Any, Literal

from stockade.errors import require_extra

require_extra("crewai", "crewai")

from crewai.tools import BaseTool
from pydantic import BaseModel, ConfigDict, Field, PrivateAttr, create_model

from stockade.agents.replies import Figure, Reply
from stockade.agents.toolbox import AdapterToolbox, Choice, Definition, OnFile, Toolbox
from stockade.sandbox import arguments as checks
from stockade.sandbox.facades import AsyncSandbox, Sandbox

OnFigure = Callable[[Figure], object]

_TYPES = {"string": str, "integer": int, "number": float, "boolean": bool}
_IMAGE_MARK = "VISION_IMAGE:"  # a planning agent takes a result that starts so for an image


def sandbox_tools(
    sandbox: Sandbox | AsyncSandbox,
    tools: Choice = None,
    *,
    on_figure: OnFigure | None = None,
    on_file: OnFile | None = None,
) -> list[BaseTool]:
    """`tools` names those to offer, by default all. CrewAI gives a model only text, so figures go to `on_figure`.

    With `on_file`, the model can hand files to the user."""
    checks.callback("on_figure", on_figure)
    toolbox = AdapterToolbox(sandbox, tools, False, on_file)
    adapted: list[BaseTool] = []
    for definition in toolbox.definitions:
        tool = SandboxTool(
            name=definition.name,
            description=definition.description,
            args_schema=_model(definition),
            cache_function=never_cache,
        )
        tool._toolbox, tool._on_figure = toolbox, on_figure
        adapted.append(tool)
    return adapted


def never_cache(_arguments: object = None, _result: object = None) -> bool:
    """The same call gives another answer once the sandbox's state has changed."""
    return False


class SandboxTool(BaseTool):
    _toolbox: Toolbox = PrivateAttr()
    _on_figure: OnFigure | None = PrivateAttr(default=None)

    def _run(self, **arguments: Any) -> str:
        return self._text(self._toolbox.call(self.name, arguments))

    async def _arun(self, **arguments: Any) -> str:
        return self._text(await self._toolbox.acall(self.name, arguments))

    def _text(self, reply: Reply) -> str:
        if self._on_figure:
            for figure in reply.figures:
                self._on_figure(figure)
        return f"[output]\n{reply.text}" if reply.text.lstrip().startswith(_IMAGE_MARK) else reply.text


def _model(definition: Definition) -> type[BaseModel]:
    fields: dict[str, Any] = {}
    for name, schema in definition.schema["properties"].items():
        kind, is_required = _annotation(schema), name in definition.schema["required"]
        field = Field(... if is_required else schema.get("default"), description=schema.get("description"))
        # CrewAI makes every argument a required one, so null is how a model leaves one out.
        fields[name] = kind if is_required else kind | None, field
    return create_model(definition.name, __config__=ConfigDict(extra="forbid"), **fields)


def _annotation(schema: dict[str, Any]) -> Any:
    if "enum" in schema:
        return Literal[tuple(schema["enum"])]
    if schema.get("type") == "array":
        return GenericAlias(list, _annotation(schema.get("items", {})))
    return _TYPES.get(schema.get("type", ""), Any)
