import contextlib
import shutil

import pytest
from support import backends

from desktop import pages
from stockade import BackendUnavailable, Desktop


def start_desktop(*args, backend="native", **keys):
    try:
        return Desktop(*args, backend=backends.require(backend), **keys)
    except BackendUnavailable as error:
        if "apt-get install" not in str(error) and "stockade image build" not in str(error):
            raise
        backends.skip_unless_it_must_work(str(error))


@pytest.fixture
def make_desktop():
    with contextlib.ExitStack() as stack:
        yield lambda *args, **keys: stack.enter_context(start_desktop(*args, **keys))


@pytest.fixture(scope="package")
def site():
    with pages.form_site() as site:
        yield site


@pytest.fixture(scope="package")
def desktop(site):
    """Shared, since a browser takes a second or two to start."""
    with start_desktop(allowed_domains=[site.target], timeout=60) as desktop:
        yield desktop


@pytest.fixture(scope="module")
def chromium():
    """The watcher's own browser, on the host."""
    from playwright.sync_api import sync_playwright

    if not (program := shutil.which("chromium")):
        backends.skip_unless_it_must_work("Chromium is not installed")
    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=program) as browser:
        yield browser
