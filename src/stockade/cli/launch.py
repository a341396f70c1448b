"""Makes the sandbox that the shared options describe."""

import contextlib
import dataclasses
import os
from collections.abc import Iterator
from typing import Any, NamedTuple

from stockade import backends
from stockade.backends import packages
from stockade.backends.base import Backend
from stockade.cli.exits import UsageError
from stockade.cli.flags import parse_metadata
from stockade.cli.options import LaunchOptions
from stockade.cli.printing import Printer
from stockade.cli.prompt import Prompt
from stockade.cli.uploads import Upload, split_paths, upload_all, uploads_of
from stockade.policy import Mount, Policy
from stockade.sandbox.facades import Sandbox

_NAMED_AS_KEYS = ("memory", "cpus", "processes", "disk", "max_file_size", "max_output", "timeout", "review")


class Launch(NamedTuple):
    """The options, read and checked."""

    policy: Policy
    env: dict[str, str]
    metadata: dict[str, str]
    uploads: list[Upload]
    backend: Backend
    image: str | None


def read_options(options: LaunchOptions, printer: Printer) -> Launch:
    policy, env, metadata = _policy(options), _environment(options), parse_metadata(options.metadata)
    uploads, backend = uploads_of(options, policy), backend_without_spares(options.backend)
    if policy.packages and not packages.is_built(policy.packages):
        printer.notice(f"Preparing {', '.join(policy.packages)}. A first build takes a while; later runs reuse it.")
    return Launch(policy, env, metadata, uploads, backend, options.image)


@contextlib.contextmanager
def open_sandbox(options: LaunchOptions, printer: Printer, prompt: Prompt) -> Iterator[Sandbox]:
    policy, env, metadata, uploads, backend, image = read_options(options, printer)
    with (
        Sandbox(policy, backend=backend, image=image, env=env, metadata=metadata, approver=prompt.approver) as box,
        prompt.attending(),
    ):
        upload_all(uploads, box, printer)
        yield box


def backend_without_spares(name: str) -> Backend:
    """A command knows how many sandboxes it needs, so spares would only slow its exit."""
    return dataclasses.replace(backends.choose(name), spares=0)


def _policy(options: LaunchOptions) -> Policy:
    keys: dict[str, Any] = {name: getattr(options, name) for name in _NAMED_AS_KEYS}
    keys["strict_limits"] = options.strict_limits or None
    keys["mounts"] = [_parse_mount(each) for each in options.mount or ()] or None
    keys["preload"] = [name for each in options.preload or () for name in each.split(",")] or None
    keys["allowed_domains"] = options.allow_domain or None
    keys["packages"] = options.package or None
    if options.policy is not None:
        given: dict[str, Any] = {key: value for key, value in keys.items() if value is not None}
        return Policy.load(options.policy).replace(**given)
    policy = Policy(**keys)
    # The sandbox ends with the command, so the usual hour must not cut short a shell or a long --timeout.
    lifetime = max(policy.max_lifetime, policy.timeout)
    return policy.replace(lifetime=lifetime, max_lifetime=lifetime)


def _environment(options: LaunchOptions) -> dict[str, str]:
    env = {}
    for setting in options.env or ():
        name, has_value, value = setting.partition("=")
        if not has_value and name not in os.environ:
            raise UsageError(f"--env {name}: that variable is not set here. Give it as {name}=VALUE.")
        env[name] = value if has_value else os.environ[name]
    return env


def _parse_mount(text: str) -> Mount:
    paths, _, mode = text.rpartition(":")
    host, guest = split_paths(paths if mode in ("ro", "rw") else text)
    if not host or not guest or ":" in guest:
        raise UsageError(f"--mount {text}: expected HOST:GUEST or HOST:GUEST:rw, such as ./data:/workspace/data.")
    return Mount(host, guest, writable=mode == "rw")
