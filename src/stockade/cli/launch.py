"""Makes the sandbox that the shared options describe."""

import contextlib
import dataclasses
import os
import posixpath
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

from stockade import backends
from stockade.backends import packages
from stockade.backends.base import Backend
from stockade.cli.exits import UsageError, describe
from stockade.cli.flags import parse_metadata
from stockade.cli.options import LaunchOptions
from stockade.cli.printing import Printer
from stockade.cli.prompt import Prompt
from stockade.errors import FileError, StockadeError
from stockade.policy import Mount, Policy
from stockade.results import Transfer
from stockade.sandbox.facades import Sandbox

WORKSPACE = "/workspace"
_NAMED_AS_KEYS = ("memory", "cpus", "processes", "disk", "max_file_size", "max_output", "timeout", "review")


class Upload(NamedTuple):
    host: str
    guest: str  # absolute
    was_redirected: bool = False  # its usual place is read-only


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
        for upload in uploads:
            with naming_failure(upload):
                report_upload(upload, box.files.upload(upload.host, upload.guest), printer)
        yield box


def backend_without_spares(name: str) -> Backend:
    """A command knows how many sandboxes it needs, so spares would only slow its exit."""
    return dataclasses.replace(backends.choose(name), spares=0)


def uploads_of(options: LaunchOptions, policy: Policy) -> list[Upload]:
    return [_parse_upload(each, policy) for each in options.upload or ()]


def is_within_paths(policy: Policy, guest_path: str) -> bool:
    path = PurePosixPath(WORKSPACE, guest_path)
    return policy.paths is None or any(path.is_relative_to(f"{WORKSPACE}/{folder}") for folder in policy.paths)


def is_mounted(policy: Policy, guest_path: str) -> bool:
    return any(PurePosixPath(WORKSPACE, guest_path).is_relative_to(mount.guest) for mount in policy.mounts)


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
    host, guest = _split_paths(paths if mode in ("ro", "rw") else text)
    if not host or not guest or ":" in guest:
        raise UsageError(f"--mount {text}: expected HOST:GUEST or HOST:GUEST:rw, such as ./data:/workspace/data.")
    return Mount(host, guest, writable=mode == "rw")


def _parse_upload(text: str, policy: Policy) -> Upload:
    host, guest = (text, "") if os.path.exists(text) else _split_paths(text)
    path = Path(os.path.expanduser(host))
    if not host or not path.exists():
        raise UsageError(f"--upload {text}: there is no such file or folder on the host.")
    if not guest:
        guest = "." if path.name == ".." else path.name
        if not (is_within_paths(policy, guest) or is_mounted(policy, guest)):
            return Upload(str(path), posixpath.normpath(f"{_upload_folder(text, policy)}/{guest}"), True)
    elif not path.is_dir() and posixpath.basename(guest) in ("", "."):
        guest = posixpath.join(guest, path.name)
    return Upload(str(path), posixpath.normpath(posixpath.join(WORKSPACE, guest)))


def _upload_folder(text: str, policy: Policy) -> str:
    for folder in policy.paths or ():
        if not is_mounted(policy, folder):
            return f"{WORKSPACE}/{folder}"
    raise UsageError(f"--upload {text}: the policy's `paths` leaves no folder for it. Name a place, as in HOST:/tmp/.")


def _split_paths(text: str) -> tuple[str, str]:
    drive, rest = os.path.splitdrive(text)
    host, _, guest = rest.partition(":")
    return drive + host, guest


@contextlib.contextmanager
def naming_failure(upload: Upload) -> Iterator[None]:
    try:
        yield
    except FileError as error:
        raise StockadeError(f"--upload {upload.host}: {describe(error)}") from error


def report_upload(upload: Upload, transfer: Transfer, printer: Printer) -> None:
    if upload.was_redirected:
        printer.notice(f"--upload {upload.host} is at {upload.guest}, since only the policy's `paths` are writable.")
    if skipped := transfer.skipped:
        more = f" and {len(skipped) - 1} more" if len(skipped) > 1 else ""
        printer.notice(f"--upload {upload.host} left out {skipped[0]}{more}: special files, or links that lead out.")
