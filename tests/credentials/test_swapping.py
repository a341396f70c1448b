"""A secret reaches its own hosts, and nothing of it comes back."""

import asyncio
import base64
import contextlib
import copy
import hashlib
import importlib.util
import itertools
import json
import os
import pickle
import random
import socket
import subprocess
import sys
from pathlib import Path

import h11
import pytest
from gate.distributions import index_pages, wheel
from gate.logs import records_of
from gate.web import Site
from support.host import eventually
from support.served import serving

from stockade import Policy, PolicyError, Sandbox, Secret, Snapshot
from stockade.errors import MissingExtra
from stockade.gate.network.credentials import HostSecrets, Scrubber
from stockade.gate.network.endpoints import SocketEndpoint
from stockade.gate.network.http import Exchange
from stockade.policy.secrets import parse_secret, placeholder

HELD = placeholder("TOKEN")
BEARER = '-H "Authorization: Bearer $TOKEN"'
PRELUDE = "import os\nheaders = {'Authorization': 'Bearer ' + os.environ['TOKEN']}\n"


def curl(box, url, flags=BEARER):
    done = box.commands.run(f"curl -sS {flags} '{url}'")
    return done.stdout + done.stderr


def python(box, code):
    done = box.run_script(PRELUDE + code)
    assert done.outcome == "ok", done.stderr
    return done.stdout


def test_the_guest_holds_a_placeholder_and_the_host_gets_the_value(holding, api, token):
    box = holding(api)
    assert box.commands.run("echo $TOKEN").stdout.strip() == HELD
    assert curl(box, f"{api.url}/user?page=2") == "hello"
    assert api.authorizations == [f"Bearer {token}"]
    (record,) = records_of(box, "connection")
    assert (record.body["method"], record.body["path"], record.body["secrets"]) == ("GET", "/user", ["TOKEN"])


@pytest.mark.parametrize(
    "code",
    [
        "import urllib.request as r; print(r.urlopen(r.Request(URL, headers=headers)).read().decode())",
        "import requests; print(requests.get(URL, headers=headers).text)",
        "import httpx; print(httpx.get(URL, headers=headers).text)",
        # As strict as Python 3.13 is by default.
        "import ssl, urllib.request as r; strict = ssl.create_default_context()\n"
        "strict.verify_flags |= ssl.VERIFY_X509_STRICT | ssl.VERIFY_X509_PARTIAL_CHAIN\n"
        "print(r.urlopen(r.Request(URL, headers=headers), context=strict).read().decode())",
    ],
    ids=["urllib", "requests", "httpx", "strict"],
)
def test_pythons_clients_trust_it_with_no_set_up(holding, api, token, code):
    assert python(holding(api), code.replace("URL", repr(api.url))) == "hello\n"
    assert api.authorizations == [f"Bearer {token}"]


@pytest.mark.parametrize("install", ["pip install", "uv pip install --target /tmp/lib"])
def test_an_installer_logs_in_to_a_private_index(holding, api, token, install):
    api.pages = index_pages(wheel("gadget"))
    done = holding(api).commands.run(f"{install} --index-url https://user:$TOKEN@{api.host}/simple gadget", timeout=90)
    assert done.outcome == "ok", done.stderr
    assert f"Basic {base64.b64encode(f'user:{token}'.encode()).decode()}" in api.authorizations


def test_only_a_credential_header_is_swapped_and_elsewhere_it_blocks_nothing(make_box, api, token):
    secrets = {"TOKEN": Secret(token, hosts=[api.host], headers=["X-Acme-Key"])}
    box = make_box(secrets=secrets, allowed_domains=[api.address], review="log")
    flags = '-A $TOKEN -H "X-Api-Key: $TOKEN" -H "x-acme-key: $TOKEN" -H "X-Other: $TOKEN" -d $TOKEN'
    assert curl(box, f"{api.url}/{HELD}?q={HELD}", flags) == "hello"
    (request,) = api.requests
    assert [name for name, value in request.headers.items() if token in value] == ["x-api-key", "x-acme-key"]
    assert (request.path, request.body, request.headers["user-agent"]) == (f"/{HELD}?q={HELD}", HELD.encode(), HELD)


