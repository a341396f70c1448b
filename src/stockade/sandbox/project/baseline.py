"""A folder as a sandbox finds it: its names, its ignore rules, its repository, and what is hidden from the guest."""

import bisect
import contextlib
import functools
import logging
import os
import posixpath
import re
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

from stockade.errors import PolicyError
from stockade.globs import Globs
from stockade.sandbox.project import git
from stockade.sandbox.project.git import GitError, Repository

DEFAULT_HIDE = """
    .env .env.* id_rsa id_dsa id_ecdsa id_ecdsa_sk id_ed25519 id_ed25519_sk *.pem *.key *.p12 *.pfx *.ppk *.jks
    .npmrc .netrc _netrc .pypirc .pgpass .git-credentials .dockercfg .vault-token .s3cfg .ssh .aws .gnupg .kube
    **/.docker/config.json **/.cargo/credentials* **/.streamlit/secrets.toml .dev.vars *.tfstate *.tfstate.backup
    !**/node_modules/** !**/site-packages/**
"""
# Hidden at the top even while they do not exist, since they often appear later.
_EXPECTED = [".npmrc", ".netrc", ".pypirc"] + [
    f".env{stage}{local}"
    for stage in ("", ".development", ".production", ".staging", ".test")
    for local in ("", ".local")
]
# Vite renames this cache, which an overlay refuses for a folder that the host made.
_CACHE = "/node_modules/.vite"
# Below the project's own rules. A first `npm install` comes before any rule for it.
NEVER_SOURCE = ("node_modules", ".venv", "__pycache__", ".pytest_cache", ".mypy_cache", ".ruff_cache")
_MOST_ENTRIES = 5_000_000
_MOST_REPOSITORIES = 1000
_MOST_RULES, _MOST_RULE_TEXT = 20_000, 4 << 20  # in all ignore files together, since a path may be tried on each
_PASSWORD_IN_URL = re.compile(r"(?<=://)(?!git@)[^/@\s]++(?:@[^/@\s]++)*@")
_CREDENTIAL_FILE = re.compile(r"""--file[= ]+(?:"([^"]+)"|'([^']+)'|(\S+))""")

_logger = logging.getLogger("stockade")


@dataclass
class Baseline:
    """Paths start at `root`, and the path of `root` itself is empty."""

    root: str
    time: int = 0  # in ns; a file with a later ctime has changed since
    folders: dict[str, tuple[int, str]] = field(default_factory=dict)  # each one's inode, and its names joined by /
    hidden: list[str] = field(default_factory=list)
    absent: list[str] = field(default_factory=list)  # hidden too, should they appear
    replaced: dict[str, str] = field(default_factory=dict)  # git's config files, as the guest gets them
    ignore_rules: dict[str, str] = field(default_factory=dict)  # by folder
    git_dirs: list[str] = field(default_factory=list)
    repository: Repository | None = None
    tips: list[str] = field(default_factory=list)  # the commits that it had
    run_by_git: list[str] = field(default_factory=list)  # where its settings name hooks or further settings
    environment: str | None = None  # its virtual environment

    def __post_init__(self) -> None:
        self.names = functools.cache(self._names)
        self.is_ignored = functools.cache(self._is_ignored)
        self._rules = functools.cache(lambda folder: Globs(self.ignore_rules[folder].replace("\r", "").split("\n")))
        self.index = functools.cache(self._read_index)

    def has(self, path: str) -> bool:
        folder, _, name = path.rpartition("/")
        return name in self.names(folder)

    def files_at(self, path: str) -> Iterator[str]:
        """The path itself, or all that lay below it, less folders."""
        pending = [path] if self.has(path) else []
        while pending:
            if (path := pending.pop()) in self.folders:
                pending += [f"{path}/{name}" for name in self.names(path)]
            else:
                yield path

    def is_tracked(self, path: str) -> bool:
        """By the nearest repository. A folder is if anything in it is."""
        top = next((folder for folder in parents(path) if ".git" in self.names(folder)), None)
        if top is None:
            return False
        index, path = self.index(top), path[len(top) :].lstrip("/")
        at, below = bisect.bisect_left(index, path), bisect.bisect_left(index, f"{path}/")
        return index[at : at + 1] == [path] or (below < len(index) and index[below].startswith(f"{path}/"))

    def _names(self, folder: str) -> frozenset[str]:
        return frozenset(filter(None, self.folders.get(folder, (0, ""))[1].split("/")))

    def _is_ignored(self, path: str, is_folder: bool) -> bool:
        folder, _, name = path.rpartition("/")
        if (folder and self.is_ignored(folder, True)) or path == self.environment:
            return True
        for top in filter(self.ignore_rules.__contains__, parents(path)):
            if (verdict := self._rules(top).verdict(path[len(top) :].lstrip("/"), is_folder)) is not None:
                return verdict
        return is_folder and name in NEVER_SOURCE

    def _read_index(self, top: str) -> list[str]:
        with contextlib.suppress(GitError, OSError):
            root = os.path.join(self.root, top).rstrip("/")
            return git.tracked(git.find(root).git_dir, root)
        return []


