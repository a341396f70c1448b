import subprocess
import sys
from pathlib import Path

EXAMPLES = Path(__file__).parents[2] / "examples"


def test_analyse_csv_prints_the_answer_and_brings_back_a_chart(tmp_path, backend):
    done = subprocess.run([sys.executable, EXAMPLES / "analyse_csv.py"], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "Best region: South" in done.stdout
    assert (tmp_path / "output/revenue.png").read_bytes().startswith(b"\x89PNG")


def test_the_tree_search_finds_the_index_for_each_query(tmp_path, backend):
    done = subprocess.run([sys.executable, EXAMPLES / "tree_search.py"], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert done.stdout.startswith("64 rollouts")
    assert "Best indexes: customer; product, price; region, day" in done.stdout
