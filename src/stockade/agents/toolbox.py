"""The tools of one sandbox: their definitions, and calls to them by name or as a model API gives them."""

import abc
import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import msgspec

from stockade import runtime
from stockade.agents import replies
from stockade.agents.checkpoints import ROLLBACK, Checkpoints
from stockade.agents.descriptions import say_functions
from stockade.agents.replies import Reply, SharedFile
from stockade.agents.tool import Stateful, Tool
from stockade.agents.tools import SHARE_FILE, TOOLS
from stockade.desktop.facades import AsyncDesktop
from stockade.errors import InstanceReplaced, InvalidArgument
from stockade.policy import Policy, values
from stockade.sandbox import arguments as checks
from stockade.sandbox.facades import AsyncSandbox, Sandbox, as_async
from stockade.sandbox.tools.model import member

Choice = Sequence[str | Tool] | None
Given = Mapping[str, Any] | str | None  # a string is JSON
OnFile = Callable[[SharedFile], object]


@dataclass(frozen=True)
class Definition:
    name: str
    description: str
    schema: dict[str, Any]  # the JSON Schema of its arguments


def define(tool: Tool, policy: Policy, figures: bool = True, functions: str = "") -> Definition:
    sentences = [tool.purpose, tool.about_figures if figures else "", *(rule(policy) for rule in tool.rules)]
    sentences += [functions] * tool.has_functions
    (schema,) = msgspec.json.schema_components([tool.arguments])[1].values()
    del schema["title"]
    return Definition(tool.name, " ".join(filter(None, sentences)), schema)


def choose(chosen: Choice, policy: Policy, offered: Sequence[Tool] = TOOLS, is_desktop: bool = False) -> list[Tool]:
    if chosen is None:
        return [tool for tool in offered if tool.suits(policy) and not (is_desktop and tool.needs_snapshots)]
    if isinstance(chosen, str) or not isinstance(chosen, Sequence) or not chosen:
        checks.refuse("tools", "a list of one or more tool names", chosen)
    tools = [each if isinstance(each, Tool) else _find(each, offered) for each in chosen]
    return list({tool.name: tool for tool in tools}.values())


class Toolbox:
    """A mistake that the model can put right comes back as a Reply. A sandbox that is gone raises SandboxClosed."""

    def __init__(self, sandbox: Sandbox | AsyncSandbox, tools: Choice = None, *, figures: bool = True) -> None:
        """`tools` names those to offer, by default all. `figures` says whether the model can be shown images."""
        self._box = as_async(sandbox)
        self._tools = choose(tools, sandbox.policy, is_desktop=isinstance(self._box, AsyncDesktop))
        self._states: dict[Callable[[], object], object] = {}
        self._shows_figures = figures
        self.sandbox = sandbox

    @property
    def definitions(self) -> list[Definition]:
        functions = say_functions(self.sandbox)
        return [define(tool, self.sandbox.policy, self._shows_figures, functions) for tool in self._tools]

    @property
    def can_roll_back(self) -> bool:
        """Whether the model has a checkpoint, to which it can return even after a crash."""
        return bool(self._states.get(Checkpoints)) and any(tool.name == ROLLBACK for tool in self._tools)

    def call(self, name: str, arguments: Given = None) -> Reply:
        return runtime.run_blocking(self.carry_out(name, arguments))

    async def acall(self, name: str, arguments: Given = None) -> Reply:
        """Cancelling it stops the work in the sandbox."""
        return await runtime.run_awaiting(self.carry_out(name, arguments))

    async def carry_out(self, name: str, arguments: Given) -> Reply:
        """acall() for a caller that is on the runtime's thread already."""
        try:
            tool = _find(name, self._tools)
            work, given = tool.run, _parse(tool, arguments)
            if not isinstance(work, Stateful):
                return await work(self._box, given)
            if work.make not in self._states:
                self._states[work.make] = work.make()
            return await work.run(self._states[work.make], self._box, given)
        except replies.MISTAKES as error:
            return replies.of_error(error)
        except InstanceReplaced:
            return Reply("[error] A rollback cut this call short. The sandbox goes on.", is_error=True)


class AdapterToolbox(Toolbox):
    """For an adapter, whose caller sees no Reply. A shared file goes to `on_file`, so that tool needs one."""

    def __init__(self, sandbox: Sandbox | AsyncSandbox, tools: Choice, figures: bool, on_file: OnFile | None) -> None:
        super().__init__(sandbox, tools, figures=figures)
        self._on_file = checks.callback("on_file", on_file)
        others = [tool for tool in self._tools if tool.name != SHARE_FILE]
        if on_file is None and others != self._tools:
            if tools is not None:
                checks.refuse("on_file", f"a function that takes the files of {SHARE_FILE}", on_file)
            self._tools = others

    async def carry_out(self, name: str, arguments: Given) -> Reply:
        reply = await super().carry_out(name, arguments)
        for file in reply.files:
            assert self._on_file
            await runtime.call_back(functools.partial(self._on_file, file))
        return reply


class ToolCall(NamedTuple):
    id: str
    name: str
    arguments: Given


class Dispatcher(abc.ABC):
    """What the adapters for the plain APIs share. They need no SDK, and take its objects or the same as dicts."""

    _ITEMS: str  # what dispatch() takes

    def __init__(
        self,
        sandbox: Sandbox | AsyncSandbox,
        tools: Choice = None,
        *,
        figures: bool = True,
        on_file: OnFile | None = None,
    ) -> None:
        """`tools` names those to offer, by default all. Without `figures`, the model is sent only text.

        With `on_file`, the model can hand files to the user."""
        self._toolbox = AdapterToolbox(sandbox, tools, figures, on_file)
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

    def _calls(self, items: Iterable[object] | None) -> list[ToolCall]:
        listed = list(items) if isinstance(items, Iterable) else [] if items is None else [None]
        # A whole message or response can be iterated too, and would pass for a turn without calls.
        if not all(isinstance(member(item, "type"), str) for item in listed):
            checks.refuse("items", f"`{self._ITEMS}`", type(items))
        return [call for item in listed if (call := self._call_in(item))]

    async def _answer(self, calls: list[ToolCall]) -> list[Any]:
        answered = []
        for call in calls:
            reply = await self._toolbox.carry_out(call.name, call.arguments)
            answered.append((call.id, reply if self._sends_figures else Reply(reply.text, (), reply.is_error)))
        return self._messages(answered) if answered else []

    @abc.abstractmethod
    def _schema(self, definition: Definition) -> dict[str, Any]: ...

    @abc.abstractmethod
    def _call_in(self, item: object) -> ToolCall | None: ...

    @abc.abstractmethod
    def _messages(self, answered: list[tuple[str, Reply]]) -> list[dict[str, Any]]: ...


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
