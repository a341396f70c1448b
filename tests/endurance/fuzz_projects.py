"""Fuzz targets for a project's own files, and for what a guest says that it changed. Each works in a new folder."""

import contextlib
import io
import logging
import os
import re
import shutil
import stat
import subprocess
import tempfile
from pathlib import Path
from types import SimpleNamespace
from unittest import mock
from urllib.parse import urlsplit

import pytest
from fuzz_frames import run

from stockade import Conflict, FileError
from stockade.backends.base import Copy
from stockade.globs import Globs
from stockade.protocol import messages
from stockade.sandbox.project import baseline, git, mirror
from stockade.sandbox.project.changes import Changes
from stockade.sandbox.project.programs import Programs
from stockade.sandbox.project.store import Origin, Store

DEPTH = 6
MODES = {"f": 0o100644, "x": 0o100755, "l": 0o120777, "d": 0o040755, "p": 0o010644}
ODD = {0x0B: "\n", 0x0C: "\ud800"}  # no file name has the second, but JSON can carry it
SOURCE = {"a": "1\n2\n", "d/b": "3", "d/e/c": "", ".env": "secret", ".gitignore": "*.log\n"}


@contextlib.contextmanager
def scratch():
    """An empty folder that lies DEPTH deep in a temporary one, with the user's home and Stockade's beside it."""
    with tempfile.TemporaryDirectory() as name, pytest.MonkeyPatch.context() as patches:
        outer = Path(name).resolve()
        (top := outer.joinpath(*"_" * DEPTH)).mkdir(parents=True)
        (outer / "home").mkdir()
        for variable in ("HOME", "XDG_CONFIG_HOME", "STOCKADE_HOME"):
            patches.setenv(variable, str(outer / "home"))
        patches.setattr(logging.getLogger("stockade"), "disabled", True)
        yield top


def confined(data, top):
    """As text in which no path leaves the temporary folder: a leading slash means `top`, and `..` is rationed."""
    pieces = os.fsdecode(data).replace("~", "-").split("..")
    text = "..".join(pieces[:DEPTH] if len(pieces) > DEPTH else pieces)
    return re.sub(r"(?<![\w.:/])/|(?<=gitdir:)/", f"{top}/", text, flags=re.ASCII)


def plant(top, files):
    for name, text in files.items():
        (top / name).parent.mkdir(parents=True, exist_ok=True)
        (top / name).write_bytes(os.fsencode(text))


def plant_repository(top):
    plant(top, {"HEAD": "ref: refs/heads/main\n", "objects/info/alternates": "", "refs/heads/.keep": ""})


def tree(top):
    """Its files and links, as far as git would keep them."""
    found = {}
    for folder, folders, names in os.walk(top):
        for path in (Path(folder, name) for name in (*folders, *names)):
            if path.is_symlink():
                found[path.relative_to(top)] = os.readlink(path)
            elif path.is_file():
                found[path.relative_to(top)] = path.stat().st_mode & stat.S_IXUSR, path.read_bytes()
    return found


def pointers(data):
    with scratch() as top:
        names = ("p/.git", "other/worktrees/w/commondir", "other/worktrees/w/gitdir", "p/in/commondir", "other/config")
        given = dict(zip(names, confined(data, top).split("|"), strict=False))
        for name in ("other", "other/worktrees/w", "p/in", "private"):
            plant_repository(top / name)
        plant(top, {name: text for name, text in given.items() if text})
        try:
            found = git.find(f"{top}/p")
        except git.GitError:
            return
        assert found.common_dir in (f"{top}/p/in", f"{top}/other"), "it took a repository that never named it"
        if found.common_dir == f"{top}/other":
            back = given.get(names[4] if found.git_dir == found.common_dir else names[2], "")
            assert "p" in back


def pyvenv(data):
    with scratch() as top:
        link, _, settings = confined(data, top).partition("|")
        python = {"py/bin/python3.12": "", "py/lib/python3.12/os.py": "", "py/lib/python3.12/site-packages/a": ""}
        plant(top, {**python, "private/bin/python3.12": "", "private/key": "", "p/v/pyvenv.cfg": settings})
        (top / "p/v/bin").mkdir()
        with contextlib.suppress(ValueError, OSError):
            os.symlink(link, top / "p/v/bin/python")
        (programs := Programs()).add_environment(f"{top}/p", "v")
        assert all(Path(each).resolve().is_relative_to(top / "py") for each in programs.shown)
        assert programs.unshown == [f"{top}/py/lib/python3.12/site-packages"] * bool(programs.shown)


def git_config(data):
    with scratch() as top:
        config, _, alternates = confined(data, top).partition("|")
        plant_repository(top / "p/.git")
        plant(top / "p", {".git/config": config, ".git/objects/info/alternates": alternates, "kept": "", "h/a": ""})
        start = baseline.survey(f"{top}/p", ())
        assert all(".." not in each.split("/") for each in (*start.hidden, *start.run_by_git))
        plant(top, {"cleaned": start.replaced[".git/config"]})
        for key, value in git.settings(f"{top}/cleaned"):
            assert git._SHOWN_SETTINGS.fullmatch(key) or re.fullmatch(r"\w+\.(auto|checkstat|trustctime)", key), key
            if key.endswith(".url"):
                with contextlib.suppress(ValueError):
                    assert not (urlsplit(value).password or urlsplit(value).query), value


