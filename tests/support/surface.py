"""Describes Stockade's public surface as data, and says where a later one breaks a program written against it.

To freeze a release, run in its checkout: `python tests/support/surface.py PART > tests/releases/COMMIT/PART.json`.
"""

import dataclasses
import enum
import importlib
import inspect
import json
import sys
import tempfile
from pathlib import Path

RELEASES = sorted(path.parent for path in Path(__file__).parents[1].glob("releases/*/python.json"))

# The import paths that the docs give.
DOCUMENTED = {
    "stockade.agents": "Definition Figure Reply Toolbox",
    "stockade.agents.anthropic": "MessagesTools",
    "stockade.agents.openai": "ChatTools ResponsesTools",
    "stockade.gate.analysis": "analyze inspect",
}
ADAPTERS = {
    "stockade.agents.autogen": "SandboxCodeExecutor",
    "stockade.agents.crewai": "sandbox_tools",
    "stockade.agents.deepagents": "SandboxBackend",
    "stockade.agents.langchain": "sandbox_tools",
}
_SPECIAL_METHODS = ("__init__", "__enter__", "__exit__", "__aenter__", "__aexit__", "__bool__")


def python():
    import stockade

    found = _of_modules({"stockade": " ".join(stockade.__all__), **DOCUMENTED})
    found["policy keys"] = {"defaults": stockade.Policy().to_dict()}
    # These classes are reached only through a sandbox.
    for kind in (stockade.Sandbox, stockade.AsyncSandbox):
        for name in ("commands", "files", "mcpservers"):
            part = inspect.signature(getattr(kind, name).fget, eval_str=True).return_annotation
            found |= _of_class(f"stockade.{kind.__name__}.{name}", part, has_constructor=False)
    return found


def adapters():
    return _of_modules(ADAPTERS)


def commands():
    import typer

    from stockade.cli.app import app

    found, pending = {}, [("stockade", typer.main.get_command(app))]
    while pending:
        name, command = pending.pop()
        pending += [(f"{name} {word}", each) for word, each in getattr(command, "commands", {}).items()]
        positions = iter(range(len(command.params)))
        found[name] = {"required": [each.opts[0] for each in command.params if each.required]}
        for each in command.params:
            spellings, is_choice = each.opts + each.secondary_opts, isinstance(each.default, enum.Enum)
            for spelling in spellings if each.param_type_name == "option" else [f"argument {next(positions)}"]:
                found[f"{name} {spelling}"] = {
                    "takes a value": not getattr(each, "is_flag", False),
                    "repeats": each.multiple or each.nargs == -1,
                    "choices": [choice.value for choice in type(each.default)] if is_choice else [],
                    "default": each.default.value if is_choice else each.default,
                }
    return found


def routes():
    from stockade.server.app import create_app
    from stockade.server.config import load
    from stockade.server.credentials import KeyStore
    from stockade.server.service import Service
    from stockade.server.stores.store import Store

    with tempfile.TemporaryDirectory() as folder:
        app = create_app(Service(KeyStore(), Store(folder), "http://127.0.0.1", "sandbox.invalid", True, load()))
    found, schema = {route: {} for route in _paths_in(app.routes, "")}, app.openapi()
    models = schema["components"]["schemas"]
    for path, operations in schema["paths"].items():
        for method, operation in operations.items():
            parameters = operation.get("parameters", [])
            found[f"{method.upper()} {path}"] = {
                "takes": [f"{each['in']} {each['name']}" for each in parameters],
                "required": [each["name"] for each in parameters if each.get("required")],
                "body": _fields(operation.get("requestBody", {}), models),
                "answer": _fields(operation["responses"], models),
            }
    return found


def breaks(released, current):
    """A line for each promise of `released` that `current` does not keep. Additions are no break."""
    lines = []
    for name, promised in released.items():
        if name not in current:
            lines.append(f"{name} is gone")
            continue
        for aspect, was in promised.items():
            now = current[name].get(aspect)
            if not _keeps(aspect, was, now):
                lines.append(f"{name}: {aspect} was {was}, and is {now}")
    return lines