def test_two_secrets_of_one_host_and_one_of_another(make_box, api):
    secrets = {
        "A": Secret("first-value", hosts=[api.host]),
        "B": Secret("second-value", hosts=[api.host]),
        "C": Secret("third-value", hosts=["other.test"]),
    }
    box = make_box(secrets=secrets, allowed_domains=[api.address], review="log")
    curl(box, api.url, '-H "Authorization: $A $B $C"')
    assert api.authorizations == [f"first-value second-value {placeholder('C')}"]


def test_another_name_at_the_same_address_is_tunnelled_unread(holding, api):
    box = holding(api, also=[f"other.test:{api.port}"])
    shown = curl(box, f"https://other.test:{api.port}", f"{BEARER} -v")
    assert "trustme" in shown and "Stockade" not in shown
    assert api.authorizations == [f"Bearer {HELD}"]


@pytest.mark.parametrize("flags", ["", "--proxytunnel"])
def test_it_never_goes_over_plain_http(holding, make_api, flags):
    api = make_api(is_tls=False)
    assert curl(holding(api), api.url, f"{BEARER} {flags}") == "hello"
    assert api.authorizations == [f"Bearer {HELD}"]


@pytest.mark.parametrize("flags", ["", "--proxytunnel"])
def test_plain_http_is_scrubbed_too_even_of_a_variable_that_was_never_sent(make_box, make_api, monkeypatch, flags):
    api = make_api(is_tls=False)
    api.pages["/seen"] = b"<made-up-value>"
    monkeypatch.setenv("TOKEN", "made-up-value")
    box = make_box(secrets={"TOKEN": [api.host]}, allowed_domains=[api.address])
    assert curl(box, f"{api.url}/seen", flags) == "<*************>"


def test_no_header_that_picks_another_site_or_charset_goes_with_it(holding, api):
    names = ("x-forwarded-host", "x_forwarded_host", "forwarded", "accept-charset")
    assert curl(holding(api), api.url, BEARER + "".join(f" -H '{name}: other.test'" for name in names)) == "hello"
    assert api.requests[0].headers.keys().isdisjoint(names)


def test_the_host_header_must_agree_on_every_request(holding, api):
    box = holding(api, also=[f"other.test:{api.port}"])
    shown = curl(box, api.url, f"{BEARER} {api.url} --next {BEARER} -H 'Host: other.test'")
    assert shown.startswith("hello") and "the Host header names 'other.test'" in shown
    assert len(api.requests) == 1


def test_trace_takes_no_secret(holding, api):
    curl(holding(api), api.url, f"{BEARER} -X TRACE")
    assert api.authorizations == [f"Bearer {HELD}"]


def test_a_server_that_the_host_does_not_trust_hears_nothing(holding, api, monkeypatch):
    monkeypatch.delenv("SSL_CERT_FILE")
    shown = curl(holding(api), api.url, f"{BEARER} --insecure")
    assert "its certificate is not trusted" in shown and "SSL_CERT_FILE" in shown
    assert api.requests == []


@pytest.mark.parametrize(("names", "heard"), [(["site.test"], 0), (["127.0.0.1"], 1)])
def test_a_listed_address_must_be_in_the_certificate(holding, make_api, token, names, heard):
    api = make_api(names=names)
    curl(holding(api, hosts=[api.address]), f"https://{api.address}")
    assert api.authorizations == [f"Bearer {token}"] * heard


def test_a_certificate_for_another_name_is_refused(holding, make_api):
    api = make_api(names=["other.test"])
    assert "its certificate is not trusted" in curl(holding(api), api.url)
    assert api.requests == []


def test_a_redirect_elsewhere_takes_no_secret_along(holding, api, make_api, token):
    other = make_api()
    box = holding(api, also=[other.address, f"other.test:{other.port}"])
    elsewhere = f"https://other.test:{other.port}/"
    assert curl(box, f"{api.url}/redirect?to={elsewhere}", f"{BEARER} --location-trusted") == "hello"
    assert curl(box, f"{api.url}/redirect?to=/next", f"{BEARER} -L") == "hello"
    assert (set(api.authorizations), other.authorizations) == ({f"Bearer {token}"}, [f"Bearer {HELD}"])


