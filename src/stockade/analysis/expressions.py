"""Works out what each Python expression may be, and flags the risky ones and the calls whose arguments are."""

import ast
import functools
import re
import shlex
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

from stockade.analysis import rules
from stockade.analysis.notebook import Magics, parse
from stockade.analysis.report import UNKNOWN, Source
from stockade.analysis.values import ANYTHING, Scope, Value, attribute, concatenated, either, element, imported, named

_PERCENT_FIELD = re.compile(r"%(?:\(\w*\))?[sdr]")
_MOST_ITEMS = 1000
_FORMAT_FIELD = re.compile(r"\{[^{}]*\}")
_LONGEST_WORKED_TEXT = 500
_MODULE_NAME = re.compile(r"\w[\w.]{0,200}")


@dataclass(slots=True)
class _CallSite:
    line: int
    last_line: int
    arguments: list[Value]
    keywords: dict[str, Value]

    def argument(self, position: int, *keywords: str) -> Value:
        if position < len(self.arguments):
            return self.arguments[position]
        return next((self.keywords[each] for each in keywords if each in self.keywords), ANYTHING)


class ExpressionReader:
    """`_visit_X` reads a node of type X. Nodes without such a method have their children read."""

    _visitors: ClassVar[dict[type, Callable[[Any, Any], Value | None]]]

    def __init_subclass__(cls) -> None:
        methods = (name for name in dir(cls) if name.startswith("_visit_"))
        cls._visitors = {getattr(ast, name.removeprefix("_visit_")): getattr(cls, name) for name in methods}

    def __init__(self, source: Source, scope: Scope) -> None:
        self.source = source
        self.scope = scope
        self.magics = Magics(source, self._read_expression_text)
        self.own_methods: set[str] = set()
        self._callee: ast.expr | None = None  # the function of the call that is being read

    def read(self, node: ast.AST) -> Value:
        if visitor := self._visitors.get(type(node)):
            value = visitor(self, node) or ANYTHING
            # Whatever takes this value may go through all of it, though far faster than code is read.
            self.source.draft.spend(len(value.text) // 32 + len(value.items or ()) // 4)
            return value
        for child in ast.iter_child_nodes(node):
            self.read(child)
        return ANYTHING

    def assign(self, target: ast.expr, value: Value) -> None:
        if isinstance(target, ast.Name):
            self.scope.bind(target.id, value)
        elif isinstance(target, ast.Tuple | ast.List):
            is_matched = value.items is not None and len(value.items) == len(target.elts)
            items = value.items if value.items and is_matched else [element(value)] * len(target.elts)
            for each, item in zip(target.elts, items, strict=True):
                self.assign(each, item)
        elif isinstance(target, ast.Starred):
            self.assign(target.value, ANYTHING)
        else:
            for child in ast.iter_child_nodes(target):
                self.read(child)

    def _visit_Constant(self, node: ast.Constant) -> Value:
        value = node.value
        if isinstance(value, str | bytes):
            return self._checked_text(node, Value(text=value if isinstance(value, str) else value.decode("latin-1")))
        return Value(number=value) if isinstance(value, int) else ANYTHING

    def _visit_JoinedStr(self, node: ast.JoinedStr) -> Value:
        return self._checked_text(node, Value(text=concatenated(self._read_mention(each).text for each in node.values)))

    def _visit_FormattedValue(self, node: ast.FormattedValue) -> Value:
        value = self.read(node.value)
        if node.format_spec:
            self.read(node.format_spec)
        return value if node.conversion == -1 and not node.format_spec else ANYTHING

    def _visit_Name(self, node: ast.Name) -> Value:
        return self._checked_names(node, self.scope.look_up(node.id))

    def _visit_Attribute(self, node: ast.Attribute) -> Value:
        return self._member(node, self.read(node.value), node.attr)

    def _visit_Subscript(self, node: ast.Subscript) -> Value:
        return self._looked_up(node, self.read(node.value), self.read(node.slice))

    def _visit_List(self, node: ast.List | ast.Tuple | ast.Set) -> Value:
        items = [self.read(each) for each in node.elts]
        return Value(items=tuple(items)) if len(items) <= _MOST_ITEMS else ANYTHING

    _visit_Tuple = _visit_Set = _visit_List

    def _visit_BinOp(self, node: ast.BinOp) -> Value:
        # A long sum nests to the left, so it is unrolled instead of recursed into.
        chain = [node]
        while isinstance(chain[-1].left, ast.BinOp):
            chain.append(chain[-1].left)
        value = self.read(chain[-1].left)
        for link in reversed(chain):
            value = combined(value, link.op, self.read(link.right))
        return self._checked_text(node, value)

    def _visit_BoolOp(self, node: ast.BoolOp) -> Value:
        return functools.reduce(either, map(self.read, node.values))

    def _visit_IfExp(self, node: ast.IfExp) -> Value:
        self.read(node.test)
        return either(self.read(node.body), self.read(node.orelse))

    def _visit_Compare(self, node: ast.Compare) -> None:
        for operand in (node.left, *node.comparators):
            self._read_mention(operand)

    def _visit_NamedExpr(self, node: ast.NamedExpr) -> Value:
        value = self.read(node.value)
        self.assign(node.target, value)
        return value

    def _visit_ListComp(self, node: ast.ListComp | ast.SetComp | ast.GeneratorExp | ast.DictComp) -> None:
        outer, self.scope = self.scope, Scope(self.scope)
        for loop in node.generators:
            self.assign(loop.target, element(self.read(loop.iter)))
            for condition in loop.ifs:
                self.read(condition)
        for result in (node.key, node.value) if isinstance(node, ast.DictComp) else (node.elt,):
            self.read(result)
        self.scope = outer

    _visit_SetComp = _visit_GeneratorExp = _visit_DictComp = _visit_ListComp

    def _visit_Call(self, node: ast.Call) -> Value:
        receiver, method = ANYTHING, getattr(node.func, "id", "")
        if isinstance(node.func, ast.Attribute):
            receiver, method = self.read(node.func.value), node.func.attr
            is_on_self = getattr(node.func.value, "id", "") == "self"
            if method in self.own_methods and not receiver.names and (node.args or is_on_self):
                function = ANYTHING  # as in `chain.unlink(node)`; a path's methods need no arguments
            else:
                function = self._member(node.func, receiver, method, is_called=True)
        else:
            self._callee = node.func
            function = self.read(node.func)
        read = self._read_mention if method in rules.ONLY_MENTION else self.read
        arguments = [read(each) for each in node.args]
        keywords = {each.arg or "": read(each.value) for each in node.keywords}
        call = _CallSite(node.lineno, node.end_lineno or node.lineno, arguments, keywords)
        if "builtins.getattr" in function.names:
            return self._looked_up(node, call.argument(0), call.argument(1), by_attribute=True)
        if method in ("get", "__getattribute__") and arguments and _is_namespace(receiver, node.func):
            return self._looked_up(node, receiver, arguments[0])
        results = [_check_call(self.source, self.magics, name, call) for name in function.names]
        result = _check_method(self.source, receiver, method, call)
        if result is None:
            result = functools.reduce(either, results) if results else ANYTHING
        return self._checked_text(node, result)

    def _member(self, node: ast.expr, owner: Value, name: str, is_called: bool = False) -> Value:
        value = attribute(owner, name)
        line = node.end_lineno or node.lineno  # where the name is, in a chain that spans lines
        if not value.names and name in rules.METHODS:
            self.source.flag(line, rules.METHODS[name], f".{name}")
        self._flag_names(line, value, is_called)
        return value

    def _looked_up(self, node: ast.expr, owner: Value, key: Value, by_attribute: bool = False) -> Value:
        if "sys.modules" in owner.names and not by_attribute:
            if key.is_literal:
                return imported(key.text)
            self.source.flag(node.lineno, rules.REFLECTS.as_note(), "sys.modules")
            return ANYTHING
        if key.is_literal and not rules.NAMESPACES.isdisjoint(owner.names):
            return self._checked_names(node, self.scope.look_up(key.text))
        if key.is_literal and (by_attribute or owner.names):
            return self._member(node, owner, key.text)
        if module := next((name for name in owner.names if name in rules.POWERFUL_MODULES), None):
            self.source.flag(node.lineno, rules.REFLECTS, module)
        return ANYTHING if by_attribute else element(owner)

    def _checked_names(self, node: ast.expr, value: Value) -> Value:
        self._flag_names(node.lineno, value, node is self._callee)
        return value

    def _flag_names(self, line: int, value: Value, is_called: bool) -> None:
        for name in value.names:
            if risk := rules.FUNCTIONS.get(name) or (None if is_called else rules.WHEN_PASSED_ON.get(name)):
                self.source.flag(line, risk, _display_name(name))

    def _checked_text(self, node: ast.expr, value: Value) -> Value:
        if value.text != UNKNOWN and rules.is_sensitive(value.text, self.source.draft.project):
            self.source.flag(node.lineno, rules.SENSITIVE, value.text.replace(UNKNOWN, "*"))
        return value

    def _read_mention(self, node: ast.expr) -> Value:
        """Reads an expression whose strings are compared or shown, not opened."""
        if isinstance(node, ast.Constant) and isinstance(node.value, str):
            return Value(text=node.value)
        if isinstance(node, ast.Tuple | ast.List | ast.Set):
            return Value(items=tuple(self._read_mention(each) for each in node.elts))
        return self.read(node)

    def _read_expression_text(self, text: str, line: int) -> bool:
        self.source.draft.spend(len(text) + 10)
        try:
            statements = parse(text.strip()).body
        except SyntaxError:
            return False
        if len(statements) != 1 or not isinstance(statements[0], ast.Expr) or text.rstrip().endswith(";"):
            return False
        self.read(ast.increment_lineno(statements[0].value, line - 1))
        return True


def combined(left: Value, operator: ast.operator, right: Value) -> Value:
    if isinstance(operator, ast.Add):
        if left.items is None:
            return Value(text=concatenated((left.text, right.text)))
        items = (*left.items, *((ANYTHING,) if right.items is None else right.items))[:_MOST_ITEMS]
        return Value(items=items, may_have_changed=left.may_have_changed or right.may_have_changed)
    if isinstance(operator, ast.Div) and (rules.PATH in left.names or right.text != UNKNOWN):
        return Value((rules.PATH,), concatenated((left.text, right.text), "/"))
    if isinstance(operator, ast.Mod):
        return Value(text=_PERCENT_FIELD.sub(UNKNOWN, left.text))
    return ANYTHING


def _is_namespace(receiver: Value, method: ast.expr) -> bool:
    """Tells `os.__dict__.get` and `sys.modules.get` from `requests.get`."""
    if not isinstance(method, ast.Attribute) or not receiver.names:
        return False
    is_dictionary = isinstance(method.value, ast.Attribute) and method.value.attr == "__dict__"
    return is_dictionary or method.attr != "get" or not rules.NAMESPACES.isdisjoint(receiver.names)


def check_import(source: Source, line: int, name: str) -> None:
    source.add_import(line, name)
    parts = name.split(".")
    for module in (parts[0], ".".join(parts[:2])):
        if risk := rules.MODULES.get(module):
            source.flag(line, risk, module)


def _check_call(source: Source, magics: Magics, function: str, call: _CallSite) -> Value:
    """Gives the call's result."""
    first = call.argument(0, "args", "cmd", "command", "name", "magic_name")
    if function in rules.IMPORTERS:
        return _imported_module(source, function, first, call)
    if function in rules.MODE_SETTERS:
        mode = call.argument(rules.MODE_SETTERS[function], "mode").number
        is_harmless = mode is not None and not mode & rules.RISKY_MODE_BITS
        source.flag(call.line, rules.CHANGES_ACCESS.as_note() if is_harmless else rules.CHANGES_ACCESS, "chmod")
    elif function in rules.SHELL_ESCAPES:
        magics.shell_escape(call.line, first.text)
    elif function in rules.MAGIC_RUNNERS:
        _check_magic(magics, function, first, call)
    elif function in rules.CELL_RUNNERS or function in rules.EVALUATORS:
        if first.is_literal:
            source.embed(first.text.lstrip(" \t"), "cell", call.line, call.last_line)
        elif function in rules.CELL_RUNNERS:
            source.flag(call.line, rules.EVALUATES, _display_name(function))
    elif function == "shlex.split":
        source.draft.spend(min(len(first.text), _LONGEST_WORKED_TEXT))
    elif command := _command(function, first, call):
        inner = source.embed(command, "shell", call.line, call.last_line)
        inner.is_certain = not any(each.may_have_changed for each in (first, *call.arguments))
    return _result(function, first, call)


def _check_method(source: Source, receiver: Value, method: str, call: _CallSite) -> Value | None:
    """For what goes by the last name alone. Gives the result if it is known."""
    if method.startswith(rules.URL_READER_PREFIXES):
        if any(rules.is_url(each.text) for each in (*call.arguments[:1], *call.keywords.values())):
            source.flag(call.line, rules.CONNECTS, method)
    elif receiver.text == UNKNOWN or len(receiver.text) > _LONGEST_WORKED_TEXT:
        return None
    elif method == "format":
        return Value(text=_FORMAT_FIELD.sub(lambda field: field[0] if field[0] == "{...}" else UNKNOWN, receiver.text))
    elif method == "split" and not call.arguments:
        return _split(receiver.text, str.split)
    elif method == "join" and receiver.is_literal and (parts := call.argument(0)).items and not parts.may_have_changed:
        return Value(text=concatenated((each.text for each in parts.items), receiver.text))
    elif method == "joinpath":
        return Value((rules.PATH,), concatenated((each.text for each in (receiver, *call.arguments)), "/"))
    return None


def _display_name(name: str) -> str:
    return name.removeprefix("builtins.").removeprefix("IPython.")


def _imported_module(source: Source, function: str, name: Value, call: _CallSite) -> Value:
    if not _MODULE_NAME.fullmatch(name.text):
        source.flag(call.line, rules.IMPORTS, _display_name(function))
        return ANYTHING
    root = name.text.partition(".")[0]
    check_import(source, call.line, name.text)
    is_powerful = root in rules.POWERFUL_MODULES or name.text in rules.POWERFUL_MODULES
    source.flag(call.line, rules.IMPORTS if is_powerful else rules.IMPORTS.as_note(), _display_name(function))
    gives_the_root = function.endswith("__import__") and not call.argument(3, "fromlist").items
    return imported(root if gives_the_root else name.text)


def _check_magic(magics: Magics, function: str, name: Value, call: _CallSite) -> None:
    arguments, body = call.argument(1, "line"), call.argument(2, "cell")
    if function.endswith(".magic"):
        magic, _, text = name.text.lstrip("%").partition(" ")
        magics.line_magic(call.line, magic, text)
    elif function.endswith("line_magic"):
        magics.line_magic(call.line, name.text, arguments.text)
    else:
        magics.cell_magic(call.line, name.text, arguments.text, body.text)


def _command(function: str, first: Value, call: _CallSite) -> str | list[str] | None:
    """None when the call starts nothing, or nothing is known about what it starts."""
    command: str | list[str]
    if function in rules.TAKES_SHELL_TEXT:
        command = first.text
    elif function in rules.TAKES_ARGUMENT_LIST:
        command = _texts(first)
        if "shell" in call.keywords and call.keywords["shell"].number != 0:
            command = command[0]
        elif "executable" in call.keywords:
            command[0] = call.keywords["executable"].text
    elif function in rules.TAKES_SPREAD_ARGUMENTS:
        command = [each.text for each in call.arguments]
    elif (position := rules.PROGRAM_POSITION.get(function)) is not None:
        vector = call.argument(position + 1)
        rest = _texts(vector) if vector.items else [each.text for each in call.arguments[position + 1 :]]
        command = [call.argument(position).text, *rest[1:]]
    else:
        return None
    return None if command in (UNKNOWN, [UNKNOWN]) else command


def _texts(value: Value) -> list[str]:
    return [each.text for each in value.items or (value,)]


def _result(function: str, first: Value, call: _CallSite) -> Value:
    kind = (rules.PATH,) if function in rules.GIVE_PATHS else ()
    if function in rules.PATH_BUILDERS:
        return Value(kind, concatenated((each.text for each in call.arguments), "/") or UNKNOWN)
    if function in rules.KEEP_THEIR_TEXT:
        return Value(text=first.text)
    if function == "shlex.split":
        return _split(first.text, shlex.split)
    if function == "builtins.vars" and call.arguments:
        return Value(first.names)
    return Value(kind) if kind else named([f"{function}()"])


def _split(text: str, split: Callable[[str], list[str]]) -> Value:
    if len(text) > _LONGEST_WORKED_TEXT:
        return ANYTHING
    try:
        return Value(items=tuple(Value(text=word) for word in split(text)))
    except ValueError:
        return ANYTHING
