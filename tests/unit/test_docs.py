import re
import subprocess
import sys
from pathlib import Path

import pytest

from stockade import Policy

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


@pytest.mark.parametrize(("page", "printed"), [("README.md", "3\n4 data/sales.csv"), ("docs/policies.md", "Denied by")])
def test_the_example_runs(backend, page, printed):
    (example,) = blocks(page, "python")
    done = subprocess.run([sys.executable, "-c", example], capture_output=True, text=True)
    assert printed in done.stdout, done.stderr


def test_the_policy_file_loads_and_every_key_is_documented(tmp_path):
    (tmp_path / "policy.toml").write_text(blocks("docs/policies.md", "toml")[0])
    policy = Policy.load(tmp_path / "policy.toml")
    assert policy.memory == 2 << 30
    page = (ROOT / "docs/policies.md").read_text()
    assert [key for key in policy.to_dict() if f"`{key}`" not in page] == []


def test_the_checklist_names_tests_that_exist():
    named = re.findall(r"`([\w/]+\.py)::(\w+)`", (ROOT / "docs/checklist.md").read_text())
    assert len(named) >= 13
    assert [name for file, name in named if f"def {name}(" not in (ROOT / "tests" / file).read_text()] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
        assert not anchor or anchor in [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings]
