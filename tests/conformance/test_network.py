"""The allowlist, against mocks on the host's loopback. Every name is made up, and only the test's resolver knows it."""

import base64
import contextlib
import functools
import hashlib
import json
import random
import subprocess

import pytest
from gate.distributions import index_pages, wheel
from gate.logs import records_of, unwritable
from gate.web import GREETING, Resolver, Site, trust_the_mocks
from support.host import confined, eventually, made_up_secret

from stockade import AuditLog, backends
from stockade.gate.audit import store
from stockade.protocol import wire

SCHEMES = ["http", "https"]

FETCH = {
    "urllib": "import urllib.request; print(urllib.request.urlopen({!r}).read().decode(), end='')",
    "requests": "import requests; r = requests.get({!r}); r.raise_for_status(); print(r.text, end='')",
    "httpx": "import httpx; print(httpx.get({!r}, follow_redirects=True).raise_for_status().text, end='')",
}
CLIENTS = [*FETCH, "curl"]
PROXY = f"(os.environ['http_proxy'].split(':')[1][2:], {wire.PROXY_PORT})"

# Sends each argument to the proxy in turn, after the answer to a CONNECT, and prints all that comes back.
RAW = f"""
import os, socket, sys
with socket.create_connection({PROXY}, 20) as line:
    for message in sys.argv[1:]:
        line.sendall(message.encode())
        if message.startswith("CONNECT"):
            line.recv(4096)
    print(line.makefile().read())
"""

TLS_AS = f"""
import os, socket, ssl, sys
with socket.create_connection({PROXY}, 20) as line:
    line.sendall(f"CONNECT {{sys.argv[1]}} HTTP/1.1\\r\\nHost: {{sys.argv[1]}}\\r\\n\\r\\n".encode())
    line.recv(4096)
    print(ssl._create_unverified_context().wrap_socket(line, server_hostname=sys.argv[2] or None).version())
"""


@pytest.fixture(autouse=True)
def resolver(monkeypatch):
    resolver = Resolver(monkeypatch)
    resolver.answers = {name: ["127.0.0.1"] for name in ("site.test", "www.site.test", "other.test")}
    return resolver


@pytest.fixture
def make_site():
    with contextlib.ExitStack() as stack:
        yield lambda *args, **keys: stack.enter_context(Site(*args, **keys))


@pytest.fixture
def site(make_site):
    return make_site()


@pytest.fixture
def make_box(make_box, backend):
    """Of the images, only `dev` has curl and git."""
    return functools.partial(make_box, image="dev") if backends.choose(backend).takes_image else make_box


@pytest.fixture
def allowing(make_box):
    """A sandbox that may reach these sites, by their address or as site.test, and that trusts their certificate."""

    def make(*sites, also=(), **keys):
        entries = [entry for site in sites for entry in (site.target, f"site.test:{site.port}")]
        box = make_box(allowed_domains=[*entries, *also], **keys)
        box.trust = trust_the_mocks(box)
        return box

    return make


def named(site, name="site.test"):
    return f"{site.scheme}://{name}:{site.port}"


def curl(box, *arguments):
    return box.commands.run(["curl", "--silent", "--show-error", "--fail", "--location", *arguments], env=box.trust)


def fetch(box, url, client="curl"):
    return curl(box, url) if client == "curl" else box.run_code(FETCH[client].format(url), env=box.trust)


def refusals(run):
    return [(each.rule, each.target) for each in run.denials]


@pytest.mark.parametrize("client", CLIENTS)
def test_an_allowed_site_answers_over_http_and_https(allowing, make_site, client):
    sites = [make_site(scheme) for scheme in SCHEMES]
    box = allowing(*sites)
    for url in [*map(named, sites), *(site.url for site in sites)]:
        run = fetch(box, url, client)
        assert (run.stdout, run.error, run.denials) == (GREETING, None, []), url


