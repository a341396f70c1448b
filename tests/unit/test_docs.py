import re

import pytest
from support.docs import ROOT, blocks, printed_by

from stockade import Policy

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
EXAMPLES = {
    "README.md": "3\n4 data/sales.csv",
    "docs/analysis.md": "`shutil.rmtree` deletes files",
    "docs/frameworks.md": "42",
    "docs/functions.md": "2.5",
    "docs/policies.md": "Denied by",
    "docs/tools.md": "notes__summarize 2 words for s-1",
}


@pytest.mark.parametrize("page", EXAMPLES)
def test_the_examples_run(backend, tmp_path, page):
    assert EXAMPLES[page] in printed_by(page, tmp_path)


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
        headings = re.findall(r"^#+ (.*)", target.read_text(errors="replace"), re.MULTILINE)
        assert not anchor or anchor in [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings]
