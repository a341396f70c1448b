"""Messages name the true cause, and a cure that works."""

import json
import re
import tomllib
from importlib import metadata
from types import SimpleNamespace

import pytest
from support.docs import ROOT

from stockade import Policy, PolicyError
from stockade.errors import how_to_install
from stockade.policy import loading

GIT = {"url": "https://git.example/stockade", "vcs_info": {"vcs": "git", "commit_id": "abc"}}


@pytest.mark.parametrize(
    ("origin", "command"),
    [
        ({"url": "file:///src/my%20clone", "dir_info": {}}, "pip install '/src/my clone[mcp]'"),
        ({"url": "file:///src/clone", "dir_info": {"editable": True}}, "pip install -e '/src/clone[mcp]'"),
        (GIT, "pip install 'stockade[mcp] @ git+https://git.example/stockade@abc'"),
        ({"url": "https://files.example/s.whl"}, "pip install 'stockade[mcp] @ https://files.example/s.whl'"),
        (None, "clone: pip install '.[mcp]'"),
    ],
)
def test_the_install_command_names_where_this_copy_came_from(monkeypatch, origin, command):
    installed = SimpleNamespace(read_text=lambda name: origin and json.dumps(origin))
    monkeypatch.setattr(metadata, "distribution", lambda name: installed)
    assert how_to_install("mcp").endswith(command)


def test_nothing_advises_installing_the_bare_name():
    files = [ROOT / "README.md", *ROOT.glob("docs/*.md"), *ROOT.glob("src/**/*.py"), *ROOT.glob("examples/**/*.py")]
    assert [file.name for file in files if re.search(r"install \W?stockade\b", file.read_text())] == []


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (
            '# a\xa0note\nreview = "log"\nmemory\xa0= "512m"',
            r"Line 3 has U\+00A0 \(no-break space\)\. Type a plain space",
        ),
        ("\u200bcpus = 1", r"Line 1 has U\+200B \(zero width space\)"),
        ("memory = \u201c512m\u201d", "straight quotes, as in"),
        ("memory = 512m", "straight quotes, as in"),
        ("cpus = 1\ncpus = 2", "each key and table once"),
        ("```toml\ncpus = 1\n```", "Markdown"),
    ],
)
def test_what_spoils_a_toml_file_is_named(tmp_path, text, cause):
    (tmp_path / "p.toml").write_text(text)
    with pytest.raises(PolicyError, match=cause):
        Policy.load(tmp_path / "p.toml")


@pytest.mark.parametrize(
    "text",
    [
        "a" + ".a" * 20_000 + " = 1",
        '"a"' + ' . "a"' * 8 + " = 1",
        "[" + "a." * 8 + "a]",
        "x = {" + "a." * 8 + "a = 1}",
        "x = '''it's'''' # \"\"\"\n" + "a." * 8 + "a = 1",
        "".join(f"a{number}.b.c = 1\n" for number in range(11_000)),
    ],
    ids=range(6),
)
def test_too_many_dotted_keys_are_refused_before_they_are_parsed(tmp_path, monkeypatch, text):
    (tmp_path / "p.toml").write_text(text)
    monkeypatch.setattr(tomllib, "loads", pytest.fail)
    with pytest.raises(PolicyError, match="8 dotted parts"):
        Policy.load(tmp_path / "p.toml")


def test_dots_in_strings_comments_and_numbers_do_not_count(tmp_path):
    dots = "a." * 30
    text = f'a.b.c = ["{dots}\\"{dots}", \'{dots}\', 1.5, 2.5] # {dots}\nd = """{dots}"\n{dots}"""\n'
    (tmp_path / "p.toml").write_text(text)
    assert loading.parse(str(tmp_path / "p.toml")) == tomllib.loads(text)
