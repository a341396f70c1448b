"""Whose turn it is to put a sandbox on disk. Each save takes memory that no quota counts, so few run at once."""

import asyncio
import contextlib
from collections import defaultdict
from collections.abc import AsyncIterator

_AT_ONCE = 4
_LONGEST_TURN = 5  # seconds


class Saves:
    """A guest can make its save slow. After a turn's length, that holds up only its own key's."""

    def __init__(self) -> None:
        self._all = asyncio.Semaphore(_AT_ONCE)
        self._of_key: defaultdict[str, asyncio.Semaphore] = defaultdict(lambda: asyncio.Semaphore(_AT_ONCE))

    @contextlib.asynccontextmanager
    async def turn(self, key_id: str) -> AsyncIterator[None]:
        async with self._of_key[key_id]:
            with contextlib.ExitStack() as place:
                await self._all.acquire()
                place.callback(self._all.release)
                place.callback(asyncio.get_running_loop().call_later(_LONGEST_TURN, place.close).cancel)
                yield
