"""Runs cells. IPython supplies the syntax, magics and display; the loop is ours, at a fraction of the cost."""

import __future__

import ast
import asyncio
import base64
import contextlib
import inspect
import json
import linecache
import os
import resource
import subprocess
import sys
import time
from collections.abc import Coroutine, Iterator, Mapping
from types import CodeType
from typing import Any

from IPython.core import page
from IPython.core.displayhook import DisplayHook
from IPython.core.displaypub import DisplayPublisher
from IPython.core.interactiveshell import ExecutionInfo, ExecutionResult, InteractiveShell
from traitlets.config import Config

from stockade.guest.interpreters import Summary
from stockade.guest.python import streams
from stockade.guest.python.reporter import Reporter, describe

_BINARY_FORMS = ("image/png", "image/jpeg", "image/gif", "image/webp", "application/pdf")
# For these the formatter would try a dozen rich forms, only to end at repr().
_PLAIN_TYPES = (int, bool, str, bytes)
_REMEMBERED_VALUES = 3


class Shell(InteractiveShell):
    """With no terminal and no history file. What it displays goes to the supervisor."""

    reporter: Reporter
    # An error that a magic such as %%capture or %run handled itself.
    shown_error: BaseException | None = None
    execution_count = 1  # IPython's is a trait, which is slow to set

    def forms_of(self, value: object) -> dict[str, bytes]:
        if type(value) in _PLAIN_TYPES:
            return encoded_forms({"text/plain": repr(value)})
        assert self.display_formatter is not None
        return encoded_forms(self.display_formatter.format(value)[0])

    def init_user_ns(self) -> None:
        """Also runs at each reset, which takes from `__main__` what every module has and multiprocessing reads."""
        super().init_user_ns()
        for names in (self.user_ns, self.user_ns_hidden):
            names.update(exit=sys.exit, quit=sys.exit, __spec__=None, __loader__=None, __package__=None, __doc__=None)

    def system(self, cmd: str) -> None:
        streams.flush()
        shell = "/bin/bash" if os.path.exists("/bin/bash") else "/bin/sh"
        env = {**os.environ, "MPLBACKEND": "Agg"}
        self.user_ns["_exit_code"] = subprocess.call([shell, "-c", self.var_expand(cmd, depth=1)], env=env)

    def showtraceback(self, exc_tuple: Any = None, *args: Any, **kwargs: Any) -> None:
        self.shown_error = exc_tuple[1] if exc_tuple else sys.exception()

    def showsyntaxerror(self, *args: Any, **kwargs: Any) -> None:
        self.shown_error = sys.exception()

    def showindentationerror(self) -> None:
        self.shown_error = sys.exception()

    def enable_gui(self, gui: str | None = None) -> None:
        """There is no event loop to join: figures are sent as images."""

    def init_virtualenv(self) -> None:
        """The interpreter already has the right packages."""


class _Publisher(DisplayPublisher):
    def publish(self, data: dict[str, Any], *args: Any, **kwargs: Any) -> None:
        Shell.instance().reporter.show(encoded_forms(data))

    def clear_output(self, wait: bool = False) -> None:
        """Results are a record, so nothing is taken back."""


class _NestedCellHook(DisplayHook):
    """Shows the value of a cell that a magic runs. Ordinary cells do not come through here."""

    def write_output_prompt(self) -> None:
        pass

    def write_format_data(self, format_dict: dict[str, Any], md_dict: Any = None) -> None:
        Shell.instance().reporter.show(encoded_forms(format_dict))


def create_shell(reporter: Reporter) -> Shell:
    config = Config()
    config.HistoryManager.enabled = False
    config.InteractiveShell.colors = "nocolor"
    config.InteractiveShell.separate_in = ""
    shell = Shell.instance(config=config, display_pub_class=_Publisher, displayhook_class=_NestedCellHook)
    shell.reporter = reporter
    shell.set_hook("show_in_pager", page.as_hook(lambda data, *_, **__: print(_plain(data))), 50)
    assert shell.display_formatter is not None
    shell.display_formatter.formatters["image/png"].for_type_by_name("matplotlib.figure", "Figure", _figure_png)
    return shell


