"""A copy-on-write folder's changes, frozen as they are taken, so that what was reviewed is what is applied."""

import codecs
import contextlib
import dataclasses
import functools
import os
import re
import shutil
import stat
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import IO, Literal, overload

from stockade import home, runtime
from stockade.errors import Conflict
from stockade.gate.audit.store import new_id, user_name
from stockade.gate.audit.trail import Trail
from stockade.policy.values import format_size
from stockade.protocol.channel import printable
from stockade.sandbox import arguments
from stockade.sandbox.arguments import PathLike
from stockade.sandbox.project import applying, git, layers, trees
from stockade.sandbox.project.applying import Plan, Step
from stockade.sandbox.project.baseline import Baseline, parents
from stockade.sandbox.project.git import Branch, Commit
from stockade.sandbox.project.marks import Marks
from stockade.sandbox.project.store import Store
from stockade.sandbox.project.trees import Blobs, Version
from stockade.sandbox.transfers import host_errors

COMMITS = "(commits)"  # as a key of `left_out`
_MOST_IN_SUMMARY = 100
_LONGEST_TARGET = 4095
# Git's time grows with the square of a folder's files, and of the lines of attributes.
_STEPS_IN_A_DIFF = 500

_Settled = dict[str, Version | None]


class _TooLarge(Exception):
    pass


@dataclass(frozen=True)
class Change:
    path: str  # from the project's root
    kind: Literal["created", "modified", "deleted"]
    mark: str | None = None  # why a person should read it first
    conflict: bool = False  # the host has changed it too

    def __str__(self) -> str:
        notes = [f"MARKED: {self.mark}"] * bool(self.mark) + ["CONFLICT: the host changed it too"] * self.conflict
        return f"{self.kind:<8} {printable(self.path)}" + "".join(f"  [{note}]" for note in notes)


