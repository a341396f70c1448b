"""Makes the sandbox that the shared flags describe, and copies the uploads into it."""

import contextlib
import gc
import os
import posixpath
import re
from collections.abc import Awaitable, Callable, Iterator
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from stockade import backends
from stockade.backends.base import Backend, Use
from stockade.backends.shared import packages
from stockade.cli.exits import UsageError, describe
from stockade.cli.flags import LaunchOptions, SingleOptions, parse_metadata
from stockade.cli.printing import Printer
from stockade.cli.prompt import Prompt
from stockade.cli.snapshots import require_saved
from stockade.errors import FileError, InvalidArgument, StockadeError
from stockade.gate.network import access
from stockade.policy import Mount, Policy
from stockade.policy.model import FLAGS, Flag
from stockade.policy.mounts import split_paths
from stockade.results import Restored, Transfer
from stockade.sandbox import snapshot as snapshots
from stockade.sandbox.facades import AsyncFiles, Sandbox
from stockade.sandbox.snapshot import Snapshot
from stockade.sandbox.state import stored

WORKSPACE = "/workspace"
_MOST_LOST, _LONGEST_LOST = 20, 300


class _ForScripts(Sandbox):
    _use = "scripts"


class _ForCommands(Sandbox):
    _use = "commands"


_SANDBOXES: dict[Use, type[Sandbox]] = {"cells": Sandbox, "scripts": _ForScripts, "commands": _ForCommands}


class Upload(NamedTuple):
    host: str
    guest: str  # absolute
    exclude: tuple[str, ...]
    was_redirected: bool = False  # its usual place is read-only


class Launch(NamedTuple):
    """The options, read and checked."""

    policy: Policy
    env: dict[str, str]
    metadata: dict[str, str]
    uploads: list[Upload]
    backend: Backend
    image: str | None
    snapshot: Snapshot | None = None


def read_options(options: LaunchOptions, printer: Printer) -> Launch:
    if isinstance(options, SingleOptions) and options.save is not None:
        _check_name("--save", options.save)
    snapshot = None
    if options.snapshot is not None:
        _check_name("--snapshot", options.snapshot)
        require_saved(options.snapshot)
        snapshot = Snapshot.load(options.snapshot)
    policy, env, metadata = _policy(options, snapshot), _environment(options), parse_metadata(options.metadata)
    access.check(policy)
    uploads, backend = _uploads(options, policy), backends.without_spares(options.backend)
    if policy.package_set and backend.needs_host_packages and not packages.is_built(policy.package_set):
        printer.notice(f"Preparing {', '.join(policy.package_set)}. A first build takes a while; later runs reuse it.")
    if snapshot and (keys := snapshots.not_passed_on(snapshot, policy)):
        printer.notice(f"A saved snapshot does not pass on its {', '.join(keys)}. Give flags for what you need.")
    return Launch(policy, env, metadata, uploads, backend, options.image, snapshot)


def _check_name(flag: str, name: str) -> None:
    try:
        stored.path_of(name)
    except InvalidArgument as error:
        raise UsageError(f"{flag}: the {error}") from None


def restore_notices(restored: Restored | None) -> list[str]:
    """A snapshot that is no longer exact has a line for that too."""
    return _lost("Not restored", restored.lost) if restored else []


def _lost(heading: str, lost: list[str]) -> list[str]:
    more = [f"{len(lost) - _MOST_LOST:,} more things"] * (len(lost) > _MOST_LOST)
    return [f"{heading}: {line[:_LONGEST_LOST]}" for line in (*lost[:_MOST_LOST], *more)]


def save_snapshot(box: Sandbox, name: str | None, status: int, printer: Printer) -> None:
    """Only after a success, so that a broken set-up never replaces a good snapshot."""
    if name is None:
        return
    if status:
        with contextlib.suppress(OSError):  # the terminal may have hung up
            printer.notice(f"The snapshot {name} was not saved, since the exit status is {status}.")
        return
    with box.snapshot() as snapshot:
        snapshot.save(name)
    printer.notice(f"Saved the snapshot {name} ({'exact' if snapshot.exact else 'portable'}).")
    for line in _lost("Not saved", snapshot.lost):
        printer.notice(line)


