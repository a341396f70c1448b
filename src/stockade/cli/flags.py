"""The flags that several commands share. A field added here, or a policy key with a flag, becomes a flag of each."""

import dataclasses
import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any

import typer

from stockade.cli.exits import UsageError

if TYPE_CHECKING:
    from stockade.backends.base import Use

Command = Callable[..., None]


def flag(name: str, metavar: str | None, explanation: str) -> Any:
    return typer.Option(name, metavar=metavar, help=explanation, show_default=False)


def command_group(explanation: str) -> typer.Typer:
    return typer.Typer(help=explanation, no_args_is_help=True, rich_markup_mode=None)


Name = Annotated[str, typer.Argument(metavar="NAME", show_default=False)]
JsonList = Annotated[bool, flag("--json", None, "Print one JSON list.")]


@dataclass(frozen=True)
class LaunchOptions:
    """What a sandbox starts with."""

    policy: Annotated[
        str | None, flag("--policy", "NAME_OR_FILE", "A profile or a .toml file. The other flags override it.")
    ] = None
    policy_keys: dict[str, Any] = dataclasses.field(default_factory=dict)  # those that were given as flags
    metadata: Annotated[
        list[str] | None, flag("--metadata", "KEY=VALUE", "Record this with the sandbox in the audit log. Repeatable.")
    ] = None
    upload: Annotated[list[str] | None, flag("--upload", "HOST[:GUEST]", "Copy a file or folder in. Repeatable.")] = (
        None
    )
    exclude: Annotated[
        list[str] | None, flag("--exclude", "GLOB", "Leave this out of the folders that are copied. Repeatable.")
    ] = None
    env: Annotated[
        list[str] | None, flag("--env", "NAME[=VALUE]", "Set a variable, or pass on your own. Repeatable.")
    ] = None
    backend: Annotated[str, flag("--backend", "NAME", "Where the sandbox runs (STOCKADE_BACKEND, or auto).")] = "auto"
    image: Annotated[str | None, flag("--image", "NAME", "The image, for a backend that runs one.")] = None
    snapshot: Annotated[
        str | None, flag("--snapshot", "NAME", "Start from this saved snapshot. The other flags override its policy.")
    ] = None

    def load_ahead(self, use: "Use") -> None:
        """Has the jail load on another core while we import the sandbox, where the flags alone say which jail."""
        chosen = {"preload", "packages", "extra_packages", "programs"} & self.policy_keys.keys()
        if not (chosen or self.policy or self.image or self.snapshot):
            from stockade import backends

            backends.load_ahead(self.backend, use)


@dataclass(frozen=True)
class SingleOptions(LaunchOptions):
    """For the commands that start only one sandbox."""

    publish: Annotated[
        list[str] | None,
        flag("--publish", "[HOST_PORT:]PORT", "Offer a port of the sandbox on this host's loopback. Repeatable."),
    ] = None
    save: Annotated[
        str | None, flag("--save", "NAME", "If it ends well, save its variables and files as this snapshot.")
    ] = None


@dataclass(frozen=True)
class SandboxOptions(SingleOptions):
    """For `run` and `shell`, which can also save what the code made."""

    output: Annotated[str | None, flag("--output", "DIR", "Save figures and new or changed files here.")] = None
    overwrite: Annotated[
        bool, flag("--overwrite", None, "Let --output replace files, instead of saving under a numbered name.")
    ] = False


def with_options(group: type[Any]) -> Callable[[Command], Command]:
    """Shows Typer the fields of `group` as flags, and hands the command their values as `options`."""
    fields = dataclasses.fields(group)
    policy_flags = _policy_parameters() if issubclass(group, LaunchOptions) else []
    shared: list[inspect.Parameter] = []
    for field in fields:
        shared += policy_flags if field.name == "policy_keys" else [_parameter(field.name, field.default, field.type)]

    def decorate(command: Command) -> Command:
        own = [each for each in inspect.signature(command).parameters.values() if each.name != "options"]

        @functools.wraps(command)
        def gather(**given: Any) -> None:
            if policy_flags:
                given["policy_keys"] = {
                    each.name: value for each in policy_flags if (value := given.pop(each.name)) is not each.default
                }
            options = group(**{field.name: given.pop(field.name) for field in fields})
            command(options=options, **given)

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


def read_source(name: str) -> bytes:
    """The program that a FILE argument names, where - means stdin."""
    from stockade.sandbox.arguments import MAX_CODE

    try:
        with open(0 if name == "-" else name, "rb", closefd=name != "-") as file:
            source = file.read(MAX_CODE + 1)
    except OSError as error:
        raise UsageError(f"Cannot read the script {name}: {error.strerror}.") from error
    if len(source) > MAX_CODE:
        raise UsageError(f"The script {name} is over {MAX_CODE >> 20} MiB. Keep its data in a file of its own.")
    return source