class Changes(Sequence[Change]):
    """It holds its own copy of every file, so it outlasts the sandbox. Its methods block, also for an AsyncSandbox."""

    id: str
    project: str  # on the host
    commits: list[Commit]  # the oldest first
    only_in_commits: list[str]  # the paths that they change and the patch does not
    left_out: dict[str, str]  # what can never be applied, and why
    ignored: list[str]  # what it wrote or deleted where the project's ignore rules apply

    def __init__(self, store: Store) -> None:
        self._store, self._blobs = store, Blobs()
        self.id, self.project, start = store.id, store.origin.project, store.start
        selection = layers.Selection(start)
        self.left_out = selection.left_out
        self._steps: dict[str, Step] = {}
        self._listed: list[Change] = []
        self._applied: set[str] = set()
        with host_errors():
            self._compare(start, layers.read(store, selection, self._blobs))
            self._take_commits()
        self.ignored = sorted(selection.ignored)

    @overload
    def __getitem__(self, index: int) -> Change: ...
    @overload
    def __getitem__(self, index: slice) -> Sequence[Change]: ...
    def __getitem__(self, index: int | slice) -> Change | Sequence[Change]:
        return self._listed[index]

    def __len__(self) -> int:
        return len(self._listed)

    def __bool__(self) -> bool:
        return bool(self._listed or self.commits)

    def __del__(self) -> None:
        if bundle := getattr(self, "_bundle", None):
            bundle.close()

    def __repr__(self) -> str:
        return f"<Changes {self.id} to {self.project!r}: {len(self)} files, {len(self.commits)} commits>"

    def __str__(self) -> str:
        """A summary that is safe on a terminal. Whatever is marked or in conflict comes first, and is never cut."""
        urgent = [each for each in self if each.mark or each.conflict]
        lines = [*map(str, urgent), *_cut([str(each) for each in self if not (each.mark or each.conflict)])]
        if self.commits:
            lines.append(f"commits for the branch {' and '.join(self.branches)}:")
            lines += _cut([f"  {each.id[:10]} {each.subject}" for each in self.commits])
            lines += _cut([f"  in a commit but not in the patch: {printable(each)}" for each in self.only_in_commits])
        lines += _cut([f"left out {printable(path)}: {why}" for path, why in self.left_out.items()])
        if lines and self.ignored:
            lines.append(f"ignored  {', '.join(_cut(list(map(printable, self.ignored)), 5))}")
        return "\n".join(lines) or "no changes"

    @property
    def branches(self) -> list[str]:
        """Where `apply` puts the commits: stockade/ID, and one more for each further branch that has new ones."""
        return [each.name for each in self._branches]

    @functools.cached_property
    def patch(self) -> str:
        """The files' changes, marked ones included, as `git apply` takes them."""
        return self._make_patch(list(self._steps.values()))

    def patch_of(self, paths: Sequence[str]) -> str:
        """The part of `patch` for these changes' paths."""
        return self._make_patch([self._steps[path] for path in paths])

    def size_of(self, path: str) -> int:
        """The bytes that a change's patch compares: the old file's and the new one's."""
        step = self._steps[path]
        return sum(self._blobs.size_of(version.digest) for version in (step.old, step.new) if version)

    def apply(self, paths: Sequence[PathLike] | None = None, *, marked: bool = False) -> list[Change]:
        """Writes all of the changes to the host, or none, and gives those that it wrote.

        `paths` names files or folders, and leaves out the commits. A marked change is left out unless it is named
        itself, or `marked` is true. Raises Conflict if the host has changed one of the paths since the start.
        """
        named = None if paths is None else self._named(arguments.words("paths", paths))
        marked = arguments.flag("marked", marked)
        chosen = [
            each
            for each in self
            if each.path not in self._applied
            and (named is None or each.path in named or not named.isdisjoint(parents(each.path)))
            and (marked or not each.mark or each.path in (named or ()))
        ]
        if conflicts := [each.path for each in chosen if each.conflict]:
            raise Conflict(conflicts)
        branches = [] if named is not None or COMMITS in self._applied else self._branches
        if chosen or branches:
            origin, steps = self._store.origin, [self._steps[each.path] for each in chosen]
            plan = Plan(
                self.id, self.project, origin.sandbox_id, origin.trail_id, steps, self._store.start.repository, branches
            )
            with _recorded("apply", plan):
                applying.apply(plan, self._blobs.chunks, self._bundle)
            self._applied.update([each.path for each in chosen], [COMMITS] * bool(branches))
            is_all = len(self._applied) == len(self) + bool(self._branches) and not self.left_out
            _settle(self._store, {step.path: step.new for step in steps}, is_all)
        return chosen

    def undo(self) -> None:
        """Takes back the last `apply`. Raises Conflict, and writes nothing, if one of its paths has changed since."""
        plan = undo(self.id)
        self._applied -= {*(step.path for step in plan.steps), *[COMMITS] * bool(plan.branches)}

    def _named(self, paths: list[str]) -> set[str]:
        known = {each for path in self._steps for each in (path, *parents(path))}
        named = [os.path.relpath(os.path.join(self.project, path), self.project) for path in paths]
        named = ["" if path == "." else path for path in named]
        for path in (each for each in named if each not in known):
            why = self.left_out.get(path)
            arguments.refuse("paths", f"among the changes{f' (this is left out: {why})' if why else ''}", path)
        return set(named)

    def _compare(self, start: Baseline, written: layers.Written) -> None:
        settled = _settled(self._store)
        # Nothing in the layer shows that it deleted a file which it had made itself.
        written |= {path: None for path in settled if not (path in written or start.has(path) or path in self.left_out)}
        marks = Marks(start, written, self._blobs)
        self._settled_folders = {folder for path in settled for folder in parents(path)}
        self._host_names: dict[str, frozenset[str]] = {}
        self._room = self._store.origin.limit  # for the host's side, which one `rm` could make any size
        with trees.root_at(self.project) as root:
            for path, new in sorted(written.items()):
                if problem := self._problem_with(path, new, written):
                    self.left_out[path] = problem
                    continue
                try:
                    old, existed, conflict = self._on_host(root, start, path, new, settled)
                except PermissionError:
                    self.left_out[path] = "the host's own cannot be read"
                    continue
                except _TooLarge:
                    limit = format_size(self._store.origin.limit)
                    self.left_out[path] = f"with it the files that would be replaced come to over `disk` ({limit})"
                    continue
                if old == new and not conflict:
                    continue
                self._steps[path] = Step(
                    path, old, new and dataclasses.replace(new, permissions=_permissions(old, new))
                )
                kind: Literal["created", "modified", "deleted"] = (
                    "deleted" if not new else "modified" if existed else "created"
                )
                self._listed.append(Change(path, kind, marks.reason(path, old, new), conflict))

    def _problem_with(self, path: str, new: Version | None, written: layers.Written) -> str | None:
        if new and any(map(written.get, parents(path))):
            return "its folder is listed as a file too"
        if new and new.mode == trees.LINK:
            is_sound = 0 < self._blobs.size_of(new.digest) <= _LONGEST_TARGET
            if not is_sound or b"\0" in next(self._blobs.chunks(new.digest)) or path.lower().endswith(".gitmodules"):
                return "git would refuse this link"
        return None

    def _on_host(
        self, root: int, start: Baseline, path: str, new: Version | None, settled: _Settled
    ) -> tuple[Version | None, bool, bool]:
        """What the host has at `path`, whether the sandbox started with a file there, and whether they conflict."""
        above, _, name = path.rpartition("/")
        existed = settled[path] is not None if path in settled else start.has(path) and path not in start.folders
        with contextlib.suppress(FileNotFoundError, NotADirectoryError), trees.folder_at(root, above) as folder:
            info = os.lstat(name, dir_fd=folder)
            if (size := info.st_size * stat.S_ISREG(info.st_mode)) > self._room:
                raise _TooLarge
            self._room -= size
            # What appeared later may be a secret, so it is not kept for the patch.
            old = trees.read_version(name, folder, info, self._blobs if existed else None)
            if old == new and not existed and above not in self._host_names:
                self._host_names[above] = frozenset(os.listdir(folder))
            if old == new and (existed or name in self._host_names[above]):  # in that very letter case
                return old, existed, False
            if not existed or old.mode in (trees.FOLDER, trees.OTHER):
                was_folder = path in start.folders or path in self._settled_folders
                return None, existed, bool(new) and (existed or not (old.mode == trees.FOLDER and was_folder))
            if path in settled:
                return old, True, old != settled[path]
            return old, True, info.st_ctime_ns >= start.time or os.fstat(folder).st_ino != start.folders[above][0]
        return None, existed, existed and new is not None

    def _take_commits(self) -> None:
        store, repository = self._store, self._store.start.repository
        self._bundle: IO[bytes] | None = None
        self._branches: list[Branch] = []
        self.commits, self.only_in_commits = [], []
        if store.has("commits.json") and (problem := store.read("commits.json", str)):
            self.left_out[COMMITS] = problem
        if not repository or not store.has("commits.bundle"):
            return
        self._bundle = tempfile.TemporaryFile(buffering=0, dir=home.state_folder())  # noqa: SIM115
        with open(f"{store.folder}/commits.bundle", "rb") as file:
            shutil.copyfileobj(file, self._bundle)
        try:
            self._branches, self.commits, paths = git.check_bundle(repository, self._bundle, f"stockade/{self.id}")
        except git.GitError as error:
            self.left_out[COMMITS] = f"they failed their check: {error}"
        else:
            self.only_in_commits = sorted(paths - self._steps.keys() - _settled(store).keys())

    def _make_patch(self, steps: list[Step]) -> str:
        return "".join(self._diff(steps[at : at + _STEPS_IN_A_DIFF]) for at in range(0, len(steps), _STEPS_IN_A_DIFF))

    def _diff(self, steps: list[Step]) -> str:
        """Git compares two commits that we make in an empty repository, where no setting of the project's counts."""
        sides = {side: [(step.path, getattr(step, side)) for step in steps] for side in ("old", "new")}
        with (
            tempfile.TemporaryDirectory(dir=home.state_folder()) as folder,
            tempfile.TemporaryFile(dir=folder) as orders,
        ):
            for side, files in sides.items():
                orders.write(b"commit refs/%s\ncommitter - <> 0 +0000\ndata 0\n" % side.encode())
                for path, version in (each for each in files if each[1]):
                    orders.write(
                        b"M %o inline %s\ndata %d\n"
                        % (version.mode, git.quoted_path(path), self._blobs.size_of(version.digest))
                    )
                    orders.writelines(self._blobs.chunks(version.digest))
                    orders.write(b"\n")
            orders.seek(0)
            # A patch is text, so a file that is not UTF-8 goes in as binary.
            odd = {
                path for files in sides.values() for path, version in files if version and not self._is_text(version)
            }
            globs = (git.quoted_path("/" + re.sub(r"[*?\[\\]", r"\\\g<0>", path)) for path in odd)
            is_sha256 = any(len(tip) == 64 for tip in self._store.start.tips[:1])
            for name in ("objects", "refs", "info"):
                os.mkdir(f"{folder}/{name}")
            for name, text in {
                "HEAD": b"ref: refs/heads/none\n",
                "config": b"[core]\nbare\nrepositoryformatversion=1\n"
                + b"[extensions]\nobjectformat=sha256\n" * is_sha256,
                "info/attributes": b"".join(glob + b" -diff\n" for glob in globs),
            }.items():
                with open(f"{folder}/{name}", "wb") as file:
                    file.write(text)
            git.run(
                "--git-dir",
                folder,
                "-c",
                "core.compression=0",
                "-c",
                "fastimport.unpackLimit=0",
                "fast-import",
                "--quiet",
                stdin=orders,
            )
            patch = git.run(
                "--git-dir", folder, "diff-tree", "-r", "-p", "--binary", "--full-index", "refs/old", "refs/new"
            )
        return patch.decode(errors="surrogateescape")

    def _is_text(self, version: Version) -> bool:
        try:
            return sum(map(len, codecs.iterdecode(self._blobs.chunks(version.digest), "utf-8"))) >= 0
        except UnicodeDecodeError:
            return False


