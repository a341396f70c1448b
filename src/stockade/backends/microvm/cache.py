"""What is derived from images and kept for the next start: disks, kernels and snapshots.

An entry is a folder that appears whole or not at all. Its files are readable by anyone who is handed them, which
the unprivileged monitor needs, while the folder around all entries lets nobody but the user in.
"""

import asyncio
import contextlib
import fcntl
import hashlib
import os
import shutil
import tempfile
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from pathlib import Path

from stockade import home, runtime
from stockade.errors import BackendUnavailable

MOST_KEPT = {"disk": 4, "kernel": 4, "snapshot": 12, "probe": 4}
# An entry that was just handed out may not have been opened yet.
_GRACE_SECONDS = 60


def folder() -> Path:
    os.makedirs(home.cache_folder(), mode=0o700, exist_ok=True)
    path = Path(home.cache_folder(), "images", "derived")
    path.mkdir(0o700, parents=True, exist_ok=True)
    found = path.stat()
    if found.st_uid != os.geteuid():
        raise BackendUnavailable(f"{path} belongs to another user. Set STOCKADE_HOME to a folder of your own.")
    if found.st_mode & 0o077:
        path.chmod(0o700)
    return path


def identity(path: str | Path) -> tuple[int, int, int]:
    """Changes whenever the file is replaced."""
    found = os.stat(path)
    return found.st_ino, found.st_size, found.st_mtime_ns


async def entry(kind: str, key: object, build: Callable[[Path], Awaitable[object]]) -> Path:
    """The folder for `key`, whose repr identifies it. `build` fills an empty one if no process has done so yet."""
    digest = hashlib.sha256(repr(key).encode()).hexdigest()[:32]
    path = folder() / f"{kind}-{digest}"
    if _touch(path):
        return path
    # Entries share a fixed set of locks, since a lock file cannot be removed safely.
    slot = f"{kind}.{digest[0]}"
    async with _locked(path.parent / f"{slot}.lock"):
        if not _touch(path):
            partial = await runtime.in_thread(lambda: _begin(path.parent, slot))
            try:
                await build(partial)
                await runtime.in_thread(lambda: _publish(partial, path, kind))
            finally:
                await runtime.in_thread(lambda: shutil.rmtree(partial, ignore_errors=True))
    return path


def discard(path: Path) -> None:
    """Blocks. The entry goes at once, so that nobody finds half of it."""
    with contextlib.suppress(FileNotFoundError):
        path.rename(path.with_name(f"discarded-{os.urandom(8).hex()}"))
    for each in path.parent.glob("discarded-*"):
        shutil.rmtree(each, ignore_errors=True)


def _touch(path: Path) -> bool:
    try:
        os.utime(path)
    except FileNotFoundError:
        return False
    return True


@contextlib.asynccontextmanager
async def _locked(path: Path) -> AsyncIterator[None]:
    with open(path, "wb") as lock:
        while True:
            with contextlib.suppress(BlockingIOError):
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            await asyncio.sleep(0.05)
        try:
            yield
        finally:
            fcntl.flock(lock, fcntl.LOCK_UN)  # closing is not enough if the caller has forked meanwhile


def _begin(parent: Path, slot: str) -> Path:
    for abandoned in parent.glob(f"{slot}.partial-*"):
        shutil.rmtree(abandoned, ignore_errors=True)
    return Path(tempfile.mkdtemp(prefix=f"{slot}.partial-", dir=parent))


def _publish(partial: Path, path: Path, kind: str) -> None:
    for each in partial.iterdir():
        each.chmod(0o444)
        with each.open("rb") as file:
            os.fsync(file.fileno())
    os.utime(partial)
    partial.rename(path)
    last_used = {}
    for each in path.parent.glob(f"{kind}-*"):
        with contextlib.suppress(FileNotFoundError):
            last_used[each] = each.stat().st_mtime
    for each in sorted(last_used, key=last_used.__getitem__, reverse=True)[MOST_KEPT[kind] :]:
        if last_used[each] < time.time() - _GRACE_SECONDS:
            discard(each)
