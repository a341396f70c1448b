"""The host's git, used on a repository whose files and settings may be hostile."""

import contextlib
import functools
import os
import re
import shutil
import stat
import subprocess
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from typing import IO, NamedTuple

from stockade.errors import StockadeError
from stockade.protocol.channel import printable
from stockade.sandbox.project import trees

_TIMEOUT = 300
_MOST_TIPS = 5000
_MOST_BRANCHES = 20
_MOST_LISTED_COMMITS = 1000
_LARGEST_SMALL_FILE = 4 << 20
# Only plumbing is run. These close the ways in which a repository's settings could make even that start a program.
_INERT = ("--no-pager", "--no-replace-objects", "-c", "core.fsmonitor=", "-c", "core.hooksPath=/dev/null")
_ENVIRONMENT = {
    "GIT_ALLOW_PROTOCOL": "none",
    "GIT_NO_LAZY_FETCH": "1",
    "GIT_CONFIG_NOSYSTEM": "1",
    "GIT_OPTIONAL_LOCKS": "0",
    "GIT_ALLOC_LIMIT": "2g",
    "LC_ALL": "C",
}
# Git follows a link in any of these places, to read or to write.
_NEVER_LINKS = ("index", "objects/pack", "packed-refs", "refs/heads/stockade", "logs/refs/heads/stockade", "reftable")
# These may be links, but git would wait on a pipe until our timeout.
_NEVER_PIPES = ("config", "config.worktree", "shallow", "info/grafts", "objects/info/alternates")
_SHOWN_SETTINGS = re.compile(
    r"core\.(repositoryformatversion|filemode|bare|logallrefupdates|symlinks|autocrlf|eol|worktree|hookspath"
    r"|sparsecheckout(cone)?)|extensions\.\w+|index\.sparse|user\.(name|email)|pull\.(rebase|ff)"
    r"|remote\.[^:@]+\.(url|fetch|promisor|partialclonefilter)|branch\..+\.(remote|merge)|submodule\..+\.(url|active)"
)
# Files have another owner and inode in there, so git would read them all again. A repack would copy all history.
_GUEST_SETTINGS = (
    "[core]\n\tcheckStat = minimal\n\ttrustctime = false\n[gc]\n\tauto = 0\n[maintenance]\n\tauto = false\n"
)
# A few bytes of a pack can stand for gigabytes, and a few trees for billions of paths. Memory is in KiB, and a file's
# size in blocks of 512 bytes. A limit that cannot be set is lower already, or unknown to the system.
_UNPACKING = '{ ulimit -c 0; ulimit -d 2097152; } 2>/dev/null; exec "$@"'
_LISTING = '{ ulimit -c 0; ulimit -d 524288; ulimit -t 30; ulimit -f 65536; } 2>/dev/null; exec "$@" > "$LISTED"'
_BUNDLED_HEAD = re.compile(rb"([0-9a-f]{40}|[0-9a-f]{64}) (?:HEAD|refs/heads/(.+))\n")

Settings = list[tuple[str, str]]


class GitError(StockadeError):
    """The host's git is missing, or refused."""


class Repository(NamedTuple):
    git_dir: str
    common_dir: str  # another only for a linked worktree


class Commit(NamedTuple):
    id: str
    subject: str


class Branch(NamedTuple):
    name: str
    old: str | None
    new: str | None


@functools.cache
def program() -> str | None:
    return shutil.which("git")


