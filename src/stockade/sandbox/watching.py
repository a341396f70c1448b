"""A watch on a folder of the sandbox. The guest holds back what has not been fetched."""

import asyncio
import errno

from stockade import wire
from stockade.channel import messages
from stockade.channel.stream import Stream
from stockade.errors import file_error

_MOST_BYTES_AT_ONCE = 1 << 20
_PATIENCE = 30


class Watch:
    def __init__(self, stream: Stream, path: str) -> None:
        self._stream = stream
        self._path = path
        self._marks = self._received = 0
        self._turn = asyncio.Lock()

    async def wait(self) -> list[messages.Change]:
        """The next changes, once there are some."""
        return [change for change in await self._batch() if change.kind != "mark"]

    async def so_far(self) -> list[messages.Change]:
        """The changes up to this moment. Where there are very many, the rest come with the next call."""
        found: list[messages.Change] = []
        async with self._turn:
            self._marks += 1
            mark = messages.Change("mark", str(self._marks))
            self._stream.control("mark", name=mark.name)
            try:
                async with asyncio.timeout(_PATIENCE):
                    batch: list[messages.Change] = []
                    enough = self._received + _MOST_BYTES_AT_ONCE
                    while self._received < enough and mark not in batch:
                        found += (batch := await self._batch())
            except TimeoutError:
                raise file_error(errno.ETIMEDOUT, "The sandbox did not report its changes", self._path) from None
        return [change for change in found if change.kind != "mark"]

    async def stop(self) -> None:
        self._stream.cancel()

    async def _batch(self) -> list[messages.Change]:
        if received := await self._stream.receive():
            self._received += wire.cost(received[1])
            return self._stream.parse(received[1], list[messages.Change])
        await self._stream.reply(messages.Done, self._path)
        raise file_error(errno.ENOENT, "The watch has ended", self._path)
