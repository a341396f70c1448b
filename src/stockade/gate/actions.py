"""What a caller can ask of a sandbox, in the form in which the gate judges and records it."""

import posixpath
import stat
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from stockade.protocol import messages
from stockade.results import Denial

Language = Literal["cell", "script", "shell"]


@dataclass(frozen=True)
class Effect:
    """What a request would do to whatever is at `path`."""

    kind: Literal["overwrite", "delete", "replace"]  # overwrite follows a link; replace takes the link's place
    path: str
    moved_to: str | None = None
    unless_holding: str | None = None  # content, as Latin-1, that would leave the file as it is


@dataclass(kw_only=True)
class Action:
    """Its permit opens `requests` and nothing else. What they run and what they destroy is read from them."""

    kind: Literal["code", "command", "input", "file", "control", "tool", "desktop"] = "control"
    code: str | bytes | Sequence[str] = ""  # what runs, or a line that describes the call
    language: Language | None = None  # None where `code` is only a description
    requests: Sequence[messages.Request] = ()
    reads_under: str | None = None  # a path at and below which it may also read
    dials: Sequence[messages.Dial] = ()  # where a server inside may be, to which it may connect again and again
    env: Mapping[str, str] = field(default_factory=dict)
    stdin: memoryview | Literal["unseen"] | None = None
    violation: Denial | None = None  # where the caller has found already that the policy forbids it
    kernel: int = 0  # of a cell
    unread_language: str | None = None  # of a cell that analysis has no reader for
    by: str | None = None  # the person who does it, where that is not the agent
    is_own: bool = False  # Stockade's own work on an instance, which is recorded but not screened
    is_guests: bool = False  # the guest began it, and could repeat it, so little of its text is recorded
    details: dict[str, Any] = field(default_factory=dict)  # recorded as they are

    def __post_init__(self) -> None:
        for request in self.requests:
            if isinstance(request, messages.Runnable):
                if len(self.requests) > 1:
                    raise ValueError("code must be an action of its own")
                self._describe(request)

    @classmethod
    def on_file(cls, request: messages.FileRequest, reads_under: str | None = None) -> "Action":
        paths = (request.path, request.to) if isinstance(request, messages.Move) else (request.path,)
        return cls.on_files(type(request).__name__.lower(), paths, [request], reads_under)

    @classmethod
    def on_files(
        cls,
        operation: str,
        paths: Sequence[str],
        requests: Sequence[messages.FileRequest],
        reads_under: str | None = None,
    ) -> "Action":
        line, details = f"{operation} {' to '.join(paths)}", {"operation": operation, "paths": paths}
        return cls(kind="file", code=line, requests=requests, reads_under=reads_under, details=details)

    def named_paths(self) -> list[str]:
        """The guest's paths that a file call names. A transfer of a folder names the folder, as `cp -r` does."""
        paths = [self.reads_under] if self.reads_under is not None else []
        if self.requests and isinstance(first := self.requests[0], messages.FileRequest):
            paths += [first.path, first.to] if isinstance(first, messages.Move) else [first.path]
        return list(dict.fromkeys(paths))

    def effects(self) -> Iterator[Effect]:
        for request in self.requests:
            match request:
                case messages.Write():
                    yield Effect("overwrite", request.path)
                case messages.Script() if request.path:
                    yield Effect("overwrite", request.path, unless_holding=request.source)
                case messages.WriteMany():
                    for name, mode, target, _ in request.items:
                        if not stat.S_ISDIR(mode):
                            yield Effect("overwrite" if target is None else "replace", f"{request.path}/{name}")
                case messages.Move():
                    yield Effect("delete", request.path, moved_to=request.to)
                    yield Effect("replace", request.to)
                case messages.Remove():
                    yield Effect("delete", request.path)

    def _describe(self, request: messages.Runnable) -> None:
        details: dict[str, Any]
        match request:
            case messages.Cell() if request.language != "python":
                self.kind, self.code, self.unread_language = "code", request.code, request.language
                self.kernel = -1  # whatever becomes of it, Python's kernels keep their names
                details = {"language": request.language, "kernel": request.kernel, "cwd": request.served_from}
            case messages.Cell():
                self.kind, self.code, self.language, self.kernel = "code", request.code, "cell", request.kernel
                details = {"kernel": request.kernel, "cwd": request.served_from}
            case messages.Script():
                self.kind, self.code, self.language = "code", request.source.encode("latin-1"), "script"
                details = {"args": request.args, "path": request.path}
            case messages.BashCell():
                self.kind, self.code, self.language = "command", request.code, "shell"
                details = {"kernel": request.kernel, "cwd": request.cwd}
            case messages.Command():
                self.kind, self.code, self.language = "command", request.command, "shell"
                details = {"cwd": request.cwd, "terminal": request.terminal}
        self.env = request.env
        self.details = {name: value for name, value in details.items() if value} | {"timeout": request.timeout}
        if isinstance(request, messages.Script | messages.Command) and request.stdin and self.stdin is None:
            self.stdin = "unseen"


def only_reads_under(request: messages.Request, top: str) -> bool:
    if not isinstance(request, messages.Read | messages.ReadMany | messages.Stat | messages.List):
        return False
    if isinstance(request, messages.ReadMany) and any("/../" in f"/{name}/" for name in request.names):
        return False
    prefix = posixpath.join(top, "")
    return request.path == top or (
        request.path.startswith(prefix) and ".." not in request.path[len(prefix) :].split("/")
    )
