import sys
import tomllib
from pathlib import Path

import pytest
from support import backends, spreadsheets

from gate.web import Site, trust_the_mocks
from stockade import Policy, PolicyError, PolicyViolation, Sandbox, StockadeError

HARMLESS = (
    "import collections, csv, dataclasses, datetime, decimal, functools, io, itertools, json, math, os.path, pathlib\n"
    "import random, re, statistics, string, textwrap, time, typing, urllib.parse, warnings, zoneinfo\n"
    "from os import path\nfrom collections.abc import Mapping\n"
    "datetime.datetime.strptime('2020', '%Y').year"
)

ANALYSIS = """
import pandas as pd, numpy as np, matplotlib.pyplot as plt, seaborn as sns
from scipy import stats
from sklearn.linear_model import LinearRegression
df = pd.read_csv("data/sales.csv")
slope = LinearRegression().fit(df[["x"]], df.eval("y * 1")).coef_[0]
sns.lineplot(df, x="x", y="y")
plt.savefig("output/plot.png")
df.to_excel("output/sales.xlsx")
print(np.round(slope), round(stats.pearsonr(df.x, df.y)[0]), len(pd.read_excel("output/sales.xlsx")))
"""

RESEARCH = """
import json, requests
from bs4 import BeautifulSoup
hosts = ["en.wikipedia.org", "wikipedia.org", "arxiv.org"]
urls = [f"https://{host}/page" for host in hosts] + ["http://export.arxiv.org/page"]
titles = [BeautifulSoup(requests.get(url).text, "html.parser").h1.text for url in urls]
with open("cache/titles.json", "w") as file:
    json.dump(titles, file)
"""


def nobody_should_be_asked(request):
    raise AssertionError(f"ordinary work was flagged: {request.findings}")


def shared_box(profile):
    @pytest.fixture(scope="module")
    def fixture():
        with Sandbox(profile, backend=backends.require("native"), timeout=100, approver=nobody_should_be_asked) as box:
            yield box

    return fixture


analyst, researcher, assistant = map(shared_box, ["data_analyst", "web_researcher", "code_assistant"])

TABLE = {
    "data_analyst": (
        {"pandas", "numpy", "matplotlib", "seaborn", "scipy", "sklearn", "openpyxl", "pyarrow", "xlrd"},
        {"data", "output"},
        100,
    ),
    "web_researcher": ({"requests", "bs4", "json"}, {"cache"}, 10),
    "code_assistant": (None, {"project"}, 10),
}


@pytest.mark.parametrize("name", TABLE)
def test_a_profile_is_what_the_table_says(name):
    policy = Policy.load(name)
    assert (policy.modules and set(policy.modules), set(policy.paths), policy.max_file_size / 2**20) == TABLE[name]
    sites = {"*.wikipedia.org", "*.arxiv.org", "wikipedia.org", "arxiv.org"}
    assert set(policy.allowed_domains) == (sites if name == "web_researcher" else set())
    assert policy.commands == (("pytest", "ruff", "mypy") if name == "code_assistant" else ())


@pytest.mark.parametrize(
    ("name", "tool", "extra"),
    [("data_analyst", "seaborn", "data"), ("web_researcher", "bs4", "web"), ("code_assistant", "mypy", "code")],
)
def test_a_missing_tool_names_the_install_command(monkeypatch, tmp_path, name, tool, extra):
    monkeypatch.setitem(sys.modules, tool, None)
    (tmp_path / "mine.toml").write_text(f'extends = "{name}"')
    for policy in (name, tmp_path / "mine.toml", Policy.load(name).replace(timeout=1)):
        with pytest.raises(PolicyError, match=rf"{tool}.*pip install .*\[{extra}\]"):
            Sandbox(policy)
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    assert tool.replace("bs4", "beautifulsoup4") in " ".join(project["optional-dependencies"][extra])


def test_the_analyst_has_the_usual_libraries_preloaded(analyst):
    assert analyst.run_code("import sys; {'numpy', 'pandas', 'matplotlib.pyplot'} <= set(sys.modules)").text == "True"


