"""A Python executor for smolagents. The code runs in a sandbox, and the tools stay on the host."""

# ruff: noqa: E402
import contextlib
import json
import os
from typing import Any, Self

from stockade.errors import InvalidArgument, require_extra

require_extra("smolagents", "smolagents")

import cloudpickle
from smolagents.local_python_executor import CodeOutput, InterpreterError, PythonExecutor
from smolagents.tools import validate_tool_arguments
from smolagents.utils import truncate_content

from stockade import runtime
from stockade.agents import programs, replies
from stockade.policy import Policy, values
from stockade.results import Outcome, as_shown
from stockade.sandbox.facades import Sandbox, placed

_FINAL_ANSWER = "final_answer"
_VARIABLES = "/tmp/.smolagents-variables"
# An agent names its tools only as a run begins, so each is a stub over the one host function.
_STUBS = """
class _FinalAnswer(BaseException):
    pass

def _plain(value):
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, dict):
        return {str(key): _plain(each) for key, each in value.items()}
    if isinstance(value, (list, tuple, set)):
        return [_plain(each) for each in value]
    is_finite = isinstance(value, float) and value - value == 0
    return value if is_finite or value is None or isinstance(value, (str, bytes, int)) else str(value)

def _stub(name, call=call_tool):
    def tool(*args, **kwargs):
        if name != "final_answer":
            return call(name, *args, **kwargs)
        call(name, *_plain(args), **_plain(kwargs))
        raise _FinalAnswer
    return tool
"""


class SandboxExecutor(PythonExecutor):
    """For `CodeAgent(executor=...)`. It has a sandbox of its own, since host functions are given as one starts."""

    def __init__(self, policy: Policy | str | os.PathLike[str] | None = None, **keys: Any) -> None:
        """Takes the arguments of `Sandbox`."""
        self._tools: dict[str, Any] = {}
        self._variables: dict[str, Any] = {}
        self._answers: list[Any] = []
        self._is_prepared = False
        self.state = {"_print_outputs": ""}  # where the agent looks for the output of code that failed
        functions = [self.call_tool, *(keys.pop("functions", None) or ())]
        self.sandbox = Sandbox(policy, functions=functions, **keys)

    @property
    def description(self) -> str:
        """The policy, for the agent's `instructions`."""
        return programs.describe(self.sandbox.policy)

    def send_tools(self, tools: dict[str, Any]) -> None:
        if odd := [name for name in tools if not name.isidentifier()]:
            raise InvalidArgument(f"Code cannot call a tool named {values.shown(odd[0])}. Rename it.")
        self._tools = dict(tools)
        self._prepare()

    def send_variables(self, variables: dict[str, Any]) -> None:
        self._variables.update(variables)
        self._is_prepared = False

    def __call__(self, code_action: str) -> CodeOutput:
        self.state["_print_outputs"] = ""
        if not self._is_prepared:
            self._prepare()
        answers = self._answers = []
        ran = self.sandbox.run_code(code_action)
        self._is_prepared = ran.state_kept
        logs = as_shown(ran.stdout) + as_shown(ran.stderr)
        logs += "".join(f"\n[refused] {denial}" for denial in ran.denials)
        logs = self.state["_print_outputs"] = replies.encodable(truncate_content(logs))
        if answers:
            return CodeOutput(output=answers[0], logs=logs, is_final_answer=True)
        if ran.outcome != Outcome.OK:
            lost = "" if ran.state_kept else "\nThe kernel restarted: variables and imports are gone."
            raise InterpreterError(truncate_content(str(ran.error)) + lost)
        last = next((each.text for each in ran.results if each.is_last_expression), None)
        return CodeOutput(output=last, logs=logs, is_final_answer=False)

    def call_tool(self, name: str, /, *args: Any, **kwargs: Any) -> Any:
        """Calls one of the agent's tools, on the host."""
        answers = self._answers  # this step's: a call that is cancelled runs on
        if (tool := self._tools.get(name)) is None:
            raise NameError(f"The agent has no tool {values.shown(name)}.")
        # Hostile code chooses these, and a tool or a managed agent takes more keywords than it declares.
        by_position = dict(zip(tool.inputs, args, strict=False))
        if len(args) > len(by_position) or by_position.keys() & kwargs.keys():
            raise TypeError(f"{name}() takes {list(tool.inputs)}, each once.")
        validate_tool_arguments(tool, by_position | kwargs)
        result = tool(**by_position, **kwargs)
        if name != _FINAL_ANSWER:
            return result
        answers.append(result)
        return None

    def cleanup(self) -> None:
        self.sandbox.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.sandbox.__exit__(*error)

    def _prepare(self) -> None:
        code = _STUBS + "".join(f"{name} = _stub({name!r})\n" for name in self._tools)
        if self._variables:
            # A pickle goes only this way. JSON is tried first, since a `modules` rule or a review can refuse pickle.
            module, data = _serialised(self._variables)
            self.sandbox.files.write(_VARIABLES, data)
            path = runtime.run_blocking(placed(self.sandbox, _VARIABLES))
            code += f"import {module} as _format\nwith open({path!r}, 'rb') as _file:\n"
            code += "    globals().update(_format.load(_file))\n"
        ran = self.sandbox.run_code(code)
        if ran.outcome != Outcome.OK:
            raise InterpreterError(f"The sandbox could not take the agent's tools and variables: {ran.error}")
        self._is_prepared = True


def _serialised(variables: dict[str, Any]) -> tuple[str, bytes]:
    with contextlib.suppress(TypeError, ValueError):
        if json.loads(text := json.dumps(variables)) == variables:
            return "json", text.encode()
    return "pickle", cloudpickle.dumps(variables)
