"""The sandbox's files, as callers see them. Relative paths start at the policy's `workdir`."""

import builtins
import codecs
import contextlib
import io
import os
import posixpath
from collections.abc import AsyncIterator, Sequence
from datetime import UTC, datetime, timedelta

from stockade.gate.actions import Action
from stockade.policy import values
from stockade.protocol import messages
from stockade.results import FileInfo, Transfer
from stockade.sandbox import arguments
from stockade.sandbox.arguments import Content, PathLike
from stockade.sandbox.remote_files import RemoteFiles
from stockade.sandbox.session import Session
from stockade.sandbox.transfers import Upload, download

_EPOCH = datetime.fromtimestamp(0, UTC)


class Files:
    def __init__(self, session: Session) -> None:
        self.session = session

    async def write(self, path: PathLike, data: Content) -> None:
        """Writes a string, bytes or a binary file, making parent folders. A failed write leaves the old file."""
        request, content = messages.Write(arguments.path("path", path)), arguments.content("data", data)
        async with self.admitted(Action.on_file(request)) as remote:
            remote.permit.result = {"size": await remote.write(request, content)}

    async def read(self, path: PathLike, *, max_size: int | str | None = None) -> bytes:
        """Reads a whole file, of at most `max_size`, which is the policy's `disk` unless given."""
        request, buffer = messages.Read(arguments.path("path", path), self._limit(max_size)), io.BytesIO()

        def keep(data: bytes) -> None:
            buffer.write(data)

        async with self.admitted(Action.on_file(request)) as remote:
            remote.permit.result = {"size": await remote.read(request, keep)}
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
        entries = await self.entries(messages.List(path, None if recursive else 1))
        listed = [_info(entry, posixpath.join(path, entry.name).removeprefix("./")) for entry in entries]
        return sorted(listed, key=lambda info: info.path)

    async def stat(self, path: PathLike) -> FileInfo:
        """Describes a file or folder, following links."""
        path = arguments.path("path", path)
        return _info(await self.entry(messages.Stat(path)), path)

    async def exists(self, path: PathLike) -> bool:
        try:
            await self.stat(path)
        except (FileNotFoundError, NotADirectoryError):
            return False
        return True

    async def move(self, source: PathLike, destination: PathLike) -> None:
        """Renames a file or folder, making parent folders and replacing a file that is there."""
        await self._change(messages.Move(arguments.path("source", source), arguments.path("destination", destination)))

    async def remove(self, path: PathLike) -> None:
        """Removes a file, a link, or a folder with all that it holds."""
        await self._change(messages.Remove(arguments.path("path", path)))

    async def upload(self, host: PathLike, guest: PathLike, exclude: Sequence[str] = ()) -> Transfer:
        """Copies a file, or a folder's content, into the sandbox. `exclude` holds globs for names or paths."""
        host, guest = arguments.path("host", host), arguments.path("guest", guest)
        exclude = arguments.words("exclude", exclude)
        upload = await Upload.plan(host, guest, exclude, await (await self.session.gate()).is_folder(guest))
        async with self.admitted(Action.on_files("upload", (os.path.abspath(host), guest), upload.requests)) as remote:
            return _recorded(await upload.carry_out(remote), remote)

    async def download(
        self,
        guest: PathLike,
        host: PathLike,
        overwrite: bool = False,
        *,
        max_size: int | str | None = None,
        exclude: Sequence[str] = (),
    ) -> Transfer:
        """Copies a file, or a folder's content, out of the sandbox: at most `max_size` in all, as for read()."""
        guest, host = arguments.path("guest", guest), arguments.path("host", host)
        overwrite, limit = arguments.flag("overwrite", overwrite), self._limit(max_size)
        exclude = arguments.words("exclude", exclude)
        async with self.admitted(Action.on_files("download", (guest, os.path.abspath(host)), (), guest)) as remote:
            return _recorded(await download(remote, guest, host, overwrite, limit, exclude), remote)

    async def entry(self, request: messages.Stat) -> messages.Entry:
        async with self.admitted(Action.on_file(request)) as remote:
            return await remote.stat(request)

    async def entries(self, request: messages.List) -> builtins.list[messages.Entry]:
        async with self.admitted(Action.on_file(request)) as remote:
            return await remote.entries(request)

    async def _change(self, request: messages.Move | messages.Remove) -> None:
        async with self.admitted(Action.on_file(request)) as remote:
            await remote.change(request)

    @contextlib.asynccontextmanager
    async def admitted(self, action: Action) -> AsyncIterator[RemoteFiles]:
        async with await self.session.admit(action) as permit:
            yield RemoteFiles(permit, self.session.policy)
        if self.session.copies and next(action.effects(), None):
            await self.session.copies.save(only_copied=True)

    def _limit(self, max_size: int | str | None) -> int:
        policy = self.session.policy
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
    return FileInfo(name, path, entry.kind, entry.size, entry.mode & 0o7777, modified, entry.target)
