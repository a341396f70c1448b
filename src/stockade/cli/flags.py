"""Lets several commands share the flags that one dataclass declares."""

import dataclasses
import functools
import inspect
from collections.abc import Callable
from typing import Annotated, Any

import typer

from stockade.cli.exits import UsageError

Command = Callable[..., None]


def flag(name: str, metavar: str | None, explanation: str) -> Any:
    return typer.Option(name, metavar=metavar, help=explanation, show_default=False)


def with_options(group: type[Any]) -> Callable[[Command], Command]:
    """Shows Typer one parameter for each field of `group`, and hands the command all of them as `options`."""
    shared: list[inspect.Parameter] = []
    keys: list[inspect.Parameter] = []
    for field in dataclasses.fields(group):
        if field.name == "keys":
            shared += (keys := _policy_parameters())
        else:
            shared.append(_parameter(field.name, field.default, field.type))

    def decorate(command: Command) -> Command:
        own = [each for each in inspect.signature(command).parameters.values() if each.name != "options"]

        @functools.wraps(command)
        def gather(**given: Any) -> None:
            fields = {each.name: given.pop(each.name) for each in shared}
            if keys:
                chosen = {each.name: fields.pop(each.name) for each in keys}
                fields["keys"] = {
                    key: value for key, value in chosen.items() if value is not None and value is not False
                }
            command(options=group(**fields), **given)

        gather.__signature__ = inspect.Signature([*own, *shared])  # type: ignore[attr-defined]
        gather.__annotations__ = {each.name: each.annotation for each in (*own, *shared)}
        return gather

    return decorate


def _policy_parameters() -> list[inspect.Parameter]:
    from stockade.policy.model import FLAGS  # commands that start no sandbox need not load it

    found = []
    for key, each in FLAGS.items():
        explanation = each.help + " Repeatable." * (each.type == list[str])
        option = flag("--" + (each.name or key).replace("_", "-"), each.metavar, explanation)
        kind, default = (bool, False) if each.type is bool else (each.type | None, None)
        found.append(_parameter(key, default, Annotated[kind, option]))
    return found


def _parameter(name: str, default: object, annotation: object) -> inspect.Parameter:
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=annotation)


def parse_metadata(settings: list[str] | None) -> dict[str, str]:
    metadata: dict[str, str] = {}
    for setting in settings or ():
        key, has_value, value = setting.partition("=")
        if not key or not has_value:
            raise UsageError(f"--metadata {setting}: expected KEY=VALUE, such as agent=reporter.")
        if metadata.setdefault(key, value) != value:
            raise UsageError(f"--metadata {setting}: {key} has a value already.")
    return metadata
