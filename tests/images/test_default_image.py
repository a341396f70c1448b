"""What the real default image holds."""

import json
import os
import stat
import subprocess
import tomllib
from pathlib import Path

import pytest
from support import backends, spreadsheets
from support.backends import skip_unless_it_must_work

from stockade import PolicyError, Sandbox
from stockade.backends import images
from stockade.backends.images import definition, package_sets, trees

WALLS = ["unshare", "--map-user=1000", "--map-group=1000", "--net", "--pid", "--kill-child"]


@pytest.fixture
def run_in():
    if subprocess.run([*WALLS, "true"]).returncode:
        skip_unless_it_must_work("user namespaces are refused")

    def run(root, *command):
        clean = ["/usr/bin/env", "-i", f"PATH={definition.PATH}", "PYTHONDONTWRITEBYTECODE=1"]
        return subprocess.run([*WALLS, f"--root={root}", *clean, *command], capture_output=True, text=True).stdout

    return run


def test_it_is_defined_with_what_the_extras_need():
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    extras = {name for extra in ("data", "web", "code") for name in project["optional-dependencies"][extra]}
    assert set(definition.Recipe().python_packages) == {*extras, "httpx"}


def test_all_can_read_it_and_nothing_is_privileged(default_root):
    modes = {found.path: found.stat().st_mode for found in trees.walk(default_root) if not found.is_symlink()}
    assert not [path for path, mode in modes.items() if mode & (stat.S_ISUID | stat.S_ISGID)]
    assert not [path for path, mode in modes.items() if not mode & stat.S_IROTH]
    assert not [path for path, mode in modes.items() if not (stat.S_ISDIR(mode) or stat.S_ISREG(mode))]


def test_it_has_nothing_of_the_build_hosts(default_root):
    assert {name: trees.inside(default_root, name).read_text() for name in definition.FILES} == definition.FILES
    assert [path.name for path in (default_root / "etc/apt").rglob("*") if path.is_file()] == ["70debconf"]
    assert not [name for name in definition.FOLDERS if name != "/dev" and os.listdir(f"{default_root}{name}")]


def test_its_programs(default_root, run_in):
    script = "id; for name in python pip ps ruff pytest curl wget gcc; do command -v $name; done"
    assert run_in(default_root, "bash", "-c", script).splitlines() == [
        "uid=1000(user) gid=1000(user) groups=1000(user)",
        *("/usr/local/bin/python", "/usr/local/bin/pip", "/usr/bin/ps", "/usr/local/bin/ruff", "/usr/local/bin/pytest"),
    ]


def test_the_analyst_opens_excel_and_parquet_in_it():
    with Sandbox("data_analyst", backend=backends.require("docker"), timeout=100) as box:
        spreadsheets.check_opened_in(box)


def test_its_libraries_load_from_bytecode(default_root, run_in):
    code = """
import importlib.machinery as machinery, ssl
compiled = []
loader, compile_source = machinery.SourceFileLoader, machinery.SourceFileLoader.source_to_code
loader.source_to_code = lambda self, data, path: compiled.append(path) or compile_source(self, data, path)
import IPython, bs4, openpyxl, pandas, pyarrow.parquet, requests, threadpoolctl, xlrd
print(compiled, bool(ssl.create_default_context().get_ca_certs()))
"""
    assert run_in(default_root, "python", "-c", code) == "[] True\n"


@pytest.mark.long
def test_a_real_package_set(default_root, run_in, empty_home):
    copy = empty_home / "cache/images" / default_root.name
    trees.clone(default_root, copy, share=True, without=trees.entry(default_root, definition.SITE_PACKAGES))
    (names := empty_home / "cache/images/names").mkdir()
    record = {"name": "default", "id": default_root.name, "recipe": "", "built_with": "test", "built_at": 0}
    (names / "default.json").write_text(json.dumps(record))
    root = images.rootfs(None, ["markupsafe", "tabulate"])
    code = "import IPython, markupsafe._speedups, importlib.util as u; print(u.find_spec('pandas'))"
    assert run_in(root, "python", "-c", code) == "None\n"
    assert "Usage" in run_in(root, "tabulate", "--help").title()
    assert not os.path.lexists(root / "usr/local/bin/ruff")
    with pytest.raises(PolicyError, match="cannot install"):
        images.rootfs(None, ["markupsafe<0"])


def test_the_images_own_python_compiles_where_the_hosts_differs(
    default_root, run_in, tmp_path, monkeypatch, fake_downloads
):
    root = tmp_path / "root"
    trees.clone(default_root, root, share=True, without=trees.entry(default_root, definition.SITE_PACKAGES))
    monkeypatch.setattr(package_sets.platform, "python_version_tuple", lambda: ("3", "99", "0"))
    monkeypatch.setattr(package_sets.sys, "executable", "/bin/false")
    package_sets.put_into(root, ["sample"], tmp_path, from_debian=True)
    code = "import os, sample; print(os.path.exists(sample.__cached__))"
    assert run_in(root, "python", "-c", code) == "True\n"
    trees.remove(root)