def breaks_since(release, part):
    released = json.loads((release / f"{part}.json").read_text())
    return breaks(released, json.loads(json.dumps(globals()[part]())))


def _keeps(aspect, was, now):
    if type(was) is not type(now):
        return False
    if aspect == "required":
        return set(now) <= set(was)
    if aspect == "positional":
        return now[: len(was)] == was
    if isinstance(was, dict):
        return all(key in now and now[key] == value for key, value in was.items())
    return set(was) <= set(now) if isinstance(was, list) else was == now


def _of_modules(names_by_module):
    found = {}
    for module, names in names_by_module.items():
        for name in names.split():
            value, path = getattr(importlib.import_module(module), name), f"{module}.{name}"
            found |= _of_class(path, value) if inspect.isclass(value) else {path: of_function(value)}
    return found


def _of_class(path, kind, has_constructor=True):
    import stockade

    bases = [each for each in kind.__mro__[1:] if each.__module__ == "builtins" or each.__name__ in stockade.__all__]
    found = {path: {"bases": [each.__name__ for each in bases]}} if has_constructor else {}
    if issubclass(kind, enum.Enum):
        return {path: {"members": {each.name: each.value for each in kind}}}
    if dataclasses.is_dataclass(kind):
        found |= {f"{path}.{each.name}": {} for each in dataclasses.fields(kind) if not each.name.startswith("_")}
    ours = {name for each in kind.__mro__ if each.__module__.startswith("stockade") for name in vars(each)}
    for name in ours - (set() if has_constructor else {"__init__"}):
        if not name.startswith("_") or name in _SPECIAL_METHODS:
            member = getattr(kind, name)
            found[f"{path}.{name}"] = of_function(member) if inspect.isroutine(member) and callable(member) else {}
    return found


def of_function(function):
    # A wrapper may give its first parameter another name, and nobody passes that one by name.
    parameters = list(inspect.signature(function).parameters.values())
    if parameters and parameters[0].name in ("self", "session", "screen"):
        del parameters[0]
    named = [each for each in parameters if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)]
    optional = [each for each in named if each.default is not each.empty]
    return {
        "async": inspect.iscoroutinefunction(function),
        "positional": [each.name for each in named if each.kind != each.KEYWORD_ONLY],
        "keywords": [each.name for each in named if each.kind != each.POSITIONAL_ONLY],
        "required": [each.name for each in named if each not in optional],
        "defaults": {each.name: repr(each.default) for each in optional},
        "rest": [each.kind.name for each in parameters if each not in named],
    }


def _paths_in(listed, prefix):
    for route in listed:
        mounted = getattr(route, "app", None)
        # The console is an application of its own, around a Starlette one.
        inner = getattr(route, "routes", None) or getattr(getattr(mounted, "_app", None), "routes", None)
        if inner:
            yield from _paths_in(inner, prefix + getattr(route, "path", ""))
        elif hasattr(route, "path"):
            yield from (f"{method} {prefix}{route.path}" for method in getattr(route, "methods", None) or ["WEBSOCKET"])


def _fields(schema, models, prefix=""):
    """The dotted names of all the fields in a part of an OpenAPI document."""
    if isinstance(schema, list):
        return sorted({name for each in schema for name in _fields(each, models, prefix)})
    if not isinstance(schema, dict):
        return []
    if "$ref" in schema:
        return _fields(models[schema["$ref"].rpartition("/")[2]], models, prefix)
    found = _fields([value for key, value in schema.items() if key != "properties"], models, prefix)
    for name, field in schema.get("properties", {}).items():
        found += [prefix + name, *_fields(field, models, f"{prefix}{name}.")]
    return found


if __name__ == "__main__":
    entries = sorted(globals()[sys.argv[1]]().items())
    print("{\n" + ",\n".join(f"{json.dumps(name)}: {json.dumps(value)}" for name, value in entries) + "\n}")
