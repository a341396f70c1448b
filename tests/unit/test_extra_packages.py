import sys
import tomllib

import pytest
from packaging.requirements import Requirement
from support.docs import ROOT

from stockade import AsyncSandbox, Policy, PolicyError
from stockade.policy import model, profile_packages

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
EXTRAS = PROJECT["optional-dependencies"]


def test_each_profile_has_the_packages_of_its_extra():
    for extra in profile_packages.EXTRAS.values():
        assert list(extra.packages) == EXTRAS[extra.name]


def test_the_install_brings_the_docker_client_only_off_linux():
    needs = map(Requirement, PROJECT["dependencies"])
    (marker,) = [each.marker for each in needs if each.name == "docker"]
    assert [marker.evaluate({"sys_platform": each}) for each in ("darwin", "win32", "linux")] == [True, True, False]


def test_extra_packages_add_where_packages_replace(tmp_path):
    analyst = Policy.load("data_analyst")
    assert analyst.package_set is None
    assert analyst.replace(packages=["polars"]).package_set == ("polars",)
    assert analyst.replace(packages=[], extra_packages=["six"]).package_set == ("six",)
    (tmp_path / "mine.toml").write_text('extends = "data_analyst"\nextra_packages = ["polars>=1"]')
    mine = Policy.load(tmp_path / "mine.toml")
    assert mine.package_set == (*EXTRAS["data"], "polars>=1")
    assert model.restored(mine.profile, **mine.to_dict()).package_set == mine.package_set
    assert {"pandas", "requests", "pytest", "six"} <= set(Policy(extra_packages=["six"]).package_set)


def test_extra_packages_may_be_imported():
    wanted = ["Python-Docx>=1", "pillow", "duckdb[all]", "a.b-c==1", "subprocess", "python-socket", "3to2"]
    policy = Policy(modules=["pandas"], extra_packages=wanted)
    assert policy.modules == ("pandas", "docx", "PIL", "duckdb", "a_b_c")
    assert policy.replace(extra_packages=None).modules == ("pandas",)
    assert Policy(extra_packages=wanted).modules is None


@pytest.mark.parametrize("keys", [{"backend": "docker"}, {"image": "mine"}, {"extra_packages": ["six"]}])
def test_the_host_needs_a_profiles_packages_only_where_the_guest_uses_them(monkeypatch, keys):
    monkeypatch.setitem(sys.modules, "seaborn", None)
    monkeypatch.delenv("STOCKADE_BACKEND", raising=False)
    with pytest.raises(PolicyError, match="seaborn"):
        AsyncSandbox("data_analyst")
    assert AsyncSandbox("data_analyst", **keys).policy.profile == "data_analyst"
