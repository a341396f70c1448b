"""A sandbox's files: envd's filesystem service, and their content, streamed both ways.

An upload is read one piece at a time, whether it is raw or multipart, plain or gzipped.
"""

import asyncio
import contextlib
import posixpath
import stat
import zlib
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable
from datetime import UTC, datetime
from functools import partial
from typing import Annotated, Any
from urllib.parse import quote

from fastapi import Query, Request, Response
from fastapi.responses import JSONResponse
from pydantic import Field
from python_multipart import MultipartParser
from python_multipart.exceptions import FormParserError
from python_multipart.multipart import parse_options_header
from starlette.requests import ClientDisconnect

from stockade.protocol import wire
from stockade.protocol.messages import Change, Entry
from stockade.server.api import access, streaming
from stockade.server.api.access import CamelModel, Empty, TheSandbox
from stockade.server.api.streaming import Emit, Streamed
from stockade.server.bodies import Body, too_large
from stockade.server.hosted import Hosted, Watcher, absolute
from stockade.server.problems import Problem

routes = access.router("filesystem", "/filesystem.Filesystem")

_METADATA = "user.e2b."  # the extended attributes that hold a file's metadata
_TYPES = {stat.S_IFREG: "FILE", stat.S_IFDIR: "DIRECTORY", stat.S_IFLNK: "SYMLINK"}
_LATEST_TIME = 253402300799  # the end of the year 9999

Json = dict[str, Any]
Named = Annotated[str, Field(min_length=1)]
content_routes = access.router("transfers")
_RAW, _MULTIPART = "application/octet-stream", "multipart/form-data"
_BINARY = {"type": "string", "format": "binary"}
_FORM = {"type": "object", "required": ["file"], "properties": {"file": _BINARY}}
_UPLOAD = {"requestBody": {"required": True, "content": {_RAW: {"schema": _BINARY}, _MULTIPART: {"schema": _FORM}}}}
RAW_UPLOAD = {"requestBody": {"required": True, "content": {_RAW: {"schema": _BINARY}}}}
DOWNLOAD: Json = {"response_class": Streamed, "status_code": 200, "responses": {200: {"content": {_RAW: {}}}}}
_METADATA_HEADER = "x-metadata-"
_MOST_METADATA = 4096
_ROOM_FOR_FRAMING = 1 << 20
# A signed URL opens in a browser, on the console's own origin. So nothing from a sandbox may ever be a page there.
INERT = {
    "Content-Type": _RAW,
    "X-Content-Type-Options": "nosniff",
    "Content-Security-Policy": "sandbox; default-src 'none'",
    "Cache-Control": "no-store",
}
_GZIP = 16 + zlib.MAX_WBITS
_MOST_PARTS = 10_000
_MOST_HEADER_BYTES = 32 << 10  # of one part
_HEADER_EVENTS = ("header_field", "header_value", "header_end", "headers_finished")
_EVENTS = ("part_begin", *_HEADER_EVENTS, "part_data", "part_end", "end")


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

    async def start_in(self, hosted: Hosted) -> Watcher:
        return await hosted.watchers.start(absolute(self.path), self.recursive, self.include_entry)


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
        watcher = await asked.start_in(hosted)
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
    return WatcherId(watcher_id=(await asked.start_in(hosted)).id)


@routes.post("/GetWatcherEvents")
async def get_watcher_events(asked: WatcherId, hosted: TheSandbox) -> Json:
    watcher = hosted.watchers.find(asked.watcher_id)
    return {"events": [_event(each, watcher) for each in await watcher.fetch(wait=False)]}


@routes.post("/RemoveWatcher")
async def remove_watcher(asked: WatcherId, hosted: TheSandbox) -> Empty:
    await hosted.watchers.stop(hosted.watchers.find(asked.watcher_id))
    return Empty()


async def _described(hosted: Hosted, path: str) -> Json:
    return {"entry": _entry(await hosted.box.files.stat_in_detail(path), path)}


