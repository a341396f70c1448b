import os
import random
import subprocess

import pytest
from support.projects import GIT_ENV, git, write

from stockade.globs import Globs
from stockade.sandbox.project.baseline import survey

NAMES = ["a", "b", "ab", "a.c", "1", "a b", "#a", "!a", "[a]", "a*"]
PIECES = ["a", "b", "*", "**", "a*", "*b", "?", "*.c", "[ab]", "[!a]", "[^b]*", "[[:digit:]]", "a\\ b", "\\#a", "\\!a"]
PIECES += ["\\[a]", "a\\*", "a  ", "[a-c]b"]


def test_ignore_rules_agree_with_git(tmp_path):
    dice = random.Random(1)
    git(project := write(tmp_path / "p", {"a/b/keep": "", "ab/keep": ""}), "init", "-q")
    paths = sorted({"/".join(dice.choices(NAMES, k=dice.randint(1, 4))) for _ in range(300)})

    def rule():
        middle = "/".join(dice.choices(PIECES, k=dice.randint(1, 3)))
        return dice.choice(["", "", "!"]) + dice.choice(["", "", "/"]) + middle + dice.choice(["", "", "/"])

    for _ in range(60):
        rules = {name: "\n".join(rule() for _ in range(4)) for name in (".gitignore", "a/.gitignore")}
        start, asked = survey(str(write(project, rules)), ()), "\0".join(paths).encode()
        said = subprocess.run(
            ["git", "check-ignore", "-z", "--stdin"], cwd=project, env=GIT_ENV, input=asked, capture_output=True
        )
        ours = {path for path in paths if start.is_ignored(path, (project / path).is_dir())}
        assert ours == set(os.fsdecode(said.stdout).split("\0")[:-1]), rules


@pytest.mark.parametrize("name", ["alpha", "digit", "xdigit", "blank", "cntrl", "print", "graph", "punct"])
def test_named_classes_agree_with_git(tmp_path, name):
    git(write(tmp_path, {".gitignore": (rule := f"a[[:{name}:]]b")}), "init", "-q")
    paths = [f"a{chr(code)}b" for code in range(1, 128) if chr(code) != "/"]
    said = git(tmp_path, "check-ignore", "-z", "--stdin", stdin="\0".join(paths).encode())
    assert [path for path in paths if Globs([rule]).verdict(path, False)] == said.split("\0")[:-1]


def test_no_glob_makes_matching_slow():
    globs = Globs(["*a" * 200 + "b*", "**/a/" * 150 + "b*", "[" * 999])
    assert globs.verdict("/".join(["a"] * 199 + ["b" + "a" * 254]), False) is True
    assert globs.verdict("/".join(["a"] * 100 + ["b" + "a" * 254]), False) is None