def test_it_works_behind_a_companys_proxy(make_box, api, token, resolver, monkeypatch):
    del resolver.answers["site.test"]
    with Site(tunnels_to=api) as upstream:
        monkeypatch.setenv("https_proxy", upstream.url)
        box = make_box(secrets={"TOKEN": Secret(token, hosts=["site.test"])}, review="log")
        assert curl(box, "https://site.test/") == "hello"
    assert api.authorizations == [f"Bearer {token}"]
    assert [(each.method, each.path) for each in upstream.requests] == [("CONNECT", "site.test:443")]


def test_a_connection_is_kept_and_each_request_recorded(holding, api):
    box = holding(api)
    code = f"import requests; s = requests.Session()\nfor n in range(5): s.get(f'{api.url}/{{n}}', headers=headers)"
    python(box, code + f"\nprint(s.head('{api.url}').status_code, s.get('{api.url}').text)")
    assert len(api.peers) == 1
    assert sorted(each.body["path"] for each in records_of(box, "connection")) == [
        "/",
        "/",
        *map("/{}".format, range(5)),
    ]


def test_large_bodies_arrive_whole_both_ways(holding, api):
    api.pages["/big"] = data = random.Random(1).randbytes(8 << 20)
    box = holding(api)
    curl(box, f"{api.url}/big", f"{BEARER} -o big")
    for flags in ("--data-binary @big", "-T big -H 'Transfer-Encoding: chunked'"):
        assert curl(box, f"{api.url}/digest", f"{BEARER} {flags}") == hashlib.sha256(data).hexdigest()


def test_an_event_arrives_before_the_stream_ends(holding, api, token):
    box = holding(api)
    process = box.commands.start(f"curl -sSN {BEARER} {api.url}/events >events")
    assert eventually(lambda: box.files.exists("events") and box.files.read("events") == b"data: first\n\n")
    api.go_on.set()
    assert process.wait().outcome == "ok"
    assert box.files.read("events").decode() == f"data: first\n\ndata: Bearer {'*' * len(token)}\n\n"


def test_an_open_stream_is_scrubbed_of_what_is_sent_later(holding, api, token):
    box = holding(api, lambda: token)
    process = box.commands.start(f"curl -sSN {api.url}/events >events")
    assert eventually(lambda: box.files.exists("events") and box.files.read("events"))
    assert curl(box, api.url) == "hello"
    api.go_on.set()
    assert process.wait().outcome == "ok"
    assert box.files.read("events").decode().endswith(f"Bearer {'*' * len(token)}\n\n")


def test_breaking_off_a_request_does_not_let_out_the_start_of_a_value(token):
    class Client:
        def __init__(self):
            self.heard, self.says = b"", asyncio.Queue()
            self.read = self.says.get

        async def write(self, data):
            self.heard += data
            if b"seen" in data:
                self.says.put_nowait(b"not a chunk\r\n")

    async def converse(near):
        exchange = Exchange(client := Client())
        client.says.put_nowait(b"POST http://a.test/ HTTP/1.1\r\nHost: a.test\r\nTransfer-Encoding: chunked\r\n\r\n")
        await exchange.read_target()
        server = SocketEndpoint(*await asyncio.open_connection(sock=near), lambda size: None)
        with pytest.raises(h11.ProtocolError):
            await exchange.forward(server, exchange.headers(), HostSecrets({"T": Secret(token, ["a.test"])}, {}))
        return client.heard

    near, far = socket.socketpair()
    with near, far:
        far.sendall(f"HTTP/1.0 200 OK\r\n\r\nseen {token[:-1]}".encode())  # it ends when the connection does
        heard = asyncio.run(converse(near))
    assert b"seen" in heard and token[:8].encode() not in heard