@contextlib.contextmanager
def open_sandbox(
    options: SingleOptions,
    printer: Printer,
    prompt: Prompt,
    launch: Launch | None = None,
    on_kept: Callable[[str], None] | None = None,
    use: Use = "scripts",
) -> Iterator[Sandbox]:
    """Changes that it leaves are announced, or else `on_kept` gets the id of each folder's after an orderly end."""
    ports = [_parse_ports(each) for each in options.publish or ()]
    policy, env, metadata, uploads, backend, image, snapshot = launch or read_options(options, printer)
    if policy.layered_mounts:
        policy = policy.with_defaults(keep_changes=True)
    box = _SANDBOXES["cells" if snapshot else use](
        policy, backend=backend, image=image, env=env, metadata=metadata, approver=prompt.approver, snapshot=snapshot
    )
    if not gc.isenabled():
        gc.freeze()
        gc.enable()
    try:
        with box, prompt.taking_answers():
            for line in restore_notices(box.info().restored):
                printer.notice(line)
            for upload in uploads:
                with _naming_failure(upload):
                    _report(upload, box.files.upload(upload.host, upload.guest, upload.exclude), printer)
            for host_port, port in ports:
                printer.notice(f"Port {port} is at {box.expose(port, host_port).url}")
            yield box
    except BaseException:
        on_kept = None
        raise
    finally:
        if policy.layered_mounts and policy.keep_changes:
            from stockade.cli import reviewing

            for kept_id in reviewing.kept_by(box.sandbox_id):
                if on_kept:
                    on_kept(kept_id)
                else:
                    reviewing.say_kept(kept_id, printer)


def _parse_ports(text: str) -> tuple[int, int]:
    found = re.fullmatch(r"(?:([0-9]{1,5}):)?([0-9]{1,5})", text)
    if not found or not 0 < int(found[2]) < 65536 or int(found[1] or 0) > 65535:
        raise UsageError(f"--publish {text}: expected PORT or HOST_PORT:PORT, such as 3000 or 8080:3000.")
    return int(found[1] or found[2]), int(found[2])


def uploader(uploads: list[Upload], printer: Printer) -> Callable[[AsyncFiles], Awaitable[None]]:
    """For commands that start many sandboxes. Each upload's notices are printed only once."""
    unreported = set(uploads)

    async def upload_to(files: AsyncFiles) -> None:
        for upload in uploads:
            with _naming_failure(upload):  # not a FileError then, so a batch's job counts as unavailable
                transfer = await files.upload(upload.host, upload.guest, upload.exclude)
            if upload in unreported:
                unreported.remove(upload)
                _report(upload, transfer, printer)

    return upload_to


def script_path(file: Path, box: Sandbox, options: LaunchOptions) -> str | None:
    """Beside its siblings if they came along, or else in the working folder or /tmp. None means a temporary file."""
    real, uploads = Path(os.path.realpath(file)), _uploads(options, box.policy)
    for mount in box.policy.all_mounts:
        if real.is_relative_to(mount.host):
            return _joined(mount.guest, real.relative_to(mount.host).as_posix())
    for host, guest, *_ in uploads:
        if real.is_relative_to(top := os.path.realpath(host)):
            path = _joined(guest, real.relative_to(top).as_posix())
            is_folder = box.files.exists(path) and box.files.stat(path).is_dir
            return posixpath.join(path, Path(host).name) if is_folder else path
    path = posixpath.join(box.policy.workdir, file.name)
    if not _is_within_paths(box.policy, path):
        path = posixpath.join("/tmp", file.name)
    # Saving it there must change neither the host, the project nor an upload.
    may_be_taken = any(PurePosixPath(path).is_relative_to(upload.guest) for upload in uploads)
    return None if is_mounted(box.policy, path) or (may_be_taken and box.files.exists(path)) else path


def is_mounted(policy: Policy, guest_path: str) -> bool:
    return mount_at(policy, guest_path) is not None


