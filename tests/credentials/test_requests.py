"""Rules by method and path, and changes to what a sandbox may reach."""

import asyncio
import threading

import pytest
from gate.logs import records_of
from gate.web import Site
from support.host import eventually

from credentials.test_swapping import BEARER, HELD, curl
from stockade import AsyncSandbox, Decision, PolicyError
from stockade.gate.network import registries
from stockade.policy import domains

AMBIGUOUS = [
    *("/repos/acme/../other", "/repos/acme/%2e%2e/other", "/repos/acme/.%2E/other", "/repos/acme/..;/other"),
    *("/repos/acme/a%2fb", "/repos/acme/a%5Cb", "/repos/acme/..\\other", "/repos/acme/%252e%252e/other"),
    *("/repos/acme//x", "/repos/acme/./x", "/repos/acme/%00", "/repos/acme/%c0%ae%c0%ae/x", "/repos/acme/..%20/x"),
    *("/repos/acme/%ef%bc%8e%ef%bc%8e/x", "/repos/acme/%zz", "/repos/acme/a#b", "/repos/acme/a%3fb"),
]


@pytest.mark.parametrize(
    ("rule", "allowed", "refused"),
    [
        (
            "GET a.test/repos/acme/*",
            ["GET /repos/acme/x/y", "HEAD /repos/acme/"],
            ["GET /repos/acmeish", "PUT /repos/acme/x"],
        ),
        ("get, post a.test", ["POST /x"], ["DELETE /x", "get /x"]),
        ("a.test/repos/*/issues", ["PUT /repos/x/issues"], ["GET /repos/x/y/issues", "GET /repos/x/issues/1"]),
        ("GET a.test/", ["GET /"], ["GET /x"]),
    ],
)
def test_what_a_rule_allows(rule, allowed, refused):
    entry = domains.parse_entry(domains.read_entry(rule))
    assert [each for each in allowed + refused if entry.allows(*each.split())] == allowed


@pytest.mark.parametrize(
    "entry", ["FETCH a.test", "a.test/", "GET a.test/a/../b", "a.test/a?b=1", "tcp://a.test", "@x"]
)
def test_a_rule_that_cannot_mean_what_it_says_is_refused(make_box, entry):
    with pytest.raises(PolicyError, match="allowed_domains"):
        make_box(allowed_domains=[entry])


@pytest.mark.parametrize("is_tls", [True, False])
def test_a_denial_names_its_rule_in_the_result_and_in_the_log(make_box, make_api, is_tls):
    api = make_api(is_tls=is_tls)
    rule = f"GET {api.host}/repos/acme/*"
    box = make_box(allowed_domains=[rule, api.host, api.address], review="log")
    done = box.commands.run(f"curl -s {api.url}/repos/acme/shop --next -s -X DELETE {api.url}/repos/acme/shop")
    (denial,) = done.denials
    assert (denial.rule, denial.target) == ("allowed_domains", f"DELETE {api.host}/repos/acme/shop")
    assert rule in denial.message and done.stdout == f"hello{denial.message}\n"
    decisions = sorted(
        (each.body["decision"] for each in records_of(box, "connection")), key=lambda each: each["allow"]
    )
    assert [each.get("entry") or each["reason"] for each in decisions] == [denial.message, rule]
    assert [each.method for each in api.requests] == ["GET"]


def test_a_path_that_two_parsers_could_read_differently_is_refused(make_box, api):
    box = make_box(allowed_domains=[f"GET {api.host}/repos/acme/*", api.address], review="log")
    tricks = [f"--request-target '{path}'" for path in [*AMBIGUOUS, "/repos/acme/" + "x" * 8192]]
    tricks += [
        f"--request-target '/repos/acme/x?{key}=PUT'" for key in ("_method", "%5Fmethod", "a;.METHOD", "$httpMethod")
    ]
    tricks += [
        f"--request-target /repos/acme/x -H '{name}: /'" for name in ("X-HTTP-Method-Override", "X-Original-URL")
    ]
    for trick in tricks:
        assert "another path or method" in curl(box, api.url, trick), trick
    assert api.requests == []
    assert curl(box, f"{api.url}/repos/acme/a%20b/.github/v1.2?q=../..", "") == "hello"


def test_a_body_cannot_become_a_second_request(make_box):
    with Site("https") as site:  # like many a server, it closes the connection if it is asked to
        box = make_box(allowed_domains=[f"GET,POST {site.target}/"])
        for flags in ("-X GET -d x", "-X GET -d x -H 'Transfer-Encoding: chunked'", "-d x", "-H 'Content-Length: 0'"):
            curl(box, site.url, flags)
    assert [each.headers.get("connection") for each in site.requests] == ["close", "close", None, None]


