"""Finds text in the files that git would not ignore. It needs neither git nor a repository."""

import os
import re
import stat
from collections.abc import Iterator
from typing import Any

from stockade.globs import Globs

MOST_MATCHES = 200
_CHUNK = 1 << 20
_SHOWN = 300  # characters of one line

_Rules = list[tuple[str, Globs]]  # each folder, with its last slash, and its globs; the innermost first


class _Search:
    def __init__(self, options: Any) -> None:
        self._glob = Globs([options["glob"].removeprefix(".") if options["glob"][:2] == "./" else options["glob"]])
        self._takes_all = not options["glob"]
        self._takes_unmatched = options["glob"].startswith("!")
        self._obeys_rules = not options["include_ignored"]
        self.unreadable = 0
        if "\n" in (pattern := options["pattern"]):
            raise ValueError("A pattern is matched within one line, so it cannot hold a line break")
        flags = re.MULTILINE | (re.IGNORECASE if options["ignore_case"] else 0)
        try:
            self._pattern = re.compile(pattern if options["regex"] else re.escape(pattern), flags) if pattern else None
        except (re.error, OverflowError, RecursionError) as error:
            raise ValueError(f"The pattern is no regular expression: {error}") from None
        self._may_skip_chunks = not (options["regex"] and re.search(r"\\[AZz]|\(\?<?!", pattern))

    def results(self, path: str) -> Iterator[str]:
        mode = os.stat(path).st_mode
        if not (stat.S_ISDIR(mode) or stat.S_ISREG(mode)):
            raise ValueError("Not a regular file")
        for each in self._files(path) if stat.S_ISDIR(mode) else [path]:
            name = each.removeprefix("./")
            name = name if name.isprintable() else repr(name)  # a line break in it must not pass for another match
            try:
                yield from (f"{name}:{line}" for line in self._lines(each, self._pattern)) if self._pattern else [name]
            except OSError:
                self.unreadable += 1

    def _files(self, path: str) -> Iterator[str]:
        top = os.path.join(os.path.realpath(path), "")
        waiting = [(top, self._rules_above(top), self._takes_all or self._takes_unmatched)]
        while waiting:
            folder, rules, is_wanted = waiting.pop()
            try:
                entries = sorted(os.scandir(folder), key=lambda entry: entry.name)
            except OSError:
                self.unreadable += 1
                continue
            rules, inner = self._rules_in(folder, rules), []
            for entry in entries:
                is_folder, name = entry.is_dir(follow_symlinks=False), entry.path[len(top) :]
                if entry.name == ".git" or _is_ignored(entry.path, is_folder, rules):
                    continue
                verdict = self._glob.verdict(name, is_folder)
                if is_folder and verdict is not False:
                    inner.append((entry.path + "/", rules, verdict or is_wanted))
                elif entry.is_file(follow_symlinks=False) and (is_wanted if verdict is None else verdict):
                    yield os.path.join(path, name)
            waiting += reversed(inner)

    def _rules_above(self, top: str) -> _Rules:
        rules: _Rules = []
        for slash in re.finditer("/", top[:-1]):
            rules = self._rules_in(top[: slash.end()], rules)
        return rules

    def _rules_in(self, folder: str, outer: _Rules) -> _Rules:
        if not self._obeys_rules:
            return []
        if os.path.lexists(git := folder + ".git"):  # a repository owes nothing to the one around it
            git = os.path.join(folder, _text(git).removeprefix("gitdir: ").strip() or git)
            git = os.path.join(git, _text(git + "/commondir").strip())
            outer = [(folder, Globs(_text(git + "/info/exclude").split("\n")))]
        return [(folder, Globs(text.split("\n"))), *outer] if (text := _text(folder + ".gitignore")) else outer

    def _lines(self, path: str, pattern: re.Pattern[str]) -> Iterator[str]:
        with open(path, "rb") as file:
            first = 1
            while (chunk := file.read(_CHUNK) + file.readline(8 * _CHUNK)) and b"\0" not in chunk:
                text = chunk.decode("utf-8-sig", "replace").replace("\r\n", "\n")
                if not self._may_skip_chunks or pattern.search(text):
                    for number, line in enumerate(text.removesuffix("\n").split("\n"), first):
                        if found := pattern.search(line):
                            start = max(found.start() - _SHOWN // 3, 0) if len(line) > _SHOWN else 0
                            end = start + _SHOWN
                            yield f"{number}:{'...' * bool(start)}{line[start:end]}{'...' * (end < len(line))}"
                first += text.count("\n")


def _is_ignored(path: str, is_folder: bool, rules: _Rules) -> bool:
    for folder, globs in rules:
        if (verdict := globs.verdict(path[len(folder) :], is_folder)) is not None:
            return verdict
    return False


def _text(path: str) -> str:
    if not (os.path.isfile(path) and os.access(path, os.R_OK)):
        return ""
    with open(path, encoding="utf-8-sig", errors="surrogateescape") as file:
        return file.read(_CHUNK)


def main(path: str, options: Any) -> None:
    search, room, count = _Search(options), options["room"], 0
    for count, result in enumerate(search.results(path), 1):
        room -= len(result) + 1
        if room < 0 or count > MOST_MATCHES:
            print("[more matches: narrow the pattern, path or glob]")
            break
        print(result)
    if not count:
        print("[no matches]")
    if search.unreadable:
        print(f"[{search.unreadable} files or folders could not be read]")
