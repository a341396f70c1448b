"""The control plane, through the real SDK."""

import secrets
from datetime import UTC, datetime, timedelta

import pytest
from e2b import NotFoundException, SandboxException, SandboxQuery, SandboxState, Template
from e2b_code_interpreter import Sandbox
from support.host import eventually

from stockade.gate.network import routes
from stockade.server.config import domains_cover

HOSTS_OWN = "11.22.33.44"  # stands for a public address of this host; nothing connects to it


def test_a_sandbox_from_create_to_kill(served, create):
    sandbox = create("small", metadata={"job": "7"}, envs={"COLOUR": "teal"})
    info = sandbox.get_info()
    assert (info.template_id, info.metadata, info.memory_mb, info.state) == ("small", {"job": "7"}, 128, "running")
    again = Sandbox.connect(sandbox.sandbox_id, **served.sdk)
    assert again.commands.run("echo $COLOUR; pwd; whoami").stdout == "teal\n/home/user\nuser\n"
    assert sandbox.is_running()
    assert sandbox.kill()
    assert not sandbox.is_running()
    assert not sandbox.kill()
    with pytest.raises(NotFoundException):
        sandbox.get_info()


def test_the_timeout_moves_either_way_and_connect_only_puts_it_off(served, create):
    sandbox = create("small", timeout=70)
    info = sandbox.get_info()
    assert info.started_at <= info.end_at - timedelta(seconds=70) <= datetime.now(UTC)
    Sandbox.connect(sandbox.sandbox_id, timeout=5, **served.sdk)
    assert sandbox.get_info().end_at == info.end_at
    Sandbox.connect(sandbox.sandbox_id, timeout=5000, **served.sdk)
    assert info.started_at + timedelta(seconds=98) < sandbox.get_info().end_at
    assert sandbox.get_info().end_at <= datetime.now(UTC) + timedelta(seconds=100)
    with pytest.raises(SandboxException, match="`max_lifetime` is 100 s"):
        sandbox.set_timeout(101)
    sandbox.set_timeout(1)
    assert eventually(lambda: not sandbox.is_running())
    with pytest.raises(Exception, match=r"ended at .* because its timeout ran out"):
        sandbox.files.read("anything")


def test_listing_filters_and_pages(served, create):
    label = {"run": f"a&b=c %41 語+{secrets.token_hex(4)}"}
    made = [create(name, metadata=label).sandbox_id for name in ("base", "small", "base")]
    create(metadata={"run": "another"})

    def pages(limit=None, order=None, **query):
        paginator = Sandbox.list(SandboxQuery(metadata=label, **query), limit=limit, order=order, **served.sdk)
        found = []
        while paginator.has_next:
            found.append([each.sandbox_id for each in paginator.next_items()])
        return found

    assert pages() == [made[::-1]]
    assert pages(2) == [[made[2], made[1]], [made[0]]]
    assert pages(2, "asc") == [made[:2], made[2:]]
    assert pages(template="small") == [[made[1]]]
    assert pages(state=[SandboxState.PAUSED]) == [[]]
    assert pages(started_after=Sandbox.get_info(made[2], **served.sdk).started_at) == [[made[2]]]


def test_metrics_show_what_is_used(sandbox):
    sandbox.files.write("big", b"x" * (3 << 20))
    sandbox.run_code("held = b'x' * (40 << 20)")
    latest = sandbox.get_metrics()[-1]
    assert 40 << 20 < latest.mem_used < latest.mem_total == 1 << 30
    assert 3 << 20 <= latest.disk_used < latest.disk_total
    assert sandbox.get_metrics(end=datetime.now(UTC) - timedelta(hours=1)) == []


def test_a_repeated_create_gives_the_same_sandbox(api):
    def post(**body):
        return api.post("/v2/sandboxes", json={"templateID": "base", **body}, headers={"Idempotency-Key": once})

    once = secrets.token_hex(8)
    first = post().json()
    assert post().json() == first
    assert post(timeout=9).status_code == 409
    api.delete(f"/sandboxes/{first['sandboxID']}")
    second = post().json()
    assert second["sandboxID"] != first["sandboxID"]
    api.delete(f"/sandboxes/{second['sandboxID']}")