def run(
    *words: str,
    stdin: bytes | IO[bytes] = b"",
    env: Mapping[str, str] = {},
    cwd: str = "/",
    ok: int = 0,
    through: str = "",
) -> bytes:
    """It gets no HOME, and so none of the caller's own settings.

    `ok` is a further exit status that is no failure. `through` is a shell script that runs git as "$@".
    """
    if not (found := program()):
        raise GitError("This needs git on the host. Install it.")
    given, file = (stdin, None) if isinstance(stdin, bytes) else (None, stdin)
    try:
        done = subprocess.run(
            [*(("/bin/sh", "-c", through, "sh") if through else ()), found, *_INERT, *words],
            input=given,
            stdin=file,
            env={**_ENVIRONMENT, **env},
            cwd=cwd,
            capture_output=True,
            timeout=_TIMEOUT,
            start_new_session=True,
        )
    except subprocess.TimeoutExpired:
        raise GitError(f"git did not finish in {_TIMEOUT} s.") from None
    if done.returncode not in (0, ok):
        said = printable(done.stderr[:500].decode(errors="replace").strip())
        raise GitError(f"git said: {said}" if said else "git was stopped, as happens when it outgrows its limits")
    return done.stdout


def read_small(path: str) -> str:
    """A regular file that no link leads to. Anything else counts as empty."""
    with contextlib.suppress(OSError), trees.opened(path, None) as file:
        if stat.S_ISREG(os.fstat(file).st_mode) and os.path.realpath(path) == path:
            return os.fsdecode(b"".join(trees.chunks_of(file, _LARGEST_SMALL_FILE)))
    return ""


def find(root: str) -> Repository:
    """The repository of the work tree `root`. One outside it counts only if it points back at `root`."""
    git_dir = dot_git = f"{root}/.git"
    if not os.path.isdir(dot_git) or os.path.islink(dot_git):
        git_dir = _pointer(dot_git, root, "gitdir: ")
    common_dir = _pointer(f"{git_dir}/commondir", git_dir) if os.path.lexists(f"{git_dir}/commondir") else git_dir
    if not git_dir or not os.path.isfile(f"{git_dir}/HEAD") or not os.path.isdir(f"{common_dir}/objects"):
        raise GitError(f"{dot_git} is a link, or does not name a repository")
    if common_dir != git_dir and os.path.dirname(git_dir) != f"{common_dir}/worktrees":
        raise GitError(f"{git_dir}/commondir names a folder that is not its repository")
    if not common_dir.startswith(f"{root}/"):
        if common_dir != git_dir:
            points_back = _pointer(f"{git_dir}/gitdir", git_dir) == dot_git
        else:  # a submodule
            tree = dict(settings(f"{git_dir}/config")).get("core.worktree")
            points_back = tree is not None and os.path.realpath(os.path.join(git_dir, tree)) == root
        if not points_back or os.stat(git_dir).st_uid != os.stat(root).st_uid:
            raise GitError(f"{git_dir} does not point back at it; for a worktree, run `git worktree repair`")
    repository = Repository(git_dir, common_dir)
    _refuse_links(repository, _NEVER_LINKS)
    for path in (f"{folder}/{name}" for folder in set(repository) for name in _NEVER_PIPES):
        if os.path.exists(path) and not os.path.isfile(path):
            raise GitError(f"{path} is not a regular file")
    return repository


def _pointer(path: str, relative_to: str, prefix: str = "") -> str:
    text = read_small(path).rstrip("\r\n")
    is_valid = text.startswith(prefix) and text != prefix and "\0" not in text
    return os.path.realpath(os.path.join(relative_to, text.removeprefix(prefix))) if is_valid else ""


def _refuse_links(repository: Repository, names: Sequence[str]) -> None:
    for path in (f"{folder}/{name}" for folder in set(repository) for name in names):
        if os.path.realpath(path) != path or (os.path.exists(path) and stat.S_ISFIFO(os.stat(path).st_mode)):
            raise GitError(f"{path} is reached through a link, or is a pipe")


def settings(path: str) -> Settings:
    """Of that one file, without those that it includes."""
    text = os.fsencode(read_small(path))
    return _listed(run("config", "--file", "-", "--no-includes", "--null", "--list", stdin=text)) if text else []


def own_settings() -> dict[str, str]:
    """The caller's name and address, and where their own ignore rules are."""
    env = {name: os.environ[name] for name in ("HOME", "XDG_CONFIG_HOME", "GIT_CONFIG_GLOBAL") if name in os.environ}
    with contextlib.suppress(GitError):
        wanted = r"^(user\.name|user\.email|core\.excludesfile)$"
        return dict(_listed(run("config", "--null", "--get-regexp", wanted, env=env, ok=1)))
    return {}


