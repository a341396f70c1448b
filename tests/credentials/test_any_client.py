"""Clients that know of no proxy."""

import contextlib
import glob
import os
import random
import shutil
import socket
import struct
import subprocess
import sys
import tempfile

import pytest
from gate.logs import records_of
from support import backends
from support.host import eventually, free_port

from credentials.test_swapping import python
from stockade import Sandbox
from stockade.gate.network.access import Access, Lineage
from stockade.guest.names import question_in
from stockade.policy import Policy
from stockade.protocol import wire

AIOHTTP = """
import aiohttp, asyncio
async def main():
    async with aiohttp.ClientSession() as session, session.get(URL, headers=headers) as reply:
        print(await reply.text())
asyncio.run(main())
"""
NODE = """
const reply = await fetch(process.argv[1], { headers: { authorization: `Bearer ${process.env.TOKEN}` } });
for await (const piece of reply.body) process.stdout.write(piece);
"""
JAVA = """
import java.net.URI;
import java.net.http.*;
class Fetch {
    public static void main(String[] args) throws Exception {
        var login = "Bearer " + System.getenv("TOKEN");
        var request = HttpRequest.newBuilder(URI.create(args[0])).header("Authorization", login).build();
        System.out.print(HttpClient.newHttpClient().send(request, HttpResponse.BodyHandlers.ofString()).body());
    }
}
"""
DIRECT = "curl -sS --noproxy '*'"


def need(program):
    if not shutil.which(program):
        backends.skip_unless_it_must_work(f"{program} is not installed")


def node(url):
    need("node")
    return ["node", "--input-type=module", "-e", NODE, url]


def test_aiohttp_node_and_java_use_a_secret_with_no_set_up(holding, api, token):
    need("java")
    box = holding(api, timeout=120)
    assert python(box, AIOHTTP.replace("URL", repr(api.url))) == "hello\n"
    box.files.write("Fetch.java", JAVA)
    for command in (node(api.url), ["java", "Fetch.java", api.url]):
        done = box.commands.run(command)
        assert (done.stdout, done.denials) == ("hello", []), done.stderr
    assert api.authorizations == [f"Bearer {token}"] * 3


@pytest.mark.parametrize("host", ["127.0.0.1", "localhost"])
def test_node_streams_a_reply_under_stockade_exec(make_api, token, backend, tmp_path, host):
    api = make_api(names=[host])
    place = f"{host}:{api.port}"
    flags = ["--secret", f"TOKEN={place}", "--allow-domain", api.address]
    command = [sys.executable, "-m", "stockade", "exec", *flags, "--", *node(f"https://{place}/events")]
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "text": True, "start_new_session": True}
    with subprocess.Popen(command, env={**os.environ, "TOKEN": token}, cwd=tmp_path, **pipes) as process:
        assert process.stdout.readline() == "data: first\n"  # the rest has not been sent yet
        api.go_on.set()
        assert process.stdout.read() == f"\ndata: Bearer {'*' * len(token)}\n\n"
    assert (process.returncode, api.authorizations) == (0, [f"Bearer {token}"])