def parents(path: str) -> Iterator[str]:
    """The nearest first, and the root's empty path last."""
    while path:
        yield (path := path.rpartition("/")[0])


def survey(root: str, hide: Sequence[str]) -> Baseline:
    """It lists folders and looks at no single file, which is why a later change on the host is told by its ctime."""
    start = Baseline(root, time.time_ns())
    with ThreadPoolExecutor(2) as pool:
        reading = pool.submit(_read_repository, start) if os.path.lexists(f"{root}/.git") else None
        if reading:
            pool.submit(start.index, "")  # most projects have a file that is hidden unless it is tracked
        _list_folders(start)
        known = reading.result() if reading else {}
    _read_ignore_rules(start, dict(known.get("", ())).get("core.excludesfile"))
    environments = (
        f"{name}/{sign}"
        for name in (".venv", "venv", *sorted(start.names("")))
        for sign in ("pyvenv.cfg", "conda-meta")
    )
    start.environment = next((each.partition("/")[0] for each in environments if start.has(each)), None)
    # A shell completes a path in full, which as a glob would match nothing.
    hide = [each for line in hide for each in dict.fromkeys([line, _from_root(root, line)])]
    _hide(start, Globs(hide), hide)
    _clean_git_settings(start, known)
    return start


def _from_root(root: str, line: str) -> str:
    sign, path = ("!", line[1:]) if line.startswith("!") else ("", line)
    tops = (top for top in reversed([*parents(path)]) if top.startswith("/") and os.path.realpath(top) == root)
    return sign + path.removeprefix(next(tops, ""))


def survey_git_dir(repository: Repository) -> Baseline:
    """For one that lies outside its work tree. Other worktrees' parts of it are hidden."""
    start = Baseline(repository.common_dir)
    _list_folders(start)
    others = (f"worktrees/{name}" for name in start.names("worktrees"))
    start.hidden += [each for each in others if f"{start.root}/{each}" != repository.git_dir]
    _hide(start, Globs(()), ())
    _clean_git_settings(start, {"": list(git.own_settings().items())})
    return start


def _read_repository(start: Baseline) -> dict[str, git.Settings]:
    """Gives the settings that it read, by their file. The caller's own have no path."""
    try:
        repository = git.find(start.root)
        start.tips = git.tips(repository)
        config = f"{repository.common_dir}/config"
        known = {"": list(git.own_settings().items()), config: git.settings(config)}
    except (GitError, OSError) as error:
        _logger.warning("The repository of %s is not used, so no commit can be applied: %s", start.root, error)
        return {}
    start.repository = repository
    if git.read_small(f"{repository.common_dir}/objects/info/alternates").strip():
        _logger.warning(
            "The repository of %s borrows objects from another folder, which the sandbox does not get. "
            "Run `git repack -a` in it, or add a read-only mount of that folder.",
            start.root,
        )
    named = [os.path.join(start.root, value) for key, value in known[config] if key == "core.hookspath"]
    named += _included(config, known[config])
    with contextlib.suppress(OSError):
        named += [each.path for each in os.scandir(f"{repository.common_dir}/hooks")]
    start.run_by_git = [path for each in named if (path := inside(start.root, each))]
    return known


