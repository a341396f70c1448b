"""Writes reviewed changes to the host's folder, all or none, and takes them back.

Before the first write, what would be lost is saved in applied/ID/TIME.zip (format 1), so an apply that is killed
half way can be undone as well. Every path is reached from the folder's descriptor, name by name.
"""

import contextlib
import dataclasses
import glob
import json
import os
import shutil
import stat
import time
import zipfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import IO, NamedTuple

import msgspec

from stockade import home
from stockade.errors import Conflict, StockadeError
from stockade.sandbox.project import git, trees
from stockade.sandbox.project.baseline import parents
from stockade.sandbox.project.git import Branch, Repository
from stockade.sandbox.project.marks import is_git_name
from stockade.sandbox.project.store import VERSION, one_id
from stockade.sandbox.project.trees import Version
from stockade.sandbox.transfers import host_errors, plain_parts

KEPT_SECONDS = 7 * 86400

Content = Callable[[str], Iterable[bytes]]  # by digest


@dataclass(frozen=True)
class Step:
    path: str
    old: Version | None
    new: Version | None


@dataclass
class Plan:
    id: str
    project: str
    sandbox_id: str
    trail_id: str
    steps: list[Step]
    repository: Repository | None
    branches: list[Branch]
    made_folders: list[str] = dataclasses.field(default_factory=list)
    staging: str = dataclasses.field(default_factory=lambda: f".stockade-{os.urandom(6).hex()}")
    version: int = VERSION


class Applied(NamedTuple):
    file: str
    plan: Plan


def apply(plan: Plan, content: Content, bundle: IO[bytes] | None) -> None:
    with _locked(plan.project) as root:
        _check(root, plan.steps)
        if plan.repository and plan.branches and bundle:
            git.import_bundle(plan.repository, bundle)
            if diverged := [each.name for each in plan.branches if git.would_lose_commits(plan.repository, each)]:
                raise Conflict(diverged, "Rename or delete that branch, and take the changes again.")
        wanted = {folder for step in plan.steps if step.new for folder in parents(step.path) if folder}
        plan.made_folders = sorted(each for each in wanted if trees.version_at(root, each) != Version(trees.FOLDER))
        _forget_old()
        file = _save(plan, content)
        emptied = {folder for step in plan.steps if not step.new for folder in parents(step.path) if folder}
        try:
            _carry_out(root, plan, content, emptied - wanted)
        except BaseException:
            if trees.version_at(root, plan.staging) is None:  # so all was put back
                os.unlink(file)
            raise


def last_applied(start_of_id: str) -> Applied:
    files = sorted(glob.glob(f"{glob.escape(_top())}/*/*.zip"))
    latest = {os.path.basename(os.path.dirname(file)): file for file in files}
    file = latest[one_id(start_of_id, list(latest), "applied changes")]
    try:
        with zipfile.ZipFile(file) as saved:
            fields = json.loads(saved.read("plan.json"))
        if fields["version"] != VERSION:
            raise StockadeError(f"{file} has format {fields['version']!r}. Upgrade Stockade.")
        return Applied(file, msgspec.convert(fields, Plan))
    except (OSError, ValueError, LookupError, zipfile.BadZipFile) as error:
        raise StockadeError(f"{file} cannot be read ({error}), so nothing was undone.") from error


def undo(applied: Applied) -> None:
    plan = applied.plan
    with _locked(plan.project) as root, zipfile.ZipFile(applied.file) as saved:
        was_cut_short = trees.version_at(root, plan.staging) is not None
        steps = []
        for step in plan.steps:
            now = trees.version_at(root, step.path)
            is_empty = now in (None, Version(trees.FOLDER))
            if now != step.old and not (is_empty and step.old is None):
                steps.append(Step(step.path, None if was_cut_short and is_empty else step.new, step.old))
        _check(root, steps)
        moved = [
            each for each in plan.branches if plan.repository and git.tip_of(plan.repository, each.name) != each.old
        ]
        if changed := [
            each.name for each in moved if plan.repository and git.tip_of(plan.repository, each.name) != each.new
        ]:
            raise Conflict(changed, "Move that branch back, or delete it.")
        if was_cut_short:
            shutil.rmtree(plan.staging, dir_fd=root)

        def content(digest: str) -> Iterator[bytes]:
            with saved.open(digest) as file:
                yield from iter(lambda: file.read(1 << 20), b"")

        branches = [Branch(each.name, each.new, each.old) for each in moved]
        _carry_out(root, dataclasses.replace(plan, steps=steps, branches=branches), content, plan.made_folders)
    os.unlink(applied.file)


