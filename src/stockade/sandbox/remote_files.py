"""The guest's file requests, one method each. Arguments are checked already; the guest's answers are not."""

import contextlib
import errno
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Mapping
from typing import IO, TypeVar

from stockade import wire
from stockade.channel import messages
from stockade.channel.stream import Stream
from stockade.errors import FileError, file_error
from stockade.gate.gate import Permit
from stockade.policy import Policy
from stockade.policy.values import format_size, writable_workspace
from stockade.sandbox.run import send_content

T = TypeVar("T")

MOST_ENTRIES = 200_000
_MOST_DETAILED = 50_000
_MOST_LISTING_BYTES = 48 << 20


class RemoteFiles:
    def __init__(self, permit: Permit, policy: Policy) -> None:
        self.permit = permit
        self._policy = policy

    async def write(self, path: str, content: memoryview | IO[bytes], executable: bool | None = None) -> int:
        with self._explained():
            if isinstance(content, memoryview):
                self.check_fits(path, len(content))
            async with self._request("write", path, executable=executable) as stream:
                size = await send_content(stream, "data", content)
                stream.send(wire.EOF)
                await stream.reply(messages.Done, path)
        return size

    async def write_pieces(self, path: str, pull: Callable[[], Awaitable[bytes]], attributes: Mapping[str, str]) -> int:
        """`pull` gives b"" at the end. If it raises, the old file stays."""
        size = 0
        with self._explained():
            async with self._request("write", path, executable=None, attributes=attributes) as stream:
                while not stream.ended and (piece := await pull()):
                    size += len(piece)
                    self.check_fits(path, size)
                    await stream.write(piece)
                stream.send(wire.EOF)
                await stream.reply(messages.Done, path)
        return size

    def check_fits(self, path: str, size: int) -> None:
        if size > self._policy.max_file_size:
            raise self._with_cure(file_error(errno.EFBIG, "File too large", path))

    async def read(self, path: str, limit: int, consume: Callable[[bytes], Awaitable[object] | None]) -> int:
        too_large = f"More than {format_size(limit)} to fetch; pass a larger max_size"
        size = 0
        async with self._request("read", path, limit=limit) as stream:
            while received := await stream.receive():
                size += len(received[1])
                if size > limit:
                    raise file_error(errno.EFBIG, too_large, path)
                if pending := consume(received[1]):
                    await pending
            try:
                await stream.reply(messages.Done, path)
            except FileError as error:
                raise (file_error(errno.EFBIG, too_large, path) if error.errno == errno.EFBIG else error) from None
        return size

    async def entries(self, path: str, recursive: bool) -> list[messages.Entry]:
        return await self._listing(list[messages.Entry], MOST_ENTRIES, "list", path, recursive=recursive)

    async def survey(self, path: str, depth: int) -> list[messages.Details]:
        return await self._listing(list[messages.Details], _MOST_DETAILED, "survey", path, depth=depth)

    async def inspect(self, path: str) -> messages.Details:
        return await self._ask(messages.Details, "inspect", path)

    async def stat(self, path: str) -> messages.Entry:
        return await self._ask(messages.Entry, "stat", path, follow=True)

    async def change(self, operation: str, path: str, **details: object) -> None:
        with self._explained():
            await self._ask(messages.Done, operation, path, **details)

    async def _listing(self, shape: type[list[T]], most: int, operation: str, path: str, **details: object) -> list[T]:
        found: list[T] = []
        size = 0
        async with self._request(operation, path, **details) as stream:
            while received := await stream.receive():
                found += stream.parse(received[1], shape)
                size += wire.cost(received[1])
                if len(found) > most or size > _MOST_LISTING_BYTES:
                    raise file_error(errno.E2BIG, f"Over {most:,} entries; name a smaller folder", path)
            await stream.reply(messages.Done, path)
        return found

    async def _ask(self, shape: type[T], operation: str, path: str, **details: object) -> T:
        async with self._request(operation, path, **details) as stream:
            return await stream.reply(shape, path)

    @contextlib.asynccontextmanager
    async def _request(self, operation: str, path: str, **details: object) -> AsyncIterator[Stream]:
        stream = self.permit.open({"op": operation, "path": path, **details})
        try:
            yield stream
        finally:
            stream.cancel()

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except FileError as error:
            raise self._with_cure(error) from None

    def _with_cure(self, error: FileError) -> FileError:
        policy = self._policy
        writable = writable_workspace(policy.paths)
        writable += ["/home/user", "/tmp", *(mount.guest for mount in policy.mounts if mount.writable)]
        cure = {
            errno.EFBIG: f"`max_file_size` is {format_size(policy.max_file_size)}",
            errno.ENOSPC: f"`disk` is {format_size(policy.disk)}, and files count against `memory` too",
            errno.EROFS: f"the writable folders are {', '.join(writable)}",
        }.get(error.errno or 0)
        if cure is None or cure in str(error.strerror):
            return error
        return file_error(error.errno or 0, f"{error.strerror} ({cure})", error.filename)
