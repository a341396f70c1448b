"""The file calls that only the server makes. Like all others, each goes through the gate."""

import functools
from collections.abc import Awaitable, Callable, Mapping

from stockade import runtime
from stockade.channel.messages import Change, Details
from stockade.gate.actions import Effect
from stockade.sandbox import arguments
from stockade.sandbox.files import Files
from stockade.sandbox.watching import Watch

_NO_LIMIT = 1 << 62


class ServedFiles(Files):
    async def inspect(self, path: str) -> Details:
        async with self._admitted("stat", arguments.path("path", path)) as remote:
            return await remote.inspect(path)

    async def survey(self, path: str, depth: int) -> list[Details]:
        async with self._admitted("list", arguments.path("path", path)) as remote:
            return await remote.survey(path, depth)

    async def make_folder(self, path: str) -> Details | None:
        """Gives None for a folder that is there already."""
        if await (await self._session.gate()).is_folder(arguments.path("path", path)):
            await self.inspect(path)  # so that the log has the call
            return None
        async with self._admitted("mkdir", path) as remote:
            await remote.change("mkdir", path)
            return await remote.inspect(path)

    async def read_into(self, path: str, consume: Callable[[bytes], Awaitable[object]]) -> None:
        """The guest sends no faster than `consume` takes, so the file may be of any size."""

        def pass_on(piece: bytes) -> Awaitable[object]:
            return runtime.call_back(functools.partial(consume, piece))

        async with self._admitted("read", arguments.path("path", path)) as remote:
            remote.permit.result = {"size": await remote.read(path, _NO_LIMIT, pass_on)}

    async def write_from(self, path: str, pull: Callable[[], Awaitable[bytes]], attributes: Mapping[str, str]) -> None:
        async with self._admitted("write", arguments.path("path", path), effects=[Effect("overwrite", path)]) as remote:
            size = await remote.write_pieces(path, functools.partial(runtime.call_back, pull), attributes)
            remote.permit.result = {"size": size}

    async def watch(self, path: str, *, recursive: bool, with_entries: bool) -> tuple[Watch, list[Change]]:
        """Returns once the watch is in place, with anything that has changed since."""
        async with self._admitted("watch", arguments.path("path", path)) as remote:
            request = {"op": "watch", "path": path, "recursive": recursive, "entries": with_entries}
            watch = Watch(remote.permit.open(request, patient=True), path)
            try:
                return watch, await watch.so_far()
            except BaseException:
                await watch.stop()
                raise