def test_a_websocket_is_carried_and_scrubbed(holding, api, token):
    code = f"""
from websockets.sync.client import connect
with connect("wss://{api.host}/socket", additional_headers=headers) as line:
    line.send("hi"); print(line.recv())
    line.send(b"x" * 300_000); print(line.recv()[299_999:].decode())
    assert line.ping().wait(20)
"""
    stars = "*" * len(token)
    assert python(holding(api), code) == f"hi Bearer {stars}\nxBearer {stars}\n"
    assert api.authorizations == [f"Bearer {token}"]


@pytest.mark.parametrize("login", [BEARER, "-u user:$TOKEN", "-u use:$TOKEN", "-u us:$TOKEN", "-u $TOKEN:"])
def test_no_form_in_which_it_was_sent_comes_back(holding, api, token, login):
    shown = curl(holding(api), f"{api.url}/echo", f"{login} -i")
    as_sent, plain, quoted = json.loads(shown.rpartition("\r\n")[2])
    assert "*" * len(token) in plain and "*" * len(token) in quoted and "*" * len(token) in as_sent
    assert token[4:16] not in shown and api.authorizations[0][-24:-4] not in shown


@pytest.mark.parametrize("path", ["drip", "compressed?as=gzip", "compressed?as=deflate"])
def test_it_is_found_when_split_or_compressed(holding, api, token, path):
    assert curl(holding(api), f"{api.url}/{path}", f"{BEARER} --compressed") == f"<Bearer {'*' * len(token)}>"
    assert api.requests[0].headers["accept-encoding"] == "identity"


def test_an_encoding_that_cannot_be_searched_is_not_passed_on(holding, api, token):
    shown = curl(holding(api), f"{api.url}/compressed?as=br")
    assert "cannot be searched" in shown and token not in shown


def test_what_decompressing_adds_counts_as_transfer(holding, api):
    done = holding(api, max_transfer="1m").commands.run(f"curl -sS {api.url}/bomb | wc -c")
    assert int(done.stdout) <= 1 << 20
    assert [each.rule for each in done.denials] == ["max_transfer"]


def test_however_a_text_is_cut_the_scrubbing_is_that_of_the_whole():
    chance = random.Random(17)
    for _ in range(3000):
        forms = [bytes(chance.choices(b"ab", k=chance.randint(4, 7))) for _ in range(2)]
        text = bytes(chance.choices(b"aaabbb\nc", k=40))
        cuts = [0, *sorted(chance.choices(range(41), k=chance.randint(0, 20))), 40]
        scrubber = Scrubber(forms)
        pieces = [scrubber.feed(text[start:end]) for start, end in itertools.pairwise(cuts)]
        found = b"".join(pieces) + scrubber.feed(b"", is_last=True)
        assert found == Scrubber(forms).whole(text) and not any(form in found for form in forms)


@pytest.mark.parametrize("is_async", [False, True])
def test_a_function_gives_a_token_that_rotates_and_old_ones_stay_scrubbed(holding, api, is_async):
    values = (f"rotating-{number}\n" for number in itertools.count())

    async def later():
        return next(values)

    box = holding(api, later if is_async else lambda: next(values))
    api.pages["/old"] = b"rotating-0"
    assert [curl(box, api.url), curl(box, f"{api.url}/old")] == ["hello", "*" * 10]
    assert api.authorizations == ["Bearer rotating-0", "Bearer rotating-1"]


def test_a_function_that_fails_sends_nothing_and_is_not_quoted(holding, api, token):
    def fail():
        raise RuntimeError(token)

    box = holding(api, fail)
    shown = curl(box, api.url)
    assert "the secret TOKEN could not be had (RuntimeError)" in shown
    assert api.requests == [] and token not in shown + repr(records_of(box))


def test_forks_rollbacks_and_resumes_go_on_working(holding, api, token):
    box, get = holding(api), f"session.get('{api.url}', headers=headers).text"
    assert box.run_code(f"{PRELUDE}import httpx; session = httpx.Client()").outcome == "ok"
    with contextlib.closing(box.snapshot()) as snapshot, box.fork() as child:
        box.rollback(snapshot)
        box.pause()
        for each in (box, child):
            assert each.run_code(get).text == "'hello'"
    assert api.authorizations == [f"Bearer {token}"] * 2


