"""What the adapters for the plain APIs share. They need no SDK, and take its objects or the same as dicts."""

import abc
from collections.abc import Iterable
from typing import Any, NamedTuple

from stockade import runtime
from stockade.agents.replies import Reply
from stockade.agents.toolbox import AnySandbox, Choice, Definition, Given, Toolbox
from stockade.sandbox import arguments as checks
from stockade.sandbox.tools.requests import member


class Call(NamedTuple):
    id: str
    name: str
    arguments: Given


class Dispatcher(abc.ABC):
    _ITEMS: str  # what dispatch() takes

    def __init__(self, sandbox: AnySandbox, tools: Choice = None, *, figures: bool = True) -> None:
        """`tools` names those to offer, by default all. Without `figures`, the model is sent only text."""
        self._toolbox = Toolbox(sandbox, tools, figures=figures)
        self._sends_figures = figures
        self.names = frozenset(each.name for each in self._toolbox.definitions)
        # Any, so that they pass for the SDK's own TypedDicts.
        self.schemas: list[Any] = [self._schema(each) for each in self._toolbox.definitions]

    def dispatch(self, items: Iterable[object] | None) -> list[Any]:
        """Carries out the tool calls of one turn, in order, and gives what to add to the conversation.

        The list is empty if the model called no tool."""
        return runtime.run_blocking(self._answer(self._calls(items)))

    async def adispatch(self, items: Iterable[object] | None) -> list[Any]:
        return await runtime.run_awaiting(self._answer(self._calls(items)))

    def _calls(self, items: Iterable[object] | None) -> list[Call]:
        listed = list(items) if isinstance(items, Iterable) else [] if items is None else [None]
        # A whole message or response can be iterated too, and would pass for a turn without calls.
        if not all(isinstance(member(item, "type"), str) for item in listed):
            checks.refuse("items", f"`{self._ITEMS}`", type(items))
        return [call for item in listed if (call := self._call_in(item))]

    async def _answer(self, calls: list[Call]) -> list[Any]:
        answered = []
        for call in calls:
            reply = await self._toolbox.carry_out(call.name, call.arguments)
            answered.append((call.id, reply if self._sends_figures else Reply(reply.text, (), reply.is_error)))
        return self._messages(answered) if answered else []

    @abc.abstractmethod
    def _schema(self, definition: Definition) -> dict[str, Any]: ...

    @abc.abstractmethod
    def _call_in(self, item: object) -> Call | None: ...

    @abc.abstractmethod
    def _messages(self, answered: list[tuple[str, Reply]]) -> list[dict[str, Any]]: ...
