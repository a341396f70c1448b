"""Secrets, network updates and volumes, through the SDK, and that each key has its own."""

import contextlib
import os
import shutil
import subprocess
from pathlib import Path

import pytest
from credentials.api import Api
from e2b import Secret, Volume
from e2b_code_interpreter import Sandbox
from gate.web import authority
from support import backends
from support.host import TIMEOUT, eventually, made_up_secret, pids_running, unique_sleep
from support.served import TEMPLATES, serving

NPM_SDKS = ("e2b@2.52.0", "@e2b/code-interpreter@2.8.0")  # the last for Node 20
MORE = """
[templates.online]
strict_limits = false
allowed_domains = ["{0}", "GET {1}/echo"]
[templates.holding]
strict_limits = false
secrets = {{ OPERATORS = ["{0}"] }}
[templates.few]
strict_limits = false
max_connections = 1
allowed_domains = ["{0}"]
[key_quota]
disk = "80m"  # a snapshot of a kernel takes about 30
"""


@pytest.fixture(scope="module")
def sites():
    with contextlib.closing(Api(["127.0.0.1"])) as first, contextlib.closing(Api(["127.0.0.1"])) as second:
        yield first, second


@pytest.fixture(scope="module")
def served(tmp_path_factory, sites):
    folder = tmp_path_factory.mktemp("stores")
    authority().cert_pem.write_to_path(roots := str(folder / "ca.pem"))
    config = TEMPLATES + MORE.format(sites[0].address, "ruled.test")
    env = {"SSL_CERT_FILE": roots, "OPERATORS": made_up_secret()}
    with serving(folder, config, "--backend=native", "--drain=0", env=env) as one:
        yield one
        assert "Traceback" not in one.log.read_text()


@pytest.fixture(autouse=True)
def volume_url(served, monkeypatch):
    monkeypatch.setenv("E2B_VOLUME_API_URL", served.url)


@pytest.fixture
def volume(account):
    yield (made := Volume.create(f"v{os.urandom(4).hex()}", **account))
    with contextlib.suppress(Exception):
        Volume.destroy(made.volume_id, **account)


def rules(site, **headers):
    return {"rules": {site.address: [{"transform": {"headers": headers}}]}}


def fetch(sandbox, site, options=""):
    return sandbox.commands.run(f"curl -si {options} https://{site.address}/echo; true").stdout


def all_that_is_stored(served):
    return b"".join(
        path.read_bytes() for path in served.home.rglob("*") if path.is_file() and "cache" not in path.parts
    )


def test_a_secret_reaches_its_host_and_nothing_else(served, create, account, api, sites, records):
    site, first, second, literal = sites[0], made_up_secret(), made_up_secret(), made_up_secret()
    secret = Secret.create("GitHub", first, {"team": "a"}, **account)
    network = rules(site, **{"Authorization": f"Bearer {Secret.fill(secret)}", "X-Api-Key": literal})
    sandbox = create("online", network=network)
    seen = fetch(sandbox, site, "-H 'Authorization: mine'")
    assert (site.authorizations[-1], site.requests[-1].headers["x-api-key"]) == (f"Bearer {first}", literal)
    assert "Bearer ***" in seen and first not in seen
    assert "github" in records(sandbox, "connection")[-1].body["secrets"]
    assert Secret.update("github", second, **account).version == 2
    (fork,) = sandbox.fork()
    sandbox.pause()
    for each in (fork, sandbox.connect()):
        assert second not in fetch(each, site) and site.authorizations[-1] == f"Bearer {second}"
    fork.pause()
    shown = "".join(api.get(path).text for path in ("/secrets", "/secrets/github", "/v2/sandboxes"))
    assert not any(each in shown or each.encode() in all_that_is_stored(served) for each in (first, second, literal))
    assert fork.kill() and Secret.destroy("github", **account) and not Secret.exists("github", **account)
    assert "has been deleted" in fetch(sandbox, site)


def test_a_random_placeholder_is_filled_only_where_it_is_sent(create, account, sites):
    site, value = sites[0], made_up_secret()
    placeholder = Secret.fill(Secret.create("random", value, randomized_placeholder=True, **account))
    sandbox = create("online", network=rules(site, Authorization=placeholder), envs={"TOKEN": placeholder})
    for sent in ('-H "Authorization: $TOKEN"', "-H 'Authorization: other'", ""):
        fetch(sandbox, site, sent)
    assert site.authorizations[-3:] == [value, None, None]
    with pytest.raises(Exception, match="names a secret that this key does not have"):
        create("online", network=rules(site, Authorization=Secret.fill("random")))


