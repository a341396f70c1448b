"""Where one copy-on-write folder's changes lie on disk, from a sandbox's start until they are applied or discarded.

changes/ID/record.json      format 1: whose they are
           start.json       the folder as the sandbox found it
           0/upper          what the guest wrote through an overlay; 1/ is for a repository outside the folder
           copied.json      or else what was fetched from its copy, with the content in objects/
           commits.bundle   its commits, and `sealed` if it can have made none since
           commits.json     why they could not be fetched, if so
           settled.json     what apply and undo last left at each path, and `applied` once nothing remains
           lock             held while the sandbox runs
"""

import contextlib
import dataclasses
import functools
import json
import os
import re
import subprocess
import uuid
from dataclasses import dataclass
from typing import Any, TypeVar

import msgspec

from stockade import home
from stockade.backends.base import Copy
from stockade.errors import InvalidArgument, StockadeError
from stockade.sandbox.project.baseline import Baseline
from stockade.sandbox.project.trees import flock

T = TypeVar("T")

VERSION = 1
_ID = re.compile(r"[0-9a-z][0-9a-z-]{7,63}")


@dataclass
class Origin:
    id: str
    project: str
    sandbox_id: str
    trail_id: str
    started_at: str
    limit: int  # the policy's `disk`
    copies: list[Copy]
    version: int = VERSION


class Store:
    def __init__(self, folder: str) -> None:
        self.folder = folder
        self.id = os.path.basename(folder)
        self._lock = -1

    @classmethod
    def create(cls, wanted_id: str) -> "Store":
        os.makedirs(top := _top(), mode=0o700, exist_ok=True)
        with contextlib.suppress(FileExistsError):
            if _ID.fullmatch(wanted_id):
                os.mkdir(folder := f"{top}/{wanted_id}", 0o700)
                (store := cls(folder)).lock()
                return store
        return cls.create(str(uuid.uuid4()))

    @classmethod
    def all(cls) -> "list[Store]":
        names = sorted(os.listdir(_top())) if os.path.isdir(_top()) else []
        return [cls.named(name) for name in names if os.path.exists(f"{_top()}/{name}/record.json")]

    @classmethod
    def named(cls, store_id: str) -> "Store":
        return cls(f"{_top()}/{store_id}")

    @classmethod
    def find(cls, start_of_id: str) -> "Store":
        found = {store.id: store for store in cls.all()}
        return found[one_id(start_of_id, list(found), "kept changes")]

    @functools.cached_property
    def origin(self) -> Origin:
        return self.read("record.json", Origin)

    @functools.cached_property
    def start(self) -> Baseline:
        return self.read("start.json", Baseline)

    def begin(self, origin: Origin, start: Baseline) -> None:
        self.origin, self.start = origin, start
        self.write("start.json", {field.name: getattr(start, field.name) for field in dataclasses.fields(start)})
        self.write("record.json", vars(origin))

    def has(self, name: str) -> bool:
        return os.path.exists(f"{self.folder}/{name}")

    def read(self, name: str, shape: type[T]) -> T:
        try:
            with open(f"{self.folder}/{name}", "rb") as file:
                fields = json.load(file)
            if shape is Origin and fields["version"] != VERSION:
                raise StockadeError(f"The changes {self.id} have format {fields['version']!r}. Upgrade Stockade.")
            return msgspec.convert(fields, shape)
        except (OSError, ValueError, LookupError, TypeError) as error:
            cure = f"What the sandbox wrote is in {self.folder}; `stockade changes discard` removes it."
            raise StockadeError(f"The changes {self.id} cannot be read ({name}: {error}). {cure}") from error

    def write(self, name: str, value: Any) -> None:
        with open(temporary := f"{self.folder}/{name}.{os.getpid()}", "w") as file:
            file.write(json.dumps(value))
        os.replace(temporary, f"{self.folder}/{name}")

    def flag(self, name: str, is_set: bool) -> None:
        if is_set:
            self.write(name, True)
        elif self.has(name):
            os.unlink(f"{self.folder}/{name}")

    def lock(self) -> bool:
        """False while a sandbox runs on it."""
        self._lock = os.open(f"{self.folder}/lock", os.O_RDWR | os.O_CREAT, 0o600)
        try:
            flock(self._lock, "try")
        except BlockingIOError:
            os.close(self._lock)
            self._lock = -1
        return self._lock >= 0

    def is_running(self) -> bool:
        is_free = (other := Store(self.folder)).lock()
        other.unlock()
        return not is_free

    def unlock(self) -> None:
        if self._lock >= 0:
            flock(self._lock, "release")  # closing would not do, if the caller has forked
            os.close(self._lock)
            self._lock = -1

    def remove(self) -> None:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(f"{self.folder}/record.json")
        remove_folders([self.folder])
        self.unlock()


def remove_folders(paths: list[str]) -> None:
    """The guest may have locked its folders, or nested them deeper than shutil can go."""
    script = 'chmod -R -- u+rwx "$@"; rm -rf -- "$@"' if os.geteuid() else 'rm -rf -- "$@"'
    subprocess.run(["/bin/sh", "-c", script, "sh", *paths], env={"PATH": os.defpath}, capture_output=True)


def one_id(start_of_id: str, ids: list[str], what: str) -> str:
    found = [each for each in ids if start_of_id and each.startswith(start_of_id)]
    if start_of_id in found:
        return start_of_id
    if len(found) != 1:
        problem = f"Several {what} have an id that starts with" if found else f"There are no {what} with the id"
        raise InvalidArgument(f"{problem} {start_of_id[:100]!a}. See `stockade changes list`.")
    return found[0]


def _top() -> str:
    return os.path.join(home.state_folder(), "changes")
