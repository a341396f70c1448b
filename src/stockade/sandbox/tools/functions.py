"""The caller's own functions as tools. They run on the host, unconfined, with arguments checked against their types."""

import asyncio
import inspect
import json
import typing
from collections.abc import Callable
from typing import Any

import pydantic
from pydantic_core import to_jsonable_python

from stockade import runtime
from stockade.sandbox.tools.config import ServerConfig, function_name
from stockade.sandbox.tools.model import Reply, Server, Tool, ToolFailure, ToolImage, describe

_NOT_BY_NAME = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)


class _Function:
    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        described: Any = getattr(function, "func", function)
        described = described if inspect.isroutine(described) else described.__call__
        hints = typing.get_type_hints(described, include_extras=True)
        # What functools.partial has bound, such as a token, is not the model's to see or to choose.
        bound = getattr(function, "keywords", {})
        every = inspect.signature(function).parameters.values()
        self._parameters = [each for each in every if each.kind not in _NOT_BY_NAME and each.name not in bound]
        # Under aliases, since pydantic keeps names such as `json` and `_x` for itself.
        fields: dict[str, Any] = {
            f"p{number}": (
                typing.Annotated[hints.get(each.name, Any), pydantic.Field(alias=each.name)],
                ... if each.default is each.empty else each.default,
            )
            for number, each in enumerate(self._parameters)
        }
        name = function_name(function)
        self._model = pydantic.create_model(name, __config__=pydantic.ConfigDict(extra="forbid"), **fields)
        self.tool = Tool(name, inspect.getdoc(described) or "", self._model.model_json_schema())

    def bind(self, params: dict[str, Any]) -> Callable[[], Any]:
        try:
            checked = self._model.model_validate_json(json.dumps(params))
        except pydantic.ValidationError as error:
            problems = [f"{'.'.join(map(str, each['loc']))}: {each['msg']}" for each in error.errors()]
            raise ToolFailure(f"Bad params. {'; '.join(problems)}.") from None
        given = [(each, value) for each, (_, value) in zip(self._parameters, checked, strict=True)]
        by_place = [value for each, value in given if each.kind == each.POSITIONAL_ONLY]
        by_name = {each.name: value for each, value in given if each.kind != each.POSITIONAL_ONLY}
        return lambda: self._function(*by_place, **by_name)


class FunctionServer(Server):
    def __init__(self, config: ServerConfig) -> None:
        self._given = config.functions
        self._functions: dict[str, _Function] = {}

    async def tools(self) -> list[Tool]:
        for function in self._given[len(self._functions) :]:
            try:
                self._functions[function_name(function)] = _Function(function)
            except Exception as error:
                cause = describe(error).partition("\n")[0]
                raise ToolFailure(f"{function_name(function)}'s signature has no JSON schema: {cause}") from None
        return [each.tool for each in self._functions.values()]

    async def call(self, tool: str, params: dict[str, Any]) -> Reply:
        try:
            value = await runtime.call_apart(self._functions[tool].bind(params))
        except asyncio.CancelledError:
            if (task := asyncio.current_task()) and task.cancelling():
                raise
            raise ToolFailure("The function was cancelled.") from None  # by something of its own, not by our caller
        if isinstance(value, ToolImage):
            return Reply("", [value])
        if value is None or isinstance(value, str):
            return Reply(value or "")
        plain = to_jsonable_python(value, fallback=str, bytes_mode="base64")
        return Reply(json.dumps(plain, ensure_ascii=False), structured=plain)
