"""One real server and one real Chromium, shared by these tests."""

import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import backends
from support.console import LONG_NAME, PASSWORD, SCREENS, Operator
from support.host import TIMEOUT
from support.served import TEMPLATES, serving

CONFIG = f"""{TEMPLATES}
[templates.asks]
review = "ask"
strict_limits = false
[templates.impatient]
review = "always"
approval_timeout = 0.2
strict_limits = false
[templates.desktop]
desktop = true
strict_limits = false
"""
AXE = "axe-core@4.14.1"
OFFLINE = [
    "--disable-background-networking",
    "--disable-component-update",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]
REPORT_VIOLATIONS = "addEventListener('securitypolicyviolation', (event) => { throw Error(event.violatedDirective) })"


@pytest.fixture(scope="session")
def served(tmp_path_factory):
    backends.require("native")
    with serving(tmp_path_factory.mktemp("console"), CONFIG, "--backend=native") as server:
        assert server.stockade("operators", "add", "ada", input=PASSWORD).returncode == 0
        yield server
    assert "Traceback" not in server.log.read_text()


@pytest.fixture(scope="session")
def ada(served):
    with Operator(served.url, "ada") as operator:
        yield operator


@pytest.fixture(scope="session")
def grace(served):
    """A second operator, with a long name."""
    assert served.stockade("operators", "add", LONG_NAME, input=PASSWORD).returncode == 0
    with Operator(served.url, LONG_NAME) as operator:
        yield operator


@pytest.fixture(scope="session")
def axe(tmp_path_factory):
    if not shutil.which("npm"):
        backends.skip_unless_it_must_work("npm is not installed")
    folder = tmp_path_factory.mktemp("axe")
    flags = ["--silent", "--ignore-scripts", "--no-audit", "--no-update-notifier", "--prefer-offline"]
    subprocess.run(["npm", "install", *flags, "--prefix", folder, AXE], check=True, timeout=3 * TIMEOUT)
    return (folder / "node_modules/axe-core/axe.min.js").read_text()


@pytest.fixture
def in_background():
    """Runs a call that will wait for an operator."""
    pool = ThreadPoolExecutor(32)
    yield pool.submit
    pool.shutdown(wait=False)


@pytest.fixture
def create(served):
    from e2b_code_interpreter import Sandbox

    made = []

    def create(template="base", **options):
        made.append(Sandbox.create(template, **{**served.sdk, **options}))
        return made[-1]

    yield create
    with served.client() as client:
        for box in made:
            client.delete(f"/sandboxes/{box.sandbox_id}")


@pytest.fixture(scope="module")
def chromium():
    """For one module only: while it is open, playwright's event loop keeps async tests from running."""
    from playwright.sync_api import expect, sync_playwright

    if not (program := shutil.which("chromium")):
        backends.skip_unless_it_must_work("chromium is not installed")
    expect.set_options(timeout=TIMEOUT * 1000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=OFFLINE)


@pytest.fixture
def screen():
    """`at_both_widths` overrides it."""
    return "desktop"


@pytest.fixture
def blank_page(chromium, screen):
    """Fails the test on a script error, a breach of the page's policy, or a request to anywhere else."""
    context = chromium.new_context(viewport=SCREENS[screen], has_touch=screen == "phone")
    context.add_init_script(REPORT_VIOLATIONS)
    page, faults, addresses = context.new_page(), [], []
    page.on("pageerror", lambda error: faults.append(str(error)))
    page.on("dialog", lambda dialog: faults.append(dialog.message) or dialog.dismiss())
    page.on("request", lambda request: addresses.append(request.url))
    yield page
    context.close()
    assert faults == []
    assert [each for each in addresses if not each.startswith(("http://127.0.0.1:", "data:", "blob:"))] == []


@pytest.fixture
def page(blank_page, served, ada):
    ada.lend_session_to(blank_page)
    blank_page.goto(served.url)
    return blank_page