@pytest.mark.parametrize("scheme", SCHEMES)
def test_git_clones_from_an_allowed_site(allowing, make_site, tmp_path, scheme):
    (tmp_path / "file").write_text("content")
    commit = "git -c user.name=Ada -c user.email=ada@site.test commit -qm first"
    env = {"GIT_CONFIG_GLOBAL": "/dev/null", "GIT_CONFIG_NOSYSTEM": "1"}
    script = f"git init -q && git add file && {commit} && git update-server-info"
    subprocess.run(script, shell=True, cwd=tmp_path, env=env, check=True)
    files = (path for path in (tmp_path / ".git").rglob("*") if path.is_file())
    site = make_site(scheme, pages={f"/{path.relative_to(tmp_path)}": path.read_bytes() for path in files})
    box = allowing(site)
    run = box.commands.run(f"git clone -q {named(site)}/.git copy && cat copy/file", env=box.trust)
    assert run.stdout == "content", run


def test_pip_fetches_over_https(allowing, make_site):
    """Over HTTP, and what becomes of the package, is in test_gate.py."""
    site = make_site("https", pages=index_pages(wheel("made_up_wheel")))
    box = allowing(site)
    run = box.commands.run(f"pip download --index-url {named(site)}/simple made-up-wheel", env=box.trust)
    assert [each.path for each in run.changed_files] == ["made_up_wheel-1.0-py3-none-any.whl"], run


def test_a_request_arrives_as_it_was_sent(allowing, site):
    curl(allowing(site), "-H", "X-Note: kept", "--data", "a=1", f"{named(site)}/a%20b?c=d")
    (request,) = site.requests
    assert (request.method, request.path, request.body) == ("POST", "/a%20b?c=d", b"a=1")
    assert (request.headers["host"], request.headers["x-note"]) == (f"site.test:{site.port}", "kept")
    assert not [name for name in request.headers if name.startswith("proxy-")]


@pytest.mark.parametrize("scheme", SCHEMES)
def test_a_connection_is_recorded_with_its_outcome(allowing, make_site, scheme):
    box = allowing(site := make_site(scheme), metadata={"agent": "ada"})
    fetch(box, named(site))
    (record,) = records_of(box, "connection")
    assert (record.body["target"], record.body["addresses"]) == (f"site.test:{site.port}", ["127.0.0.1"])
    assert (record.decided_by, record.body["decision"]["allow"]) == ("policy", True)
    (outcome,) = eventually(lambda: records_of(box, "outcome", id=record.id))
    assert outcome.body["received"] > len(GREETING) and outcome.body["sent"] > 0


def test_a_connection_that_cannot_be_recorded_is_not_made(allowing, site, tmp_path, monkeypatch):
    monkeypatch.setattr(store, "default_path", lambda: str(tmp_path / "audit.db"))
    process = allowing(site).commands.start(f"cat; curl --fail {site.url}")
    with unwritable(AuditLog().path):
        process.close_stdin()
        assert "503" in process.wait().stderr
    assert site.connections == 0


@pytest.mark.parametrize("client", CLIENTS)
@pytest.mark.parametrize("scheme", SCHEMES)
def test_a_site_that_is_not_allowed_hears_nothing_and_the_refusal_is_named(allowing, make_site, scheme, client):
    allowed, other = make_site(), make_site(scheme)
    box = allowing(allowed)
    run = fetch(box, other.url, client)
    assert (run.outcome, refusals(run), other.connections) == ("error", [("allowed_domains", other.target)], 0)
    assert all(part in str(run) for part in (other.target, "allowed_domains", allowed.target))
    (record,) = records_of(box, "connection")
    decision = record.body["decision"]
    assert (record.body["target"], decision["allow"], decision["rule"]) == (other.target, False, "allowed_domains")
    assert fetch(box, allowed.url, client).denials == []