def _listed(output: bytes) -> Settings:
    entries = (each.partition("\n") for each in os.fsdecode(output).split("\0") if each)
    return [(key, value if has_value else "true") for key, has_value, value in entries]


def without_credentials(given: Settings) -> str:
    """A config file with only the settings that are known to hold none."""

    def quoted(text: str) -> str:
        return '"' + re.sub(r'["\\]', r"\\\g<0>", text).replace("\n", "\\n") + '"'

    lines = []
    for key, value in given:
        if _SHOWN_SETTINGS.fullmatch(key):
            section, _, rest = key.partition(".")
            middle, _, name = rest.rpartition(".")
            value = _bare_url(value) if name in ("url", "remote") else value
            lines.append(f"[{section}{middle and ' ' + quoted(middle)}]\n\t{name} = {quoted(value)}\n")
    return "".join(lines) + _GUEST_SETTINGS


def _bare_url(url: str) -> str:
    scheme, separator, rest = url.rpartition("://")
    user, _, place = rest.rpartition("@")
    return (
        scheme.rpartition("::")[2].partition("://")[0]
        + separator
        + "git@" * (user == "git")
        + re.split("[?#]", place)[0]
    )


def tracked(git_dir: str, root: str) -> list[str]:
    """Sorted."""
    listed = run("--git-dir", git_dir, "--work-tree", root, "ls-files", "-z", cwd=root)
    return sorted(os.fsdecode(listed).split("\0")[:-1])


def tips(repository: Repository) -> list[str]:
    listed = run("--git-dir", repository.git_dir, "show-ref", "--head", "--hash", ok=1)
    return list(dict.fromkeys(listed.decode().split()))[:_MOST_TIPS]


def tip_of(repository: Repository, branch: str) -> str | None:
    words = "rev-parse", "--quiet", "--verify", f"refs/heads/{branch}"
    return run("--git-dir", repository.git_dir, *words, ok=1).decode().strip() or None


def check_bundle(repository: Repository, bundle: IO[bytes], branch: str) -> tuple[list[Branch], list[Commit], set[str]]:
    """The branches that a guest's bundle would make, their new commits, and the paths that those change.

    It is unpacked in a folder apart.
    """
    heads = _read_heads(bundle)
    branches: list[Branch] = []
    with _quarantine(repository) as env:

        def git(*words: str, stdin: bytes | IO[bytes] = b"", through: str = _UNPACKING) -> str:
            return run("--git-dir", repository.git_dir, *words, stdin=stdin, env=env, through=through).decode(
                errors="replace"
            )

        git("index-pack", "--stdin", "--fix-thin", "--strict", stdin=bundle)
        for tip, name in heads.items():
            git("rev-list", "--objects", "--quiet", f"{tip}^{{commit}}", "--not", "--all")  # nothing is missing
            if git("cat-file", "-t", tip) == "commit\n" and git("rev-list", "-n", "1", tip, "--not", "--all"):
                name = f"{branch}-{name}" if branches else branch
                name += f"-{len(branches)}" * any(each.name.lower() == name.lower() for each in branches)
                branches.append(Branch(name, tip_of(repository, name), tip))
        new = [str(each.new) for each in branches]
        listed = new and git(
            "rev-list", f"-n{_MOST_LISTED_COMMITS}", "--format=%x00%H %<(200,trunc)%s", *new, "--not", "--all"
        )
        commits = git("rev-list", *new, "--not", "--all").encode() if new else b""
        with tempfile.NamedTemporaryFile(prefix="stockade-") as names:
            env["LISTED"] = names.name
            words = "--stdin", "-r", "-c", "--root", "-z", "--name-only", "--no-commit-id", "--ignore-submodules=none"
            git("diff-tree", *words, stdin=commits, through=_LISTING)
            paths = set(os.fsdecode(names.read()).split("\0")) - {""}
    found = re.findall(r"\0([0-9a-f]+) (.*)", listed or "")
    return branches, [Commit(name, printable(subject.rstrip())) for name, subject in reversed(found)], paths