def undo(start_of_id: str) -> Plan:
    applied = applying.last_applied(start_of_id)
    with _recorded("undo", applied.plan):
        applying.undo(applied)
    _settle(Store.named(applied.plan.id), {step.path: step.old for step in applied.plan.steps}, is_all=False)
    return applied.plan


@contextlib.contextmanager
def _recorded(verb: str, plan: Plan) -> Iterator[None]:
    """In the trail of the sandbox that made the changes. What cannot be recorded is not done."""
    trail, action_id = Trail(plan.sandbox_id, {}), new_id()
    trail.id = plan.trail_id
    body = {
        "code": f"{verb} {len(plan.steps)} changes in {plan.project}",
        "changes": plan.id,
        "paths": [step.path for step in plan.steps[:1000]],
        "branches": {each.name: each.new for each in plan.branches},
        "decision": {"allow": True},
    }
    runtime.run_blocking(trail.record("control", action_id, body, user_name()))
    try:
        yield
    except BaseException as error:
        runtime.run_blocking(trail.record_outcome(action_id, error))
        raise
    runtime.run_blocking(trail.record_outcome(action_id, {}))


def _settled(store: Store) -> _Settled:
    return store.read("settled.json", _Settled) if store.has("settled.json") else {}


def _settle(store: Store, left: _Settled, is_all: bool) -> None:
    """So that what we wrote is not later taken for the host's own change."""
    with contextlib.suppress(FileNotFoundError):  # the sandbox has closed, and kept nothing
        store.write("settled.json", {path: each and vars(each) for path, each in (_settled(store) | left).items()})
        store.flag("applied", is_all and not store.is_running())


def _permissions(old: Version | None, new: Version) -> int | None:
    """The guest has a say in whether a file may be run, and in no other bit."""
    if old is None or old.permissions is None:
        return None
    if old.mode == new.mode:
        return old.permissions
    return old.permissions | (old.permissions & 0o444) >> 2 if new.mode == trees.PROGRAM else old.permissions & 0o666


def _cut(lines: list[str], most: int = _MOST_IN_SUMMARY) -> list[str]:
    return lines if len(lines) <= most else [*lines[:most], f"and {len(lines) - most:,} more"]