def _event(change: Change, watcher: Watcher) -> Json:
    entry = {"entry": _entry(change.entry, posixpath.join(watcher.path, change.name))} if change.entry else {}
    return {"name": as_text(change.name), "type": f"EVENT_TYPE_{change.kind.upper()}", **entry}


def _entry(details: Entry, path: str) -> Json:
    modified = as_moment(details.modified)
    attributes = [(as_text(name), as_text(value)) for name, value in (details.attributes or {}).items()]
    entry = {
        "name": as_text(posixpath.basename(path)) or "/",
        "path": as_text(path),
        "type": f"FILE_TYPE_{_TYPES.get(stat.S_IFMT(details.mode), 'UNSPECIFIED')}",
        "size": str(details.size),  # protobuf's JSON for 64 bits
        "mode": details.mode & 0o777,
        "permissions": stat.filemode(details.mode),
        "owner": as_text(details.owner),
        "group": as_text(details.group),
        "modifiedTime": modified.isoformat().replace("+00:00", "Z"),
        "metadata": {name.removeprefix(_METADATA): value for name, value in attributes if name.startswith(_METADATA)},
    }
    return entry if details.target is None else {**entry, "symlinkTarget": as_text(details.target), "isSymlink": True}


def as_moment(seconds: float) -> datetime:
    return datetime.fromtimestamp(seconds if 0 <= seconds <= _LATEST_TIME else 0, UTC)


def as_text(name: str) -> str:
    """A name on disk need not be UTF-8, but one in protobuf must."""
    return name.encode(errors="replace").decode()


@content_routes.get("/files", **DOWNLOAD)
async def download(path: Annotated[str, Query(min_length=1, max_length=4095)], hosted: TheSandbox) -> Response:
    async def produce(emit: Emit) -> None:
        async with hosted.transfers:
            await hosted.box.files.read_into(absolute(path), emit)

    disposition = f"attachment; filename*=UTF-8''{quote(posixpath.basename(path), safe='', errors='replace')}"
    return Streamed(produce, {**INERT, "Content-Disposition": disposition})


@content_routes.post("/files", openapi_extra=_UPLOAD)
async def upload(request: Request, hosted: TheSandbox, path: str = "") -> list[dict[str, Any]]:
    """Headers named X-Metadata-KEY are kept with each file."""
    policy, metadata = hosted.box.policy, _metadata(request)
    attributes = {_METADATA + name: value for name, value in metadata.items()}
    content_type = request.headers.get("content-type", _RAW)
    is_multipart = content_type.lower().startswith(_MULTIPART)
    # Several files can share a body. The limit on each one is checked as it is written.
    most = max(policy.disk, policy.max_file_size) if is_multipart else policy.max_file_size
    pieces = content_of(request, most + _ROOM_FOR_FRAMING)
    written: list[dict[str, Any]] = []

    async def write(name: str, pull: Callable[[], Awaitable[bytes]]) -> None:
        if not name:
            raise Problem(400, "An upload needs a `path` in its query, or a file name for each part.")
        target = absolute(name)
        await hosted.box.files.write_from(target, pull, attributes)
        written.append({"name": posixpath.basename(target), "type": "file", "path": target, "metadata": metadata})

    async with hosted.transfers:
        if not is_multipart:
            await write(path, lambda: anext(pieces, b""))
            return written
        form = Multipart(content_type, pieces)
        while (name := await form.next_file()) is not None:
            if path and written:
                raise Problem(400, "With a `path` an upload can hold one file only, so only the first was written.")
            await write(path or name, form.pull)
    if not written:
        raise Problem(400, "The upload has no part named `file`.")
    return written


def _metadata(request: Request) -> dict[str, str]:
    headers = request.headers.items()
    found = {name.removeprefix(_METADATA_HEADER): value for name, value in headers if name.startswith(_METADATA_HEADER)}
    if "" in found or sum(len(name) + len(value) for name, value in found.items()) > _MOST_METADATA:
        raise Problem(400, f"A file's metadata needs a name for each value, and may be {_MOST_METADATA} bytes in all.")
    return found


