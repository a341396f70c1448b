"""Saves figures and changed files under --output. The guest chooses the names, so each is checked first."""

import contextlib
import dataclasses
import errno
import itertools
import os
import posixpath
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

from stockade.cli.exits import UsageError, describe
from stockade.cli.flags import SandboxOptions
from stockade.cli.launch import WORKSPACE, is_mounted, mount_at
from stockade.cli.printing import Printer
from stockade.errors import ApprovalDenied, PolicyViolation, SandboxClosed, StockadeError
from stockade.policy import Policy
from stockade.policy.values import format_size
from stockade.results import Execution, FileInfo, Result
from stockade.sandbox.facades import Sandbox
from stockade.sandbox.transfers import inside, is_excluded

_MOST_NAMED = 10


class Saver:
    """Without --output, it only says that figures are going unsaved."""

    def __init__(self, box: Sandbox, options: SandboxOptions, printer: Printer) -> None:
        self._box = box
        self._printer = printer
        self._folder = options.output
        self._overwrite = options.overwrite
        self._exclude = options.exclude or ()
        self._root = Path() if options.output is None else _make_folder(options.output, box.policy)
        self._known = {} if options.output is None else {info.path: info for info in self._everything()}
        self._copies: dict[str, Path] = {}  # by guest path: a later version replaces our own earlier copy
        self._written: set[Path] = set()
        self._figure_numbers = itertools.count(1)
        self._room = 0
        self.script: str | None = None  # `run` put it there, so a search must not count it as a new file
        self.has_failed = False

    def save(self, execution: Execution) -> None:
        figures = [figure for figure in map(_image, execution.results) if figure]
        if self._folder is None:
            if figures:
                made = "A figure was" if len(figures) == 1 else f"{len(figures)} figures were"
                self._printer.notice(f"{made} made but not saved. Pass --output DIR to keep figures.")
            return
        changed = {each.path: each.is_dir for each in execution.changed_files if each.kind != "deleted"}
        # Files go first, so that a figure never takes a name that the code chose.
        policy = self._box.policy
        is_watched = PurePosixPath(policy.workdir).is_relative_to(WORKSPACE) or is_mounted(policy, ".")
        saved = self._save_files(changed, search=execution.changed_files_truncated or not is_watched)
        self._announce(saved + [path for figure in figures if (path := self._save_figure(*figure))])

    def save_unreported(self) -> None:
        """Finds the files that no execution listed, as an interrupted cell or a background job leaves them."""
        if self._folder is not None:
            self._announce(self._save_files({}, search=True))

    def _save_files(self, changed: dict[str, bool], search: bool) -> list[Path]:
        # Sparse files and links can add up to far more than the sandbox holds.
        self._room = max(self._box.policy.disk, self._box.policy.max_file_size)
        saved = []
        try:
            for name, is_folder in ((self._search() if search else {}) | changed).items():
                if not self._is_wanted(name):
                    continue
                try:
                    if is_folder:
                        self._place(name).mkdir(parents=True, exist_ok=True)
                    else:
                        saved.append(self._save_file(name))
                except OSError as error:
                    self._fail(name, f"{error.strerror}.")
                except (ApprovalDenied, PolicyViolation) as error:
                    self._fail(name, describe(error))
        except SandboxClosed as error:
            self._fail("the changed files", describe(error))
        return saved

    def _search(self) -> dict[str, bool]:
        try:
            listed = list(self._everything())
        except OSError as error:
            self._fail("all of the changed files", describe(error))
            return {}
        changed = {info.path: info.is_dir for info in listed if self._known.get(info.path) != info}
        self._known = {info.path: info for info in listed}
        return {name: is_folder for name, is_folder in changed.items() if name != self.script}

    def _is_wanted(self, name: str) -> bool:
        """A plain mount's files are on the host already, and a project's repository comes only through review."""
        parts, mount = name.removeprefix(f"{WORKSPACE}/").split("/"), mount_at(self._box.policy, name)
        if name == WORKSPACE or (
            mount and (not mount.copy_on_write or not parts[0] or ".git" in map(str.lower, parts))
        ):
            return False
        return not any(is_excluded("/".join(parts[: end + 1]), self._exclude) for end in range(len(parts)))

    def _everything(self) -> Iterator[FileInfo]:
        """Named as in `changed_files`: from the working folder, or else from the root."""
        policy, files = self._box.policy, self._box.files
        listed = list(self._workspace("." if policy.workdir == WORKSPACE else WORKSPACE))
        if not PurePosixPath(policy.workdir).is_relative_to(WORKSPACE):
            listed += self._workspace(".")
        for mount in (each for each in policy.all_mounts if each.copy_on_write):
            for change in (each for each in self._box.changes(mount.guest) if each.kind != "deleted"):
                with contextlib.suppress(FileNotFoundError):  # a link that leads nowhere
                    listed.append(files.stat(f"{mount.guest}/{change.path}"))
        for info in listed:
            if info.path != policy.workdir:
                yield dataclasses.replace(info, path=info.path.removeprefix(f"{policy.workdir}/"))

    def _workspace(self, folder: str) -> Iterator[FileInfo]:
        """Leaves out mounts, which may be huge."""
        policy = self._box.policy
        prefix = posixpath.normpath(posixpath.join(policy.workdir, folder)) + "/"
        if is_mounted(policy, folder):
            return
        holds_mount = any(mount.guest.startswith(prefix) for mount in policy.all_mounts)
        for info in self._box.files.list(folder, recursive=not holds_mount):
            yield info
            if holds_mount and info.is_dir:
                yield from self._workspace(info.path)

    def _save_file(self, name: str) -> Path:
        wanted = self._place(name)
        info = self._known[name] = self._box.files.stat(name)
        if info.kind != "file":
            raise OSError(errno.EINVAL, "It is neither a regular file nor a link to one")
        if info.size > self._room:
            raise OSError(errno.EFBIG, f"The files add up to more than --disk ({format_size(self._box.policy.disk)})")
        path = self._copies.get(name) or next(filter(self._is_free, _numbered(wanted)))
        self._room -= self._box.files.download(name, path, overwrite=True, max_size=max(self._room, 1)).size
        if path != wanted and name not in self._copies:
            cure = "" if self._overwrite else " Pass --overwrite to replace files."
            self._printer.notice(f"{self._shown(wanted)} exists, so the new one is {path.name}.{cure}")
        self._copies[name] = path
        self._written.add(path)
        return path

    def _save_figure(self, suffix: str, content: bytes) -> Path | None:
        path = next(filter(self._is_free, (self._root / f"figure-{n}{suffix}" for n in self._figure_numbers)))
        try:
            path.unlink(missing_ok=True)
            with open(path, "xb") as file:
                file.write(content)
        except OSError as error:
            self._fail(path.name, f"{error.strerror}.")
            return None
        self._written.add(path)
        return path

    def _place(self, name: str) -> Path:
        path = inside(self._root, name.removeprefix(f"{WORKSPACE}/"))
        if Path(os.path.realpath(path.parent)) != path.parent:
            raise OSError(errno.ELOOP, "A link on the host is in the way")
        return path

    def _is_free(self, path: Path) -> bool:
        if not os.path.lexists(path):
            return True
        return self._overwrite and path not in self._written and not os.path.isdir(path)

    def _fail(self, what: str, why: str) -> None:
        self.has_failed = True
        self._printer.notice(f"Could not save {what}: {why}")

    def _announce(self, saved: list[Path]) -> None:
        if saved:
            more = f" and {len(saved) - _MOST_NAMED:,} more" if len(saved) > _MOST_NAMED else ""
            self._printer.notice(f"Saved {', '.join(map(self._shown, saved[:_MOST_NAMED]))}{more}")

    def _shown(self, path: Path) -> str:
        return os.path.join(self._folder or "", path.relative_to(self._root))


def _make_folder(name: str, policy: Policy) -> Path:
    if not name:
        raise UsageError("--output needs a folder's name.")
    folder = Path(os.path.realpath(os.path.expanduser(name)))
    for mount in policy.all_mounts:
        if mount.copy_on_write and Path(mount.host).is_relative_to(folder):
            raise UsageError(f"--output {name} would let files into {mount.host} with no review. Name another folder.")
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UsageError(f"--output {name}: cannot make that folder: {error.strerror}.") from error
    if not os.access(folder, os.W_OK):
        raise StockadeError(f"--output {name}: you may not write there. Choose another folder.")
    return folder


def _numbered(path: Path) -> Iterator[Path]:
    yield path
    for number in itertools.count(2):
        yield path.with_name(f"{path.stem}-{number}{path.suffix}")


def _image(result: Result) -> tuple[str, bytes] | None:
    forms = {".png": result.png, ".jpg": result.jpeg, ".svg": result.data.get("image/svg+xml"), ".pdf": result.pdf}
    return next(((suffix, content) for suffix, content in forms.items() if content), None)
