"""Reads a cell or a script statement by statement, keeping track of what its names mean."""

import ast
import re
from collections.abc import Sequence

from stockade.analysis.expressions import ExpressionReader, check_import, combined
from stockade.analysis.notebook import LINE_MAGICS, parse, parse_notebook
from stockade.analysis.report import Source, quoted
from stockade.analysis.values import ANYTHING, Scope, Value, element, imported

# IPython takes a cell of one line for a magic even without the `%`.
_AUTOMAGIC = re.compile(r"\s*+(\w++)(?:[ \t]++(?![=,])([^\n]*+))?\s*+")


def read_python(source: Source) -> None:
    assert isinstance(source.code, str)
    # A script inside other code runs in another interpreter, with a namespace of its own.
    inherits = source.language == "cell" or source is source.draft.queue[0]
    module = Scope(aliases=source.draft.aliases if inherits else None)
    reader = _StatementReader(source, module)
    if source.language == "cell" and _read_automagic(reader, source.code):
        return
    try:
        tree = parse_notebook(source.code, source.draft) if source.language == "cell" else parse(source.code)
    except SyntaxError as error:
        source.flag_unreadable(error.lineno or 1, quoted(error.msg, 120) + _hint(source.code, error.lineno or 1))
        return
    reader.read_module(tree)
    if inherits:
        source.draft.aliases = module.aliases()


def _read_automagic(reader: "_StatementReader", code: str) -> bool:
    match = _AUTOMAGIC.fullmatch(code)
    if not match or match[1] not in LINE_MAGICS:
        return False
    line = 1 + code.count("\n", 0, match.start(1))
    try:
        statements = parse(code.strip()).body
        if reader.scope.binds(match[1]) or len(statements) > 1 or not isinstance(statements[0], ast.Expr):
            return False
        # The name may be a variable that analysis has not seen, so the line is read both ways.
        reader.read_module(parse("\n" * (line - 1) + code.strip()))
    except SyntaxError:
        pass
    reader.magics.line_magic(line, match[1], (match[2] or "").rstrip())
    return True


def _hint(code: str, line: int) -> str:
    match = _AUTOMAGIC.fullmatch("".join(code.split("\n")[line - 1 : line]))
    return "; among other lines, a command needs `!` or `%` before it" if match and match[1] in LINE_MAGICS else ""