def _read_heads(bundle: IO[bytes]) -> dict[str, str]:
    """Each tip with a name that is safe in a branch's, HEAD first. It leaves the unbuffered file at its pack."""
    bundle.seek(0)
    if bundle.readline(100) not in (b"# v2 git bundle\n", b"# v3 git bundle\n"):
        raise GitError("it is not a git bundle")
    heads: dict[str, str] = {}
    while (line := bundle.readline(5000)) != b"\n":
        if not line or bundle.tell() > 1 << 20 or len(heads) > _MOST_BRANCHES:
            raise GitError(f"the bundle is cut short, or has over {_MOST_BRANCHES} branches")
        if (head := _BUNDLED_HEAD.fullmatch(line)) and head[2]:
            heads.setdefault(head[1].decode(), re.sub(rb"[^\w-]", b"-", head[2][:60]).decode())
        elif head:
            heads = {head[1].decode(): "HEAD"} | heads
    return heads


@contextlib.contextmanager
def _quarantine(repository: Repository) -> Iterator[dict[str, str]]:
    with tempfile.TemporaryDirectory(prefix="stockade-") as folder:
        os.makedirs(f"{folder}/objects/pack")
        os.symlink(f"{repository.common_dir}/objects", f"{folder}/known")  # the variable would split a path at a colon
        yield {"GIT_OBJECT_DIRECTORY": f"{folder}/objects", "GIT_ALTERNATE_OBJECT_DIRECTORIES": f"{folder}/known"}


def import_bundle(repository: Repository, bundle: IO[bytes]) -> None:
    """Adds objects, and moves no branch."""
    _refuse_links(repository, _NEVER_LINKS)
    _read_heads(bundle)
    pack = run("--git-dir", repository.git_dir, "index-pack", "--stdin", "--fix-thin", "--strict", stdin=bundle)
    _give_to_owner(
        repository, [f"objects/pack/pack-{pack.split()[1].decode()}.{end}" for end in ("pack", "idx", "rev")]
    )


def would_lose_commits(repository: Repository, branch: Branch) -> bool:
    words = "rev-list", "-n", "1", str(branch.old), "--not", str(branch.new)
    return bool(branch.old and run("--git-dir", repository.git_dir, *words))


def move_branches(repository: Repository, branches: Sequence[Branch]) -> None:
    """All or none, and only if each is still at `old`."""
    paths = [f"{logs}refs/heads/{each.name}" for each in branches for logs in ("", "logs/")]
    _refuse_links(repository, paths)
    none = "0" * max(len(each.old or each.new or "") for each in branches)
    orders = "".join(f"update refs/heads/{name} {new or none} {old or none}\n" for name, old, new in branches)
    who = {"GIT_COMMITTER_NAME": "Stockade", "GIT_COMMITTER_EMAIL": "user@stockade.invalid"}
    run("--git-dir", repository.git_dir, "update-ref", "--no-deref", "--stdin", stdin=orders.encode(), env=who)
    _give_to_owner(repository, [*paths, *map(os.path.dirname, paths), "packed-refs"])


def _give_to_owner(repository: Repository, names: Sequence[str]) -> None:
    """What root adds to another user's repository would otherwise be root's."""
    owner = os.stat(repository.common_dir)
    for name in names if os.geteuid() == 0 else ():
        with contextlib.suppress(FileNotFoundError):
            os.lchown(f"{repository.common_dir}/{name}", owner.st_uid, owner.st_gid)


def quoted_path(path: str) -> bytes:
    return b'"' + re.sub(rb'[^ -~]|["\\]', lambda odd: b"\\%03o" % odd[0][0], os.fsencode(path)) + b'"'
