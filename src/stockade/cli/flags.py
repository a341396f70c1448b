"""Lets several commands share the flags that one dataclass declares."""

import dataclasses
import functools
import inspect
from collections.abc import Callable
from typing import Any

import typer

from stockade.cli.exits import UsageError

Command = Callable[..., None]


def flag(name: str, metavar: str | None, explanation: str) -> Any:
    return typer.Option(name, metavar=metavar, help=explanation, show_default=False)


def with_options(group: type[Any]) -> Callable[[Command], Command]:
    """Shows Typer one parameter for each field of `group`, and hands the command all of them as `options`."""
    shared = [
        inspect.Parameter(field.name, inspect.Parameter.KEYWORD_ONLY, default=field.default, annotation=field.type)
        for field in dataclasses.fields(group)
    ]

    def decorate(command: Command) -> Command:
        own = [each for each in inspect.signature(command).parameters.values() if each.name != "options"]

        @functools.wraps(command)
        def gather(**given: Any) -> None:
            command(options=group(**{each.name: given.pop(each.name) for each in shared}), **given)

        gather.__signature__ = inspect.Signature([*own, *shared])  # type: ignore[attr-defined]
        gather.__annotations__ = {each.name: each.annotation for each in (*own, *shared)}
        return gather

    return decorate


def parse_metadata(settings: list[str] | None) -> dict[str, str]:
    metadata: dict[str, str] = {}
    for setting in settings or ():
        key, has_value, value = setting.partition("=")
        if not key or not has_value:
            raise UsageError(f"--metadata {setting}: expected KEY=VALUE, such as agent=reporter.")
        if metadata.setdefault(key, value) != value:
            raise UsageError(f"--metadata {setting}: {key} has a value already.")
    return metadata
