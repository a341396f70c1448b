"""A secret, and a client that knows of no proxy, on every backend."""

import pytest
from gate.web import GREETING, Resolver, Site, authority
from support.host import made_up_secret

from stockade import Secret

FETCH = """
import os, sys, urllib.request as r
opener = r.build_opener(*[r.ProxyHandler({})] * (sys.argv[2] == "direct"))
print(opener.open(r.Request(sys.argv[1], headers={"Authorization": os.environ["TOKEN"]})).read().decode(), end="")
"""


@pytest.fixture
def site(monkeypatch, tmp_path):
    Resolver(monkeypatch).answers = {"site.test": ["127.0.0.1"]}
    authority().cert_pem.write_to_path(roots := str(tmp_path / "ca.pem"))
    monkeypatch.setenv("SSL_CERT_FILE", roots)
    with Site("https") as site:
        yield site


def test_a_secret_is_swapped_with_and_without_the_proxy_variables(make_box, site, resolves_names):
    token, host = made_up_secret(), f"site.test:{site.port}"
    box = make_box(secrets={"TOKEN": Secret(token, hosts=[host])}, allowed_domains=[site.target])

    def fetch(url, how):
        return box.commands.run(["python", "-c", FETCH, url, how])

    assert (run := fetch(f"https://{host}", "proxy")).stdout == GREETING, run
    direct = fetch(f"https://{host}", "direct")
    assert [each.headers["authorization"] for each in site.requests] == [token] * (1 + resolves_names), direct
    if resolves_names:
        assert [each.target for each in fetch("https://other.test", "direct").denials] == ["other.test"]
        # A low port gets as far as the gate.
        box.set_network(["site.test"])
        assert [each.target for each in fetch("https://site.test", "direct").denials] == ["site.test:443"]