@contextlib.contextmanager
def _locked(project: str) -> Iterator[int]:
    with host_errors(), trees.root_at(project) as root:
        trees.flock(root, "wait")
        yield root


def _check(root: int, steps: Sequence[Step]) -> None:
    """Raises Conflict unless each path holds `old`, and all that is in the way of a new one is deleted too."""
    deleted = {step.path for step in steps if not step.new}
    for step in steps:
        if any(map(is_git_name, plain_parts(step.path))):
            raise StockadeError(f"{step.path!a} is one of git's own files, which are never written.")
    wanted = {folder for step in steps if step.new for folder in parents(step.path) if folder} - deleted
    blocked = [each for each in wanted if trees.version_at(root, each) not in (None, Version(trees.FOLDER))]
    for step in steps:
        now = trees.version_at(root, step.path)
        if now == Version(trees.FOLDER) and step.old is None:
            blocked += [path for path, is_folder in _below(root, step.path) if not is_folder and path not in deleted]
        elif now != step.old:
            blocked.append(step.path)
    if blocked:
        raise Conflict(sorted(set(blocked)))


def _below(root: int, top: str) -> Iterator[tuple[str, bool]]:
    """Each path and whether it is a folder, the deepest first."""
    with trees.folder_at(root, top) as folder:
        found = [(f"{top}/{each.name}", each.is_dir(follow_symlinks=False)) for each in os.scandir(folder)]
    for path, is_folder in found:
        yield from _below(root, path) if is_folder else [(path, False)]
    yield top, True


def _carry_out(root: int, plan: Plan, content: Content, may_go: Iterable[str]) -> None:
    """New files are written aside first. What remains is renames, which need no space and can be reversed."""
    os.mkdir(plan.staging, 0o700, dir_fd=root)
    with trees.folder_at(root, plan.staging) as staging:
        moves = _Moves(root, staging)
        try:
            for number, step in enumerate(plan.steps):
                if step.new:
                    _stage(f"new-{number}", staging, step.new, content(step.new.digest))
            for number, step in sorted(enumerate(plan.steps), key=lambda each: each[1].new is not None):
                if step.old:
                    moves.take_out(step.path, f"old-{number}", step.old)
                if step.new:
                    moves.put_in(step.path, f"new-{number}")
            if plan.repository and plan.branches:
                git.move_branches(plan.repository, plan.branches)
        except BaseException:
            moves.reverse()  # if this fails too, the staging folder stays, and `undo` can finish
            shutil.rmtree(plan.staging, dir_fd=root)
            raise
    shutil.rmtree(plan.staging, dir_fd=root)
    for path in sorted(may_go, reverse=True):
        with contextlib.suppress(OSError), _place(root, path) as (name, folder):
            os.rmdir(name, dir_fd=folder)


def _stage(name: str, staging: int, version: Version, chunks: Iterable[bytes]) -> None:
    if version.mode == trees.LINK:
        os.symlink(b"".join(chunks), name, dir_fd=staging)
        return
    mode = 0o777 if version.mode == trees.PROGRAM else 0o666
    with open(os.open(name, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode, dir_fd=staging), "wb") as file:
        file.writelines(chunks)
        if version.permissions is not None:
            os.fchmod(file.fileno(), version.permissions)