def _figure_png(figure: Any) -> Any:
    from IPython.core.pylabtools import print_figure

    return print_figure(figure, "png")


def _plain(data: str | dict[str, str]) -> str:
    return data if isinstance(data, str) else data.get("text/plain", "")


def encoded_forms(forms: dict[str, Any]) -> dict[str, bytes]:
    encoded = {}
    for mime, data in forms.items():
        if isinstance(data, bytes):
            encoded[mime] = data
        elif isinstance(data, str) and mime in _BINARY_FORMS:
            encoded[mime] = base64.b64decode(data)
        elif isinstance(data, str) and not mime.endswith("json"):
            encoded[mime] = data.encode("utf-8", "backslashreplace")
        else:
            encoded[mime] = json.dumps(data, default=str).encode()
    return encoded


class Kernel:
    def __init__(self, shell: Shell) -> None:
        self._shell = shell
        self._reporter = shell.reporter
        self._loop: asyncio.AbstractEventLoop | None = None
        self._count = 0
        self._future_flags = 0
        self.own_names: Mapping[str, object] = dict(shell.user_ns)  # what the namespace holds before any cell
        self._missing: Mapping[str, str] = {}

    def run(self, code: str, env: Mapping[str, str]) -> Summary:
        reporter, shell = self._reporter, self._shell
        reporter.begin()
        streams.reopen_closed()
        shell.shown_error = None
        cpu_before = _usage()[0]
        raised, out_of_memory = None, False
        pid = os.getpid()
        try:
            try:
                reporter.interruptible = True
                if env:
                    with _environment(env):
                        self._run(code)
                else:
                    self._run(code)
            finally:
                reporter.interruptible = False
            if shell.shown_error is not None:
                raise shell.shown_error
        except BaseException as error:
            if not (isinstance(error, SystemExit) and error.code in (0, None)):
                sys.last_type, sys.last_value, sys.last_traceback = type(error), error, None
                if isinstance(error, NameError) and (why := self._missing.get(str(error.name))):
                    error.add_note(f"A snapshot did not carry this variable: {why}")
                raised, out_of_memory = describe(error), isinstance(error, MemoryError)
                # The frames may hold what ran the sandbox out of memory.
                BaseException.with_traceback(error, None)
        streams.flush()
        if os.getpid() != pid:  # the cell forked, and the child ran off its end
            os._exit(raised is not None)
        cpu_after, peak_memory = _usage()
        return Summary(raised, out_of_memory, reporter.truncated, max(0.0, cpu_after - cpu_before), peak_memory)

    def forget(self) -> None:
        """Drops every trace of the cells so far."""
        self._shell.reset(new_session=False)
        del self._shell.user_ns["In"][1:]
        self._count, self.own_names = 0, dict(self._shell.user_ns)
        for name in [name for name in linecache.cache if name.startswith("<cell ")]:
            del linecache.cache[name]

    def take_over(self, missing: Mapping[str, str]) -> None:
        """After another kernel's variables were loaded. Their functions name its cells, so ours come after those."""
        self._missing = missing
        numbers = (name[6:-1] for name in linecache.cache if name.startswith("<cell "))
        self._count = max(map(int, filter(str.isdigit, numbers)), default=0)

    def _run(self, code: str) -> None:
        shell = self._shell
        callbacks = shell.events.callbacks
        self._count += 1
        shell.execution_count = self._count
        shell.user_ns.get("In", []).append(code)
        if callbacks["pre_execute"]:
            shell.events.trigger("pre_execute")
        if callbacks["pre_run_cell"]:
            shell.events.trigger("pre_run_cell", ExecutionInfo(code, True, False, True, None))
        value = None
        try:
            value = self._evaluate(code)
            forms = None if value is None else shell.forms_of(value)
        finally:
            self._show_open_figures(already_shown=value)
            if callbacks["post_execute"]:
                shell.events.trigger("post_execute")
            if callbacks["post_run_cell"]:
                shell.events.trigger("post_run_cell", ExecutionResult(ExecutionInfo(code, True, False, True, None)))
        if forms:
            self._remember(value)
            self._reporter.show(forms, last_expression=True)

    def _evaluate(self, code: str) -> object:
        """Runs the cell and gives the value of its last expression."""
        name = f"<cell {self._count}>"
        source, tree = self._parse(code, name)
        linecache.cache[name] = (len(source), None, (source + "\n").splitlines(keepends=True), name)
        if self._shell.ast_transformers:
            tree = self._shell.transform_ast(tree)
        last = tree.body.pop() if tree.body and isinstance(tree.body[-1], ast.Expr) else None
        flags = ast.PyCF_ALLOW_TOP_LEVEL_AWAIT | self._future_flags
        # Both parts are compiled first, so that a syntax error stops the whole cell.
        body = compile(tree, name, "exec", flags, True) if tree.body else None
        tail = compile(ast.Expression(last.value), name, "eval", flags, True) if last else None  # type: ignore[attr-defined]
        if body:
            self._future_flags |= body.co_flags & __future__.annotations.compiler_flag
            self._execute(body)
        value = self._execute(tail) if tail else None
        if last and ";" in source and _ends_with_semicolon(source, last):
            return None
        return value

    def _parse(self, code: str, name: str) -> tuple[str, ast.Module]:
        """Plain Python skips IPython's tokenizer, which costs more than most cells do."""
        with contextlib.suppress(SyntaxError):
            tree = ast.parse(code, name)
            if not self._may_be_magic(code, tree):
                return code, tree
        source = self._shell.transform_cell(code)
        linecache.cache[name] = (len(source), None, source.splitlines(keepends=True), name)
        return source, ast.parse(source, name)

    def _may_be_magic(self, code: str, tree: ast.Module) -> bool:
        """`pwd` and `ls -l` are valid Python too."""
        if len(tree.body) != 1 or not isinstance(tree.body[0], ast.Expr):
            return False
        word = code.split(None, 1)[0]
        return word not in self._shell.user_ns and self._shell.find_line_magic(word) is not None

    def _execute(self, code: CodeType) -> object:
        result = eval(code, self._shell.user_global_ns, self._shell.user_ns)
        return self._await(result) if code.co_flags & inspect.CO_COROUTINE else result

    def _await(self, coroutine: Coroutine[Any, Any, object]) -> object:
        """One loop serves every cell, so that tasks and connections last from one to the next."""
        if self._loop is None or self._loop.is_closed():
            self._loop = asyncio.new_event_loop()
        asyncio.set_event_loop(self._loop)
        task = self._loop.create_task(coroutine)
        try:
            return self._loop.run_until_complete(task)
        finally:
            if task.cancel():
                self._loop.run_until_complete(asyncio.gather(task, return_exceptions=True))

    def _show_open_figures(self, already_shown: object) -> None:
        pyplot = sys.modules.get("matplotlib.pyplot")
        if pyplot is None or not hasattr(pyplot, "get_fignums"):
            return
        for figure in [pyplot.figure(number) for number in pyplot.get_fignums()]:
            pyplot.close(figure)
            if figure is not already_shown and "image/png" in (forms := self._shell.forms_of(figure)):
                self._reporter.show(forms)

    def _remember(self, value: object) -> None:
        namespace = self._shell.user_ns
        history = namespace.get("Out")
        if not isinstance(history, dict):
            return
        # `_` is left alone once the agent has bound it, as gettext does.
        if not history or namespace.get("_") is next(reversed(history.values())):
            namespace.update(___=namespace.get("__"), __=namespace.get("_"), _=value)
        history[self._count] = value
        # Old values would hold on to memory that the agent believes it has freed.
        if len(history) > _REMEMBERED_VALUES:
            del history[next(iter(history))]


def _usage() -> tuple[float, int]:
    own, children = resource.getrusage(resource.RUSAGE_SELF), resource.getrusage(resource.RUSAGE_CHILDREN)
    return own.ru_utime + own.ru_stime + children.ru_utime + children.ru_stime, own.ru_maxrss * 1024


def _ends_with_semicolon(source: str, last: ast.stmt) -> bool:
    line = source.split("\n")[(last.end_lineno or 1) - 1].encode()
    return line[last.end_col_offset :].lstrip().startswith(b";")


@contextlib.contextmanager
def _environment(values: Mapping[str, str]) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in values}
    os.environ.update(values)
    time.tzset()
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value
        time.tzset()