def test_a_network_update_stays_within_the_template(create, sites):
    (site, unlisted), sandbox = sites, create("online", allow_internet_access=False)
    assert " 200 " not in fetch(sandbox, site)
    sandbox.update_network({"allow_out": [site.address], **rules(site, Authorization="set-later")})
    assert " 200 OK" in fetch(sandbox, site) and site.authorizations[-1] == "set-later"
    for wider in ([unlisted.address], ["ruled.test"]):
        with pytest.raises(Exception, match="not widen"):
            sandbox.update_network({"allow_out": wider})
    sandbox.update_network(rules(unlisted, Authorization="allows-nothing"))
    fetch(sandbox, unlisted)
    sandbox.update_network({"deny_out": ["0.0.0.0/0"]})
    sandbox.pause()
    assert " 200 " not in fetch(sandbox.connect(), site) and not unlisted.requests


def test_a_pause_renews_no_budget(create, sites):
    sandbox = create("few", network=rules(sites[0], A="b"))
    assert "hello" in sandbox.commands.run(f"curl -s https://{sites[0].address}/").stdout
    sandbox.pause()
    assert " 200 " not in fetch(sandbox.connect(), sites[0])  # the refusal names the port, which may be 42001
    assert "max_connections" in fetch(sandbox, sites[0], "-v 2>&1")


def test_an_entry_is_checked_even_where_it_has_no_effect(create):
    with pytest.raises(Exception, match=r"^400: network\.allowOut"):
        create("online", allow_internet_access=False, network={"allow_out": ["not a host"]})


@pytest.mark.parametrize(
    ("template", "host", "header", "value", "cause"),
    [
        ("online", "ruled.test", "X-HTTP-Method-Override", "DELETE", "decides where a request goes"),
        ("online", "ruled.test", "Host", "other.test", "header"),
        ("online", "ruled.test", "A", "b\r\nHost: other.test", "one line of ASCII"),
        ("online", "*", "A", "b", "anyone who has a server"),
        ("online", "ruled.test", "A", "${e2b.identity.tokens.a}", "IAM tokens"),
        ("holding", "127.0.0.1", "A", "b", "a secret of the template's"),
    ],
)
def test_a_rule_cannot_get_round_the_template(api, template, host, header, value, cause):
    network = {"rules": {host: [{"transform": {"headers": {header: value}}}]}}
    answer = api.post("/v2/sandboxes", json={"templateID": template, "network": network})
    assert answer.status_code == 400 and cause in answer.text


def test_sandboxes_and_clients_share_a_volume(create, account, volume):
    volume.make_dir("/in/deep", force=True)
    volume.write_file("/in/a.txt", "from the client", mode=0o600)
    first, second = (create(volume_mounts={"/data": volume}) for _ in range(2))
    first.run_code(
        "import os; open('/data/out', 'w').write(open('/data/in/a.txt').read()); os.remove('/data/in/a.txt')"
    )
    second.pause()
    assert second.connect().files.read("/data/out") == volume.read_file("/out") == "from the client"
    assert [(each.path, each.type.value) for each in volume.list("/", depth=2)] == [
        ("/in", "directory"),
        ("/in/deep", "directory"),
        ("/out", "file"),
    ]
    with pytest.raises(Exception, match="force=True"):
        volume.write_file("/out", "")
    assert volume.update_metadata("/out", mode=0o755).mode == 0o755
    volume.remove("/in")
    assert not volume.exists("/in") and first.kill()
    with pytest.raises(Exception, match="has the volume mounted"):
        Volume.destroy(volume.volume_id, **account)
    assert second.pause() and Volume.destroy(volume.volume_id, **account)
    assert "which was deleted" in "".join(second.connect().run_code("1").logs.stderr)


def test_a_link_in_a_volume_leads_nowhere(create, volume, tmp_path):
    (canary := tmp_path / "canary").write_text("untouched")
    mode, sandbox = canary.stat().st_mode, create(volume_mounts={"/data": volume})
    sandbox.commands.run(f"cd /data; ln -s {tmp_path} folder; ln -s {canary} file; mkfifo pipe")
    for path in ("/folder/canary", f"/../../../../../..{canary}", "/file", "/pipe"):
        with pytest.raises(Exception, match=r"not found|Not a directory|not a plain file"):
            volume.read_file(path)
    sandbox.run_code("x = 1")
    for call in (lambda: create(volume_mounts={"/data": volume}), sandbox.pause):
        with pytest.raises(Exception, match="may hold a socket or a pipe"):
            call()
    attempts = [
        lambda: volume.list("/folder"),
        lambda: volume.write_file("/folder/canary", "", force=True),
        lambda: volume.make_dir("/folder/new/newer", force=True),
        lambda: volume.update_metadata("/file", mode=0o777),
        lambda: volume.remove("/folder/canary"),
    ]
    for attempt in attempts:
        with pytest.raises(Exception, match=r"Not a directory|no mode"):
            attempt()
    volume.write_file("/file", "replaces the link", force=True)
    volume.remove("/folder")
    assert (os.listdir(tmp_path), canary.read_text(), canary.stat().st_mode) == (["canary"], "untouched", mode)


