from support import backends
from support.docs import printed_by


def test_the_manuals_example_runs(tmp_path):
    backends.require("qemu")
    assert printed_by("docs/microvm.md", tmp_path)[0].isdigit()
