import json

import pytest


@pytest.mark.parametrize(
    ("name", "source", "flags", "flagged"),
    [
        ("clean.py", b"import re\nre.compile('a')", [], []),
        ("latin.py", b"# coding: latin-1\r\nname = '\xe9'\r\neval(input())", [], [(3, "dynamic-code")]),
        ("notebook.py", b"%matplotlib inline\n!ls\n!rm -r canary", [], [(3, "delete")]),
        ("tidy.sh", b"echo hello\nrm -r canary", [], [(2, "delete")]),
        ("tidy", b"#!/usr/bin/env bash\nrm -r canary", [], [(2, "delete")]),
        ("tidy.txt", b"rm -r canary", ["--language", "shell"], [(1, "delete")]),
        ("binary.py", b"\xff\xfe\x00", [], [(1, "unreadable")]),
    ],
)
def test_it_reads_each_language(call, tmp_path, name, source, flags, flagged):
    (tmp_path / name).write_bytes(source)
    done = call("check", name, "--json", *flags)
    found = [(each["line"], each["rule"]) for each in json.loads(done.stdout) if each["severity"] != "low"]
    assert (done.returncode, found) == (int(bool(flagged)), flagged)


def test_it_prints_line_severity_and_rule_for_stdin(cli):
    done = cli("check", "-", stdin=b"from shutil import rmtree as r\nr('canary')")
    assert done.returncode == 1
    assert done.stdout.startswith(b"<stdin>:2: high: ")
    assert done.stdout.endswith(b" [delete]\n")


@pytest.mark.parametrize("words", [[], ["absent.py"], ["."], ["a.ipynb"], ["a.ipynb", "--language", "perl"]])
def test_bad_usage_is_status_2(call, tmp_path, words):
    (tmp_path / "a.ipynb").write_text("{}")
    assert call("check", *words).returncode == 2
