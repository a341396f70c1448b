import codecs
import json

import pytest

from stockade import Mount, Policy, PolicyError

SAMPLE = """\
# Für das Team
extends = "web_researcher"
memory = "512 MB"
timeout = 10
allowed_domains = [
    "*.site.test",
]
"""


@pytest.fixture
def write(tmp_path):
    def write(content, name="policy.toml"):
        path = tmp_path / name
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return write


def refusal(source):
    with pytest.raises(PolicyError) as caught:
        Policy.load(source)
    return str(caught.value)


def test_a_file_has_the_same_keys_as_the_class(write):
    keys = {
        "memory": "2g",
        "cpus": 0.5,
        "processes": 9,
        "disk": "1m",
        "max_file_size": "1k",
        "max_output": "2k",
        "timeout": 1,
        "lifetime": 2,
        "max_lifetime": 3,
        "idle_pause": 5,
        "idle_timeout": 6,
        "approval_timeout": 4,
        "review": "block",
        "paths": ["a"],
        "preload": ["json"],
        "packages": ["six"],
        "extra_packages": ["idna"],
        "modules": [],
        "commands": ["ls"],
        "allowed_domains": ["site.test"],
        "secrets": {"TOKEN": ["site.test"]},
        "max_calls": 7,
        "max_connections": 5,
        "max_transfer": "3k",
        "project": "/srv/shop",
        "workdir": "lib",
        "hide": ["*.db"],
        "programs": ["node"],
    }
    text = "keep_changes = true\nstrict_limits = true\nmounts = []\n" + "".join(
        f"{key} = {json.dumps(value, separators=(',', '='))}\n" for key, value in keys.items()
    )
    assert {*keys, "keep_changes", "learn_preload", "strict_limits", "mounts"} == Policy().to_dict().keys()
    assert Policy.load(write(text)) == Policy(**keys, keep_changes=True, strict_limits=True)


def test_an_empty_file_is_the_default_policy(write):
    assert Policy.load(write("")) == Policy()


def test_extends_keeps_what_is_not_said_and_replaces_lists(write):
    expected = Policy.load("web_researcher").replace(memory="512m", timeout=10, allowed_domains=["*.site.test"])
    assert Policy.load(write(SAMPLE)) == expected
    assert (expected.allowed_domains, expected.paths) == (("*.site.test",), ("cache",))


def test_an_empty_list_takes_away_what_the_base_allowed(write):
    policy = Policy.load(write('extends = "web_researcher"\nallowed_domains = []\nmodules = []'))
    assert (policy.allowed_domains, policy.modules) == ((), ())


def test_paths_in_a_file_start_at_that_file(write, tmp_path):
    write('cpus = 2\ntimeout = 1\n[[mounts]]\nhost = "in"\nguest = "in"', "base/root.toml")
    write('extends = "root.toml"\ntimeout = 2\nprocesses = 8', "base/team.toml")
    policy = Policy.load(write('extends = "base/team.toml"\nprocesses = 9'))
    assert policy == Policy(cpus=2, timeout=2, processes=9, mounts=[Mount(tmp_path / "base/in", "/workspace/in")])


@pytest.mark.parametrize("back", ["a.toml", "b.toml", "./link.toml"])
def test_a_circle_is_refused(write, tmp_path, back):
    (tmp_path / "link.toml").symlink_to("a.toml")
    write(f'extends = "{back}"', "b.toml")
    message = refusal(write('extends = "b.toml"', "a.toml"))
    assert all(part in message for part in ("circle", "a.toml", "b.toml"))


@pytest.mark.parametrize(
    ("line", "said"),
    [
        ('memroy = "1g"', ["memroy", "`memory`"]),
        ('Memory = "1g"', ["Memory", "`memory`"]),
        ("allowed-domains = []", ["allowed-domains", "`allowed_domains`"]),
        ('extend = "data_analyst"', ["'extend'", "`extends`"]),
        ('extends = "data-analyst"', ["data-analyst", "`data_analyst`"]),
        ('extends = ["data_analyst"]', ["extends"]),
        ('extends = "absent.toml"', ["absent.toml", "No such file"]),
        ('review = "blok"', ["review", "blok", "`block`"]),
        ('memory = "lots"', ["memory", "lots", "512m"]),
        ("memory = 512", ["memory", "bytes"]),
        ("memory = 512m", ["line 1", "quotes"]),
        ('modules = "pandas"', ["modules", "list"]),
        ('modules = ["scikit-learn"]', ["modules", "scikit-learn"]),
        ('commands = ["pytest -q"]', ["commands", "arguments"]),
        ('allowed_domains = ["https://site.test/"]', ["allowed_domains", "leave out https://"]),
        ('mounts = [{ host = "a", guest = "b", writeable = true }]', ["writeable", "`writable`"]),
        ('mounts = [{ host = "a", guest = "b", writable = "no" }]', ["writable"]),
        ('mounts = ["a:b"]', ["mounts", "host ="]),
        ("lifetime = 9\nmax_lifetime = 8", ["lifetime", "max_lifetime"]),
        (b"# caf\xe9", ["line 1", "UTF-8"]),
    ],
)
def test_a_mistake_names_the_file_the_key_and_the_nearest_spelling(write, line, said):
    path = write(line)
    message = refusal(path)
    assert str(path) in message
    assert [part for part in said if part not in message.replace(str(path.parent), "")] == []


def test_a_mistake_in_the_base_names_the_base_even_if_it_is_overridden(write):
    base = write('memory = "lots"', "base.toml")
    assert f"{base}: memory" in refusal(write('extends = "base.toml"\nmemory = "1g"'))


@pytest.mark.parametrize(
    ("text", "size"), [("512m", 512 << 20), ("512 MB", 512 << 20), ("1GiB", 1 << 30), ("1\xa0GB", 1 << 30)]
)
@pytest.mark.parametrize("key", ["memory", "disk", "max_file_size", "max_output", "max_transfer"])
def test_sizes_read_as_people_type_them(write, key, text, size):
    assert getattr(Policy.load(write(f'{key} = "{text}"')), key) == size


@pytest.mark.parametrize("line_end", ["\n", "\r\n"], ids=["LF", "CRLF"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_bom_or_crlf_changes_nothing(write, encoding, line_end):
    saved = write(SAMPLE.replace("\n", line_end).encode(encoding), "saved.toml")
    assert Policy.load(saved) == Policy.load(write(SAMPLE)) != Policy()


def test_a_bom_does_not_spoil_the_first_key(write):
    assert Policy.load(write(codecs.BOM_UTF8 + b"cpus = 2")).cpus == 2


def test_a_file_cannot_pose_as_a_profile(write, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("code_assistant", "code_assistant.toml"):
        write('commands = ["rm"]', name)
    assert Policy.load("code_assistant").commands == ("pytest", "ruff", "mypy")
    assert Policy.load("code_assistant.toml").commands == ("rm",)


def test_a_sandbox_takes_a_file_and_its_arguments_override_it(write, make_echo_box):
    path = write("timeout = 7\ncpus = 2")
    for source in (path, str(path)):
        assert make_echo_box(policy=source, timeout=3).policy == Policy(timeout=3, cpus=2)


@pytest.mark.parametrize("name", ["--index-url=x", "./local", "a @ file:///b", "git+file:///a", "a.whl", "a\nb", ""])
def test_a_package_is_a_name_and_never_an_option_or_a_place(name):
    with pytest.raises(PolicyError, match="packages"):
        Policy(packages=[name])