@contextlib.contextmanager
def _place(root: int, path: str) -> Iterator[tuple[str, int]]:
    above, _, name = path.rpartition("/")
    with trees.folder_at(root, above) as folder:
        yield name, folder


class _Moves:
    """Each way back is noted before its move, since Ctrl-C may come between the two."""

    def __init__(self, root: int, staging: int) -> None:
        self._root = root
        self._staging = staging
        self._ways_back: list[tuple[str, Callable[[str, int], None]]] = []

    def take_out(self, path: str, aside: str, expected: Version) -> None:
        staging = self._staging
        self._ways_back.append(
            (path, lambda name, folder: os.rename(aside, name, src_dir_fd=staging, dst_dir_fd=folder))
        )
        with _place(self._root, path) as (name, folder):
            os.rename(name, aside, src_dir_fd=folder, dst_dir_fd=staging)
        if trees.version_at(staging, aside) != expected:  # it was saved since the check
            raise Conflict([path])

    def put_in(self, path: str, aside: str) -> None:
        for each in reversed([*parents(path)][:-1]):
            self._make_folder(each)
        if trees.version_at(self._root, path) == Version(trees.FOLDER):
            for each, _ in list(_below(self._root, path)):
                self._remove_folder(each)
        staging = self._staging
        with _place(self._root, path) as (name, folder):
            if trees.version_at(folder, name):
                raise Conflict([path])

            def take_back(name: str, folder: int) -> None:
                if not trees.version_at(staging, aside):
                    os.rename(name, aside, src_dir_fd=folder, dst_dir_fd=staging)

            self._ways_back.append((path, take_back))
            _give_to_owner(aside, staging, like=folder)
            os.rename(aside, name, src_dir_fd=staging, dst_dir_fd=folder)

    def reverse(self) -> None:
        for path, way_back in reversed(self._ways_back):
            with contextlib.suppress(FileNotFoundError, FileExistsError), _place(self._root, path) as place:
                way_back(*place)

    def _make_folder(self, path: str) -> None:
        with _place(self._root, path) as (name, folder):
            if not trees.version_at(folder, name):
                self._ways_back.append((path, lambda name, folder: os.rmdir(name, dir_fd=folder)))
                os.mkdir(name, dir_fd=folder)
                _give_to_owner(name, folder, like=folder)

    def _remove_folder(self, path: str) -> None:
        with _place(self._root, path) as (name, folder):
            mode = stat.S_IMODE(os.lstat(name, dir_fd=folder).st_mode)
            self._ways_back.append((path, lambda name, folder: os.mkdir(name, mode, dir_fd=folder)))
            os.rmdir(name, dir_fd=folder)


def _give_to_owner(name: str, folder: int, like: int) -> None:
    """What root writes into another user's project would otherwise be root's."""
    if os.geteuid() == 0:
        owner = os.fstat(like)
        os.chown(name, owner.st_uid, owner.st_gid, dir_fd=folder, follow_symlinks=False)


def _save(plan: Plan, content: Content) -> str:
    os.makedirs(_top(), mode=0o700, exist_ok=True)
    os.makedirs(folder := f"{_top()}/{plan.id}", exist_ok=True)
    path = f"{folder}/{time.time_ns()}.zip"
    with open(f"{path}.part", "xb") as file:
        with zipfile.ZipFile(file, "w") as saved:
            saved.writestr("plan.json", json.dumps(dataclasses.asdict(plan)))
            for digest in {step.old.digest for step in plan.steps if step.old}:
                with saved.open(digest, "w", force_zip64=True) as member:
                    member.writelines(content(digest))
        file.flush()
        os.fsync(file.fileno())
    os.rename(file.name, path)
    return path


def _forget_old() -> None:
    for folder in glob.glob(f"{glob.escape(_top())}/*"):
        with contextlib.suppress(FileNotFoundError):
            if os.stat(folder).st_mtime < time.time() - KEPT_SECONDS:
                shutil.rmtree(folder)


def _top() -> str:
    return os.path.join(home.state_folder(), "applied")
