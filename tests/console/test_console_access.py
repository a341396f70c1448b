"""Who gets in, and who does not."""

import asyncio
import re

import httpx
import pytest
from support.console import PASSWORD, Operator

from stockade.server.console import sessions
from stockade.server.console.live import ServerConsole
from stockade.server.credentials import OperatorStore
from stockade.server.problems import Problem
from stockade.server.throttle import Throttle

API = ServerConsole.__new__(ServerConsole).api_routes()  # listing them needs no state
ROUTES = [(min(each.methods), re.sub("{.*}", "1", each.path)[1:]) for each in API]
OPEN = [("GET", "welcome"), ("POST", "setup"), ("POST", "session")]
GUARDED = [each for each in ROUTES if each not in OPEN]


def test_every_route_needs_both_halves_of_a_session_and_no_key_will_do(served, ada):
    ((name, cookie),) = ada.cookies.items()
    attempts = [
        {},
        {"Cookie": f"{name}={cookie}"},
        {"X-Console-Token": ada.headers["X-Console-Token"]},
        {"X-API-Key": served.key, "Authorization": f"Bearer {served.key}"},
        {"Cookie": f"{name}={served.key}", "X-Console-Token": served.key},
    ]
    assert len(GUARDED) >= 10
    with Operator(served.url) as nobody:
        for headers in attempts:
            assert {nobody.request(*route, headers=headers, json={}).status_code for route in GUARDED} == {401}
        assert nobody.post("session", json={"name": "environment", "password": served.key}).status_code == 401


@pytest.mark.parametrize(
    "headers",
    [{"Sec-Fetch-Site": "same-site"}, {"Origin": "http://127.0.0.1:1"}, {"Origin": "null"}, {"Origin": "http://["}],
)
def test_another_sites_page_is_refused_even_with_a_session(ada, headers):
    for route in set(ROUTES) - {("GET", "welcome")}:
        assert ada.request(*route, headers=headers, json={}).status_code == 403


def test_the_cookie_and_the_headers(served):
    with Operator(served.url) as client:
        given = {"name": "ada", "password": PASSWORD}
        behind_tls = {"Origin": "https://stockade.invalid", "Sec-Fetch-Site": "same-origin"}
        reply = client.post("session", json=given, headers=behind_tls)
        attributes = set(reply.headers["set-cookie"].lower().split("; "))
        assert attributes >= {"httponly", "samesite=strict", "path=/console", "secure"}
        for path in ("", "static/app.js", "static/icon.svg", "static/..%2Fapp.py", "api/overview", "missing"):
            headers = client.get(f"{served.url}/console/{path}").headers
            assert "default-src 'none'" in headers["content-security-policy"]
            assert "unsafe" not in headers["content-security-policy"]
            assert (headers["x-content-type-options"], headers["cache-control"]) == ("nosniff", "no-store")
        assert client.get(f"{served.url}/console/static/..%2Fapp.py").status_code == 404


def test_signing_out_a_new_password_and_removal_each_end_a_session(served):
    assert served.stockade("operators", "add", "bob", input=f"{PASSWORD}\r\n").returncode == 0
    with Operator(served.url, "bob") as first, Operator(served.url, "bob") as second:
        kept = httpx.Cookies(first.cookies)
        first.delete("session")
        first.cookies = kept
        assert (first.get("overview").status_code, second.get("overview").status_code) == (401, 200)
        assert served.stockade("operators", "password", "bob", input="another made-up phrase").returncode == 0
        assert second.get("overview").status_code == 401
    with Operator(served.url, "bob", "another made-up phrase") as third:
        assert third.read("overview")["operator"] == "bob"
        assert served.stockade("operators", "remove", "bob").returncode == 0
        assert third.get("overview").status_code == 401


async def test_guesses_at_once_are_throttled_and_a_session_expires(tmp_path, monkeypatch):
    monkeypatch.setenv("STOCKADE_HOME", str(tmp_path))
    door = sessions.Sessions(OperatorStore())
    token = door.setup_token
    with pytest.raises(Problem, match="set-up link"):
        await door.set_up("wrong", "ada", PASSWORD)
    given = await door.set_up(token, "ada", PASSWORD)
    guesses = [door.sign_in("ada", password, "192.0.2.1") for password in [*"12345", PASSWORD]]
    refusals = await asyncio.gather(*guesses, return_exceptions=True)
    assert [each.status for each in refusals] == [401] * 5 + [429]
    session = door.find(given.cookie, given.token)
    monkeypatch.setattr(sessions.time, "time", lambda: session.ends)
    with pytest.raises(Problem, match="lasts 12 hours"):
        door.find(given.cookie, given.token)
    OperatorStore().remove("ada")
    with pytest.raises(Problem, match="used up"):
        await door.set_up(token, "eve", PASSWORD)


def test_the_throttle_recovers_and_one_address_cannot_lock_an_operator_out():
    now = [1000.0]
    throttle = Throttle(lambda: now[0])
    assert [throttle.charge("Ada", f"2001:db8::{each}") for each in range(7)] == [0] * 5 + [60] * 2
    for _ in range(100):
        assert throttle.charge("ada", "192.0.2.1") == 0
        throttle.refund("ada", "192.0.2.1")
    now[0] += 60
    assert [throttle.charge("ada", "2001:db8::1") for _ in range(2)] == [0, 60]
    assert sum(not throttle.charge(f"name-{each}", "192.0.2.2") for each in range(100)) == 20
    assert sum(not throttle.charge("bob", f"198.51.100.{each}") for each in range(100)) == 50


@pytest.mark.parametrize(
    ("method", "path", "body", "status"),
    [
        ("POST", "session", b"{", 400),
        ("POST", "session", b'{"name": "\xff", "password": ""}', 400),
        ("POST", "session", b'{"name": "\\ud800", "password": ""}', 400),
        ("POST", "session", b" " * 100_000, 413),
        ("POST", "approvals/1", b'{"allow": "yes"}', 400),
        ("POST", "approvals/1", b'{"allow": true, "by": "someone else"}', 400),
        ("POST", "approvals/1", b'{"allow": true}', 404),
        ("GET", "audit?kind=nonsense", None, 400),
        ("GET", "audit?since=0001-01-01T00:00:00%2B23:00", None, 400),
        ("GET", f"audit?before={10**30}", None, 400),
        ("GET", "audit?text=%00%ff'%22", None, 200),
        ("GET", f"audit/{10**30}", None, 404),
        ("GET", "sandboxes/%00", None, 404),
        ("DELETE", "sandboxes/missing", None, 404),
        ("GET", "../view/made-up/", None, 401),
    ],
    ids=lambda each: str(each)[:30],
)
def test_bad_requests_are_told_why(served, ada, method, path, body, status):
    url = httpx.URL(f"{served.url}/console/api/").join(path)
    reply = ada.request(method, url, content=body, headers={"Content-Type": "application/json"})
    assert reply.status_code == status
    assert status == 200 or reply.json()["message"]
