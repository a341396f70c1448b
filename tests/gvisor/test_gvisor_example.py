from support import backends
from support.docs import printed_by


def test_the_manuals_example_runs(tmp_path):
    backends.require("gvisor")
    assert "2016" in printed_by("docs/gvisor.md", tmp_path)