def _included(config: str, settings: git.Settings) -> list[str]:
    paths = (value for key, value in settings if key.startswith("include") and key.endswith(".path"))
    return [os.path.join(os.path.dirname(config), path) for path in paths]


def inside(root: str, path: str) -> str | None:
    """Where `path` really leads, if that is below `root`."""
    real = os.path.realpath(path)
    return real[len(root) + 1 :] if real.startswith(f"{root}/") else None


def _list_folders(start: Baseline) -> None:
    pending, count, folders = [""], 0, start.folders
    while pending:
        folder = pending.pop()
        try:
            inode = os.lstat(f"{start.root}/{folder}").st_ino
            entries = list(os.scandir(f"{start.root}/{folder}"))
        except OSError as error:
            if not folder:
                raise PolicyError(f"Cannot read {start.root}: {error.strerror}.") from error
            start.hidden.append(folder)  # the guest could unlock it, and we cannot see what it holds
            continue
        names = [entry.name for entry in entries]
        folders[folder] = inode, "/".join(names)
        if (count := count + len(names)) > _MOST_ENTRIES:
            raise PolicyError(f"{start.root} has over {_MOST_ENTRIES:,} entries. Name a smaller folder.")
        if "HEAD" in names and ("objects" in names or "commondir" in names):
            start.git_dirs.append(folder)
            entries = [entry for entry in entries if entry.name not in ("objects", "refs", "logs", "lfs")]
        prefix = folder and f"{folder}/"
        pending += [prefix + each.name for each in entries if each.is_dir(follow_symlinks=False)]
    if len(start.git_dirs) > _MOST_REPOSITORIES:
        raise PolicyError(f"{start.root} holds over {_MOST_REPOSITORIES:,} repositories. Name a smaller folder.")


def _paths_holding(start: Baseline, literals: set[str]) -> Iterator[str]:
    """Those whose name has one of these in it. Most are nowhere, which one search through all names shows."""
    everything = "/".join([names for _, names in start.folders.values()])
    for literal in (each for each in literals if each in everything):
        for folder in [folder for folder, (_, names) in start.folders.items() if literal in names]:
            yield from (posixpath.join(folder, name) for name in start.names(folder) if literal in name)


def _read_ignore_rules(start: Baseline, own_file: str | None) -> None:
    files = []  # each one's folder and path; in a folder, the later one wins
    if start.repository:
        own_file = own_file or f"{os.environ.get('XDG_CONFIG_HOME') or '~/.config'}/git/ignore"
        files = [
            ("", os.path.realpath(os.path.expanduser(own_file))),
            ("", f"{start.repository.common_dir}/info/exclude"),
        ]
    found = sorted(_paths_holding(start, {".gitignore"}), key=lambda path: (path.count("/"), path))
    files += [
        (posixpath.dirname(each), f"{start.root}/{each}") for each in found if posixpath.basename(each) == ".gitignore"
    ]
    count = size = 0
    for folder, file in files:
        text = git.read_small(file).removeprefix("\ufeff")
        rules = [line for line in text.split("\n") if line.strip() and not line.startswith("#")]
        if (count := count + len(rules)) > _MOST_RULES or (size := size + len(text)) > _MOST_RULE_TEXT:
            _logger.warning("There are too many ignore rules, so those from %a on do not count in the review.", file)
            return
        if rules:
            start.ignore_rules[folder] = "\n".join([start.ignore_rules.get(folder, ""), *rules])


@functools.cache
def _default_globs() -> Globs:
    return Globs(DEFAULT_HIDE.split())


