"""The tools of one sandbox: their definitions, and calls to them by name."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import msgspec

from stockade import runtime
from stockade.agents import replies
from stockade.agents.replies import Reply
from stockade.agents.tools import TOOLS, Tool
from stockade.errors import InvalidArgument
from stockade.policy import Policy, values
from stockade.sandbox import arguments as checks
from stockade.sandbox.facades import AsyncSandbox, Sandbox, as_async

AnySandbox = Sandbox | AsyncSandbox
Choice = Sequence[str | Tool] | None
Given = Mapping[str, Any] | str | None  # a string is JSON


@dataclass(frozen=True)
class Definition:
    name: str
    description: str
    schema: dict[str, Any]  # the JSON Schema of its arguments


def define(tool: Tool, policy: Policy, figures: bool = True) -> Definition:
    sentences = [tool.purpose, tool.about_figures if figures else "", *(rule(policy) for rule in tool.rules)]
    (schema,) = msgspec.json.schema_components([tool.arguments])[1].values()
    del schema["title"]
    return Definition(tool.name, " ".join(filter(None, sentences)), schema)


def choose(chosen: Choice, offered: Sequence[Tool] = TOOLS) -> list[Tool]:
    if chosen is None:
        return list(offered)
    if isinstance(chosen, str) or not isinstance(chosen, Sequence) or not chosen:
        checks.refuse("tools", "a list of one or more tool names", chosen)
    tools = [each if isinstance(each, Tool) else _find(each, offered) for each in chosen]
    return list({tool.name: tool for tool in tools}.values())


class Toolbox:
    """A mistake that the model can put right comes back as a Reply. A sandbox that is gone raises SandboxClosed."""

    def __init__(self, sandbox: AnySandbox, tools: Choice = None, *, figures: bool = True) -> None:
        """`tools` names those to offer, by default all. `figures` says whether the model can be shown images."""
        self._box = as_async(sandbox)
        self._tools = choose(tools)
        self._shows_figures = figures
        self.sandbox = sandbox

    @property
    def definitions(self) -> list[Definition]:
        return [define(tool, self.sandbox.policy, self._shows_figures) for tool in self._tools]

    def call(self, name: str, arguments: Given = None) -> Reply:
        return runtime.run_blocking(self.carry_out(name, arguments))

    async def acall(self, name: str, arguments: Given = None) -> Reply:
        """Cancelling it stops the work in the sandbox."""
        return await runtime.run_awaiting(self.carry_out(name, arguments))

    async def carry_out(self, name: str, arguments: Given) -> Reply:
        """Await it on the runtime's thread."""
        try:
            tool = _find(name, self._tools)
            return await tool.run(self._box, _parse(tool, arguments))
        except replies.MISTAKES as error:
            return replies.of_error(error)


def _find(name: object, tools: Sequence[Tool]) -> Tool:
    for tool in tools:
        if tool.name == name:
            return tool
    raise InvalidArgument(f"There is no tool {values.shown(name)}. Choose from: {', '.join(t.name for t in tools)}.")


def _parse(tool: Tool, given: Given) -> object:
    try:
        if isinstance(given, str):
            given = msgspec.json.decode(given.strip() or "{}")
        if isinstance(given, Mapping):  # in strict mode, a model gives null for what it leaves out
            given = {name: value for name, value in given.items() if value is not None}
        return msgspec.convert({} if given is None else given, tool.arguments, strict=False)
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        takes = ", ".join(tool.arguments.__struct_fields__) or "no arguments"
        raise InvalidArgument(f"Bad arguments for {tool.name}: {str(error)[:300]}. It takes: {takes}.") from None
