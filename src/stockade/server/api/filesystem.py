"""envd's filesystem service: all but the content of files."""

import asyncio
import contextlib
import posixpath
import stat
from datetime import UTC, datetime
from typing import Annotated, Any

from fastapi import Request, Response
from fastapi.responses import JSONResponse
from pydantic import Field

from stockade.protocol.messages import Change, Entry
from stockade.server.api import access, streaming
from stockade.server.api.access import CamelModel, Empty, TheSandbox
from stockade.server.api.streaming import Emit
from stockade.server.hosted import Hosted, Watcher, absolute
from stockade.server.problems import Problem

routes = access.router("filesystem", "/filesystem.Filesystem")

METADATA = "user.e2b."  # the extended attributes that hold a file's metadata
_TYPES = {stat.S_IFREG: "FILE", stat.S_IFDIR: "DIRECTORY", stat.S_IFLNK: "SYMLINK"}
_LATEST_TIME = 253402300799  # the end of the year 9999

Json = dict[str, Any]
Named = Annotated[str, Field(min_length=1)]


class Place(CamelModel):
    path: str = ""


class Target(CamelModel):
    path: Named


class Move(CamelModel):
    source: Named
    destination: Named


class ListDir(Place):
    depth: Annotated[int, Field(ge=0, lt=1 << 32)] = 1


class WatchDir(Place):
    recursive: bool = False
    include_entry: bool = False


class WatcherId(CamelModel):
    watcher_id: str


@routes.post("/Stat")
async def describe(asked: Place, hosted: TheSandbox) -> Json:
    return await _described(hosted, absolute(asked.path))


@routes.post("/MakeDir")
async def make_folder(asked: Target, hosted: TheSandbox) -> Json:
    path = absolute(asked.path)
    made = await hosted.box.files.make_folder(path)
    if made is None:
        raise Problem(409, f"{path}: The folder exists already.")
    return {"entry": _entry(made, path)}


@routes.post("/Move")
async def move(asked: Move, hosted: TheSandbox) -> Json:
    await hosted.box.files.move(absolute(asked.source), absolute(asked.destination))
    return await _described(hosted, absolute(asked.destination))


@routes.post("/Remove")
async def remove(asked: Target, hosted: TheSandbox) -> Empty:
    with contextlib.suppress(FileNotFoundError):
        await hosted.box.files.remove(absolute(asked.path))
    return Empty()


@routes.post("/ListDir", response_model=Json)
async def list_folder(asked: ListDir, hosted: TheSandbox) -> Response:
    path = absolute(asked.path)

    def answer(found: list[Entry]) -> Response:
        return JSONResponse({"entries": [_entry(each, posixpath.join(path, each.name)) for each in found]})

    async with hosted.listings:
        found = await hosted.box.files.list_in_detail(path, asked.depth or 1)
        return answer(found) if len(found) < 1000 else await asyncio.to_thread(answer, found)


@routes.post("/WatchDir", **streaming.DESCRIPTION)
async def watch(request: Request, hosted: TheSandbox) -> Response:
    asked, keepalive = await streaming.only_message(request, WatchDir), streaming.keepalive_of(request)

    async def produce(emit: Emit) -> bytes:
        watcher = await _watch(hosted, asked)
        fetching = asyncio.create_task(watcher.fetch(wait=True))
        try:
            await emit(streaming.frame({"start": {}}))
            while True:
                if (await asyncio.wait([fetching], timeout=keepalive))[0]:
                    await emit(
                        b"".join(streaming.frame({"filesystem": _event(each, watcher)}) for each in fetching.result())
                    )
                    fetching = asyncio.create_task(watcher.fetch(wait=True))
                else:
                    await emit(streaming.frame({"keepalive": {}}))
        finally:
            fetching.cancel()
            await asyncio.gather(fetching, hosted.watchers.stop(watcher), return_exceptions=True)

    return streaming.reply(produce)


@routes.post("/CreateWatcher")
async def create_watcher(asked: WatchDir, hosted: TheSandbox) -> WatcherId:
    return WatcherId(watcher_id=(await _watch(hosted, asked)).id)


@routes.post("/GetWatcherEvents")
async def get_watcher_events(asked: WatcherId, hosted: TheSandbox) -> Json:
    watcher = hosted.watchers.find(asked.watcher_id)
    return {"events": [_event(each, watcher) for each in await watcher.fetch(wait=False)]}


@routes.post("/RemoveWatcher")
async def remove_watcher(asked: WatcherId, hosted: TheSandbox) -> Empty:
    await hosted.watchers.stop(hosted.watchers.find(asked.watcher_id))
    return Empty()


async def _watch(hosted: Hosted, asked: WatchDir) -> Watcher:
    return await hosted.watchers.start(
        absolute(asked.path), recursive=asked.recursive, with_entries=asked.include_entry
    )


async def _described(hosted: Hosted, path: str) -> Json:
    return {"entry": _entry(await hosted.box.files.stat_in_detail(path), path)}


def _event(change: Change, watcher: Watcher) -> Json:
    entry = {"entry": _entry(change.entry, posixpath.join(watcher.path, change.name))} if change.entry else {}
    return {"name": _text(change.name), "type": f"EVENT_TYPE_{change.kind.upper()}", **entry}


def _entry(details: Entry, path: str) -> Json:
    modified = datetime.fromtimestamp(details.modified if 0 <= details.modified <= _LATEST_TIME else 0, UTC)
    attributes = [(_text(name), _text(value)) for name, value in (details.attributes or {}).items()]
    entry = {
        "name": _text(posixpath.basename(path)) or "/",
        "path": _text(path),
        "type": f"FILE_TYPE_{_TYPES.get(stat.S_IFMT(details.mode), 'UNSPECIFIED')}",
        "size": str(details.size),  # protobuf's JSON for 64 bits
        "mode": details.mode & 0o777,
        "permissions": stat.filemode(details.mode),
        "owner": _text(details.owner),
        "group": _text(details.group),
        "modifiedTime": modified.isoformat().replace("+00:00", "Z"),
        "metadata": {name.removeprefix(METADATA): value for name, value in attributes if name.startswith(METADATA)},
    }
    return entry if details.target is None else {**entry, "symlinkTarget": _text(details.target), "isSymlink": True}


def _text(name: str) -> str:
    """A name on disk need not be UTF-8, but one in protobuf must."""
    return name.encode(errors="replace").decode()
