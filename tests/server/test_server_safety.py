"""What makes the server safe to leave running: keys, quotas, bounds, and a log that a client cannot blind."""

import asyncio
import http.client
import json
import secrets
from urllib.parse import urlsplit

import pytest
from e2b import AuthenticationException, RateLimitException, SandboxException
from e2b_code_interpreter import AsyncSandbox, Sandbox
from support.host import eventually, made_up_secret

from stockade.gate.audit.trail import ClientTrail
from stockade.server.bodies import Account, Body
from stockade.server.credentials import KeyStore
from stockade.server.problems import Problem


@pytest.fixture
def add_key(served, monkeypatch):
    """Gives a new key's secret."""

    def add(**quota):
        with monkeypatch.context() as patch:
            patch.setenv("STOCKADE_HOME", str(served.home))
            return KeyStore().add(f"k{secrets.token_hex(4)}", **quota)[1]

    return add


def test_every_route_but_health_needs_a_credential(served, sandbox, create, api):
    """A new route is covered as soon as it is in the OpenAPI document."""
    paths = api.get("/openapi.json").json()["paths"]
    calls = [
        (method, path) for path in paths for method in paths[path] if path not in ("/health", "/ready", "/metrics")
    ]
    assert len(calls) > 30
    other = create()
    for headers in (
        {"X-API-Key": "e2b_" + "0" * 40},
        {"X-Access-Token": other._envd_access_token, "E2B-Traffic-Access-Token": other.traffic_access_token},
        {"X-API-Key": "", "X-Access-Token": "", "E2B-Traffic-Access-Token": ""},
    ):
        api.headers = {"E2b-Sandbox-Id": sandbox.sandbox_id, **headers}
        for method, path in calls:
            answer = api.request(
                method, path.format(sandbox_id=sandbox.sandbox_id, context_id="c", name="n", volume_id="v"), json={}
            )
            assert answer.status_code == 401, (method, path)
    assert sandbox.is_running()
    with pytest.raises(AuthenticationException):
        Sandbox.create(**{**served.sdk, "api_key": "e2b_" + "0" * 40})


def test_one_key_neither_sees_nor_touches_anothers_sandbox(served, create, add_key):
    mine, headers = create(), {"Idempotency-Key": "shared"}
    with served.client(add_key()) as stranger, served.client() as own:
        assert stranger.get("/v2/sandboxes").json() == []
        calls = [("GET", ""), ("DELETE", ""), ("GET", "/metrics"), ("POST", "/connect"), ("POST", "/timeout")]
        for method, rest in calls:
            answers = [
                stranger.request(method, f"/sandboxes/{each}{rest}", json={"timeout": 0}).text.replace(each, "")
                for each in (mine.sandbox_id, "n" * 20)
            ]
            assert answers[0] == answers[1]
            assert json.loads(answers[0])["code"] == 404
        made = [
            each.post("/sandboxes", json={"templateID": "base"}, headers=headers).json() for each in (own, stranger)
        ]
        assert own.delete(f"/sandboxes/{made[0]['sandboxID']}").is_success
        assert stranger.delete(f"/sandboxes/{made[1]['sandboxID']}").is_success
    assert mine.is_running()


def test_revoking_a_key_ends_its_tokens_and_its_sandboxes(served, add_key, direct, records):
    key = add_key()
    sandbox = Sandbox.create(**{**served.sdk, "api_key": key})
    assert served.stockade("keys", "revoke", key).returncode == 0
    assert direct(sandbox).post("/execute", json={"code": "1"}).status_code in (401, 502)
    assert eventually(lambda: records(sandbox, "closed"))
    assert "revoked" in records(sandbox, "control")[0].body["code"]