def globs(data):
    path, *lines = os.fsdecode(data).split("\n")
    given, unfiltered = Globs(lines), Globs(lines)
    unfiltered._globs = [each._replace(literal="") for each in given._globs]
    for is_folder in (False, True):
        assert given.verdict(path, is_folder) == unfiltered.verdict(path, is_folder)
    if given.verdict(path, True):  # or the search for what to hide would pass it by
        assert any(each in path.rpartition("/")[2] for each in given.literals)
    if all(path.split("/")) and len(path) < 400:
        escaped = "/" + re.sub(r"[*?\[\\ ]", r"\\\g<0>", path)
        assert Globs([*lines, escaped]).verdict(path, False) is True
        assert Globs([*lines, f"!{escaped}"]).verdict(path, False) is False


def bundle(data):
    with contextlib.suppress(git.GitError):
        heads = git._read_heads(file := io.BytesIO(data))
        assert data[: file.tell()].endswith(b"\n\n") and len(heads) <= git._MOST_BRANCHES + 1
        assert all(re.fullmatch(r"[0-9a-f]{40,64} [\w-]{1,60}", " ".join(each), re.ASCII) for each in heads.items())


class Guest:
    """Lists what it is told to. Each line is a kind, a name, `=` and the content."""

    def __init__(self, text, changed):
        lines = (line.translate(ODD).partition("=") for line in text.split("\n") if line[:1] in MODES)
        self.files = {name[1:]: (MODES[name[0]], content) for name, _, content in lines}
        self.changed = changed

    async def entries(self, request):
        return [
            messages.Entry(name, mode, len(text.encode(errors="replace")), 0, text, changed=self.changed)
            for name, (mode, text) in self.files.items()
        ]

    async def read_many(self, top, names):
        yield [(name, self.files[name][1].encode(errors="replace").replace(b"?", b"\xff")) for name in names]


def changes_of(data, top):
    """None if they are refused."""
    plant(project := top / "p", SOURCE)
    start, store = baseline.survey(str(project), ()), Store.create("fuzzed-changes")
    start.time += 10**10  # so that nothing counts as the host's own edit
    store.begin(Origin(store.id, start.root, "s", "t", "", 1000, [Copy(start.root, "/p", "", (), (), True)]), start)
    store.unlock()
    copy = mirror.Mirror(store, "/p", [])

    async def at_once(work):
        return work()

    with mock.patch.multiple(mirror, runtime=SimpleNamespace(in_thread=at_once), _CLOCK_TICK=0):
        run(copy.begin(Guest("\n".join(f"f{name}=" for name in SOURCE if name != ".env"), 1)))
        with contextlib.suppress(FileError):
            run(copy.catch_up(Guest(confined(data, top), 2)))
            return Changes(store)
    return None


def listing(data):
    with scratch() as top:
        changes = changes_of(data, top)
        assert str(changes).replace("\n", "").isprintable()
        for change in changes or ():
            names = change.path.split("/")
            assert {"", ".", "..", ".git"}.isdisjoint(name.lower() for name in names) and names[0] != ".env"
            if (new := changes._steps[change.path].new) and new.mode == stat.S_IFLNK and not change.mark:
                target = os.fsdecode(b"".join(changes._blobs.chunks(new.digest)))
                assert Path(os.path.normpath((top / "p" / change.path).parent / target)).is_relative_to(top / "p")


def patch(data):
    with scratch() as top:
        if not (changes := changes_of(data, top)):
            return
        before, text = tree(top / "p"), os.fsencode(changes.patch)
        shutil.copytree(top / "p", top / "q")
        with mock.patch("stockade.sandbox.project.changes._recorded"):
            try:
                changes.apply(marked=True)
            except (Conflict, FileError):
                assert tree(top / "p") == before
                return
            env = {"GIT_CONFIG_NOSYSTEM": "1", "GIT_CEILING_DIRECTORIES": str(top)}
            done = subprocess.run([git.program(), "apply"], input=text, cwd=top / "q", env=env, capture_output=True)
            assert tree(top / "p") == tree(top / "q"), done.stderr
            changes.undo()
        assert tree(top / "p") == before


CHANGES = [
    b'fa=1\v3\vxd/b=3\nxd/b=3\nfnew "\xff*\v=\xfe\0\nld/e=../a\nfx.log=1\nf.env=2\nf.gitignore=*.log\v',
    b'fa/b=\r\v\nfd=4\nlout=/etc\nf.GIT/config=\npfifo=\ndempty=\nfpackage.json={"scripts":{"install":"x"}}',
    b"la=\f",
]
CONFIG = (
    b'[remote "o"]\nurl = https://u:pw@a.test/r?t=1\n[core]\nhooksPath = h\n[include]\npath = ../kept\n'
    b'[credential]\nhelper = store --file kept\n[user]\nname = "a\\n\\"b"\n[branch "a.b"]\nremote = git@a.test:r\n|/o'
)
TARGETS = {
    "pointers": (
        pointers,
        [
            b"gitdir: /other/worktrees/w\n|../..\n|/p/.git\n",
            b"gitdir: ../other||||[core]\nworktree = ../p",
            b"gitdir: in",
        ],
    ),
    "pyvenv": (pyvenv, [b"/py/bin/python3.12|home = /private/bin", b"|home = ../../py/bin\nversion = 3.12.1\n"]),
    "git_config": (git_config, [CONFIG]),
    "globs": (globs, [b"a/b c/[d].py\n*.py\n!/a/**/[[:alpha:]]?\n**/b\\ c/\n[^a-c\\]]*\n\\[d].p[x-z] \n#a"]),
    "bundle": (
        bundle,
        [b"# v2 git bundle\n-%s a\n%s refs/heads/a/b\n%s HEAD\n\nPACK" % (b"0" * 40, b"1" * 40, b"2" * 64)],
    ),
    "listing": (listing, CHANGES),
    "patch": (patch, CHANGES),
}
