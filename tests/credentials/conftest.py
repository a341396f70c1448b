import contextlib

import pytest
from gate.web import Resolver, authority
from support.host import made_up_secret

from credentials.api import Api
from stockade import Secret


@pytest.fixture(autouse=True)
def resolver(monkeypatch):
    resolver = Resolver(monkeypatch)
    resolver.answers = {name: ["127.0.0.1"] for name in ("site.test", "www.site.test", "other.test")}
    return resolver


@pytest.fixture(scope="session")
def ca_file(tmp_path_factory):
    authority().cert_pem.write_to_path(path := str(tmp_path_factory.mktemp("roots") / "ca.pem"))
    return path


@pytest.fixture(autouse=True)
def the_host_trusts_the_mocks(monkeypatch, ca_file):
    monkeypatch.setenv("SSL_CERT_FILE", ca_file)


@pytest.fixture
def make_api():
    with contextlib.ExitStack() as stack:
        yield lambda **keys: stack.enter_context(contextlib.closing(Api(**keys)))


@pytest.fixture
def api(make_api):
    return make_api()


@pytest.fixture
def token():
    return f"ghp_{made_up_secret()}/+="


@pytest.fixture
def holding(make_box, token):
    """A sandbox with $TOKEN for this API. A name with a private address needs that address listed too."""

    def make(api, value=token, hosts=None, also=(), **keys):
        secrets = {"TOKEN": Secret(value, hosts=hosts or [api.host])}
        return make_box(secrets=secrets, allowed_domains=[api.address, *also], review="log", **keys)

    return make
