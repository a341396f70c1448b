"""What stops code from running. What the code itself does is a result, never an exception.

StockadeError
├── InvalidArgument (also ValueError and TypeError)
│   └── MissingKernel
├── PolicyError (also ValueError)
├── PolicyViolation
├── ApprovalDenied
├── AuditError
├── BackendUnavailable
│   ├── CannotIsolate
│   └── MissingExtra
├── SandboxClosed
│   └── InstanceReplaced
├── Conflict
├── SnapshotError
├── DesktopError
└── FileError (also OSError, and FileNotFoundError or another subclass where one fits)
"""

import enum
import errno
import importlib.util
import json
import shlex
import sys
from datetime import UTC, datetime
from typing import Any


class StockadeError(Exception):
    """The base of every error that Stockade raises."""


class InvalidArgument(StockadeError, ValueError, TypeError):
    """A call was given a bad argument. The message names it."""


class MissingKernel(InvalidArgument):
    """The sandbox has no kernel for a cell's language. The message has the command that installs one."""


class PolicyError(StockadeError, ValueError):
    """A policy is not valid."""


class PolicyViolation(StockadeError):
    """The policy forbids the action, so it did not run."""

    def __init__(self, message: str, rule: str = "") -> None:
        super().__init__(message)
        self.rule = rule


class ApprovalDenied(StockadeError):
    """The action needed an approval and did not get one, so it did not run."""


class AuditError(StockadeError):
    """The audit log cannot be written or read. An action that cannot be recorded does not run."""


class BackendUnavailable(StockadeError):
    """The backend cannot start a sandbox here. The message names the cause and the cure."""


class CannotIsolate(BackendUnavailable):
    """The host itself rules a backend out, whatever the policy."""


class NoEngine(BackendUnavailable):
    """Neither Docker nor Podman answers."""


class MissingExtra(BackendUnavailable):
    """An optional library is not installed. The message has the command that installs it."""


class CloseReason(enum.StrEnum):
    CLOSED = "closed"
    LIFETIME = "lifetime"
    IDLE = "idle"
    MEMORY = "memory"
    DISK = "disk"
    CRASHED = "crashed"
    UNRESPONSIVE = "unresponsive"
    PROTOCOL = "protocol"
    EVICTED = "evicted"
    PREEMPTED = "preempted"
    TIME_LIMIT = "time_limit"
    SAVED = "saved"


_EXPLANATIONS = {
    CloseReason.CLOSED: "it was closed",
    CloseReason.LIFETIME: "its lifetime ran out (`lifetime` or set_lifetime() gives it longer)",
    CloseReason.IDLE: "it had no call for `idle_timeout` seconds",
    CloseReason.MEMORY: "it ran out of memory and could not recover (raise `memory`)",
    CloseReason.DISK: "its changes to the project grew far past `disk` (they are kept: see `stockade changes`)",
    CloseReason.CRASHED: "it crashed",
    CloseReason.UNRESPONSIVE: "it stopped answering",
    CloseReason.PROTOCOL: "it broke the protocol",
    CloseReason.EVICTED: "the cluster evicted it",
    CloseReason.PREEMPTED: "the scheduler pre-empted it for other work",
    CloseReason.TIME_LIMIT: "it reached the scheduler's time limit",
    CloseReason.SAVED: "the server put it on disk, from where it can go on",
}


class SandboxClosed(StockadeError):
    """The sandbox is gone. `reason` says why and `closed_at` when."""

    def __init__(self, reason: CloseReason, detail: str = "", closed_at: datetime | None = None) -> None:
        self.reason = reason
        self.detail = detail
        self.closed_at = closed_at or datetime.now(UTC)
        super().__init__(reason, detail, self.closed_at)

    def __str__(self) -> str:
        detail = f": {self.detail}" if self.detail else ""
        when = f"{self.closed_at:%Y-%m-%d %H:%M:%S} UTC"
        return f"The sandbox ended at {when} because {_EXPLANATIONS[self.reason]}{detail}. Start a new one."

    def again(self) -> "SandboxClosed":
        """A copy to raise, so that callers do not share one traceback."""
        return type(self)(self.reason, self.detail, self.closed_at)


class InstanceReplaced(SandboxClosed):
    """For a call that was under way on an instance when another took its place."""

    def __str__(self) -> str:
        return "The call was cut short, because the sandbox's instance was replaced. The sandbox itself goes on."


class Conflict(StockadeError):
    """The host has changed some of the paths that were to be written, so none was. `paths` lists them."""

    def __init__(self, paths: list[str], cure: str = "Apply only the other paths, or merge these by hand.") -> None:
        super().__init__(paths, cure)
        self.paths = paths

    def __str__(self) -> str:
        more = f" and {len(self.paths) - 10:,} more" if len(self.paths) > 10 else ""
        listed = ", ".join(map(ascii, self.paths[:10]))
        return f"Nothing was written, because the host has changed {listed}{more}. {self.args[1]}"


class SnapshotError(StockadeError):
    """A snapshot could not be taken, stored or restored. A running sandbox stays as it was."""


class DesktopError(StockadeError):
    """The desktop could not carry out an action. The sandbox goes on."""


class FileError(StockadeError, OSError):
    """A file call failed. Use `file_error` to get the subclass that fits the errno."""

    def __reduce__(self) -> tuple[Any, ...]:
        return file_error, (self.errno, self.strerror, self.filename)


_FILE_ERRORS: dict[int, type[FileError]] = {
    number: type(builtin.__name__, (FileError, builtin), {"__module__": __name__})
    for number, builtin in {
        errno.ENOENT: FileNotFoundError,
        errno.EEXIST: FileExistsError,
        errno.EISDIR: IsADirectoryError,
        errno.ENOTDIR: NotADirectoryError,
        errno.EACCES: PermissionError,
        errno.EPERM: PermissionError,
        errno.EROFS: PermissionError,
    }.items()
}


def in_words(error: Exception) -> str:
    """Its message, without an OSError's number."""
    if isinstance(error, OSError) and error.strerror:
        return f"{error.filename}: {error.strerror}." if error.filename else f"{error.strerror}."
    return str(error)


def file_error(number: int, message: str, path: str | None = None) -> FileError:
    return _FILE_ERRORS.get(number, FileError)(number, message, path)


def require_extra(module: str, extra: str) -> None:
    if importlib.util.find_spec(module) is None:
        raise MissingExtra(f"This needs the `{module}` package. {how_to_install(extra)}")


def how_to_install(extra: str) -> str:
    """Names the place that this copy came from. The bare name on a package index is somebody else's."""
    from importlib import metadata
    from urllib.request import url2pathname

    try:
        origin = json.loads(metadata.distribution("stockade").read_text("direct_url.json") or "{}")
    except metadata.PackageNotFoundError:
        origin = {}
    if "url" not in origin:
        return f"Install it from Stockade's clone: pip install {_quoted([f'.[{extra}]'])}"
    if vcs := origin.get("vcs_info"):
        words = [f"stockade[{extra}] @ {vcs['vcs']}+{origin['url']}@{vcs['commit_id']}"]
    elif origin["url"].startswith("file://"):
        editable = ["-e"] if origin.get("dir_info", {}).get("editable") else []
        words = [*editable, f"{url2pathname(origin['url'].removeprefix('file://'))}[{extra}]"]
    else:
        words = [f"stockade[{extra}] @ {origin['url']}"]
    return f"Install it with: pip install {_quoted(words)}"


def _quoted(words: list[str]) -> str:
    """cmd.exe knows only double quotes."""
    return " ".join(f'"{word}"' for word in words) if sys.platform == "win32" else shlex.join(words)
