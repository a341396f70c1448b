"""Makes the sandbox that the shared options describe."""

import contextlib
import os
from collections.abc import Iterator
from typing import Any, NamedTuple

from stockade import backends
from stockade.backends.base import Backend
from stockade.backends.shared import packages
from stockade.cli.exits import UsageError
from stockade.cli.flags import parse_metadata
from stockade.cli.options import LaunchOptions
from stockade.cli.printing import Printer
from stockade.cli.prompt import Prompt
from stockade.cli.uploads import Upload, upload_all, uploads_of
from stockade.policy import Policy
from stockade.policy.model import FLAGS
from stockade.sandbox.facades import Sandbox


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
    uploads, backend = uploads_of(options, policy), backends.without_spares(options.backend)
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


def _policy(options: LaunchOptions) -> Policy:
    keys: dict[str, Any] = {}
    for key, given in options.keys.items():
        keys[key] = [item for text in given for item in FLAGS[key].split(text)] if isinstance(given, list) else given
    if options.policy is not None:
        return Policy.load(options.policy).replace(**keys)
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
