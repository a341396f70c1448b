"""The options that commands share. A field added here becomes a flag of each."""

from dataclasses import dataclass
from typing import Annotated

from stockade.cli.flags import flag


@dataclass(frozen=True)
class LaunchOptions:
    """What a sandbox starts with. None leaves a key to the policy."""

    policy: Annotated[
        str | None, flag("--policy", "NAME_OR_FILE", "A profile or a .toml file. The other flags override it.")
    ] = None
    allow_domain: Annotated[
        list[str] | None, flag("--allow-domain", "DOMAIN", "Allow NAME, *.NAME or NAME:PORT. Repeatable.")
    ] = None
    package: Annotated[
        list[str] | None, flag("--package", "REQUIREMENT", "Use this package instead of the host's set. Repeatable.")
    ] = None
    review: Annotated[
        str | None, flag("--review", "MODE", "For flagged code: auto, log, ask or block. always asks about all code.")
    ] = None
    metadata: Annotated[
        list[str] | None, flag("--metadata", "KEY=VALUE", "Record this with the sandbox in the audit log. Repeatable.")
    ] = None
    upload: Annotated[
        list[str] | None, flag("--upload", "HOST[:GUEST]", "Copy a file or folder into /workspace. Repeatable.")
    ] = None
    mount: Annotated[
        list[str] | None, flag("--mount", "HOST:GUEST[:rw]", "Show a host path, read-only unless :rw. Repeatable.")
    ] = None
    env: Annotated[
        list[str] | None, flag("--env", "NAME[=VALUE]", "Set a variable, or pass on your own. Repeatable.")
    ] = None
    preload: Annotated[
        list[str] | None, flag("--preload", "MODULE", "Import a module before the sandbox starts. Repeatable.")
    ] = None
    timeout: Annotated[float | None, flag("--timeout", "SECONDS", "Time for a script or a cell (30).")] = None
    memory: Annotated[str | None, flag("--memory", "SIZE", "Memory for all processes together (1g).")] = None
    cpus: Annotated[float | None, flag("--cpus", "NUMBER", "Processor cores; may be a fraction (1).")] = None
    processes: Annotated[int | None, flag("--processes", "NUMBER", "Processes and threads (256).")] = None
    disk: Annotated[str | None, flag("--disk", "SIZE", "Space for files (512m).")] = None
    max_file_size: Annotated[str | None, flag("--max-file-size", "SIZE", "Size of one file (as --disk).")] = None
    max_output: Annotated[str | None, flag("--max-output", "SIZE", "Output printed on each stream (10m).")] = None
    strict_limits: Annotated[
        bool, flag("--strict-limits", None, "Refuse a host where a limit could only be watched.")
    ] = False
    backend: Annotated[str, flag("--backend", "NAME", "Where the sandbox runs (STOCKADE_BACKEND, or auto).")] = "auto"
    image: Annotated[str | None, flag("--image", "NAME", "The image, for a backend that runs one.")] = None


@dataclass(frozen=True)
class SandboxOptions(LaunchOptions):
    """For `run` and `shell`, which can also save what the code made."""

    output: Annotated[str | None, flag("--output", "DIR", "Save figures and new or changed files here.")] = None
    overwrite: Annotated[
        bool, flag("--overwrite", None, "Let --output replace files, instead of saving under a numbered name.")
    ] = False
