"""A guest can open streams of its own, to the proxy. Whatever it does with them, the host stays in order."""

import random

import pytest
from gate.logs import records_of
from gate.web import GREETING, Resolver, Site
from scripted_guest import ENDING, TO_THE_PROXY, raw, replies
from support.effort import allowances
from support.host import eventually

from stockade import Mount, SandboxClosed
from stockade.gate.network import proxy
from stockade.protocol import wire


@pytest.fixture(autouse=True)
def resolver(monkeypatch):
    return Resolver(monkeypatch)


@pytest.fixture
def site():
    with Site(pages={"/big": bytes(32 << 20)}) as site:
        yield site


def get(url):
    return f"GET {url} HTTP/1.1\r\nHost: {url.split('/')[2]}\r\n\r\n".encode()


def converse(scripted, messages, **policy):
    """Sends each message on a connection of its own during one cell. Returns the sandbox and the answers."""
    answers = []

    def cell(guest, request):
        answers.extend(guest.converse(message) for message in messages)
        guest.end(request, ENDING)

    box = scripted({"cell": cell}, **policy)
    box.run_code("1")
    return box, answers


def test_an_honest_connection_is_carried(scripted, site):
    _, (answer,) = converse(scripted, [get(f"{site.url}/")], allowed_domains=[site.target])
    assert answer.startswith(b"HTTP/1.1 200") and answer.endswith(GREETING.encode())


GARBAGE = {
    "binary": bytes(range(256)),
    "a TLS hello": b"\x16\3\1\0\5hello",
    "no URL": b"GET / HTTP/1.1\r\nHost: TARGET\r\n\r\n",
    "another scheme": b"GET ftp://TARGET/ HTTP/1.1\r\nHost: TARGET\r\n\r\n",
    "a login in the URL": b"GET http://TARGET@other.test/ HTTP/1.1\r\nHost: TARGET\r\n\r\n",
    "two hosts": b"GET http://TARGET/ HTTP/1.1\r\nHost: TARGET\r\nHost: other.test\r\n\r\n",
    "two lengths": b"POST http://TARGET/ HTTP/1.1\r\nHost: TARGET\r\nContent-Length: 1\r\nContent-Length: 2\r\n\r\nab",
    "no such port": b"CONNECT site.test:99999 HTTP/1.1\r\nHost: site.test\r\n\r\n",
    "not ASCII": b"CONNECT \xff\xfe:443 HTTP/1.1\r\nHost: a\r\n\r\n",
    "an endless head": b"GET http://TARGET/ HTTP/1.1\r\nX: " + b"x" * 200_000,
    "cut short": b"GET http://TARGET/ HTT",
}


@pytest.mark.parametrize("case", GARBAGE)
def test_garbage_is_turned_away_and_the_sandbox_lives(scripted, site, resolver, case):
    message = GARBAGE[case].replace(b"TARGET", site.target.encode())
    box, (answer,) = converse(scripted, [message], allowed_domains=[site.target])
    assert answer.startswith(b"HTTP/1.1 400")
    assert (box.status, site.connections, resolver.asked) == ("running", 0, [])


def test_damaged_requests_reach_the_allowed_name_or_nothing(scripted, site, resolver):
    chance, target = random.Random(0), f"site.test:{site.port}"
    resolver.answers["site.test"] = ["127.0.0.1"]
    inner = f"POST / HTTP/1.1\r\nHost: {target}\r\nTransfer-Encoding: chunked\r\n\r\n1\r\na\r\n0\r\n\r\n"
    whole = [get(f"http://{target}/"), f"CONNECT {target} HTTP/1.1\r\nHost: {target}\r\n\r\n{inner}".encode()]
    messages = [bytearray(chance.choice(whole)) for _ in range(200)]
    for message in messages:
        message[chance.randrange(len(message))] = chance.choice(b"\0\r\n :/@#%.0aA\xff")
    _, answers = converse(scripted, map(bytes, messages), allowed_domains=[target, site.target])
    assert {b"200", b"400", b"403"} <= {answer[9:12] for answer in answers}
    assert {request.headers["host"].lower() for request in site.requests} == {target}
    assert set(resolver.asked) == {"site.test"}


def opening(*streams):
    return b"".join(wire.frame(wire.OPEN, stream, TO_THE_PROXY) for stream in streams)