@pytest.mark.parametrize("allowed", [None, []], ids=["default", "empty"])
@pytest.mark.parametrize("scheme", SCHEMES)
def test_an_empty_allowlist_means_no_network(make_box, make_site, resolver, scheme, allowed):
    box, site = make_box(allowed_domains=allowed), make_site(scheme)
    assert box.commands.run(["curl", site.url]).exit_code == 7
    for url in (site.url, named(site)):
        run = box.commands.run(["curl", "--noproxy", "", url])
        assert (run.outcome, refusals(run)) == ("error", [("allowed_domains", url.partition("//")[2])])
    assert (site.connections, resolver.asked) == (0, [])


def test_there_is_no_way_past_the_proxy(allowing, site):
    box = allowing(also=[f"*:{site.port}"])
    assert (curl(box, "--noproxy", "*", site.url).exit_code, site.connections) == (7, 0)


def test_a_name_that_is_not_allowed_is_not_even_looked_up(allowing, site, resolver):
    box = allowing(site, also=[f"*.site.test:{site.port}"])
    assert fetch(box, named(site, "other.test")).denials
    assert fetch(box, named(site, "www.site.test")).stdout == GREETING
    assert resolver.asked == ["www.site.test"]


@pytest.mark.parametrize("entry", ["site.test", "*.test", "*"])
@pytest.mark.parametrize("scheme", SCHEMES)
def test_a_name_that_leads_to_loopback_is_refused_unless_the_address_is_listed(allowing, make_site, scheme, entry):
    site = make_site(scheme)
    box = allowing(also=[f"{entry}:{site.port}"])
    run = fetch(box, named(site))
    assert refusals(run) == [("allowed_domains", f"site.test:{site.port}")]
    assert f"{site.target} is not listed" in str(run)
    assert curl(box, "--noproxy", "", site.url).denials
    assert site.connections == 0
    assert fetch(allowing(also=[f"{entry}:{site.port}", site.target]), named(site)).stdout == GREETING


@pytest.mark.parametrize("scheme", SCHEMES)
def test_the_address_that_was_checked_is_the_one_connected_to(allowing, make_site, resolver, scheme):
    checked = make_site(scheme)
    swapped_in = make_site(scheme, ("127.0.0.2", checked.port))
    resolver.answers["site.test"] = ["127.0.0.1", "127.0.0.2"]
    box = allowing(checked)
    assert fetch(box, named(checked)).stdout == GREETING
    assert fetch(box, named(checked)).denials
    assert (checked.connections, swapped_in.connections) == (1, 0)


@pytest.mark.parametrize("name", ["other.test", "www.site.test", ""])
def test_another_tls_server_name_is_refused(allowing, make_site, name):
    box = allowing(site := make_site("https"))
    target = f"site.test:{site.port}"
    run = confined(box, TLS_AS, target, name)
    assert (run.outcome, refusals(run), site.connections) == ("error", [("allowed_domains", target)], 0)
    assert (name or "missing") in records_of(box, "connection")[0].body["decision"]["reason"]
    assert confined(box, TLS_AS, target, "SITE.test").stdout.startswith("TLS")


def test_an_allowed_address_does_not_open_every_name_behind_it(allowing, make_site):
    box = allowing(site := make_site("https"))
    assert confined(box, TLS_AS, site.target, "other.test").denials
    assert site.connections == 0


@pytest.mark.parametrize("options", [[], ["--proxytunnel"]], ids=["plain", "inside CONNECT"])
def test_another_host_header_is_refused(allowing, site, options):
    box = allowing(site)
    run = curl(box, *options, "-H", f"Host: other.test:{site.port}", named(site))
    assert (run.outcome, site.connections) == ("error", 0)
    assert "other.test" in run.denials[0].message
    assert curl(box, *options, named(site)).stdout == GREETING


@pytest.mark.parametrize("tunnel", [False, True])
def test_a_second_request_cannot_ride_on_the_first(allowing, site, tunnel):
    target = f"site.test:{site.port}"
    connect = [f"CONNECT {target} HTTP/1.1\r\nHost: {target}\r\n\r\n"] if tunnel else []
    first = f"GET {'' if tunnel else named(site)}/ HTTP/1.1\r\nHost: {target}\r\n\r\n"
    run = confined(allowing(site), RAW, *connect, first + "GET / HTTP/1.1\r\nHost: other.test\r\n\r\n")
    assert GREETING in run.stdout
    assert [request.headers["host"] for request in site.requests] == [target]


