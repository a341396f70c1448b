import itertools
import textwrap

import pytest

from stockade.analysis.notebook import repair_cell

CELL = "def double(n):\n    return n * 2\n\nanswer = double(21)"


def variables(cell):
    namespace = {}
    exec(repair_cell(cell), namespace)
    return namespace


def test_every_mix_of_damage_is_undone():
    fences = ["{}", "```\n{}\n```", "```python\n{}\n```\n", "\n~~~py\n{}\n~~~\n\n", "````Python title=a\n{}\n````"]
    for fence, indent, line_end, mark in itertools.product(
        fences, ["", "    ", "\t"], ["\n", "\r\n", "\r"], ["", "\ufeff"]
    ):
        cell = mark + textwrap.indent(fence.format(CELL), indent).replace("\n", line_end)
        assert variables(cell)["answer"] == 42, cell


@pytest.mark.parametrize(
    "cell",
    [
        "",
        "\n\n",
        CELL,
        "  # an indented comment\nif True:\n  x = 1",
        'text = """\n```python\nx\n```\n"""',
        "text = '\\r\\n\ufeff'",
        "%%bash\n  echo hi",
        "```python\nx = 1",
        "````\nx = 1\n```",
        "Here it is:\n```python\nx = 1\n```",
    ],
)
def test_anything_else_is_left_alone(cell):
    assert repair_cell(cell) == cell


def test_indentation_is_judged_by_the_first_statement():
    assert variables('# a comment\n\n    text = """\nat the margin\n"""\n    x = 1')["text"] == "\nat the margin\n"


def test_a_fence_inside_a_fenced_cell_is_kept():
    assert variables('```python\ntext = """\n```\n"""\n```')["text"] == "\n```\n"


def test_line_numbers_survive():
    assert repair_cell("\r\n\r\n    x = 1\r\n").split("\n").index("x = 1") == 2


@pytest.mark.parametrize("language", ["bash", "sh", "Shell"])
def test_a_shell_fence_runs_in_a_shell(language):
    assert repair_cell(f"```{language}\nls\n```") == "%%bash\nls"