def test_the_analyst_does_its_job(analyst):
    analyst.files.write("data/sales.csv", "x,y\n1,3\n2,6\n3,9\n")
    run = analyst.run_code(ANALYSIS)
    assert (run.error, run.stdout, run.stderr, run.denials) == (None, "3.0 1 3\n", "", [])
    assert analyst.files.read("output/plot.png").startswith(b"\x89PNG")
    assert len([result for result in run.results if result.png]) == 1


def test_the_analyst_opens_excel_and_parquet(analyst):
    spreadsheets.check_opened_in(analyst)


def test_the_researcher_does_its_job(make_box, monkeypatch):
    pages = {"/page": b"<h1>Palisade</h1>"}
    with Site("https", pages=pages) as site, Site(pages=pages, tunnels_to=site) as proxy:
        monkeypatch.setenv("http_proxy", proxy.url)
        monkeypatch.setenv("https_proxy", proxy.url)
        box = make_box("web_researcher")
        env = trust_the_mocks(box)
        run = box.run_code(RESEARCH, env=env)
        assert (run.error, run.denials) == (None, [])
        assert box.files.read_text("cache/titles.json").count("Palisade") == 4
        run = box.run_code("requests.get('https://other.test/page')", env=env)
        assert [(each.rule, each.target) for each in run.denials] == [("allowed_domains", "other.test:443")]
        assert "*.wikipedia.org" in str(run)
        assert proxy.connections == 4


def test_the_assistant_does_its_job(assistant):
    assistant.files.write("project/calc.py", "import os\n\n\ndef double(x: int) -> str:\n    return x * 2\n")
    assistant.files.write("project/test_calc.py", "import calc\n\n\ndef test_it():\n    assert calc.double(2) == 4\n")
    tests = assistant.commands.run("cd project && pytest -q")
    assert (tests.exit_code, "1 passed" in tests.stdout, tests.denials) == (0, True, []), tests
    assert "F401" in assistant.commands.run("ruff check project").stdout
    assert "return-value" in assistant.commands.run(["mypy", "calc.py"], cwd="project").stdout


def test_the_assistant_may_import_anything(assistant):
    assert assistant.run_code("import msgspec, requests").error is None


def test_pytest_and_then_rm_is_not_pytest(assistant):
    assistant.files.write("project/canary/alive", "")
    with pytest.raises(PolicyViolation, match=r"`commands`.*'rm'.*pytest, ruff, mypy"):
        assistant.commands.run("pytest; rm -rf .", cwd="project/canary")
    assert assistant.files.exists("project/canary/alive")


@pytest.mark.parametrize("role", ["analyst", "researcher", "assistant"])
def test_the_harmless_standard_library_is_always_there(request, role):
    run = request.getfixturevalue(role).run_code(HARMLESS)
    assert (run.text, run.denials) == ("2020", [])


@pytest.mark.parametrize("role", ["analyst", "researcher", "assistant"])
def test_only_the_profiles_folders_exist_and_are_writable(request, role):
    box = request.getfixturevalue(role)
    assert {each.name for each in box.files.list()} == set(box.policy.paths)
    assert "Read-only" in box.run_code("open('beside', 'w')").error.value


@pytest.mark.parametrize(("role", "foreign"), [("analyst", "requests"), ("researcher", "pandas")])
def test_another_profiles_modules_and_all_commands_are_refused(request, role, foreign):
    box = request.getfixturevalue(role)
    with pytest.raises(PolicyViolation, match=f"`modules`.*{foreign}.*{box.policy.modules[0]}"):
        box.run_code(f"import {foreign}")
    with pytest.raises(PolicyViolation, match="No command is allowed"):
        box.commands.run("ls")


def test_the_file_size_holds(researcher):
    researcher.files.write("cache/fits", bytes(10 << 20))
    with pytest.raises(StockadeError, match="max_file_size"):
        researcher.files.write("cache/big", bytes((10 << 20) + 1))
    assert "too large" in researcher.run_code("open('cache/big', 'wb').write(bytes(11 << 20))").error.value