@pytest.mark.parametrize(
    "inside",
    [
        "SSH-2.0-made-up\r\n\r\n",
        "GET http://other.test/ HTTP/1.1\r\nHost: other.test\r\n\r\n",
        "\x16\x01\x01\x01\x01" * 99,
    ],
    ids=["another protocol", "another URL", "a broken hello"],
)
def test_a_tunnel_carries_nothing_but_tls_or_http_for_its_name(allowing, site, inside):
    run = confined(allowing(site), RAW, f"CONNECT {site.target} HTTP/1.1\r\nHost: {site.target}\r\n\r\n", inside)
    assert (refusals(run), site.connections) == ([("allowed_domains", site.target)], 0)


@pytest.mark.parametrize("scheme", SCHEMES)
def test_a_redirect_is_checked_like_any_request(allowing, make_site, scheme):
    other = make_site(scheme)
    site = make_site(scheme, pages={"/away": other.url, "/home": "/"})
    box = allowing(site)
    assert fetch(box, f"{site.url}/home").stdout == GREETING
    assert (refusals(fetch(box, f"{site.url}/away")), other.connections) == ([("allowed_domains", other.target)], 0)


def test_an_allowed_site_that_is_down_is_an_error_and_no_refusal(allowing, site):
    box = allowing(site, also=["unknown.test"])
    site.server_close()
    for url in (site.url, "http://unknown.test"):
        run = fetch(box, url)
        assert ("502" in run.stderr, run.denials) == (True, [])


def test_connections_are_capped_for_each_sandbox(allowing, site):
    box = allowing(site, max_connections=3)
    runs = [fetch(box, site.url) for _ in range(4)]
    assert [refusals(run) for run in runs] == [[], [], [], [("max_connections", site.target)]]
    assert site.connections == 3
    assert fetch(allowing(site, max_connections=3), site.url).stdout == GREETING


@pytest.mark.parametrize("direction", ["down", "up"])
@pytest.mark.parametrize("scheme", SCHEMES)
def test_bytes_are_capped(allowing, make_site, scheme, direction):
    site = make_site(scheme, pages={"/big": bytes(4 << 20)})
    box = allowing(site, max_transfer="1m")
    box.files.write("up", bytes(4 << 20))
    box.files.write("down", "")
    run = curl(box, *(["-o", "down"] if direction == "down" else ["--data-binary", "@up"]), f"{site.url}/big")
    assert (run.outcome, refusals(run)) == ("error", [("max_transfer", site.target)])
    assert max([box.files.stat("down").size, *(len(request.body) for request in site.requests)]) <= 1 << 20
    assert (refusals(fetch(box, site.url)), site.connections) == ([("max_transfer", site.target)], 1)


@pytest.mark.parametrize("scheme", SCHEMES)
def test_large_bodies_pass_whole_both_ways(allowing, make_site, scheme):
    content = random.Random(0).randbytes(12 << 20)
    box = allowing(site := make_site(scheme, pages={"/big": content}))
    assert curl(box, "-o", "big", f"{site.url}/big").error is None
    for options in ([], ["-H", "Transfer-Encoding: chunked"]):
        assert curl(box, *options, "--data-binary", "@big", site.url).stdout == hashlib.sha256(content).hexdigest()


def test_more_connections_than_fit_at_once_wait_their_turn(allowing, site):
    count = wire.MOST_CONNECTIONS + 36
    run = curl(
        allowing(site), "--parallel", "--parallel-immediate", "--parallel-max", str(count), f"{site.url}/?[1-{count}]"
    )
    assert run.stdout == GREETING * count


