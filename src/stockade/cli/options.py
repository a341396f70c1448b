"""The options that `run` and `shell` share. A field added here becomes a flag of both."""

import dataclasses
import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any

import typer


def _flag(name: str, metavar: str | None, explanation: str) -> Any:
    return typer.Option(name, metavar=metavar, help=explanation, show_default=False)


@dataclass(frozen=True)
class SandboxOptions:
    """None leaves a limit to the policy."""

    upload: Annotated[
        list[str] | None, _flag("--upload", "HOST[:GUEST]", "Copy a file or folder into /workspace. Repeatable.")
    ] = None
    mount: Annotated[
        list[str] | None, _flag("--mount", "HOST:GUEST[:rw]", "Show a host path, read-only unless :rw. Repeatable.")
    ] = None
    output: Annotated[str | None, _flag("--output", "DIR", "Save figures and new or changed files here.")] = None
    overwrite: Annotated[
        bool, _flag("--overwrite", None, "Let --output replace files, instead of saving under a numbered name.")
    ] = False
    env: Annotated[
        list[str] | None, _flag("--env", "NAME[=VALUE]", "Set a variable, or pass on your own. Repeatable.")
    ] = None
    preload: Annotated[
        list[str] | None, _flag("--preload", "MODULE", "Import a module before the sandbox starts. Repeatable.")
    ] = None
    timeout: Annotated[float | None, _flag("--timeout", "SECONDS", "Time for a script or a cell (30).")] = None
    memory: Annotated[str | None, _flag("--memory", "SIZE", "Memory for all processes together (1g).")] = None
    cpus: Annotated[float | None, _flag("--cpus", "NUMBER", "Processor cores; may be a fraction (1).")] = None
    processes: Annotated[int | None, _flag("--processes", "NUMBER", "Processes and threads (256).")] = None
    disk: Annotated[str | None, _flag("--disk", "SIZE", "Space for files (512m).")] = None
    max_file_size: Annotated[str | None, _flag("--max-file-size", "SIZE", "Size of one file (as --disk).")] = None
    max_output: Annotated[str | None, _flag("--max-output", "SIZE", "Output printed on each stream (10m).")] = None
    strict_limits: Annotated[
        bool, _flag("--strict-limits", None, "Refuse a host where a limit could only be watched.")
    ] = False
    backend: Annotated[str, _flag("--backend", "NAME", "Where the sandbox runs (STOCKADE_BACKEND, or auto).")] = "auto"


def with_sandbox_options(command: Callable[..., None]) -> Callable[..., None]:
    """Shows Typer one parameter for each field, and hands the command all of them as `options`."""
    shared = [
        inspect.Parameter(field.name, inspect.Parameter.KEYWORD_ONLY, default=field.default, annotation=field.type)
        for field in dataclasses.fields(SandboxOptions)
    ]
    own = [each for each in inspect.signature(command).parameters.values() if each.name != "options"]

    @functools.wraps(command)
    def gather(**given: Any) -> None:
        command(options=SandboxOptions(**{each.name: given.pop(each.name) for each in shared}), **given)

    gather.__signature__ = inspect.Signature([*own, *shared])  # type: ignore[attr-defined]
    gather.__annotations__ = {each.name: each.annotation for each in (*own, *shared)}
    return gather
