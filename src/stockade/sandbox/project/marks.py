"""Picks out the changes that would act on the host with nobody asking: a guardrail for the review, not a wall."""

import contextlib
import json
import os
import posixpath
import re
import unicodedata
from collections.abc import Mapping

from stockade.globs import Globs
from stockade.sandbox.project.baseline import Baseline, inside, parents
from stockade.sandbox.project.trees import LINK, Blobs, Version

_RUN_BY = {
    "a shell loads it on entering the folder": ".envrc .env .autoenv* .mise* mise.toml mise.*.toml .direnv",
    "an editor or a debugger runs what it names": """
        .vscode *.code-workspace .idea .run .zed .fleet .devcontainer .devcontainer.json .exrc .nvim.lua .nvimrc .vimrc
        .lvimrc .lazy.lua .helix .dir-locals.el .gdbinit .lldbinit .pdbrc .rprofile *.sublime-project""",
    "a hook manager runs it": """
        .husky .huskyrc* husky.config.* .githooks .git-hooks .pre-commit-config.y*ml prek.toml hk.pkl lefthook*.*
        .lefthook* .overcommit.yml .lintstagedrc* lint-staged.config.* .simple-git-hooks* simple-git-hooks.*""",
    "it changes what git or another such tool runs": ".gitattributes .gitmodules .lfsconfig .hg .jj .sl .svn",
    "a coding agent runs what it names": """
        .claude .codex .cursor .gemini .windsurf .mcp.json .aider.conf.yml opencode.json""",
    "CI runs it on a push": "**/.github/workflows **/.github/actions .gitlab-ci.yml .circleci",
    "a package manager or an interpreter loads it": """
        .npmrc .yarnrc .yarnrc.yml .pnpmfile.cjs **/.cargo/config* sitecustomize.py usercustomize.py pyvenv.cfg""",
}
_GLOBS = {reason: Globs(globs.split()) for reason, globs in _RUN_BY.items()}
_HOOK_KEYS = ("husky", "lint-staged", "simple-git-hooks", "pre-commit", "gitHooks")
_INSTALL_SCRIPTS = ("preinstall", "install", "postinstall", "preprepare", "prepare", "postprepare", "prepublish")
_LARGEST_MANIFEST = 4 << 20


def _folded(name: str) -> str:
    """As some file system reads it: macOS skips invisible characters, and Windows a stream's name and the last dots."""
    if not name.isascii():
        name = "".join(each for each in unicodedata.normalize("NFKC", name) if unicodedata.category(each) != "Cf")
    return name.casefold().partition(":")[0].rstrip(". ")


def is_git_name(name: str) -> bool:
    return any(re.fullmatch(r"\.git|git~\d", _folded(part)) for part in name.split("\\"))


class Marks:
    def __init__(self, start: Baseline, written: Mapping[str, Version | None], blobs: Blobs) -> None:
        self._start = start
        self._new_links = {path for path, version in written.items() if version and version.mode == LINK}
        self._blobs = blobs
        self._hidden = frozenset([*start.hidden, *start.absent])
        self._above_hidden = {"", *(folder for path in start.hidden for folder in parents(path))}
        # What a marked link at the top leads to is run in its place.
        linked = ((name, _by_name(name)) for name in start.names("") if os.path.islink(f"{start.root}/{name}"))
        self._by_place = {inside(start.root, f"{start.root}/{name}"): reason for name, reason in linked if reason}
        self._by_place |= dict.fromkeys(start.run_by_git, "git runs it as a hook, or reads settings from it")
        self._by_folder: dict[str, str | None] = {}

    def reason(self, path: str, old: Version | None, new: Version | None) -> str | None:
        for folder in parents(path):
            if folder not in self._by_folder:
                self._by_folder[folder] = folder and (self._by_place.get(folder) or _by_name(folder))
            if reason := self._by_folder[folder]:
                return reason
        if reason := self._by_place.get(path) or _by_name(path):
            return reason
        name = _folded(posixpath.basename(path))
        if new and new.mode == LINK:
            return self._link_reason(path, os.fsdecode(b"".join(self._blobs.chunks(new.digest))))
        if new and name == "head":
            return "git may take its folder for a repository, and run what that names"
        if new and name == "package.json" and self._hooks_in(new) != self._hooks_in(old):
            return "it changes a hook, or a script that runs on install"
        return None

    def _link_reason(self, path: str, target: str) -> str | None:
        root = self._start.root
        place = posixpath.normpath(posixpath.join(root, posixpath.dirname(path), target))
        if not f"{place}/".startswith(f"{root}/"):
            return "it is a link that leads outside"
        place = place[len(root) + 1 :]
        way = [each for each in (place, *parents(place)) if each]
        # After a name, `..` leads wherever that name does, so only the text would say that it stays inside.
        if ".." in re.sub(r"^(\.{1,2}(/+|$))*", "", target).split("/") or any(
            each in self._new_links or os.path.islink(f"{root}/{each}") for each in way
        ):
            return "it is a link that may lead outside through another"
        if place in self._above_hidden or any(
            each in self._hidden or is_git_name(posixpath.basename(each)) for each in way
        ):
            return "it is a link to something hidden, or into git's own files"
        return None

    def _hooks_in(self, version: Version | None) -> object:
        if version is None:
            return {}
        if self._blobs.size_of(version.digest) <= _LARGEST_MANIFEST:
            with contextlib.suppress(ValueError, AttributeError, RecursionError):
                manifest = json.loads(b"".join(self._blobs.chunks(version.digest)))
                scripts = {name: each for name, each in manifest.get("scripts", {}).items() if name in _INSTALL_SCRIPTS}
                return scripts | {name: each for name, each in manifest.items() if name in _HOOK_KEYS}
        return version.digest


def _by_name(path: str) -> str | None:
    folded = "/".join(map(_folded, path.split("/")[-3:]))
    return next((reason for reason, globs in _GLOBS.items() if globs.verdict(folded, True)), None)
