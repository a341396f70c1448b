"""The content of files, streamed both ways."""

import posixpath
from collections.abc import Awaitable, Callable
from typing import Annotated, Any
from urllib.parse import quote

from fastapi import Query, Request, Response

from stockade.server.api import schema, uploads
from stockade.server.api.access import TheSandbox
from stockade.server.api.filesystem import METADATA
from stockade.server.api.streaming import Emit, Streamed
from stockade.server.hosted import absolute
from stockade.server.problems import Problem

routes = schema.router("transfers")

_RAW, _MULTIPART = "application/octet-stream", "multipart/form-data"
_BINARY = {"type": "string", "format": "binary"}
_FORM = {"type": "object", "required": ["file"], "properties": {"file": _BINARY}}
_UPLOAD = {"requestBody": {"required": True, "content": {_RAW: {"schema": _BINARY}, _MULTIPART: {"schema": _FORM}}}}
_METADATA_HEADER = "x-metadata-"
_MOST_METADATA = 4096
_ROOM_FOR_FRAMING = 1 << 20
# A signed URL opens in a browser, on the console's own origin. So nothing from a sandbox may ever be a page there.
_INERT = {
    "Content-Type": _RAW,
    "X-Content-Type-Options": "nosniff",
    "Content-Security-Policy": "sandbox; default-src 'none'",
    "Cache-Control": "no-store",
}


@routes.get("/files", response_class=Streamed, status_code=200, responses={200: {"content": {_RAW: {}}}})
async def download(path: Annotated[str, Query(min_length=1, max_length=4095)], hosted: TheSandbox) -> Response:
    async def produce(emit: Emit) -> None:
        async with hosted.transfers:
            await hosted.box.files.read_into(absolute(path), emit)

    disposition = f"attachment; filename*=UTF-8''{quote(posixpath.basename(path), safe='', errors='replace')}"
    return Streamed(produce, {**_INERT, "Content-Disposition": disposition})


@routes.post("/files", openapi_extra=_UPLOAD)
async def upload(request: Request, hosted: TheSandbox, path: str = "") -> list[dict[str, Any]]:
    """Headers named X-Metadata-KEY are kept with each file."""
    policy, metadata = hosted.box.policy, _metadata(request)
    attributes = {METADATA + name: value for name, value in metadata.items()}
    content_type = request.headers.get("content-type", _RAW)
    is_multipart = content_type.lower().startswith(_MULTIPART)
    # Several files can share a body. The limit on each one is checked as it is written.
    most = max(policy.disk, policy.max_file_size) if is_multipart else policy.max_file_size
    pieces = uploads.content_of(request, most + _ROOM_FOR_FRAMING)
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
        form = uploads.Multipart(content_type, pieces)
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
