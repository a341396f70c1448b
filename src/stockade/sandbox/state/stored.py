"""A snapshot on disk. Anyone may have written it, so its description is checked, and only guests parse its parts.

a page      MAGIC, the format (1), and the description's place, length and CRC-32
parts       each from the start of a page, so that a guest can map it
JSON        the description
"""

import contextlib
import dataclasses
import json
import os
import re
import stat
import struct
import time
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Annotated, Any

import msgspec

from stockade.errors import InvalidArgument, SnapshotError
from stockade.protocol.channel import printable
from stockade.sandbox.state import files, parts
from stockade.sandbox.state.carrying import Captured, KernelState
from stockade.sandbox.state.parts import PAGE, Holder, Part

_MAGIC, _VERSION = b"Stockade snapshot\n", 1
_HEAD = struct.Struct(f"<{len(_MAGIC)}sIQQI")
_LONGEST_DESCRIPTION = 32 << 20
_NAME = re.compile(r"\w[\w.@+-]{0,99}", re.ASCII)
_ENDING = ".snapshot"
_ABANDONED_AFTER = 3600
_DAMAGE = (OSError, ValueError, LookupError, RecursionError, struct.error)

_Count = Annotated[int, msgspec.Meta(ge=0, le=1 << 62)]
_Name = Annotated[str, msgspec.Meta(pattern="^[0-9a-f]{16}$")]
_KernelNumber = Annotated[int, msgspec.Meta(ge=0, le=255)]


@dataclass(frozen=True)
class About:
    """What a child of the snapshot starts with."""

    id: str
    sandbox_id: str
    taken_at: str
    policy: dict[str, Any]
    env: dict[str, str]
    masked: list[str]


@dataclass
class _StoredKernel:
    number: _KernelNumber
    layers: Annotated[list[_Name], msgspec.Meta(max_length=100)]
    pids: Annotated[list[_Count], msgspec.Meta(max_length=1000)]
    variables: _Name
    aliases: dict[str, str]


@dataclass
class _Description:
    about: About
    parts: dict[_Name, tuple[_Count, _Count, _Count]]  # start, size and CRC-32
    files: _Name
    kernels: list[_StoredKernel]
    exact: bool
    build: str
    lost: list[str]
    lost_if_portable: list[str]
    projects: dict[str, tuple[str, _Count]]
    boot_id: Annotated[str, msgspec.Meta(max_length=36)] = ""


def path_of(name: object) -> str:
    if not isinstance(name, str) or not _NAME.fullmatch(name):
        raise InvalidArgument(f"name must be up to 100 letters, digits and _.@+-, not {ascii(name)[:120]}.")
    return os.path.join(parts.folder(), name + _ENDING)


def names() -> list[str]:
    found = (each.removesuffix(_ENDING) for each in os.listdir(parts.folder()) if each.endswith(_ENDING))
    return sorted(filter(_NAME.fullmatch, found))


def save(name: str, state: Captured, about: About) -> None:
    _make_room(state.parts(), replacing=(path := path_of(name)))
    write(path, state, about)


def write(path: str, state: Captured, about: About) -> None:
    """The file appears whole or not at all."""
    with _written(state.parts(), os.path.dirname(path), with_checksums=True) as (holder, places):
        kernels = [
            _StoredKernel(
                number,
                [part.name for part in each.layers],
                each.pids,
                each.variables.name,
                state.aliases.get(number, {}),
            )
            for number, each in state.kernels.items()
            if each.variables
        ]
        description = _Description(
            about,
            places,
            state.files.name,
            kernels,
            state.exact,
            state.build,
            state.lost,
            state.lost_if_portable,
            state.projects,
            state.boot_id[:36],
        )
        text = json.dumps(dataclasses.asdict(description)).encode()
        if len(text) > _LONGEST_DESCRIPTION:
            raise SnapshotError("The sandbox has had too many values in `env` for its snapshot to be saved.")
        place = os.lseek(holder.descriptor, 0, os.SEEK_CUR)
        parts.write_all(holder.descriptor, text)
        os.lseek(holder.descriptor, 0, os.SEEK_SET)
        parts.write_all(holder.descriptor, _HEAD.pack(_MAGIC, _VERSION, place, len(text), zlib.crc32(text)))
        os.fsync(holder.descriptor)
        files.replace(str(holder.path), path)


def set_aside(state: Captured) -> tuple[Captured, Holder]:
    """Moves a paused sandbox's parts out of memory. The file loses its name at unlink(), or once nobody has it."""
    moving = [part for part in state.parts() if part.holder.in_memory]
    _make_room(moving)
    with _written(moving, parts.folder(), with_checksums=False) as (holder, places):
        holder.make_temporary()
        holder.in_no_folder = os.fstat(holder.descriptor).st_size
        return state.with_parts(
            {name: Part(holder, start, size, name) for name, (start, size, _) in places.items()}
        ), holder