def mount_at(policy: Policy, guest_path: str) -> Mount | None:
    path = PurePosixPath(policy.workdir, guest_path)
    around = [mount for mount in policy.all_mounts if path.is_relative_to(mount.guest)]
    return max(around, key=lambda mount: mount.guest, default=None)


def _is_within_paths(policy: Policy, guest_path: str) -> bool:
    path = PurePosixPath(policy.workdir, guest_path)
    if policy.paths is None or not path.is_relative_to(WORKSPACE):
        return True
    return any(path.is_relative_to(f"{WORKSPACE}/{folder}") for folder in policy.paths)


def _joined(folder: str, path: str) -> str:
    return posixpath.normpath(posixpath.join(folder, path))


def _policy(options: LaunchOptions, snapshot: Snapshot | None) -> Policy:
    keys = {key: _value(FLAGS[key], given) for key, given in options.policy_keys.items()}
    policy = Policy(**keys) if options.policy is None else Policy.load(options.policy).replace(**keys)
    if snapshot:
        policy = policy.with_defaults(**snapshots.policy_of(snapshot).given())
    if options.policy is not None:
        return policy
    # The sandbox ends with the command, so the usual hour must not cut short a shell or a long --timeout.
    lifetime = policy.max_lifetime if policy.sets("max_lifetime") else max(policy.max_lifetime, policy.timeout)
    return policy.with_defaults(lifetime=lifetime, max_lifetime=lifetime)


def _value(declared: Flag, given: object) -> object:
    """A policy key's value. Each use of a repeatable flag may give several items."""
    try:
        return [item for text in given for item in declared.split(text)] if isinstance(given, list) else given
    except InvalidArgument as error:
        raise UsageError(str(error)) from None


def _environment(options: LaunchOptions) -> dict[str, str]:
    env = {}
    for setting in options.env or ():
        name, has_value, value = setting.partition("=")
        if not has_value and name not in os.environ:
            raise UsageError(f"--env {name}: that variable is not set here. Give it as {name}=VALUE.")
        env[name] = value if has_value else os.environ[name]
    return env


def _uploads(options: LaunchOptions, policy: Policy) -> list[Upload]:
    return [_parse_upload(each, policy, tuple(options.exclude or ())) for each in options.upload or ()]


def _parse_upload(text: str, policy: Policy, exclude: tuple[str, ...]) -> Upload:
    host, guest = (text, "") if os.path.exists(text) else split_paths(text)
    path = Path(os.path.expanduser(host))
    if not host or not path.exists():
        raise UsageError(f"--upload {text}: there is no such file or folder on the host.")
    if not guest:
        guest = "." if path.name == ".." else path.name
        if not (_is_within_paths(policy, guest) or is_mounted(policy, guest)):
            return Upload(str(path), posixpath.normpath(f"{_first_folder(text, policy)}/{guest}"), exclude, True)
    elif not path.is_dir() and posixpath.basename(guest) in ("", "."):
        guest = posixpath.join(guest, path.name)
    return Upload(str(path), _joined(policy.workdir, guest), exclude)


def _first_folder(text: str, policy: Policy) -> str:
    for folder in policy.paths or ():
        if not is_mounted(policy, f"{WORKSPACE}/{folder}"):
            return f"{WORKSPACE}/{folder}"
    raise UsageError(f"--upload {text}: the policy's `paths` leaves no folder for it. Name a place, as in HOST:/tmp/.")


@contextlib.contextmanager
def _naming_failure(upload: Upload) -> Iterator[None]:
    try:
        yield
    except FileError as error:
        raise StockadeError(f"--upload {upload.host}: {describe(error)}") from error


def _report(upload: Upload, transfer: Transfer, printer: Printer) -> None:
    if upload.was_redirected:
        printer.notice(f"--upload {upload.host} is at {upload.guest}, since only the policy's `paths` are writable.")
    if skipped := transfer.skipped:
        more = f" and {len(skipped) - 1} more" if len(skipped) > 1 else ""
        printer.notice(f"--upload {upload.host} left out {skipped[0]}{more}: special files, or links that lead out.")