async def test_a_keys_quota_holds_against_a_burst_and_frees_up(served, add_key):
    options = {**served.sdk, "api_key": add_key(max_sandboxes=3, max_memory="1200m")}
    made = await asyncio.gather(*(AsyncSandbox.create("small", **options) for _ in range(8)), return_exceptions=True)
    started = [each for each in made if isinstance(each, AsyncSandbox)]
    assert len(started) == 3
    assert all("quota of 3 sandboxes" in str(each) for each in made if each not in started)
    await started.pop().kill()
    with pytest.raises(RateLimitException, match="no room for 1 GiB"):
        await AsyncSandbox.create("base", **options)
    started.append(await AsyncSandbox.create("base", memory_mb=512, **options))
    await asyncio.gather(*(each.kill() for each in started))
    with served.client(add_key(max_sandboxes=0)) as client:
        refusal = client.post("/sandboxes", json={"templateID": "small"})
    assert (refusal.status_code, refusal.headers["Should-Retry"]) == (429, "false")


async def test_many_clients_at_once_each_get_their_own_output(served, add_key):
    options = {**served.sdk, "api_key": add_key()}

    async def client(number):
        async with await AsyncSandbox.create(envs={"N": str(number)}, **options) as sandbox:
            await sandbox.files.write("n", str(number))
            return (await sandbox.commands.run("echo $N")).stdout, (await sandbox.run_code("open('n').read()")).text

    assert await asyncio.gather(*map(client, range(50))) == [(f"{n}\n", str(n)) for n in range(50)]


def test_the_audit_command_finds_a_sandbox_by_its_key(served, create):
    sandbox = create(metadata={"key": "own"})

    def listed(*flags):
        return served.stockade("audit", "list", "--json", "--kind", "sandbox", "--sandbox", sandbox.sandbox_id, *flags)

    assert "key=own (key environment, template " in listed("--key", "environment").stdout
    assert sandbox.sandbox_id not in listed("--key", "own").stdout


def test_a_client_cannot_blind_the_log_with_its_values(create, records):
    secret, code = made_up_secret(), "import os; print(os.environ['TOKEN'])"
    values = {"TOKEN": secret, "A": code, "B": "environment", "C": "/home/user/hidden", "D": "echo hidden"}
    sandbox = create(envs=values, metadata={"api_key": "someone else"})
    assert sandbox.run_code(code, envs={"E": code}).logs.stdout == [secret + "\n"]
    sandbox.commands.run("echo hidden")
    sandbox.files.write("hidden", "")
    actions = records(sandbox, "code", "command", "file")
    assert [each.body["code"] for each in actions] == [code, "echo hidden", "write /home/user/hidden"]
    assert {each.body["metadata"]["api_key"] for each in actions} == {"environment"}
    assert records(sandbox, "outcome")[0].body["stdout"] == "[masked]\n"
    assert secret not in str(records(sandbox))


def test_a_sandboxs_variables_cannot_carry_code_past_the_gate(create, records):
    hidden = {"BASH_ENV": "$(touch /tmp/ran)"}
    for envs in (hidden, {"BASH_FUNC_echo%%": "() { touch /tmp/ran; }"}):
        with pytest.raises(SandboxException, match="neither reviewed nor recorded"):
            create(envs=envs)
    with pytest.raises(SandboxException, match="`commands` rule refuses 'setting PATH'"):
        create("strict", envs={"PATH": "/tmp"})
    sandbox = create(envs={"PATH": "/usr/bin:/bin"})
    sandbox.commands.run("true", envs=hidden)
    assert sandbox.files.exists("/tmp/ran")
    assert records(sandbox, "command")[0].body["env"] == hidden


def test_output_is_masked_across_the_cut_and_the_values_kept_are_bounded():
    trail, own, passing = ClientTrail("id", {}), made_up_secret(), made_up_secret()
    trail.hide({"OWN": own})
    trail.hide({"PASSING": passing})
    shown = trail._bounded("a" * 3990 + own + "b" * 9000 + passing + "c" * 3990)
    assert shown == "a" * 3990 + "[masked]\n[... cut ...]\n[masked]" + "c" * 3990
    for number in range(2000):
        trail.hide({"N": f"value {number}."})
    assert trail._bounded(f"{own} value 1999. value 0.") == "[masked] [masked] value 0."


@pytest.mark.parametrize(("path", "has_key", "status"), [("/sandboxes", False, 401), ("/sandboxes", True, 413)])
def test_a_large_body_is_refused_before_it_is_sent(served, path, has_key, status):
    line = http.client.HTTPConnection(urlsplit(served.url).netloc, timeout=30)
    line.request("POST", path, headers={"Content-Length": str(1 << 40), "X-API-Key": served.key * has_key})
    assert line.getresponse().status == status
    line.close()