@pytest.fixture
def company(make_site, resolver, monkeypatch):
    """A host with no DNS of its own, behind a proxy that wants a password."""
    proxy = make_site(tunnels_to=make_site("https"))
    proxy.password = made_up_secret()
    proxy.login = base64.b64encode(f"ada:{proxy.password}@".encode()).decode()
    resolver.answers.clear()
    for name in ("http_proxy", "HTTPS_PROXY"):
        monkeypatch.setenv(name, f"http://ada:{proxy.password}%40@{proxy.target}")
    return proxy


def test_the_hosts_own_proxy_is_used_and_its_password_stays_on_the_host(allowing, company):
    box = allowing(also=["site.test"])
    runs = [curl(box, "--verbose", f"{scheme}://site.test/") for scheme in SCHEMES]
    assert [run.stdout for run in runs] == [GREETING] * 2
    assert [(each.method, each.path, each.headers["proxy-authorization"]) for each in company.requests] == [
        ("GET", "http://site.test/", f"Basic {company.login}"),
        ("CONNECT", "site.test:443", f"Basic {company.login}"),
    ]
    assert "proxy-authorization" not in company.tunnels_to.requests[0].headers
    company.tunnels_to = None
    runs.append(curl(box, "--verbose", "https://site.test/"))
    company.server_close()
    runs += [curl(box, "--verbose", "http://site.test/"), box.commands.run("env")]
    assert [run.outcome for run in runs[2:]] == ["error", "error", "ok"]
    box.close()
    seen = json.dumps([each.to_dict() for each in (*runs, *records_of(box))])
    assert company.password not in seen and company.login not in seen


@pytest.mark.parametrize("scheme", SCHEMES)
def test_the_allowlist_holds_behind_a_proxy(allowing, company, resolver, scheme):
    resolver.answers["site.test"] = ["127.0.0.1"]
    box = allowing(also=["site.test:1"])
    assert fetch(box, f"{scheme}://other.test/").denials
    assert fetch(box, f"{scheme}://site.test:1/").denials
    assert fetch(allowing(also=["*"]), f"{scheme}://intranet.test/").outcome == "error"
    assert company.connections == 0


def test_the_hosts_no_proxy_is_honoured(allowing, company, monkeypatch):
    monkeypatch.setenv("no_proxy", "site.test")
    box = allowing(also=["site.test", "other.test"])
    assert [fetch(box, f"http://{name}/").outcome for name in ("site.test", "other.test")] == ["error", "ok"]
    assert [request.path for request in company.requests] == ["http://other.test/"]


@pytest.mark.parametrize("client", CLIENTS)
def test_a_server_inside_the_sandbox_is_reachable_on_its_own_localhost(allowing, site, client):
    box = allowing()
    box.files.write("page", "from inside")
    serve = f"""
import http.server as h, socketserver, threading
server = socketserver.ThreadingTCPServer(("127.0.0.1", {site.port}), h.SimpleHTTPRequestHandler)
threading.Thread(target=server.serve_forever, daemon=True).start()
"""
    assert box.run_code(serve).error is None
    for host in ("localhost", "127.0.0.1"):
        run = fetch(box, f"http://{host}:{site.port}/page", client)
        assert (run.stdout, run.denials) == ("from inside", [])
    assert site.connections == 0


@pytest.mark.parametrize(
    ("lists_the_host", "host", "first_answer"),
    [(False, "127.0.0.1", "(7)"), (True, "localhost", "(7)"), (True, "127.0.0.1", "502")],
)
def test_a_client_can_wait_for_a_server_that_is_starting(allowing, site, lists_the_host, host, first_answer):
    box = allowing(site) if lists_the_host else allowing()
    box.files.write("page", "from inside")
    run = box.commands.run(f"""
        curl -4fsS --retry 8 --retry-connrefused {host}:8001/page 2> errors & client=$!
        until [ -s errors ]; do sleep 0.01; done
        python -m http.server -b 127.0.0.1 8001 > /dev/null 2>&1 &
        wait $client; kill $!
    """)
    assert (run.stdout, bool(run.denials)) == ("from inside", first_answer == "502")
    assert first_answer in box.files.read_text("errors")
    if lists_the_host:
        assert fetch(box, site.url).stdout == GREETING
