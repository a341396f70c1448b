from support import backends
from support.docs import printed_by


def test_the_manuals_example_runs(tmp_path):
    backends.require("slurm-jobs")
    assert printed_by("docs/slurm.md", tmp_path) == "42\n"