def test_a_client_narrows_the_policy(create, records):
    def policy(**options):
        return records(create("online", **options), "sandbox")[0].body["policy"]

    assert policy()["allowed_domains"] == ["*.site.test", "other.test:8443"]
    assert policy(allow_internet_access=False)["allowed_domains"] == []
    assert policy(network={"deny_out": ["0.0.0.0/0"]})["allowed_domains"] == []
    assert policy(network={"allow_out": ["A.site.test"], "deny_out": ["0.0.0.0/0"]})["allowed_domains"] == [
        "a.site.test"
    ]
    assert policy(memory_mb=256)["memory"] == 256 << 20
    assert records(create(allow_internet_access=True), "sandbox")[0].body["policy"]["allowed_domains"] == []


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ({"memoryMB": 129}, "memoryMB can be at most 128 MiB"),
        ({"cpuCount": 2}, "cpuCount can be at most 1"),
        ({"timeout": 101}, "timeout can be at most 100 s"),
        ({"network": {"allowOut": ["site.test"]}}, "the template allows no network"),
        ({"network": {"allowOut": ["0.0.0.0/0"]}}, "network.allowOut"),
        ({"network": {"denyOut": ["192.0.2.1"]}}, "does not offer denying single addresses"),
        ({"network": {"egressProxy": {"address": "proxy.test:1"}}}, "does not offer the option 'egressProxy'"),
        ({"volumeMounts": [{"name": "v", "path": "/v"}]}, "The volume 'v' was not found"),
        ({"network": {"exposeLocalhostPorts": False}}, "does not offer keeping loopback ports"),
        ({"mcp": {}}, "does not offer the MCP gateway"),
        ({"mounts": [{"host": "/", "guest": "/workspace/host"}]}, "does not offer the option 'mounts'"),
    ],
)
def test_a_client_cannot_widen_it(api, body, cause):
    answer = api.post("/v2/sandboxes", json={"templateID": "small", **body})
    assert (answer.status_code, answer.json()["code"]) == (400, 400)
    assert cause in answer.json()["message"]


@pytest.mark.parametrize(
    ("allowed", "covered", "not_covered"),
    [
        ("*.a.test", ["b.a.test", "*.b.a.test", "*.a.test", "b.a.test:443"], ["a.test", "*.test", "*", "b.a.test:22"]),
        ("a.test:443", ["a.test:443"], ["a.test", "a.test:80", "*.a.test:443", "xa.test:443"]),
        (
            "*",
            ["*", "*.a.test", "8.8.8.8"],
            ["*:22", "127.0.0.1", "10.0.0.1:80", "169.254.169.254", "[::1]:80", "[::1]"],
        ),
        ("*", [], [HOSTS_OWN, f"{HOSTS_OWN}:443"]),
        (HOSTS_OWN, [HOSTS_OWN, f"{HOSTS_OWN}:443"], [f"{HOSTS_OWN}:22"]),
        ("10.0.0.1:80", ["10.0.0.1:80"], ["10.0.0.1", "10.0.0.2:80"]),
        ("GET a.test/x/*", ["GET a.test/x/*"], ["a.test", "a.test/x/*", "GET a.test/*"]),
        ("a.test:5432", ["GET a.test:5432/x"], ["tcp://a.test:5432", "@ask"]),
        ("tcp://a.test:5432", ["tcp://a.test:5432", "a.test:5432"], ["tcp://a.test:22"]),
    ],
)
def test_which_domains_are_narrower(monkeypatch, allowed, covered, not_covered):
    monkeypatch.setattr(routes, "_is_our_own", lambda address: str(address) == HOSTS_OWN)
    monkeypatch.setattr(routes, "has_upstream", lambda: False)
    assert [each for each in covered + not_covered if domains_cover([allowed], each)] == covered


def test_a_client_cannot_leave_out_a_rule_that_narrows_a_wildcard():
    asked = ["b.a.test", "GET api.a.test/x", "*.a.test", "api.a.test"]
    assert [each for each in asked if domains_cover(["*.a.test", "GET api.a.test/x"], each)] == asked[:2]


def test_nor_can_it_by_a_shorthand_or_a_tcp_entry():
    asked = ["tcp://b.test:443", "tcp://a.test:443", "@ask", "@pip"]
    assert [each for each in asked if domains_cover([*asked, "GET a.test/x"], each)] == asked[:1]
    assert all(domains_cover(asked, each) for each in asked)


def test_behind_an_upstream_proxy_a_bare_wildcard_covers_no_name(monkeypatch):
    monkeypatch.setattr(routes, "_is_our_own", lambda address: False)
    monkeypatch.setenv("https_proxy", "http://proxy.test:3128")
    asked = ["*", "*:443", HOSTS_OWN, "b.a.test", "inner.test", "*.inner.test", "inner:443"]
    assert [each for each in asked if domains_cover(["*", "*.a.test"], each)] == asked[:4]


def test_what_is_not_offered_is_refused_in_the_sdks_own_errors(served, create, sandbox, records):
    connection = {name: value for name, value in served.sdk.items() if name != "sandbox_url"}
    refusals = [
        ("template builds", lambda: Template.build(Template().from_base_image(), "mine", **connection)),
        ("root or other users", lambda: sandbox.commands.run("id", user="root")),
        ("root or other users", lambda: sandbox.files.read("x", user="root")),
        ("root or other users", lambda: sandbox.files.list(".", user="root")),
        ("root or sudo", lambda: sandbox.commands.run("cd /tmp && sudo touch x")),
        ("root or sudo", lambda: sandbox.run_code("sudo id", language="bash")),
    ]
    for feature, call in refusals:
        with pytest.raises(Exception, match=f"does not offer .*{feature}") as raised:
            call()
        assert raised.type.__module__.startswith("e2b")
    assert [each.body["decision"]["rule"] for each in records(sandbox, "command")] == ["root", "root"]
    with pytest.raises(SandboxException, match="Did you mean `small`"):
        create("smal")
