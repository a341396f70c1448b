import json
import struct

import pytest
from e2b_code_interpreter import Sandbox
from support import backends
from support.served import TEMPLATES, serving

from stockade import AuditLog

MORE_TEMPLATES = """
[templates.small]
strict_limits = false
memory = "128m"
disk = "4m"
max_file_size = "2m"
max_output = "100k"
lifetime = 60
max_lifetime = 100
[templates.strict]
strict_limits = false
review = "block"
modules = []
commands = ["echo", "sleep"]
[templates.hasty]
strict_limits = false
timeout = 0.3
[templates.online]
strict_limits = false
allowed_domains = ["*.site.test", "other.test:8443"]
"""


@pytest.fixture(scope="session")
def served(tmp_path_factory):
    backends.require("native")
    with serving(tmp_path_factory.mktemp("served"), TEMPLATES + MORE_TEMPLATES, "--backend=native", "--drain=0") as one:
        yield one
        assert "Traceback" not in one.log.read_text()


@pytest.fixture(autouse=True)
def no_proxy(monkeypatch):
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    monkeypatch.setenv("no_proxy", "127.0.0.1")


@pytest.fixture
def create(served):
    """Takes the arguments of the SDK's `Sandbox.create`, and kills what it made when the test ends."""
    made = []

    def make(template=None, **options):
        made.append(Sandbox.create(template, **{**served.sdk, **options}))
        return made[-1]

    yield make
    for each in made:
        each.kill()


@pytest.fixture
def account(served):
    """Keyword arguments for the SDK's calls about volumes and secrets."""
    return {name: value for name, value in served.sdk.items() if name != "sandbox_url"}


@pytest.fixture
def sandbox(create):
    return create()


@pytest.fixture
def api(served):
    with served.client() as client:
        yield client


@pytest.fixture
def direct(served):
    """Makes an HTTP client for a sandbox's own routes."""
    clients = []

    def make(sandbox):
        clients.append(client := served.client())
        client.headers = {"E2b-Sandbox-Id": sandbox.sandbox_id, "X-Access-Token": sandbox._envd_access_token}
        return client

    yield make
    for client in clients:
        client.close()


@pytest.fixture
def framed():
    """The arguments for posting messages to a streaming call."""

    def arguments(*messages):
        texts = [json.dumps(each).encode() for each in messages]
        content = b"".join(struct.pack(">BI", 0, len(text)) + text for text in texts)
        return {"content": content, "headers": {"Content-Type": "application/connect+json"}}

    return arguments


@pytest.fixture
def records(served):
    return lambda sandbox, *kinds: list(
        AuditLog(served.home / "audit.db").records(sandbox=sandbox.sandbox_id, kinds=kinds)
    )