@contextlib.contextmanager
def _written(
    given: Sequence[Part], folder: str, with_checksums: bool
) -> Iterator[tuple[Holder, dict[str, tuple[int, int, int]]]]:
    path, places = os.path.join(folder, f".part-{os.urandom(8).hex()}"), {}
    try:
        holder, end = Holder(files.create(path), path), PAGE
        for part in given:
            checksum, start = 0, os.lseek(holder.descriptor, end + -end % PAGE, os.SEEK_SET)
            for chunk in part.chunks():
                parts.write_all(holder.descriptor, chunk)
                checksum = zlib.crc32(chunk, checksum) if with_checksums else 0
            places[part.name], end = (start, part.size, checksum), start + part.size
        yield holder, places
    except BaseException as error:
        with contextlib.suppress(OSError):
            os.unlink(path)
        if isinstance(error, OSError):
            raise SnapshotError(f"The snapshot could not be written to {folder}: {error.strerror}.") from error
        raise


def _make_room(given: Sequence[Part], replacing: str | None = None) -> None:
    """First removes what a process was writing when it was killed."""
    for entry in os.scandir(parts.folder()):
        with contextlib.suppress(FileNotFoundError):
            if entry.name.startswith(".part-") and entry.stat().st_mtime < time.time() - _ABANDONED_AFTER:
                os.unlink(entry.path)
    parts.require_disk(sum(part.size + PAGE for part in given), replacing)


def load(name: str, *, checks_parts: bool = True) -> tuple[Captured, About]:
    path = path_of(name)
    try:
        holder = Holder(files.open_to_read(path), os.path.realpath(path))
    except FileNotFoundError:
        raise SnapshotError(f"There is no snapshot {name!r}. See `stockade snapshots list`.") from None
    except OSError as error:
        raise SnapshotError(f"{path} cannot be read: {error.strerror}.") from error
    try:
        return _read(holder, checks_parts)
    except _DAMAGE as error:
        raise SnapshotError(
            f"{path} is damaged ({_cause(error)}). Save it again, or `stockade snapshots remove {name}`."
        ) from None


def read(path: str) -> tuple[Captured, About]:
    """For a file that has no name among the saved ones."""
    try:
        return _read(Holder(files.open_to_read(path), os.path.realpath(path)), checks_parts=True)
    except _DAMAGE as error:
        raise SnapshotError(f"What was saved of it is damaged ({_cause(error)}).") from None


def _cause(error: Exception) -> str:
    return printable(str(getattr(error, "strerror", error))[:200])


def _read(holder: Holder, checks_parts: bool) -> tuple[Captured, About]:
    info = os.fstat(holder.descriptor)
    if not stat.S_ISREG(info.st_mode):
        raise ValueError("it is not a file")
    parts.require_within_disk_quota(str(holder.path), info.st_size)  # a sparse one would take hours to check
    magic, version, place, size, checksum = _HEAD.unpack(b"".join(Part(holder, 0, _HEAD.size).chunks()))
    if magic != _MAGIC:
        raise ValueError("it is not a snapshot")
    if version != _VERSION:
        raise SnapshotError(f"{holder.path} has format {version}, and this Stockade reads {_VERSION}. Upgrade it.")
    if size > _LONGEST_DESCRIPTION or place + size != info.st_size:
        raise ValueError("it has been cut short, or added to")
    if zlib.crc32(text := b"".join(Part(holder, place, size).chunks())) != checksum:
        raise ValueError("its description fails its checksum")
    said = msgspec.convert(json.loads(text), _Description)
    if sum(size for _, size, _ in said.parts.values()) > place or any(
        start + size > place for start, size, _ in said.parts.values()
    ):
        raise ValueError("its parts do not fit it")
    found = {name: Part(holder, start, size, name) for name, (start, size, _) in said.parts.items()}
    for name, part in found.items() if checks_parts else ():
        checksum = 0
        for chunk in part.chunks():
            checksum = zlib.crc32(chunk, checksum)
        if checksum != said.parts[name][2]:
            raise ValueError("its content fails its checksum")
    if said.exact and not all(each.layers for each in said.kernels):
        raise ValueError("it lacks an image")
    kernels = {
        each.number: KernelState([found[name] for name in each.layers], each.pids, found[each.variables])
        for each in said.kernels
    }
    lost, besides = (list(map(printable, lines)) for lines in (said.lost, said.lost_if_portable))
    aliases = {each.number: each.aliases for each in said.kernels}
    state = Captured(
        found[said.files], kernels, said.exact, lost, said.build, besides, said.projects, aliases, said.boot_id
    )
    names = {key: printable(getattr(said.about, key)[:200]) for key in ("id", "sandbox_id", "taken_at")}
    return state, dataclasses.replace(said.about, **names)  # type: ignore[arg-type]