def _hide(start: Baseline, named: Globs, lines: Sequence[str]) -> None:
    default, hidden = _default_globs(), set(start.hidden)
    for path in sorted(set(_paths_holding(start, named.literals | default.literals))):
        is_folder = path in start.folders
        if not hidden.isdisjoint(parents(path)):
            continue
        if verdict := named.verdict(path, is_folder):
            hidden.add(path)
            if start.is_tracked(path):
                _logger.warning(
                    "%a is hidden, but git tracks it, so its history still has it. In the sandbox it looks deleted.",
                    path,
                )
        elif verdict is None and default.verdict(path, is_folder) and _may_be_secret(start, path):
            found = start.files_at(path) if start.is_tracked(path) else [path]
            hidden.update(each for each in found if not start.is_tracked(each))
    for path in list(hidden):  # a link is no more secret than its target
        if os.path.islink(link := f"{start.root}/{path}") and (target := inside(start.root, link)):
            is_shown = named.verdict(target, target in start.folders) is False or start.is_tracked(target)
            hidden.update([target] * (start.has(target) and not is_shown))
    hidden.update(path for path in start.folders if f"/{path}".endswith(_CACHE))
    start.hidden = sorted(path for path in hidden if hidden.isdisjoint(parents(path)))
    for path in dict.fromkeys([*_EXPECTED, *(line.strip("/") for line in lines if not set(line) & set("*?[\\!"))]):
        verdict = named.verdict(path, False)
        is_free = path.rpartition("/")[0] in start.folders and not start.has(path) and hidden.isdisjoint(parents(path))
        if is_free and verdict is not False and (verdict or path in _EXPECTED) and posixpath.basename(path).strip("."):
            start.absent.append(path)


def _may_be_secret(start: Baseline, path: str) -> bool:
    if path.endswith(".pem") and path not in start.folders:  # mostly certificates, which tests need
        text = git.read_small(f"{start.root}/{path}")
        return "PRIVATE KEY" in text or "-----BEGIN" not in text
    return not start.has(f"{path}/pyvenv.cfg")


def _clean_git_settings(start: Baseline, known: dict[str, git.Settings]) -> None:
    hidden = set(start.hidden)
    for path in (posixpath.join(folder, name) for folder in start.git_dirs for name in ("config", "config.worktree")):
        is_fixture = ".git" not in path.split("/") and start.is_tracked(path)
        if not start.has(path) or is_fixture or not hidden.isdisjoint([path, *parents(path)]):
            continue
        file, settings = f"{start.root}/{path}", []
        with contextlib.suppress(GitError):
            settings = known.get(file) or git.settings(file)
        start.replaced[path] = git.without_credentials([*known.get("", ()), *settings])
        named = (*_included(file, settings), *_credential_files(os.path.dirname(file), settings))
        for included in filter(None, (inside(start.root, each) for each in named)):
            if os.path.isfile(f"{start.root}/{included}") and start.has(included) and not start.is_tracked(included):
                hidden.update([included] * hidden.isdisjoint(parents(included)))
    for logs in (posixpath.join(folder, "logs") for folder in start.git_dirs):
        if start.has(logs) and (".git" in logs.split("/") or not start.is_tracked(logs)):
            cleaned = _cleaned_logs(start.root, logs)
            start.replaced |= {path: text for path, text in cleaned if hidden.isdisjoint([path, *parents(path)])}
    start.hidden = sorted(hidden - start.replaced.keys())


def _credential_files(git_dir: str, settings: git.Settings) -> Iterator[str]:
    """Where git's `store` helper is told to keep passwords. It runs at the top of the work tree."""
    for key, value in settings:
        if key.startswith("credential.") and (found := _CREDENTIAL_FILE.search(value)) and "\0" not in value:
            yield os.path.join(os.path.dirname(git_dir), os.path.expanduser(found[1] or found[2] or found[3]))


def _cleaned_logs(root: str, logs: str) -> Iterator[tuple[str, str]]:
    """Git notes each `pull` and `fetch` as it was typed, with any password in its URL."""
    pending = [] if os.path.islink(f"{root}/{logs}") else [logs]
    while pending:
        with contextlib.suppress(OSError), os.scandir(f"{root}/{(folder := pending.pop())}") as entries:
            for entry in entries:
                if entry.is_dir(follow_symlinks=False):
                    pending.append(f"{folder}/{entry.name}")
                elif _PASSWORD_IN_URL.search(text := git.read_small(entry.path)):
                    yield f"{folder}/{entry.name}", _PASSWORD_IN_URL.sub("", text)
