from support import backends
from support.docs import printed_by
from support.engines import hosted


def test_the_manuals_example_runs(tmp_path):
    backends.require("e2b")
    settings = {f"E2B_{name.upper()}": value for name, value in hosted.server().sdk.items()}
    assert printed_by("docs/e2b-backend.md", tmp_path, **settings).startswith("42 ")
