"""`--upload`: where each file or folder goes in the sandbox, and its copying."""

import contextlib
import os
import posixpath
from collections.abc import Awaitable, Callable, Iterator
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from stockade.cli.exits import UsageError, describe
from stockade.cli.options import LaunchOptions
from stockade.cli.printing import Printer
from stockade.errors import FileError, StockadeError
from stockade.policy import Policy
from stockade.policy.mounts import split_paths
from stockade.results import Transfer
from stockade.sandbox.facades import AsyncFiles, Sandbox

WORKSPACE = "/workspace"


class Upload(NamedTuple):
    host: str
    guest: str  # absolute
    was_redirected: bool = False  # its usual place is read-only


def uploads_of(options: LaunchOptions, policy: Policy) -> list[Upload]:
    return [_parse(each, policy) for each in options.upload or ()]


def upload_all(uploads: list[Upload], box: Sandbox, printer: Printer) -> None:
    for upload in uploads:
        with _naming_failure(upload):
            _report(upload, box.files.upload(upload.host, upload.guest), printer)


def uploader(uploads: list[Upload], printer: Printer) -> Callable[[AsyncFiles], Awaitable[None]]:
    """The same for many sandboxes. What there is to say of an upload is said once."""
    unreported = set(uploads)

    async def upload_to(files: AsyncFiles) -> None:
        for upload in uploads:
            with _naming_failure(upload):  # not a FileError then, so a batch's job counts as unavailable
                transfer = await files.upload(upload.host, upload.guest)
            if upload in unreported:
                unreported.remove(upload)
                _report(upload, transfer, printer)

    return upload_to


def is_within_paths(policy: Policy, guest_path: str) -> bool:
    path = PurePosixPath(WORKSPACE, guest_path)
    return policy.paths is None or any(path.is_relative_to(f"{WORKSPACE}/{folder}") for folder in policy.paths)


def is_mounted(policy: Policy, guest_path: str) -> bool:
    return any(PurePosixPath(WORKSPACE, guest_path).is_relative_to(mount.guest) for mount in policy.mounts)


def _parse(text: str, policy: Policy) -> Upload:
    host, guest = (text, "") if os.path.exists(text) else split_paths(text)
    path = Path(os.path.expanduser(host))
    if not host or not path.exists():
        raise UsageError(f"--upload {text}: there is no such file or folder on the host.")
    if not guest:
        guest = "." if path.name == ".." else path.name
        if not (is_within_paths(policy, guest) or is_mounted(policy, guest)):
            return Upload(str(path), posixpath.normpath(f"{_first_folder(text, policy)}/{guest}"), True)
    elif not path.is_dir() and posixpath.basename(guest) in ("", "."):
        guest = posixpath.join(guest, path.name)
    return Upload(str(path), posixpath.normpath(posixpath.join(WORKSPACE, guest)))


def _first_folder(text: str, policy: Policy) -> str:
    for folder in policy.paths or ():
        if not is_mounted(policy, folder):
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
