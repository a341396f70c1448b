"""The options that commands share. A field added here, or a policy key with a flag, becomes a flag of each."""

from dataclasses import dataclass, field
from typing import Annotated, Any

from stockade.cli.flags import flag


@dataclass(frozen=True)
class LaunchOptions:
    """What a sandbox starts with."""

    policy: Annotated[
        str | None, flag("--policy", "NAME_OR_FILE", "A profile or a .toml file. The other flags override it.")
    ] = None
    keys: dict[str, Any] = field(default_factory=dict)  # the policy's, for those flags that were given
    metadata: Annotated[
        list[str] | None, flag("--metadata", "KEY=VALUE", "Record this with the sandbox in the audit log. Repeatable.")
    ] = None
    upload: Annotated[
        list[str] | None, flag("--upload", "HOST[:GUEST]", "Copy a file or folder into /workspace. Repeatable.")
    ] = None
    env: Annotated[
        list[str] | None, flag("--env", "NAME[=VALUE]", "Set a variable, or pass on your own. Repeatable.")
    ] = None
    backend: Annotated[str, flag("--backend", "NAME", "Where the sandbox runs (STOCKADE_BACKEND, or auto).")] = "auto"
    image: Annotated[str | None, flag("--image", "NAME", "The image, for a backend that runs one.")] = None


@dataclass(frozen=True)
class SandboxOptions(LaunchOptions):
    """For `run` and `shell`, which can also save what the code made."""

    output: Annotated[str | None, flag("--output", "DIR", "Save figures and new or changed files here.")] = None
    overwrite: Annotated[
        bool, flag("--overwrite", None, "Let --output replace files, instead of saving under a numbered name.")
    ] = False