async def test_the_bodies_that_one_key_can_have_held_are_bounded_together():
    async def receive():
        return {"type": "http.request", "body": piece, "more_body": True}

    piece, account = bytes(1 << 20), Account()
    bodies = [Body({"headers": []}, receive) for _ in range(258)]
    for body in bodies:
        body.account = account
    for body in bodies[:256]:
        await body.receive()
    with pytest.raises(Problem, match="hold over 256 MiB"):
        await bodies[256].receive()
    for body in bodies[255:257]:
        body.release()
    assert (await bodies[257].receive())["body"] is piece


async def test_a_sandboxs_commands_are_bounded(served):
    async with await AsyncSandbox.create(**served.sdk) as sandbox:
        starts = (sandbox.commands.run("sleep 100", background=True) for _ in range(130))
        made = await asyncio.gather(*starts, return_exceptions=True)
        assert ["128 commands" in str(each) for each in made if isinstance(each, Exception)] == [True, True]
        started = [each for each in made if not isinstance(each, Exception)]
        await asyncio.gather(*(each.disconnect() for each in started))
        assert await sandbox.commands.kill(started[0].pid)
        assert (await sandbox.commands.run("echo room")).stdout == "room\n"


def test_a_chunked_body_is_cut_off_at_its_limit(api):
    answer = api.post("/sandboxes", content=iter([b" " * 65536] * 20), headers={"Content-Type": "application/json"})
    assert answer.json() == {"code": 413, "message": "The request's body is over its limit of 1 MiB."}


@pytest.mark.parametrize(
    ("path", "body", "cause"),
    [
        ("/sandboxes", "{", "JSON decode error"),
        ("/sandboxes", "[" * 9000, "parsing the body"),
        ("/sandboxes", '{"templateID": "base", "timeout": "soon"}', "body.timeout"),
        ("/sandboxes", '{"templateID": "base", "timeout": 1e999}', "body.timeout"),
        ("/sandboxes", r'{"templateID": "base", "metadata": {"\ud800": "\ud800"}}', "metadata"),
        ("/sandboxes", r'{"templateID": "base", "\ud800": 1}', "unicode"),
        ("/sandboxes", r'{"templateID": "base", "envVars": {"A=": "b"}}', "a name in env"),
        (
            "/sandboxes",
            '{"templateID": "base", "metadata": {"a": "%s"}}' % ("x" * 20_000),
            "metadata is over its limit",
        ),
        ("/execute", '{"code": "%s"}' % ("x" * (5 << 20)), "code is over its limit"),
        ("/execute", r'{"code": "\u0000", "language": "bash"}', "NUL"),
        ("/filesystem.Filesystem/Stat", r'{"path": "a\u0000"}', "NUL"),
        ("/filesystem.Filesystem/Remove", "{}", "body.path"),
        ("/filesystem.Filesystem/Remove", '{"path": "%s"}' % ("x" * 300), "too long"),
        ("/process.Process/Start", "{}", "application/connect+json"),
    ],
    ids=lambda value: value[:30],
)
def test_a_bad_request_gets_a_4xx_that_names_the_cause(served, sandbox, direct, path, body, cause):
    headers = {"Content-Type": "application/json", "X-API-Key": served.key}
    answer = direct(sandbox).post(path, content=body, headers=headers)
    assert answer.is_client_error
    assert cause in answer.json()["message"]


def test_bad_frames(sandbox, direct, framed):
    def post(content):
        return direct(sandbox).post("/process.Process/Start", content=content, headers=good["headers"])

    good = framed({"process": {"cmd": "true"}})
    for content in (b"", good["content"][:-1], good["content"] * 2, b"\1" + good["content"][1:], framed([])["content"]):
        assert post(content).json()["code"] == "invalid_argument"
    assert post(b"\0\xff\xff\xff\xff").status_code == 413
    assert b'"exitCode":0' in post(good["content"]).content
    assert b'"exitCode":127' in post(framed({"process": {"cmd": "absent"}})["content"]).content
