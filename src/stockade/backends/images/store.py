"""The images on this host: their names, their folders and the locks on them.

images/<id>/              a root filesystem; it appears whole and never changes
images/names/<name>.json  the image that a name stands for
images/retired/<id>       marks a build that has lost its name and is yet to be removed
images/building/          locks, and work under way
images/derived/           the backends' own files: disks, kernels and snapshots
"""

import contextlib
import os
import re
import secrets
import subprocess
import sys
import tarfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import msgspec

from stockade import home
from stockade.backends.images import trees
from stockade.errors import BackendUnavailable

DEFAULT = "default"
DEV = "dev"
DESKTOP = "desktop"
USUAL_NAMES = (DEFAULT, DEV, DESKTOP)

_NAME = re.compile(r"[a-z0-9][a-z0-9_.-]{0,63}")
_ID = re.compile(r"(folder)?[0-9a-f]{16}(-[0-9a-f]{16})?")


class Image(msgspec.Struct, frozen=True):
    name: str
    id: str
    recipe: str  # a digest, which tells whether building again would change anything
    built_with: str
    built_at: float
    base: str | None = None
    dev: bool = False
    desktop: bool = False


def folder() -> Path:
    return Path(home.cache_folder(), "images")


def is_name(text: str) -> bool:
    return bool(_NAME.fullmatch(text))


def new_id() -> str:
    """Two builds of one recipe hold different versions, so each has an id of its own."""
    return secrets.token_hex(8)


def find(name: str) -> Image | None:
    try:
        return msgspec.json.decode(_record(name).read_bytes(), type=Image) if is_name(name) else None
    except (FileNotFoundError, msgspec.DecodeError):
        return None


def listing() -> list[Image]:
    return [image for record in sorted(folder().glob("names/*.json")) if (image := find(record.stem))]


def save(image: Image, scratch: Path) -> None:
    trees.make_folder(folder() / "names")
    (draft := scratch / "record").write_bytes(msgspec.json.encode(image))
    draft.chmod(0o644)
    if (replaced := find(image.name)) and replaced.id != image.id:
        _mark_retired(replaced.id)
    draft.replace(_record(image.name))


def retire(name: str) -> None:
    """Frees the name. Its id is remembered, since on some hosts an engine holds the only copy."""
    if image := find(name):
        _mark_retired(image.id)
        _record(name).unlink()


def retired() -> list[str]:
    return [marker.name for marker in folder().glob("retired/*")]


def forget(image_id: str) -> None:
    (folder() / "retired" / image_id).unlink(missing_ok=True)


def roots() -> list[str]:
    return [root.name for root in folder().glob("*") if _ID.fullmatch(root.name)]


def base_of(image_id: str) -> str:
    """A package set's id is its base's, a hyphen and a digest."""
    return image_id.partition("-")[0]


def size_of(image: Image) -> int | None:
    if not (root := folder() / image.id).is_dir():
        return None
    return sum(found.stat(follow_symlinks=False).st_size for found in trees.walk(root))


def build_command(name: str) -> str:
    image = find(name)
    options = ["--dev"] if (image.dev if image else name == DEV) else []
    options += ["--desktop"] if (image.desktop if image else name == DESKTOP) else []
    if image and image.base:
        options += ["--from", image.base, "--tag", name]
    elif name not in USUAL_NAMES:
        options += ["--tag", name]
    return " ".join(["stockade image build", *options])


def not_built(name: str) -> BackendUnavailable:
    return BackendUnavailable(f"The {name!r} image has not been built. Build it with: {build_command(name)}")


@contextlib.contextmanager
def locked_scratch(key: str, on_wait: Callable[[], object] = lambda: None) -> Iterator[Path]:
    """An empty folder, for one thread of one process at a time. What a killed builder left there is cleared."""
    scratch = folder() / "building" / key
    try:
        os.makedirs(home.cache_folder(), mode=0o700, exist_ok=True)
        trees.make_folder(scratch.parent)
        with open(f"{scratch}.lock", "ab") as lock:
            _take(lock.fileno(), on_wait)
            trees.remove(scratch)
            scratch.mkdir(mode=0o700)
            try:
                yield scratch
            finally:
                trees.remove(scratch)
    except (OSError, subprocess.TimeoutExpired, tarfile.TarError) as error:
        raise BackendUnavailable(f"Cannot prepare the image in {folder()}: {error}.") from error


def _record(name: str) -> Path:
    return folder() / "names" / f"{name}.json"


def _mark_retired(image_id: str) -> None:
    trees.make_folder(folder() / "retired")
    (folder() / "retired" / image_id).touch()


def _take(lock: int, on_wait: Callable[[], object]) -> None:
    if not _try_to_take(lock):
        on_wait()
        while not _try_to_take(lock):
            time.sleep(0.1)


def _try_to_take(lock: int) -> bool:
    try:
        if sys.platform == "win32":
            import msvcrt

            msvcrt.locking(lock, msvcrt.LK_NBLCK, 1)
        else:
            import fcntl

            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except (BlockingIOError, PermissionError):
        return False
    return True
