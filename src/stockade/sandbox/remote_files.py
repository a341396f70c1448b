"""Carries out file requests that the gate has admitted. The guest's answers are not trusted."""

import contextlib
import errno
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterator, Sequence
from typing import IO

from stockade import runtime
from stockade.errors import FileError, file_error
from stockade.gate.gate import Permit
from stockade.policy import Policy
from stockade.policy.values import format_size, writable_workspace
from stockade.protocol import messages, wire
from stockade.protocol.channel import Stream
from stockade.sandbox.run import send_content

MOST_ENTRIES = 200_000
NAMES_PER_REQUEST = 1000  # so that a small sandbox can hold one
_MOST_DETAILED = 50_000
_MOST_LISTING_BYTES = 48 << 20

# A file's name, and some of its content, or None at its end, or the reason why the rest cannot be read.
Piece = tuple[str, bytes | FileError | None]


class RemoteFiles:
    def __init__(self, permit: Permit, policy: Policy) -> None:
        self.permit = permit
        self._policy = policy

    async def write(self, request: messages.Write, content: memoryview | IO[bytes]) -> int:
        if isinstance(content, memoryview):
            self.check_fits(request.path, len(content))
        with self._explained(), self._open(request) as stream:
            size = await send_content(stream, "data", content)
            stream.send(wire.EOF)
            await stream.reply(messages.Done, request.path)
        return size

    async def write_pieces(self, request: messages.Write, pull: Callable[[], Awaitable[bytes]]) -> int:
        """`pull` gives b"" at the end. If it raises, the old file stays."""
        size = 0
        with self._explained(), self._open(request) as stream:
            while not stream.ended and (piece := await pull()):
                size += len(piece)
                self.check_fits(request.path, size)
                await stream.write(piece)
            stream.send(wire.EOF)
            await stream.reply(messages.Done, request.path)
        return size

    async def write_many(self, request: messages.WriteMany, frames: Iterator[bytes]) -> None:
        """`frames` is run on another thread."""
        chunks = wire.gathered(frames)
        with self._explained(), self._open(request) as stream:
            while not stream.ended and (chunk := await runtime.in_thread(lambda: next(chunks, b""))):
                await stream.write(chunk)
            stream.send(wire.EOF)
            await stream.reply(messages.Done, request.path)

    async def read_many(self, top: str, names: Sequence[str]) -> AsyncGenerator[list[Piece], None]:
        """Each of the files in turn. The caller bounds their size."""
        for start in range(0, len(names), NAMES_PER_REQUEST):
            request = messages.ReadMany(top, names[start : start + NAMES_PER_REQUEST])
            waiting, decoder = list(reversed(request.names)), wire.Decoder(wire.CHUNK)
            with self._open(request) as stream:
                while received := await stream.receive():
                    try:
                        yield [_piece(stream, top, waiting, each[0], each[2]) for each in decoder.feed(received[1])]
                    except wire.WireError as error:
                        raise stream.violation(str(error)) from error
                await stream.reply(messages.Done, top)
                if waiting:
                    raise stream.violation("it left out files that were asked for")

    def check_fits(self, path: str, size: int) -> None:
        if size > self._policy.max_file_size:
            raise self._with_cure(file_error(errno.EFBIG, "File too large", path))

    async def read(self, request: messages.Read, consume: Callable[[bytes], Awaitable[object] | None]) -> int:
        path, limit = request
        too_large = f"More than {format_size(limit)} to fetch; pass a larger max_size"
        size = 0
        with self._open(request) as stream:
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

    async def entries(self, request: messages.List) -> list[messages.Entry]:
        found: list[messages.Entry] = []
        size, most = 0, _MOST_DETAILED if request.detailed else MOST_ENTRIES
        with self._open(request) as stream:
            while received := await stream.receive():
                found += (page := stream.parse(received[1], list[messages.Entry]))
                # They take ten times their size in memory, which the limit on bytes does not allow for.
                if not request.detailed and any(entry.attributes for entry in page):
                    raise stream.violation("it listed attributes that were not asked for")
                size += wire.cost(received[1])
                if len(found) > most or size > _MOST_LISTING_BYTES:
                    raise file_error(errno.E2BIG, f"Over {most:,} entries; name a smaller folder", request.path)
            await stream.reply(messages.Done, request.path)
        return found

    async def stat(self, request: messages.Stat) -> messages.Entry:
        with self._open(request) as stream:
            return await stream.reply(messages.Entry, request.path)

    async def change(self, request: messages.Mkdir | messages.Move | messages.Remove) -> None:
        with self._explained(), self._open(request) as stream:
            await stream.reply(messages.Done, request.path)

    @contextlib.contextmanager
    def _open(self, request: messages.FileRequest) -> Iterator[Stream]:
        stream = self.permit.open(request)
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
        writable += [
            "/home/user",
            "/tmp",
            *(mount.guest for mount in policy.all_mounts if mount.writable or mount.copy_on_write),
        ]
        cure = {
            errno.EFBIG: f"`max_file_size` is {format_size(policy.max_file_size)}",
            errno.ENOSPC: f"`disk` is {format_size(policy.disk)}, and files count against `memory` too",
            errno.EROFS: (where := f"the writable folders are {', '.join(writable)}"),
            errno.EACCES: None if policy.paths is None else where,  # Landlock's answer
        }.get(error.errno or 0)
        if cure is None or cure in str(error.strerror):
            return error
        return file_error(error.errno or 0, f"{error.strerror} ({cure})", error.filename)


def _piece(stream: Stream, top: str, waiting: list[str], kind: int, payload: bytes) -> Piece:
    if not waiting or kind not in (wire.DATA, wire.END, wire.FAIL) or (kind == wire.DATA and not payload):
        raise wire.WireError("it sent something other than the files that were asked for")
    if kind == wire.DATA:
        return waiting[-1], payload
    name = waiting.pop()
    return name, None if kind == wire.END else stream.failure(payload, f"{top}/{name}")
