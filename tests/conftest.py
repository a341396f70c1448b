import contextlib
import os
from collections import Counter

import pytest

from stockade import Mount, Sandbox

pytest.register_assert_rewrite("support")

from support import backends  # noqa: E402
from support.engines import RUNS_ALL  # noqa: E402
from support.host import share_images  # noqa: E402


def pytest_configure(config):
    config.addinivalue_line("markers", "needs(feature): a backend that lacks the feature must refuse it by name")
    config.addinivalue_line("markers", "long: runs only with STOCKADE_TEST_ALL=1")


def pytest_collection_modifyitems(config, items):
    if not RUNS_ALL:
        config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker("long")])
        items[:] = [item for item in items if not item.get_closest_marker("long")]


def pytest_terminal_summary(terminalreporter):
    reasons = Counter(report.longrepr[2] for report in terminalreporter.stats.get("skipped", ()))
    for reason, count in reasons.items():
        terminalreporter.write_line(f"{count} x {reason}")


@pytest.fixture(scope="session", autouse=True)
def stockade_home(tmp_path_factory):
    """Keeps the audit log, caches and keys of a test run out of the developer's own."""
    home = tmp_path_factory.mktemp("stockade-home")
    share_images(home)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("STOCKADE_HOME", str(home))
        # "auto" and `stockade doctor` look for an engine, and must not find the developer's own.
        patch.setenv("DOCKER_HOST", f"unix://{home}/no-docker.sock")
        patch.setenv("CONTAINER_HOST", f"unix://{home}/no-podman.sock")
        patch.setenv("KUBECONFIG", f"{home}/no-kubeconfig")
        for name in [name for name in os.environ if name.startswith("STOCKADE_KUBERNETES_")]:
            patch.delenv(name)
        yield home


@pytest.fixture
def backend():
    """The name of a backend that works on this host. The conformance suite overrides this with each in turn."""
    return backends.require("native")


@pytest.fixture
def make_box(backend):
    """Takes the arguments of `Sandbox`, and closes what it made when the test ends."""
    with contextlib.ExitStack() as stack:
        yield lambda *args, **keys: stack.enter_context(Sandbox(*args, **{"backend": backend, **keys}))


@pytest.fixture
def box(make_box):
    return make_box()


@pytest.fixture
def make_writable_box(make_box):
    """The one way in which tests get a writable mount."""

    def make(host, guest="/workspace/out", mounts=(), **keys):
        return make_box(mounts=[Mount(host, guest, writable=True), *mounts], **{"review": "log", **keys})

    return make