async def content_of(request: Request, limit: int) -> AsyncIterator[bytes]:
    """No piece is empty, and `limit` holds both before and after unpacking."""
    encoding = request.headers.get("content-encoding", "identity").lower()
    if encoding not in ("identity", "gzip"):
        raise Problem(415, "Content-Encoding must be gzip, or be left out.")
    body, size = Body.of(request.scope), 0
    body.limit = limit

    async def arriving() -> AsyncIterator[bytes]:
        try:
            async for piece in request.stream():
                yield piece
                body.release()
        except ClientDisconnect:
            raise Problem(400, "The client hung up in the middle of the upload.") from None

    async for piece in _unpacked(arriving()) if encoding == "gzip" else arriving():
        if (size := size + len(piece)) > limit:
            raise too_large(limit)
        if piece:
            yield piece


async def _unpacked(pieces: AsyncIterator[bytes]) -> AsyncIterator[bytes]:
    member = zlib.decompressobj(_GZIP)
    try:
        async for rest in pieces:
            while rest:
                member = zlib.decompressobj(_GZIP) if member.eof else member
                yield member.decompress(rest, wire.CHUNK)
                rest = member.unused_data if member.eof else member.unconsumed_tail
                await asyncio.sleep(0)  # one piece can unpack to a thousand, and other clients must not wait for all
    except zlib.error as error:
        raise Problem(400, f"The body is not valid gzip ({error}).") from None
    if not member.eof:
        raise Problem(400, "The body ends in the middle of its gzip data.")


class Multipart:
    """Call next_file(), then pull() until it gives b"", and so on."""

    def __init__(self, content_type: str, pieces: AsyncIterator[bytes]) -> None:
        self._pieces = pieces
        self._parsed: deque[tuple[str, bytes]] = deque()
        self._parts = 0
        callbacks = {f"on_{name}": partial(self._keep, name) for name in _EVENTS}
        boundary = parse_options_header(content_type)[1].get(b"boundary", b"")
        if not 0 < len(boundary) <= 200:
            raise Problem(400, "A multipart Content-Type needs a boundary, of at most 200 characters.")
        self._parser = MultipartParser(boundary, callbacks)  # type: ignore[arg-type]

    async def next_file(self) -> str | None:
        """The file name of the next part that is called `file`, or None after the last."""
        while (name := (await self._event())[0]) != "end":
            if name == "part_begin":
                options = parse_options_header(await self._disposition())[1]
                if options.get(b"name") == b"file":
                    # Forms escape these three, and nothing else.
                    filename = options.get(b"filename", b"").decode(errors="replace")
                    return filename.replace("%22", '"').replace("%0D", "\r").replace("%0A", "\n")
        return None

    async def pull(self) -> bytes:
        while (event := await self._event())[0] != "part_end":
            if event[1]:
                return event[1]
        return b""

    async def _disposition(self) -> bytes:
        self._parts += 1
        if self._parts > _MOST_PARTS:
            raise Problem(413, f"An upload may have at most {_MOST_PARTS:,} parts.")
        header, found, size = {"header_field": b"", "header_value": b""}, b"", 0
        while (event := await self._event())[0] != "headers_finished":
            size += len(event[1]) + 1
            if size > _MOST_HEADER_BYTES:
                raise Problem(413, "The headers of one part of the upload are too long.")
            if event[0] in header:
                header[event[0]] += event[1]
            else:
                found = header["header_value"] if header["header_field"].lower() == b"content-disposition" else found
                header = dict.fromkeys(header, b"")
        return found

    async def _event(self) -> tuple[str, bytes]:
        while not self._parsed:
            piece = await anext(self._pieces, None)
            if piece is None:
                raise Problem(400, "The multipart body ends before its closing boundary.")
            try:
                self._parser.write(piece)
            except FormParserError as error:
                raise Problem(400, f"The body is not valid multipart ({str(error)[:200]}).") from None
        return self._parsed.popleft()

    def _keep(self, name: str, data: bytes = b"", start: int = 0, end: int = 0) -> None:
        self._parsed.append((name, bytes(data[start:end])))