BREACHES = {
    "too many": opening(*range(2, 2 * wire.MOST_CONNECTIONS + 6, 2)),
    "names no service": wire.frame(wire.OPEN, 2, b"{}"),
    "names an unknown service": wire.frame(wire.OPEN, 2, b'{"service":"shell"}'),
    "skips a number": opening(4),
    "the host's number": opening(5),
    "the greeting's number": opening(0),
    "the same twice": opening(2, 2),
    "an ended one again": opening(2) + wire.frame(wire.END, 2, b"{}") + opening(2),
    "data after its end": opening(2) + wire.frame(wire.END, 2, b"{}") + wire.frame(wire.DATA, 2, b"x"),
    "a result on a connection": opening(2) + wire.frame(wire.SHOWN, 2),
    "an event on a connection": opening(2) + wire.frame(wire.EVENT, 2, b'{"op":"started","pid":1}'),
}


@pytest.mark.parametrize("breach", BREACHES)
def test_a_breach_of_the_protocol_closes_the_sandbox(scripted, breach):
    with pytest.raises(SandboxClosed) as caught:
        scripted({"cell": raw(BREACHES[breach])}).run_code("1")
    assert caught.value.reason == "protocol"


def test_as_many_connections_as_allowed_may_stay_open(scripted):
    def cell(guest, request):
        for _ in range(wire.MOST_CONNECTIONS):
            guest.connect()
        guest.end(request, ENDING)

    assert scripted({"cell": cell}).run_code("1").outcome == "ok"


def test_a_connection_that_says_nothing_is_hung_up_on(scripted, monkeypatch):
    monkeypatch.setattr(proxy, "_OPENING_TIMEOUT", 0.05)

    def cell(guest, request):
        guest.read_to_end(guest.connect())
        guest.end(request, ENDING)

    assert scripted({"cell": cell}).run_code("1").outcome == "ok"


def test_connections_that_end_at_once_leave_nothing_behind(scripted):
    def cell(guest, request):
        for _ in range(1000):
            guest.end(guest.connect(b"GET http://site.test/ HT"))
        guest.end(request, ENDING)

    box = scripted({"cell": cell})
    assert box.run_code("1").outcome == "ok"
    assert eventually(lambda: not box._core._gate._proxy._open)


def test_a_guest_that_never_reads_is_not_buffered_for(scripted, site):
    def cell(guest, request):
        guest.connect(get(f"{site.url}/big"))
        guest.destroyed.wait()

    for seconds in allowances(1):
        box = scripted({"cell": cell}, allowed_domains=[site.target], lifetime=seconds)
        with pytest.raises(SandboxClosed, match="lifetime"):
            box.run_code("1")
        box.close()
        outcomes = [each for made in records_of(box, "connection") for each in records_of(box, "outcome", id=made.id)]
        if any(each.body.get("received", 0) >= wire.WINDOW // 2 for each in outcomes):
            break
    (outcome,) = outcomes
    assert 0 < outcome.body["received"] <= 2 * wire.WINDOW


def test_sending_past_the_credit_closes_the_sandbox(scripted, site):
    def cell(guest, request):
        connection = guest.connect(get(f"{site.url}/big"))
        for _ in range(40):
            guest.send(wire.DATA, connection, bytes(wire.CHUNK))

    with pytest.raises(SandboxClosed, match="credit"):
        scripted({"cell": cell}, allowed_domains=[site.target]).run_code("1")


def test_a_flood_of_refusals_cannot_fill_the_log_or_the_result(scripted):
    def cell(guest, request):
        for number in range(400):
            guest.converse(get(f"http://host{number}.test/"))
        guest.end(request, ENDING)

    box = scripted({"cell": cell}, max_connections=10)
    assert 10 < len(box.run_code("1").denials) <= 100
    assert 10 < len(records_of(box, "connection")) <= 100


def test_a_guest_cannot_report_a_refusal_in_the_networks_name(scripted):
    def cell(guest, request):
        denial = {"op": "denied", "rule": "allowed_domains", "target": "a", "message": "b"}
        guest.send(wire.EVENT, request, wire.dumps(denial))

    with pytest.raises(SandboxClosed, match="wrong shape"):
        scripted({"cell": cell}).run_code("1")


def test_a_wrong_answer_about_a_path_closes_the_sandbox(scripted, tmp_path):
    box = scripted({"locate": replies({"path": 3})}, mounts=[Mount(tmp_path, "out", writable=True)])
    with pytest.raises(SandboxClosed, match="wrong shape"):
        box.files.remove("out/a")
