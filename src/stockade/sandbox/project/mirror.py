"""For a backend with no overlay: copies the folder in, and fetches to the host's disk whatever then differs."""

import asyncio
import contextlib
import errno
import functools
import os
import stat
from collections.abc import Callable, Iterable, Sequence

from stockade import runtime
from stockade.backends.base import Copy
from stockade.errors import FileError, file_error
from stockade.policy.values import format_size
from stockade.protocol import messages
from stockade.sandbox.project import layers, trees
from stockade.sandbox.project.baseline import NEVER_SOURCE
from stockade.sandbox.project.store import Store
from stockade.sandbox.remote_files import Piece, RemoteFiles
from stockade.sandbox.transfers import Item, Upload, host_errors, plain_parts, walk

_CLOCK_TICK = 0.02  # two writes this close may leave one ctime

_Stamp = tuple[int, int, float]  # mode, size and ctime


def plan_upload(copy: Copy, also_left_out: Iterable[str | None], relocated: Callable[[Item], Item] | None) -> Upload:
    left_out, replaced = {*copy.hidden, *also_left_out}, dict(copy.replaced)

    def as_sent(item: Item) -> Item:
        if item.name not in replaced:
            return item
        return Item(item.name, os.stat_result((trees.FILE, *item.info[1:])), content=os.fsencode(replaced[item.name]))

    with host_errors():
        items = [as_sent(each) for each in walk(copy.host, left_out.__contains__)]
        items = list(map(relocated, items)) if relocated else items
    return Upload(copy.host, copy.guest, [each for each in items if trees.mode_of(each.info.st_mode)], keeps_times=True)


class Mirror:
    def __init__(self, store: Store, guest: str, mounted: Sequence[str]) -> None:
        self._mounted = mounted
        self._store = store
        self._guest = guest
        self._selection = layers.Selection(store.start)
        self._closed = {
            ".git",
            *(f"/{path}" for path in mounted),
            *(name for name in NEVER_SOURCE if not any(map(store.start.is_tracked, self._named(name)))),
        }
        self._at_start: dict[str, _Stamp] = {}
        self._table: list[object] = [{}, {}, []]
        self.began = 0.0  # by the guest's clock; whatever the agent changes has a later ctime
        self._fetched: dict[str, tuple[_Stamp | None, int, str]] = {}  # with the mode and the name in objects/

    def _named(self, name: str) -> list[str]:
        return [path for path in self._store.start.folders if path.rpartition("/")[2] == name]

    async def begin(self, remote: RemoteFiles) -> None:
        os.makedirs(f"{self._store.folder}/objects", exist_ok=True)
        self.write_down()
        self._at_start = {path: _stamp(entry) for path, entry in (await self._list(remote)).items()}
        self.began = max((each[2] for each in self._at_start.values()), default=0)
        self._selection.ignored.clear()
        await asyncio.sleep(_CLOCK_TICK)

    async def catch_up(self, remote: RemoteFiles) -> None:
        selection, limit = self._selection, self._store.origin.limit
        selection.left_out.clear()
        listed = await self._list(remote)
        newest = max((each.changed for each in listed.values()), default=0)
        changed = {path: each for path, each in listed.items() if _stamp(each) != self._at_start.get(path)}
        fetched, room = {}, limit
        wanted: list[str] = []
        for path, entry in changed.items():
            if entry.kind == "other":
                selection.left_out[path] = "it is a socket or a pipe"
                continue
            if entry.size > room:
                selection.left_out[path] = f"with it the changes come to over `disk` ({format_size(limit)})"
                continue
            room -= entry.size
            if path in self._fetched and self._fetched[path][0] == _stamp(entry):
                fetched[path] = self._fetched[path]
            else:
                stamp = _stamp(entry) if entry.changed < newest - _CLOCK_TICK else None  # None has it fetched again
                fetched[path] = stamp, trees.mode_of(entry.mode), os.urandom(8).hex()
                wanted += [path] * (entry.kind == "file")
                if entry.kind == "link":
                    self._append(fetched[path][2], (entry.target or "").encode(errors="surrogateescape"))
        sizes = {path: changed[path].size for path in wanted}

        def keep(pieces: list[Piece]) -> None:
            for path, piece in (each for each in pieces if each[0] in fetched):
                if isinstance(piece, FileError):
                    selection.left_out[path] = f"it could not be read ({piece.strerror})"
                elif (left := sizes[path] - len(piece or b"")) < 0:
                    selection.left_out[path] = "it was being written"
                else:
                    sizes[path] = left
                    self._append(fetched[path][2], piece or b"")
                    continue
                del fetched[path]

        try:
            async with contextlib.aclosing(remote.read_many(self._guest, wanted)) as batches:
                async for pieces in batches:
                    await runtime.in_thread(functools.partial(keep, pieces))
            await runtime.in_thread(lambda: self._save(fetched, listed))
        finally:
            await runtime.in_thread(self._remove_unused)

    async def _list(self, remote: RemoteFiles) -> dict[str, messages.Entry]:
        entries = await remote.entries(messages.List(self._guest, None, closed=sorted(self._closed)))
        return await runtime.in_thread(lambda: self._select(entries))

    def _select(self, entries: list[messages.Entry]) -> dict[str, messages.Entry]:
        found = {}
        for entry in (each for each in entries if each.name not in self._mounted):
            plain_parts(entry.name)
            try:
                (entry.target or "").encode(errors="surrogateescape")
            except UnicodeEncodeError:
                raise file_error(errno.EINVAL, "The sandbox gave a target that no link can have", entry.name) from None
            is_closed = entry.kind == "dir" and entry.name.rpartition("/")[2] in self._closed
            if not self._selection.wants(entry.name, entry.kind == "dir"):
                self._closed.update(
                    [f"/{entry.name}"] * (entry.name in self._selection.ignored and entry.kind == "dir")
                )
            elif entry.unreadable or is_closed:
                self._selection.left_out[entry.name] = "its content could not be listed"
            elif not stat.S_ISDIR(entry.mode):
                found[entry.name] = entry
        return found

    def _append(self, name: str, data: bytes) -> None:
        with host_errors(), open(f"{self._store.folder}/objects/{name}", "ab") as file:
            file.write(data)

    def _save(self, fetched: dict[str, tuple[_Stamp | None, int, str]], listed: dict[str, messages.Entry]) -> None:
        unseen = tuple(f"{path}/" for path in self._selection.left_out)
        deleted = (path for path in self._at_start if path not in listed and not path.startswith(unseen))
        written = dict.fromkeys(deleted) | {path: each[1:] for path, each in fetched.items()}
        self._table = [written, dict(self._selection.left_out), sorted(self._selection.ignored)]
        self.write_down()
        self._fetched = fetched

    def write_down(self) -> None:
        with host_errors():
            self._store.write("copied.json", self._table)

    def _remove_unused(self) -> None:
        for name in set(os.listdir(f"{self._store.folder}/objects")) - {each[2] for each in self._fetched.values()}:
            os.unlink(f"{self._store.folder}/objects/{name}")


def _stamp(entry: messages.Entry) -> _Stamp:
    return entry.mode, entry.size, entry.changed
