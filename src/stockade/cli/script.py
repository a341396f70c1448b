"""The program that `stockade run` was given: its source, arguments and input, and its place in the sandbox."""

import os
import posixpath
import sys
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import IO, Self

from stockade.cli.exits import UsageError
from stockade.cli.source import read_source
from stockade.cli.uploads import WORKSPACE, Upload, is_mounted, is_within_paths
from stockade.sandbox.facades import Sandbox


@dataclass(frozen=True)
class Script:
    source: bytes
    args: list[str]
    stdin: IO[bytes] | None
    file: Path | None = None

    @classmethod
    def read(cls, code: str | None, words: list[str]) -> Self:
        if code is not None:
            return cls(code.encode(errors="surrogateescape"), words, _own_stdin())
        if not words:
            raise UsageError("Nothing to run. Give a FILE, -c CODE, or - to read the script from stdin.")
        name, *args = words
        source = read_source(name)
        return cls(source, args, None) if name == "-" else cls(source, args, _own_stdin(), Path(name))

    def path_in(self, box: Sandbox, uploads: list[Upload]) -> str | None:
        """Beside its siblings if they came along, or else in /workspace or /tmp. None means a temporary file."""
        if self.file is None:
            return None
        real = Path(os.path.realpath(self.file))
        for mount in box.policy.mounts:
            if real.is_relative_to(mount.host):
                return _joined(mount.guest, real.relative_to(mount.host))
        for host, guest, _ in uploads:
            if real.is_relative_to(top := os.path.realpath(host)):
                path = _joined(guest, real.relative_to(top))
                return posixpath.join(path, Path(host).name) if box.files.stat(path).is_dir else path
        path = posixpath.join(WORKSPACE, self.file.name)
        if not is_within_paths(box.policy, path):
            path = posixpath.join("/tmp", self.file.name)
        # Saving it there must neither write to the host nor replace an upload.
        may_be_taken = any(PurePosixPath(path).is_relative_to(upload.guest) for upload in uploads)
        return None if is_mounted(box.policy, path) or (may_be_taken and box.files.exists(path)) else path


def _joined(guest: str, relative: Path) -> str:
    return posixpath.normpath(posixpath.join(guest, relative.as_posix()))


def _own_stdin() -> IO[bytes] | None:
    """Unbuffered, since a thread that waits on a buffered file holds a lock that the interpreter needs to exit."""
    if sys.stdin is None or _is_background_job():
        return None
    stdin = open(sys.stdin.fileno(), "rb", buffering=0, closefd=False)  # noqa: SIM115
    return stdin if _is_open_for_reading(stdin.fileno()) else None


def _is_background_job() -> bool:
    """Reading the terminal would suspend such a job, even if the script never asks for input."""
    try:
        return sys.platform != "win32" and os.tcgetpgrp(0) != os.getpgrp()
    except OSError:
        return False


def _is_open_for_reading(descriptor: int) -> bool:
    """`nohup` leaves stdin open for writing only."""
    if sys.platform == "win32":
        return True
    import fcntl

    return fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE != os.O_WRONLY