class _StatementReader(ExpressionReader):
    def __init__(self, source: Source, scope: Scope) -> None:
        super().__init__(source, scope)
        self._bodies: list[tuple[Scope, Sequence[ast.AST]]] = []

    def read_module(self, tree: ast.Module) -> None:
        """A function's body waits for the code around it, whose later names it can use."""
        self._bodies = [(self.scope, tree.body)]
        for scope, body in self._bodies:
            self.scope = scope
            self._read_all(body)
            scope.is_finished = True

    def _read_all(self, nodes: Sequence[ast.AST]) -> None:
        for node in nodes:
            self.read(node)

    def _read_branches(self, *branches: Sequence[ast.AST]) -> None:
        for branch in filter(None, branches):
            with self.scope.branch():
                self._read_all(branch)

    def _visit_Expr(self, node: ast.Expr) -> None:
        self._read_mention(node.value)

    def _visit_Import(self, node: ast.Import) -> None:
        for alias in node.names:
            check_import(self.source, alias.lineno, alias.name)
            root = alias.name.partition(".")[0]
            self.scope.bind(alias.asname or root, imported(alias.name if alias.asname else root))

    def _visit_ImportFrom(self, node: ast.ImportFrom) -> None:
        for alias in node.names:
            name = f"{node.module}.{alias.name}".removesuffix(".*")
            if not node.level:
                check_import(self.source, node.lineno, name)
            value = ANYTHING if node.level else imported(name)
            if alias.name == "*":
                self.scope.import_all(value)
            else:
                self.scope.bind(alias.asname or alias.name, value)

    def _visit_Assign(self, node: ast.Assign) -> None:
        value = self.read(node.value)
        for target in node.targets:
            self.assign(target, value)

    def _visit_AnnAssign(self, node: ast.AnnAssign) -> None:
        self._read_annotation(node.annotation)
        if node.value:
            self.assign(node.target, self.read(node.value))

    def _visit_AugAssign(self, node: ast.AugAssign) -> None:
        self.assign(node.target, combined(self.read(node.target), node.op, self.read(node.value)))

    def _visit_Delete(self, node: ast.Delete) -> None:
        for target in node.targets:
            if isinstance(target, ast.Name):
                self.scope.unbind(target.id)
            else:
                self.read(target)

    def _visit_Global(self, node: ast.Global) -> None:
        self.scope.shared.update(node.names)

    def _visit_If(self, node: ast.If) -> None:
        # A long run of `elif` nests, so it is unrolled instead of recursed into.
        rest: list[ast.stmt] = [node]
        while len(rest) == 1 and isinstance(clause := rest[0], ast.If):
            self.read(clause.test)
            self._read_branches(clause.body)
            rest = clause.orelse
        self._read_branches(rest)

    def _visit_While(self, node: ast.While) -> None:
        self.read(node.test)
        self._read_branches(node.body, node.orelse)

    def _visit_For(self, node: ast.For | ast.AsyncFor) -> None:
        item = element(self.read(node.iter))
        with self.scope.branch():
            self.assign(node.target, item)
            self._read_all(node.body)
        self._read_branches(node.orelse)

    _visit_AsyncFor = _visit_For

    def _visit_Try(self, node: ast.Try | ast.TryStar) -> None:
        self._read_branches(node.body, *([handler] for handler in node.handlers), node.orelse)
        self._read_all(node.finalbody)

    _visit_TryStar = _visit_Try

    def _visit_match_case(self, node: ast.match_case) -> None:
        self._read_branches([node.guard, *node.body] if node.guard else node.body)

    def _visit_withitem(self, node: ast.withitem) -> None:
        value = self.read(node.context_expr)
        if node.optional_vars:
            self.assign(node.optional_vars, value)

    def _visit_FunctionDef(self, node: ast.FunctionDef | ast.AsyncFunctionDef) -> None:
        self._read_all(node.decorator_list)
        self._read_annotation(node.returns)
        self._bodies.append((self._function_scope(node.args), node.body))
        self.scope.bind(node.name, ANYTHING)
        if self.scope.is_class:
            self.own_methods.add(node.name)

    _visit_AsyncFunctionDef = _visit_FunctionDef

    def _visit_Lambda(self, node: ast.Lambda) -> None:
        self._bodies.append((self._function_scope(node.args), [node.body]))

    def _visit_ClassDef(self, node: ast.ClassDef) -> None:
        self._read_all([*node.decorator_list, *node.bases, *node.keywords])
        outer, self.scope = self.scope, Scope(self.scope)
        self.scope.is_class = True
        self._read_all(node.body)
        self.scope = outer
        outer.bind(node.name, ANYTHING)

    def _function_scope(self, signature: ast.arguments) -> Scope:
        outer = self.scope
        while outer.is_class and outer.parent:  # a method does not see its class's names
            outer = outer.parent
        scope = Scope(outer)
        positional = [*signature.posonlyargs, *signature.args]
        defaults = dict(zip(reversed(positional), reversed(signature.defaults), strict=False))
        defaults |= {
            name: value for name, value in zip(signature.kwonlyargs, signature.kw_defaults, strict=True) if value
        }
        for parameter in filter(None, (*positional, *signature.kwonlyargs, signature.vararg, signature.kwarg)):
            self._read_annotation(parameter.annotation)
            default = self.read(defaults[parameter]) if parameter in defaults else ANYTHING
            scope.bind(parameter.arg, Value(default.names))
        return scope

    def _read_annotation(self, annotation: ast.expr | None) -> None:
        """To name `subprocess.Popen` as a type starts nothing, but a call in an annotation does run."""
        if annotation and any(isinstance(node, ast.Call) for node in ast.walk(annotation)):
            self.read(annotation)
