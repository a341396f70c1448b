"""The tools that read, write, search and hand over files."""

import asyncio
import errno
import io
import json
import mimetypes
import posixpath
import re
from typing import Annotated

from msgspec import UNSET, Meta, UnsetType

from stockade import globs, runtime
from stockade.agents import editing, replies, scripts
from stockade.agents.replies import Reply, SharedFile
from stockade.agents.scripts import lines, search
from stockade.agents.tool import PAGE, Arguments, GuestPath, paged
from stockade.errors import FileError, InvalidArgument, file_error
from stockade.policy.values import format_size
from stockade.results import FileInfo
from stockade.sandbox.facades import AsyncSandbox

LARGEST_READ = 16 << 20
LARGEST_SHARED = 8 << 20
_LONGEST_NAME = 60  # characters, so that it fits in 255 bytes


class ReadFile(Arguments):
    path: GuestPath
    offset: Annotated[int, Meta(ge=0, description="How many characters to skip. Not with a range of lines.")] = 0
    start_line: Annotated[Annotated[int, Meta(ge=1)] | UnsetType, Meta(description="The first line, from 1.")] = UNSET
    end_line: Annotated[Annotated[int, Meta(ge=1)] | UnsetType, Meta(description="The last line to give.")] = UNSET


class WriteFile(Arguments):
    path: GuestPath
    content: Annotated[str, Meta(description="The whole text of the file.")]


class EditFile(Arguments):
    path: GuestPath
    old_text: Annotated[str, Meta(description="The exact text to replace, with its indentation.")]
    new_text: Annotated[str, Meta(description="What takes its place.")]
    replace_all: Annotated[bool, Meta(description="Whether to replace it wherever it occurs.")] = False


class ListFiles(Arguments):
    path: GuestPath = "."
    recursive: Annotated[bool, Meta(description="Whether to list the folders inside it too.")] = False


class SearchFiles(Arguments):
    pattern: Annotated[
        str, Meta(max_length=1000, description="Text to find within a line. Without it, files are only named.")
    ] = ""
    path: GuestPath = "."
    glob: Annotated[
        str, Meta(max_length=1000, description="Only such files below `path`, in gitignore's syntax: *.py, src/**/*.ts")
    ] = ""
    regex: Annotated[bool, Meta(description="Whether `pattern` is a Python regular expression.")] = False
    ignore_case: Annotated[bool, Meta(description="Whether capitals and small letters are the same.")] = False
    include_ignored: Annotated[bool, Meta(description="Whether to search what .gitignore covers too.")] = False


class ShareFile(Arguments):
    path: GuestPath


async def read_whole(
    box: AsyncSandbox, path: str, cure: str = "use code to read a part", largest: int = LARGEST_READ
) -> bytes:
    try:
        return await box.files.read(path, max_size=largest)
    except FileError as error:
        if error.errno != errno.EFBIG:
            raise
        raise file_error(errno.EFBIG, f"Over {format_size(largest)}; {cure}", path) from None


async def read_file(box: AsyncSandbox, given: ReadFile) -> Reply:
    if given.start_line or given.end_line:
        return await _read_lines(box, given)
    data = await read_whole(box, given.path, "give start_line to read a part")
    size = format_size(len(data))
    if figure := await replies.fitted(box, data):
        note = "" if figure.data is data else ", shown smaller than it is"
        return Reply(f"[image: {figure.mime_type}, {size}{note}]", (figure,))
    if replies.looks_like_image(data):
        return Reply(f"[error] {given.path} cannot be shown: it has to be {replies.LIMITS}.", is_error=True)
    if b"\0" in data:
        return Reply(f"[error] {given.path} is binary ({size}). Use code to look into it.", is_error=True)
    return Reply(paged(data.decode(errors="replace"), given.offset, given.path) or "[empty file]")


async def _read_lines(box: AsyncSandbox, given: ReadFile) -> Reply:
    first, last = given.start_line or 1, given.end_line or None
    if given.offset:
        raise InvalidArgument("Give either offset or a range of lines, not both.")
    if last and last < first:
        raise InvalidArgument(f"end_line ({last}) is before start_line ({first}).")
    try:
        data = await read_whole(box, given.path)
    except FileError as error:
        if error.errno != errno.EFBIG:
            raise
        return await scripts.run(box, [lines], given.path, json.dumps([first, last, PAGE]))
    try:
        return Reply(await runtime.in_thread(lambda: lines.numbered(io.BytesIO(data), first, last, PAGE)))
    except ValueError as error:
        raise InvalidArgument(f"{given.path}: {error}") from None


async def write_file(box: AsyncSandbox, given: WriteFile) -> Reply:
    await box.files.write(given.path, given.content)
    return Reply(f"Wrote {format_size(len(given.content.encode(errors='surrogateescape')))} to {given.path}.")


async def edit(box: AsyncSandbox, path: str, old: str, new: str, replace_all: bool) -> editing.Edited:
    data = await read_whole(box, path, "use a command to edit it")
    edited = await runtime.in_thread(lambda: editing.replaced(data, old, new, replace_all, 2 * LARGEST_READ))
    await box.files.write(path, edited.data)
    return edited


async def edit_file(turn: asyncio.Lock, box: AsyncSandbox, given: EditFile) -> Reply:
    try:
        if given.old_text.replace("\r\n", "\n") == given.new_text.replace("\r\n", "\n"):
            raise InvalidArgument("the old and the new text are the same, line ends aside.")
        async with turn:  # a turn's calls run side by side, so one could undo another
            edited = await edit(box, given.path, given.old_text, given.new_text, given.replace_all)
    except InvalidArgument as error:
        raise InvalidArgument(f"{given.path} is unchanged: {error}") from None
    where = "at" if edited.count == 1 else f"in {edited.count:,} places, from"
    return Reply(f"Edited {given.path} {where} line {edited.line}.")


async def search_files(box: AsyncSandbox, given: SearchFiles) -> Reply:
    options = {name: getattr(given, name) for name in given.__struct_fields__ if name != "path"}
    return await scripts.run(box, [globs, search], given.path, json.dumps({**options, "room": PAGE}))


async def share_file(box: AsyncSandbox, given: ShareFile) -> Reply:
    data = await read_whole(box, given.path, "compress or split it", LARGEST_SHARED)
    # Whoever saves it under this name gets no path, hidden file or option.
    name = re.sub(r"[^\w.-]", "_", posixpath.basename(given.path))[-_LONGEST_NAME:].strip(".-") or "file"
    kind, compression = mimetypes.guess_type(name)
    if figure := replies.as_figure(data):
        kind = figure.mime_type
    file = SharedFile(name, data, kind if kind and not compression else "application/octet-stream")
    return Reply(f"Attached {name} ({format_size(len(data))}) for the user.", files=(file,))


async def list_files(box: AsyncSandbox, given: ListFiles) -> Reply:
    entries = await box.files.list(given.path, recursive=given.recursive)
    lines, room = [], PAGE
    for index, entry in enumerate(entries):
        lines.append(_line_for(entry))
        room -= len(lines[-1]) + 1
        if room < 0:
            lines[-1] = f"[{len(entries) - index:,} more entries: list a smaller folder]"
            break
    return Reply("\n".join(lines) or "[empty folder]")


def _line_for(entry: FileInfo) -> str:
    def quoted(name: str) -> str:  # a line break in a name must not pass for another entry
        return name if name.isprintable() else repr(name)

    if entry.kind == "link":
        return f"{quoted(entry.path)} -> {quoted(entry.target or '')}"
    return f"{quoted(entry.path)}/" if entry.is_dir else f"{quoted(entry.path)} ({format_size(entry.size)})"
