"""The rules of docs/architecture.md that import-linter cannot hold."""

import ast
import re
from collections import Counter

from support.docs import ROOT

SOURCE = ROOT / "src/stockade"
TEXTS = {path.relative_to(SOURCE): path.read_text() for path in SOURCE.rglob("*.py")}


def having(pattern):
    return [path for path, text in TEXTS.items() if re.search(pattern, text, re.MULTILINE)]


def test_only_modules_named_unsafe_import_ctypes():
    users = {path.stem for path in having(r"^\s*(import|from) _?ctypes\b")}
    assert "syscalls_unsafe" in users
    assert [name for name in users if not name.endswith("_unsafe")] == []


def test_only_the_sandbox_package_reaches_behind_the_public_classes():
    assert {path.parts[0] for path in having(r"\._core\b|\bSession\(record")} == {"sandbox"}


def test_no_request_is_built_as_a_dict():
    assert [str(path) for path in having(r'\{"op":')] == ["protocol/wire.py"]


def test_no_name_is_that_of_three_classes():
    classes = (node for text in TEXTS.values() for node in ast.parse(text).body if isinstance(node, ast.ClassDef))
    assert [name for name, count in Counter(node.name.lstrip("_") for node in classes).items() if count > 2] == []


def test_the_security_page_gives_the_size_of_the_trusted_base():
    rows = re.findall(r"^\| (`.+`) \| ([\d,]+) \|", (ROOT / "docs/security.md").read_text(), re.MULTILINE)
    assert len(rows) >= 5
    for named, stated in rows:
        parts = re.findall(r"`(.+?)`", named)
        lines = sum(text.count("\n") for path, text in TEXTS.items() if any(map(path.is_relative_to, parts)))
        assert abs(lines - int(stated.replace(",", ""))) <= lines / 10, f"{named} has {lines} lines"