@pytest.fixture
def postgres():
    """Its port. PostgreSQL will not run as root."""
    if not (found := glob.glob("/usr/lib/postgresql/*/bin")):
        backends.skip_unless_it_must_work("PostgreSQL is not installed")
    user = {"user": 65534, "group": 65534, "extra_groups": []} if os.geteuid() == 0 else {}
    port = str(free_port())
    with tempfile.TemporaryDirectory() as folder:
        if user:
            os.chown(folder, 65534, 65534)
        quiet = {"cwd": folder, "stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL, **user}
        subprocess.run([f"{found[0]}/initdb", "--no-sync", "-U", "ada", "-A", "trust", "data"], check=True, **quiet)
        with subprocess.Popen(
            [f"{found[0]}/postgres", "-D", "data", "-h", "127.0.0.1", "-p", port, "-k", ""], **quiet
        ) as server:
            try:
                is_ready = [f"{found[0]}/pg_isready", "-h", "127.0.0.1", "-p", port]
                assert eventually(lambda: subprocess.run(is_ready, **quiet).returncode == 0)
                yield port
            finally:
                server.terminate()


def test_postgresql_is_reached_by_a_tcp_entry_and_by_no_other(make_box, postgres):
    box = make_box(allowed_domains=[f"tcp://site.test:{postgres}", f"tcp://127.0.0.1:{postgres}"], review="log")

    def query(host):
        return box.commands.run(
            f"/usr/lib/postgresql/*/bin/psql -h {host} -p {postgres} -U ada -Atc 'select 6 * 7' postgres"
        )

    assert [query(host).stdout for host in ("site.test", "127.0.0.1", "localhost")] == ["42\n"] * 3
    assert {each.body["method"] for each in records_of(box, "connection")} == {"TCP"}
    box.set_network([f"site.test:{postgres}", f"127.0.0.1:{postgres}"])
    refused = query("site.test")
    assert (refused.stdout, refused.denials[0].missing) == ("", [f"tcp://site.test:{postgres}"])


def test_a_name_that_is_not_allowed_fails_with_a_denial_and_no_look_up(make_box, make_api, resolver):
    api = make_api(is_tls=False)
    box = make_box(allowed_domains=[f"*.site.test:{api.port}", api.address], review="log")
    assert box.commands.run("getent hosts unused.site.test").stdout.startswith("127.")
    done = box.commands.run(f"{DIRECT} other.test:{api.port}")
    assert (done.exit_code, [(each.target, each.missing) for each in done.denials]) == (
        6,
        [("other.test", ["other.test"])],
    )
    assert [each.body["target"] for each in records_of(box, "connection")] == ["other.test"]
    assert box.commands.run(f"{DIRECT} WWW.site.test:{api.port}").stdout == "hello"
    assert resolver.asked == ["www.site.test"]


def test_an_address_stands_for_its_own_name_only(make_box, make_api):
    api = make_api(is_tls=False)
    box = make_box(allowed_domains=[api.host, api.address], review="log")
    assert box.commands.run(f"{DIRECT} -H 'Host: other.test:{api.port}' {api.url}").denials
    assert api.requests == []


def test_the_approver_is_asked_at_the_connection_and_not_at_the_look_up(make_box, make_api):
    api, asked = make_api(is_tls=False), []
    box = make_box(
        allowed_domains=["@ask", api.address], approver=lambda each: not asked.append(each.code), review="log"
    )
    assert (box.commands.run("getent hosts site.test").exit_code, asked) == (0, [])
    assert (box.commands.run(f"{DIRECT} {api.url}").stdout, asked) == ("hello", [f"connect to {api.host}"])


def test_a_remembered_address_works_after_a_fork_a_rollback_and_a_resume(box, make_api):
    api = make_api(is_tls=False)
    box.set_network([f"*.test:{api.port}", api.address])
    address = box.commands.run("getent hosts site.test").stdout.split()[0]
    fetch = f"{DIRECT} --resolve {api.host}:{address} {api.url}"
    with contextlib.closing(box.snapshot()) as snapshot:
        later = box.commands.run("getent hosts other.test").stdout.split()[0]
        with Sandbox(snapshot=snapshot) as child:
            assert child.commands.run(fetch).stdout == "hello"
            assert child.commands.run(f"{DIRECT} {later}:{api.port}").exit_code == 7
        box.rollback(snapshot)
    assert box.commands.run(fetch).stdout == "hello"
    box.pause()
    assert box.commands.run(fetch).stdout == "hello"
    box.set_network([])
    assert box.commands.run(fetch).exit_code == 7
    assert box.commands.run(f"{DIRECT} {api.url}").denials


def test_the_guests_own_servers_keep_their_ports(make_box):
    box = make_box(allowed_domains=["site.test:8000", "tcp://other.test:5432", "www.site.test:8001"], review="log")
    code = """
import socket
first = socket.create_server(("0.0.0.0", 8000))
for name in ("other.test", "www.site.test"):
    socket.gethostbyname(name)
others = socket.create_server(("127.0.0.1", 5432)), socket.create_server(("0.0.0.0", 8001), reuse_port=True)
"""
    assert box.run_code(code).error is None
    assert box.run_code("socket.gethostbyname('site.test')").error  # or it would lead to that server
    assert box.run_code("first.close(); socket.gethostbyname('site.test')").error is None


def test_an_exposed_port_never_leads_out_again(make_box, make_api):
    api = make_api(is_tls=False)
    box = make_box(allowed_domains=[f"tcp://{api.address}"], review="log")
    assert box.commands.run(f"{DIRECT} {api.address}").stdout == "hello"
    with socket.create_connection(("127.0.0.1", box.expose(api.port).port)) as line:
        line.sendall(f"GET / HTTP/1.1\r\nHost: {api.address}\r\n\r\n".encode())
        with contextlib.suppress(ConnectionResetError):
            assert line.recv(1) == b""
    assert len(api.requests) == 1


def test_names_resolve_while_every_connection_is_taken_and_past_the_most_that_are_kept(make_box, make_api):
    api = make_api(is_tls=False)
    box = make_box(allowed_domains=["*.test", f"*.test:{api.port}", api.address], review="log", timeout=120)
    code = f"""
import socket
held = [socket.create_connection(("site.test", {api.port})) for _ in range({wire.MOST_CONNECTIONS + 5})]
addresses = {{socket.gethostbyname(f"n{{number}}.test") for number in range(600)}}
[each.close() for each in held]
len(addresses), open("/proc/net/tcp").read().count(" 0A ") < 1100
"""
    assert box.run_code(code).text == "(600, True)"
    assert [box.commands.run(f"{DIRECT} {place}").stdout for place in (api.host, api.address)] == ["hello"] * 2


def test_two_names_never_share_an_address():
    access = Access(Policy(allowed_domains=["*"]), Lineage())
    names = ["plumless", "buckeroo"] * 2  # they have one CRC-32
    first, second, *again = (access.look_up(name)[0][0] for name in names)
    assert first != second and again == [first, second]


def test_a_sandbox_with_no_network_answers_no_dns(box):
    assert box.commands.run("tail -n +2 /proc/net/udp; getent hosts site.test").stdout == ""


def test_no_query_breaks_the_reader():
    query, dice = struct.pack("!6H", 1, 0x100, 1, 0, 0, 0) + b"\x04Site\x04test\0\0\1\0\1", random.Random(0)
    assert question_in(query) == ("site.test", query[12:])
    for _ in range(20_000):
        broken = bytes(dice.randrange(256) if dice.random() < 0.1 else each for each in query)[: dice.randrange(40)]
        assert (found := question_in(broken)) is None or broken[12:].startswith(found[1])