@pytest.mark.parametrize("portable", [False, True])
def test_a_child_can_be_given_a_secret_that_its_parent_lacked(box, holding, api, token, portable):
    assert box.run_code("import requests").outcome == "ok"
    with box.snapshot(portable=portable) as snapshot:
        child = holding(api, snapshot=snapshot)
    assert child.run_code(f"{PRELUDE}requests.get('{api.url}', headers=headers).text").text == "'hello'"
    assert api.authorizations == [f"Bearer {token}"]


def test_a_child_can_be_left_without_it(holding, api):
    with holding(api).snapshot() as snapshot, Sandbox(snapshot=snapshot, secrets={}) as child:
        assert (child.policy.secrets, child.policy.allowed_domains) == ({}, (api.address,))
        assert "403" in curl(child, api.url)


def test_a_servers_template_can_have_one(api, token, tmp_path):
    from e2b import Sandbox as Served

    config = f'[templates.base]\nstrict_limits = false\nreview = "log"\nsecrets.TOKEN = ["{api.address}"]\n'
    with serving(tmp_path, config, "--backend=native", "--drain=0", env={"TOKEN": token}) as served:
        command = f"curl -s {BEARER} https://{api.address}/echo || true"
        assert "*" * len(token) in Served.create(**served.sdk).commands.run(command).stdout
        assert not Served.create(allow_internet_access=False, **served.sdk).commands.run(command).stdout
    assert api.authorizations == [f"Bearer {token}"]


def test_a_variable_that_is_not_set_stops_a_server_as_it_starts(tmp_path):
    (tmp_path / "server.toml").write_text('[templates.base.secrets]\nUNSET_TOKEN = ["site.test"]')
    for words in (["mcp", "--secret", "UNSET_TOKEN=site.test"], ["serve", "--port=0", "--config", "server.toml"]):
        command = [sys.executable, "-m", "stockade", *words]
        done = subprocess.run(command, cwd=tmp_path, input="", capture_output=True, text=True, timeout=120)
        assert done.returncode and "your variable UNSET_TOKEN" in done.stderr


def test_a_value_that_is_given_as_its_host_is_refused_unquoted(monkeypatch):
    monkeypatch.setenv("TOKEN", "ghp_MadeUp")
    with pytest.raises(PolicyError, match="secrets: TOKEN: the value of TOKEN is given as its host") as caught:
        Policy(secrets=[parse_secret("TOKEN=ghp_MadeUp")])
    assert "madeup" not in str(caught.value).lower()


@pytest.mark.parametrize(
    "keys", [{"secrets": {"T": Secret("made-up", ["a.test"])}}, {"allowed_domains": ["GET a.test"]}]
)
def test_without_the_extra_nothing_starts(make_box, monkeypatch, keys):
    find = importlib.util.find_spec
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None if name == "cryptography" else find(name))
    with pytest.raises(MissingExtra, match=r"\[secrets\]"):
        make_box(**keys)


def test_each_sandbox_has_an_authority_of_its_own_for_those_names_alone(holding, api):
    show = "openssl x509 -noout -text -in $SSL_CERT_FILE"
    first, second = (holding(api).commands.run(show).stdout for _ in range(2))
    assert first != second
    assert "Permitted: DNS:site.test Excluded: IP:0.0.0.0/0.0.0.0" in " ".join(first.split())


