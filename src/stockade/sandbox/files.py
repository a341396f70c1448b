"""The sandbox's files, as callers see them. Relative paths start at /workspace."""

import builtins
import codecs
import contextlib
import io
import os
import posixpath
from collections.abc import AsyncIterator, Sequence
from datetime import UTC, datetime, timedelta

from stockade.channel import messages
from stockade.gate.actions import Action, Effect
from stockade.policy import values
from stockade.results import FileInfo, Transfer
from stockade.sandbox import arguments
from stockade.sandbox.arguments import Content, PathLike
from stockade.sandbox.download import download
from stockade.sandbox.remote_files import RemoteFiles
from stockade.sandbox.session import Session
from stockade.sandbox.upload import Upload

_EPOCH = datetime.fromtimestamp(0, UTC)


class Files:
    def __init__(self, session: Session) -> None:
        self._session = session

    async def write(self, path: PathLike, data: Content) -> None:
        """Writes a string, bytes or a binary file, making parent folders. A failed write leaves the old file."""
        path, content = arguments.path("path", path), arguments.content("data", data)
        async with self._admitted("write", path, effects=[Effect("overwrite", path)]) as remote:
            remote.permit.result = {"size": await remote.write(path, content)}

    async def read(self, path: PathLike, *, max_size: int | str | None = None) -> bytes:
        """Reads a whole file, of at most `max_size`, which is the policy's `disk` unless given."""
        path, limit, buffer = arguments.path("path", path), self._limit(max_size), io.BytesIO()

        def keep(data: bytes) -> None:
            buffer.write(data)

        async with self._admitted("read", path) as remote:
            remote.permit.result = {"size": await remote.read(path, limit, keep)}
        return buffer.getvalue()

    async def read_text(
        self,
        path: PathLike,
        encoding: str = "utf-8",
        errors: str = "strict",
        *,
        max_size: int | str | None = None,
    ) -> str:
        """Reads a whole file as text, with its line ends as they are."""
        try:
            "".encode(encoding)
        except (LookupError, TypeError, ValueError):
            arguments.refuse("encoding", "the name of a text encoding", encoding)
        try:
            codecs.lookup_error(errors)
        except (LookupError, TypeError, ValueError):
            arguments.refuse("errors", 'an error handler such as "replace"', errors)
        return (await self.read(path, max_size=max_size)).decode(encoding, errors)

    async def list(self, path: PathLike = ".", *, recursive: bool = False) -> builtins.list[FileInfo]:
        """A folder's entries, by path. Links are listed, not followed."""
        path = arguments.path("path", path)
        async with self._admitted("list", path) as remote:
            entries = await remote.entries(path, bool(recursive))
        listed = [_info(entry, posixpath.join(path, entry.name).removeprefix("./")) for entry in entries]
        return sorted(listed, key=lambda info: info.path)

    async def stat(self, path: PathLike) -> FileInfo:
        """Describes a file or folder, following links."""
        path = arguments.path("path", path)
        async with self._admitted("stat", path) as remote:
            return _info(await remote.stat(path), path)

    async def exists(self, path: PathLike) -> bool:
        try:
            await self.stat(path)
        except (FileNotFoundError, NotADirectoryError):
            return False
        return True

    async def move(self, source: PathLike, destination: PathLike) -> None:
        """Renames a file or folder, making parent folders and replacing a file that is there."""
        source, destination = arguments.path("source", source), arguments.path("destination", destination)
        effects = [Effect("delete", source, moved_to=destination), Effect("replace", destination)]
        async with self._admitted("move", source, destination, effects=effects) as remote:
            await remote.change("move", source, to=destination)

    async def remove(self, path: PathLike) -> None:
        """Removes a file, a link, or a folder with all that it holds."""
        path = arguments.path("path", path)
        async with self._admitted("remove", path, effects=[Effect("delete", path)]) as remote:
            await remote.change("remove", path)

    async def upload(self, host: PathLike, guest: PathLike, exclude: Sequence[str] = ()) -> Transfer:
        """Copies a file, or a folder's content, into the sandbox. `exclude` holds globs for names or paths."""
        host, guest = arguments.path("host", host), arguments.path("guest", guest)
        exclude = arguments.words("exclude", exclude)
        upload = await Upload.plan(host, guest, exclude, await (await self._session.gate()).is_folder(guest))
        async with self._admitted("upload", os.path.abspath(host), guest, effects=upload.effects) as remote:
            return _recorded(await upload.carry_out(remote), remote)

    async def download(
        self, guest: PathLike, host: PathLike, overwrite: bool = False, *, max_size: int | str | None = None
    ) -> Transfer:
        """Copies a file, or a folder's content, out of the sandbox: at most `max_size` in all, as for read()."""
        guest, host = arguments.path("guest", guest), arguments.path("host", host)
        overwrite, limit = arguments.flag("overwrite", overwrite), self._limit(max_size)
        async with self._admitted("download", guest, os.path.abspath(host)) as remote:
            return _recorded(await download(remote, guest, host, overwrite, limit), remote)

    @contextlib.asynccontextmanager
    async def _admitted(
        self, operation: str, *paths: str, effects: Sequence[Effect] = ()
    ) -> AsyncIterator[RemoteFiles]:
        line = f"{operation} {' to '.join(paths)}"
        action = Action(kind="file", code=line, effects=effects, details={"operation": operation, "paths": paths})
        async with await self._session.admit(action) as permit:
            yield RemoteFiles(permit, self._session.policy)

    def _limit(self, max_size: int | str | None) -> int:
        policy = self._session.policy
        if max_size is None:
            return max(policy.disk, policy.max_file_size)
        try:
            return values.size(max_size)
        except ValueError:
            arguments.refuse("max_size", 'a size such as "2g"', max_size)


def _recorded(transfer: Transfer, remote: RemoteFiles) -> Transfer:
    remote.permit.result = {"files": transfer.files, "size": transfer.size}
    return transfer


def _info(entry: messages.Entry, path: str) -> FileInfo:
    try:
        modified = _EPOCH + timedelta(seconds=entry.modified)
    except (OverflowError, ValueError):
        modified = _EPOCH
    name = posixpath.basename(path.rstrip("/"))
    return FileInfo(name, path, entry.kind, entry.size, entry.mode, modified, entry.target)
