"""A key's volumes, and their content, which takes a volume's own token."""

import asyncio
import contextlib
import errno
import os
import posixpath
import stat
from collections.abc import Callable, Iterator
from datetime import datetime
from typing import Annotated, Any, Literal, TypeVar

from fastapi import Depends, Query, Request, Response
from pydantic import Field

from stockade.gate.approval import POLICY
from stockade.protocol import wire
from stockade.sandbox.served import record_apart
from stockade.server.api import access, files
from stockade.server.api.access import CamelModel, TheKey, TheService, TheVolume
from stockade.server.api.streaming import Emit, Streamed
from stockade.server.problems import NO_ROOT, Problem, file_problem, not_offered
from stockade.server.service import Service
from stockade.server.stores import volumes
from stockade.server.stores.volumes import SIZE_OF_AN_ENTRY, Found, VolumeRecord

T = TypeVar("T")
routes = access.router("volumes", "/volumes")
content_routes = access.router("volume content", "/volumecontent/{volume_id}")
_Kind = Literal["file", "directory", "symlink", "unknown"]
_KINDS: dict[int, _Kind] = {stat.S_IFREG: "file", stat.S_IFDIR: "directory", stat.S_IFLNK: "symlink"}
_BETWEEN_LOOKS = 4 << 20  # bytes of an upload, after which the quota is looked at again


class NewVolume(CamelModel):
    name: Annotated[str, Field(pattern=r"^[A-Za-z0-9_.-]{1,128}$")]


class VolumeInfo(NewVolume):
    volume_id: Annotated[str, Field(alias="volumeID")]


class VolumeAccess(VolumeInfo):
    token: str

    @classmethod
    def to(cls, volume: VolumeRecord) -> "VolumeAccess":
        return cls(volume_id=volume.id, name=volume.name, token=volume.token)


class Ownership(CamelModel):
    uid: int | None = None
    gid: int | None = None
    mode: int | None = None

    def checked(self) -> int | None:
        """Its mode."""
        if {self.uid, self.gid} - {None, wire.GUEST_ID}:
            raise not_offered(f"owners other than {wire.GUEST_ID}", NO_ROOT)
        if self.mode is not None and not 0 <= self.mode <= 0o777:
            raise Problem(400, "mode must be from 0 to 0o777.")
        return self.mode


class Stat(CamelModel):
    name: str
    type: _Kind
    path: str
    size: int
    mode: int
    uid: int = wire.GUEST_ID
    gid: int = wire.GUEST_ID
    atime: datetime
    mtime: datetime
    ctime: datetime
    target: str | None

    @classmethod
    def of(cls, found: Found) -> "Stat":
        info, path = found.info, files.as_text(found.path)
        times: Any = {name: files.as_moment(getattr(info, f"st_{name}")) for name in ("atime", "mtime", "ctime")}
        return cls(
            name=posixpath.basename(path) or "/",
            type=_KINDS.get(stat.S_IFMT(info.st_mode), "unknown"),
            path=path,
            size=info.st_size,
            mode=info.st_mode & 0o777,
            target=found.target and files.as_text(found.target),
            **times,
        )


async def _owned(volume_id: str, key: TheKey, service: TheService) -> VolumeRecord:
    volume = service.store.volumes.get(volume_id)
    if volume is None or volume.key_id != key.id:
        raise Problem(404, f"The volume {volume_id[:100]!r} was not found.")
    return volume


async def _path(volume_id: str, path: Annotated[str, Query(max_length=4095)]) -> str:
    return volumes.plain(path)


async def _mode(uid: int | None = None, gid: int | None = None, mode: int | None = None) -> int | None:
    return Ownership(uid=uid, gid=gid, mode=mode).checked()


OwnVolume = Annotated[VolumeRecord, Depends(_owned)]
Path = Annotated[str, Depends(_path)]
Mode = Annotated[int | None, Depends(_mode)]


@routes.post("", status_code=201)
async def create(asked: NewVolume, key: TheKey, service: TheService) -> VolumeAccess:
    store, config, volume = service.store, service.registry.config, VolumeRecord(key_id=key.id, name=asked.name)
    if not any(each.volumes for each in config.templates.values()):
        raise not_offered("volumes in any of its templates", "On Linux, the operator can set `volumes = true` in one.")
    await _record(volume, f"make the volume {volume.name} of the key {key.name}")
    store.require_room(key.id, config)
    if any(each.name == asked.name for each in store.volumes.of(key.id)):
        raise Problem(409, f"There is a volume named {asked.name} already.")
    volumes.make(volume)
    await store.volumes.put_for_good(volume)
    return VolumeAccess.to(volume)


@routes.get("")
async def list_volumes(key: TheKey, service: TheService) -> list[VolumeInfo]:
    return [VolumeInfo(volume_id=each.id, name=each.name) for each in service.store.volumes.of(key.id)]


@routes.get("/{volume_id}")
async def describe(volume: OwnVolume) -> VolumeAccess:
    return VolumeAccess.to(volume)