def test_git_clones_and_pushes_and_the_token_is_nowhere(holding, make_api, token, tmp_path, stockade_home):
    subprocess.run(["git", "init", "-q", "--bare", "-b", "main", tmp_path / "shop.git"], check=True)
    api = make_api(repositories=tmp_path, token=token)
    box = holding(api, disk="256m")
    done = box.commands.run(
        f"git clone -q https://agent:$TOKEN@{api.host}/git/shop.git && cd shop && head -c 3000000 /dev/urandom >data"
        " && git add . && git -c user.name=A -c user.email=a@site.test commit -qm 'Add data'"
        " && git push -q origin HEAD:main"
        f" && git clone -q https://agent:$TOKEN@{api.host}/git/shop.git ../again && cmp data ../again/data"
    )
    assert done.outcome == "ok", done.stderr
    assert subprocess.check_output(["git", "-C", tmp_path / "shop.git", "log", "--format=%s"]) == b"Add data\n"
    cell = f"{PRELUDE}import requests; r = requests.get('{api.url}/echo', headers=headers); c = 'can' + 'ary' * 9"
    assert box.run_code(cell).outcome == "ok"
    with contextlib.closing(box.snapshot()) as snapshot:
        snapshot.save("with-a-token")
    saved = [path for path in stockade_home.rglob("*") if path.is_file() and "images" not in path.parts]
    found = {
        # By another process: closing the log's files in this one would drop SQLite's locks on them.
        "the snapshot, with the guest's files, and the log": subprocess.check_output(["cat", *saved]),
        "memory": b"".join(map(_memory_of, _processes_beside(box))),
    }
    Snapshot.remove("with-a-token")
    for place, content in found.items():
        assert b"can" + b"ary" * 9 in content, place
        for form in (
            token.encode(),
            api.authorizations[-2].split()[1].encode(),
            b"BEGIN ENCRYPTED PRIVATE KEY-----\nM",
        ):
            assert form not in content, place


def _processes_beside(box):
    inside = box.commands.run("readlink /proc/self/ns/pid").stdout.strip()
    for folder in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            if os.readlink(folder / "ns/pid") == inside:
                yield folder


def _memory_of(process):
    pieces = []
    with contextlib.suppress(OSError), open(process / "mem", "rb", buffering=0) as memory:
        for span, access, *_ in map(str.split, (process / "maps").read_text().splitlines()):
            start, end = (int(each, 16) for each in span.split("-"))
            if access.startswith("rw"):
                with contextlib.suppress(OSError):
                    pieces.append(os.pread(memory.fileno(), end - start, start))
    return b"".join(pieces)


def test_a_snapshot_from_disk_regains_no_secret(make_box, api, monkeypatch):
    monkeypatch.setenv("TOKEN", "made-up-value")
    with contextlib.closing(make_box(secrets={"TOKEN": [api.host]}).snapshot()) as snapshot:
        snapshot.save("had-a-token")
    with Sandbox(snapshot="had-a-token") as child:
        assert (child.policy.secrets, child.policy.allowed_domains) == ({}, ())
    Snapshot.remove("had-a-token")


def test_no_way_of_showing_a_secret_shows_its_value(holding, api, token):
    box = holding(api)
    secret = box.policy.secrets["TOKEN"]
    for each in (secret, copy.deepcopy(secret), box.policy, box.policy.to_dict(), box.info(), box):
        assert token not in f"{each!r}{each}"
    with pytest.raises(TypeError, match="cannot be pickled"):
        pickle.dumps(secret)


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda value: Secret(value, hosts=["*"]), "anyone who has a server"),
        (lambda value: Secret(value, hosts=["*:8443"]), "anyone who has a server"),
        (lambda value: Secret(value, hosts=["*.com"]), "anyone who has a server"),
        (lambda value: Secret(value, hosts=[]), "at least one host"),
        (lambda value: Secret(value, hosts=["tcp://site.test:5432"]), "only in HTTPS"),
        (lambda value: Secret(f"{value}\r\nX: y", hosts=["site.test"]), "one line"),
        (lambda value: Secret("site.test", hosts=[f"!{value}"]), "each of `hosts`"),
        (lambda value: Secret("site.test", value), "Secret"),
        (lambda value: Policy(secrets={"TOKEN": value}), "never holds the value"),
        (lambda value: Policy(secrets={"TOKEN": {"value": value, "hosts": ["site.test"]}}), "never holds the value"),
        (lambda value: Policy(secrets=value), "expected up to"),
        (lambda value: Sandbox(secrets={"UNSET_TOKEN": ["site.test"]}), "your variable UNSET_TOKEN"),
        (lambda value: Sandbox(secrets={"T": Secret(value, ["site.test"])}, env={"T": value}), "in `env` too"),
    ],
)
def test_a_mistake_is_named_and_the_value_is_not(token, make, cause):
    with pytest.raises(PolicyError, match=cause) as caught:
        make(token)
    assert token[4:16] not in str(caught.value)