def test_a_volume_counts_against_the_quota_whoever_writes(served, create, volume):
    with pytest.raises(Exception, match=r"80 MiB|onnection|rror"):
        volume.write_file("/big", bytes(81 << 20))
    assert volume.list("/") == []
    sandbox = create(volume_mounts={"/data": volume})
    sandbox.commands.run("head -c 90M /dev/zero >/data/big", background=True)
    assert eventually(lambda: not sandbox.is_running())
    with pytest.raises(Exception, match="volume grew past"):
        sandbox.commands.run("true")
    volume.remove("/big")
    frozen, sleep = create(volume_mounts={"/data": volume}), unique_sleep()
    frozen.commands.run(" ".join(sleep), background=True)
    frozen.pause()
    # A guest freezes itself, so a hostile one could write on.
    next(served.home.glob(f"volumes/*/{volume.volume_id}")).joinpath("big").write_bytes(b"x" * (90 << 20))
    assert eventually(lambda: not pids_running(sleep))
    volume.remove("/big")
    assert frozen.connect().is_running()


def test_one_key_reaches_nothing_of_anothers(served, create, account, volume, sites):
    running, paused = create(network={"allow_public_traffic": False}), create()
    running.commands.run("python -m http.server 8000", background=True)
    snapshot, secret = paused.create_snapshot("private"), Secret.create("private", made_up_secret(), **account)
    volume.write_file("/a", "private")
    paused.pause()
    other = served.add_key("other")
    own, own_volume = Sandbox.create(**other.sdk), Volume.create("own", **{**account, "api_key": other.key})
    calls = [
        *((method, f"/volumes/{volume.volume_id}") for method in ("GET", "DELETE")),
        *(
            (method, f"/secrets/{name}")
            for method in ("GET", "POST", "DELETE")
            for name in ("private", secret.secret_id)
        ),
        ("DELETE", f"/templates/{snapshot.snapshot_id}"),
    ]
    for path in (f"/sandboxes/{each.sandbox_id}" for each in (running, paused)):
        calls += [("GET", path), ("DELETE", path), ("GET", f"{path}/metrics"), ("PUT", f"{path}/network")]
        calls += [("POST", f"{path}/{each}") for each in ("connect", "resume", "pause", "fork", "snapshots", "timeout")]
        calls += [("PUT", f"{path}/paused-retention")]
    with other.client() as api:
        assert {api.request(method, path, json={}).status_code for method, path in calls} == {404}
        assert [len(api.get(each).json()) for each in ("/v2/sandboxes", "/snapshots", "/secrets", "/volumes")] == [
            1,
            0,
            0,
            1,
        ]
        for body in (
            {"templateID": snapshot.snapshot_id},
            {"templateID": "base", "volumeMounts": [{"name": volume.name, "path": "/data"}]},
            {"templateID": "online", "network": rules(sites[0], Authorization=secret.placeholder)},
        ):
            assert api.post("/v2/sandboxes", json=body).status_code in (400, 404)
        for token in (own_volume.token, other.key, own._envd_access_token, own.traffic_access_token):
            headers = dict.fromkeys(("X-Access-Token", "E2B-Traffic-Access-Token", "X-API-Key"), token)
            headers |= {"Authorization": f"Bearer {token}", "E2b-Sandbox-Id": running.sandbox_id}
            assert api.get(f"/volumecontent/{volume.volume_id}/file?path=/a", headers=headers).status_code == 401
            assert api.get("/files?path=/etc/passwd", headers=headers).status_code == 401
            assert other.visit(running, 8000, headers=headers).status_code == 403
    token = {"E2B-Traffic-Access-Token": running.traffic_access_token}
    assert eventually(lambda: served.visit(running, 8000, headers=token).is_success)
    assert Sandbox.delete_snapshot("private", **served.sdk) and volume.read_file("/a") == "private"


@pytest.mark.index
def test_the_sdks_from_npm(served, sites, tmp_path):
    if not shutil.which("npm"):
        backends.skip_unless_it_must_work("npm is not installed")
    install = ["npm", "install", "--prefer-offline", "--ignore-scripts", "--no-audit", f"--prefix={tmp_path}"]
    subprocess.run([*install, *NPM_SDKS], check=True)
    env = {**os.environ, "E2B_API_KEY": served.key, "E2B_API_URL": served.url, "E2B_SANDBOX_URL": served.url}
    env |= {"E2B_DOMAIN": "sandbox.invalid", "SITE": sites[0].address, "VALUE": (value := made_up_secret())}
    script = shutil.copy(Path(__file__).with_name("npm_client.mjs"), tmp_path)
    subprocess.run(["node", script], env=env, check=True, timeout=3 * TIMEOUT)
    assert sites[0].authorizations[-1] == value