@routes.delete("/{volume_id}", status_code=204)
async def destroy(volume: OwnVolume, key: TheKey, service: TheService) -> None:
    await _record(volume, f"delete the volume {volume.name} of the key {key.name}")
    for record in service.store.sandboxes.of(key.id):
        if service.registry.instance_of(record) and any(each.volume_id == volume.id for each in record.volumes):
            raise Problem(409, f"The sandbox {record.id} has the volume mounted. Kill that first.")
    service.store.volumes.remove(volume)
    await asyncio.to_thread(volumes.destroy, volume)


@content_routes.get("/path", response_model_exclude_none=True)
async def describe_path(volume: TheVolume, path: Path) -> Stat:
    return Stat.of(await _on(volumes.describe, volume, path))


@content_routes.patch("/path", response_model_exclude_none=True)
async def change(asked: Ownership, volume: TheVolume, path: Path) -> Stat:
    if (mode := asked.checked()) is None:
        return await describe_path(volume, path)
    await _record(volume, f"set the mode of {path} to {mode:o}")
    return Stat.of(await _on(volumes.set_mode, volume, path, mode))


@content_routes.delete("/path", status_code=204)
async def remove(volume: TheVolume, path: Path) -> None:
    await _record(volume, f"remove {path}")
    await _on(volumes.remove, volume, path)
    volume.size = await asyncio.to_thread(volumes.measure, volume)


@content_routes.get("/dir", response_model_exclude_none=True)
async def list_folder(volume: TheVolume, path: Path, depth: Annotated[int, Query(ge=0, le=100)] = 1) -> list[Stat]:
    return list(map(Stat.of, await _on(volumes.list_folder, volume, path, depth)))


@content_routes.post("/dir", status_code=201, response_model_exclude_none=True)
async def make_folder(volume: TheVolume, service: TheService, path: Path, mode: Mode, force: bool = False) -> Stat:
    """With `force`, its parents are made too."""
    await _record(volume, f"make {path}")
    _charge(volume, service, SIZE_OF_AN_ENTRY * (path.count("/") if force else 1))
    return Stat.of(await _on(volumes.make_folder, volume, path, 0o755 if mode is None else mode, force))


@content_routes.get("/file", **files.DOWNLOAD)
async def read(volume: TheVolume, path: Path) -> Response:
    async def produce(emit: Emit) -> None:
        await _record(volume, f"read {path}")
        with _naming(path), open(volumes.open_file(volume, path), "rb") as file:
            while piece := await asyncio.to_thread(file.read, wire.CHUNK):
                await emit(piece)

    return Streamed(produce, files.INERT)


@content_routes.put("/file", status_code=201, response_model_exclude_none=True, openapi_extra=files.RAW_UPLOAD)
async def write(
    request: Request, volume: TheVolume, service: TheService, path: Path, mode: Mode, force: bool = False
) -> Stat:
    """The file appears whole or not at all. With `force` it replaces another, and its parents are made."""
    await _record(volume, f"write {path}")
    _charge(volume, service, SIZE_OF_AN_ENTRY * (path.count("/") if force else 1))
    freed = written = 0
    with _naming(path), volumes.beside(volume, path, force) as (parent, name):
        with contextlib.suppress(FileNotFoundError):
            old = os.lstat(name, dir_fd=parent)
            if not force or stat.S_ISDIR(old.st_mode):
                raise OSError(errno.EEXIST, "It is a folder" if force else "It exists. force=True replaces a file")
            freed = old.st_blocks * 512
        temporary, paid = f".stockade-{os.urandom(8).hex()}", 0
        descriptor = os.open(temporary, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600, dir_fd=parent)
        try:
            with open(descriptor, "wb") as file:
                async for piece in files.content_of(request, service.registry.config.key_quota.disk):
                    if (written := written + len(piece)) - paid >= _BETWEEN_LOOKS:
                        paid += _charge(volume, service, written - paid)
                    await asyncio.to_thread(file.write, piece)
                paid += _charge(volume, service, written - paid)
                os.fchmod(descriptor, 0o644 if mode is None else mode)
            os.rename(temporary, name, src_dir_fd=parent, dst_dir_fd=parent)
        except BaseException:
            volume.size = max(0, volume.size - paid)
            with contextlib.suppress(OSError):
                os.unlink(temporary, dir_fd=parent)
            raise
    volume.size = max(0, volume.size - freed)
    return await describe_path(volume, path)


def _charge(volume: VolumeRecord, service: Service, size: int) -> int:
    service.store.require_room(volume.key_id, service.registry.config, size, things=0)
    volume.size += size
    return size


@contextlib.contextmanager
def _naming(path: str) -> Iterator[None]:
    """The system's own message could name the host's folders."""
    try:
        yield
    except OSError as error:
        raise file_problem(error, path) from None


async def _on(operation: Callable[..., T], volume: VolumeRecord, path: str, *arguments: object) -> T:
    with _naming(path):
        return await asyncio.to_thread(operation, volume, path, *arguments)


async def _record(volume: VolumeRecord, what: str) -> None:
    await record_apart(volume.id, None, what, POLICY)
