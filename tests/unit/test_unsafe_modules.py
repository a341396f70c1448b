import re
from pathlib import Path

import stockade


def test_only_modules_named_unsafe_import_ctypes():
    sources = Path(stockade.__file__).parent.rglob("*.py")
    users = {path.stem for path in sources if re.search(r"^\s*(import|from) _?ctypes\b", path.read_text(), re.M)}
    assert "syscalls_unsafe" in users
    assert [name for name in users if not name.endswith("_unsafe")] == []