def test_a_name_is_no_way_round_a_rule_for_its_address(make_box, api):
    box = make_box(allowed_domains=[f"GET {api.address}/open/*", f"*:{api.port}"])
    assert "has none of its own" in curl(box, f"http://{api.host}/shut", "")
    box.set_network([f"GET {api.address}/open/*", f"GET *:{api.port}"])
    assert "has none of its own" in curl(box, f"http://{api.host}/shut", "")
    assert api.requests == []


def test_what_is_suggested_for_a_private_address_keeps_the_names_rule(make_box, api):
    box = make_box(allowed_domains=[rule := f"GET {api.host}/open/*"])
    (denial,) = box.commands.run(f"curl {api.url}/open/1").denials
    box.set_network([rule, *denial.missing])
    assert curl(box, f"{api.url}/open/1") == "hello"
    assert "allows only" in curl(box, f"https://{api.address}/shut")


def test_a_rule_holds_even_if_a_secret_names_the_whole_host(holding, api, token):
    box = holding(api, also=[f"GET {api.host}/open/*"])
    assert curl(box, f"{api.url}/open/1") == "hello" and "allows only" in curl(box, f"{api.url}/shut")
    assert api.authorizations == [f"Bearer {token}"]


def test_a_secret_with_a_rule_goes_only_with_those_requests(holding, api, token):
    box = holding(api, hosts=[f"GET {api.host}/mine/*"], also=[f"GET {api.host}/*"])
    assert [curl(box, f"{api.url}/{path}") for path in ("mine/1", "theirs/1")] == ["hello"] * 2
    assert api.authorizations == [f"Bearer {token}", f"Bearer {HELD}"]


def test_set_network_replaces_everything_and_cuts_what_no_longer_passes(holding, api, make_api):
    other = make_api()
    box = holding(api, also=[other.address])
    cut = box.commands.start(f"curl -sSN {BEARER} {api.url}/events")
    kept = box.commands.start(f"curl -sSN https://{other.address}/events")
    assert eventually(lambda: api.requests and other.requests)
    box.set_network(allowed_domains=[other.address])
    assert cut.wait().exit_code != 0
    other.go_on.set()
    assert kept.wait().outcome == "ok"
    assert "403" in curl(box, api.url) and len(api.requests) == 1
    with box.fork() as child:
        assert child.policy.allowed_domains == box.info().policy.allowed_domains == (other.address,)


def test_set_network_can_open_a_sandbox_that_had_none_and_add_a_rule(box, api):
    assert box.run_code("import requests").outcome == "ok"
    box.set_network([f"GET {api.host}/a", api.address])
    assert box.run_code(f"[requests.get('{api.url}/' + each).status_code for each in 'ab']").text == "[200, 403]"


def test_a_paused_sandbox_is_locked_before_it_runs_again(holding, api):
    box = holding(api)
    box.commands.start("sleep 600")
    box.pause()
    box.set_network([])
    done = [each.body["code"] for each in sorted(records_of(box, "control"), key=lambda each: each.seq)]
    assert done.index("set the network to none") < done.index("resume")


def test_a_slow_call_does_not_undo_a_later_one(backend, monkeypatch):
    go_on = threading.Event()
    monkeypatch.setattr(registries, "read", lambda entries: go_on.wait(60) and registries.Registries())

    async def main():
        async with AsyncSandbox(backend=backend) as box:
            calls = [asyncio.create_task(box.set_network(each)) for each in (["@pip"], [])]
            await asyncio.wait(calls, timeout=0.5)
            go_on.set()
            await asyncio.gather(*calls)
            return box.policy.allowed_domains

    assert asyncio.run(main()) == ()


def test_a_bad_list_leaves_the_network_as_it_was(holding, api):
    box = holding(api)
    with pytest.raises(PolicyError):
        box.set_network(["https://site.test/"])
    assert curl(box, api.url) == "hello"


@pytest.mark.parametrize(("answer", "questions", "heard"), [(False, 2, 0), (True, 2, 2), ("sandbox", 1, 2)])
def test_an_unlisted_host_is_asked_about(make_box, api, resolver, answer, questions, heard):
    asked = []

    def approver(request):
        asked.append((request.kind, request.details))
        return Decision(True, scope="sandbox") if answer == "sandbox" else answer

    box = make_box(allowed_domains=["@ask", api.address], approver=approver, review="log")
    for _ in range(2):
        curl(box, api.url, "--insecure")
    assert asked == [("connection", {"host": "site.test", "port": api.port})] * questions
    assert (len(api.requests), len(resolver.asked)) == (heard, heard)


def test_a_yes_opens_no_private_address(make_box, api):
    box = make_box(allowed_domains=["@ask"], approver=lambda request: True, review="log")
    assert "403" in curl(box, api.url, "--insecure")
    assert api.requests == []
