import asyncio
import contextlib
import gc
import os
import select
import socket
import urllib.request

import pytest
from support.host import TIMEOUT, eventually, free_port
from support.ports import PORT, connect, finish, start

from stockade import AsyncSandbox, AuditError, AuditLog, InvalidArgument, SandboxClosed, runtime
from stockade.protocol import wire
from stockade.sandbox import ports
from stockade.sandbox.session import MOST_EXPOSED_CONNECTIONS

LISTENS = "import socket, time; server = socket.create_server(('', 3000), backlog=%d); print('ready', flush=True)\n"
GREETS = LISTENS % 512 + "kept = []\nwhile True: kept.append(server.accept()[0]); kept[-1].send(b'!')"
FLOODS = (
    LISTENS % 512
    + """
import contextlib, select
kept = []
while True:
    new, ready, _ = select.select([server], kept, [])
    if new:
        kept.append(server.accept()[0])
        kept[-1].setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 65536)
    for each in ready:
        with contextlib.suppress(BlockingIOError):
            each.send(bytes(65536), socket.MSG_DONTWAIT)
"""
)


def has_ipv6():
    with contextlib.suppress(OSError), socket.create_server(("::1", 0), family=socket.AF_INET6):
        return True
    return False


HOST_ADDRESSES = ["127.0.0.1", *["::1"] * has_ipv6()]


def listening(table):
    """Addresses, as Linux prints them, and ports."""
    rows = [row.split() for row in table.splitlines()]
    return {(row[1][:-5], int(row[1][-4:], 16)) for row in rows if row[3] == "0A"}


@pytest.mark.parametrize("inside", ["127.0.0.1", "0.0.0.0", "::1", "::"])
def test_a_server_on_any_local_address_is_reached_from_either_of_the_hosts(box, inside):
    if ":" in inside and not os.path.exists("/proc/net/if_inet6"):
        pytest.skip("this kernel has no IPv6")
    start(box, address=inside)
    with box.expose(PORT) as exposed:
        assert [finish(connect(exposed, each), b"hi") for each in HOST_ADDRESSES] == [b"hi"] * len(HOST_ADDRESSES)


def test_only_loopback_is_bound(box):
    exposed = box.expose(PORT)
    found = set()
    for name in filter(os.path.exists, ("/proc/net/tcp", "/proc/net/tcp6")):
        with open(name) as table:
            found |= {address for address, port in listening(table.read()) if port == exposed.port}
    assert found == set(["0100007F", "00000000000000000000000001000000"][: len(HOST_ADDRESSES)])


def test_a_connection_waits_for_a_server_that_is_starting(box, monkeypatch):
    monkeypatch.setattr(ports, "_PATIENCE", TIMEOUT)
    client = connect(box.expose(PORT))
    client.sendall(b"early")
    start(box)
    assert finish(client) == b"early"


def test_with_no_server_a_connection_is_reset_and_the_port_stays(box, monkeypatch):
    monkeypatch.setattr(ports, "_PATIENCE", 0)
    exposed = box.expose(PORT)
    with pytest.raises(ConnectionResetError), connect(exposed) as client:
        client.recv(1)
    start(box)
    assert finish(connect(exposed), b"now") == b"now"


def test_the_client_can_go_on_sending_after_the_server_has_finished(box):
    code = "client = server.accept()[0]; client.shutdown(socket.SHUT_WR); print(len(client.makefile('rb').read()))"
    server = start(box, LISTENS % 1 + code)
    with connect(box.expose(PORT)) as client:
        assert client.recv(1) == b""
        client.sendall(bytes(5_000_000))
    assert server.wait(TIMEOUT).stdout.split()[-1] == "5000000"


def test_a_server_that_does_not_read_holds_the_client_back(box):
    start(box, GREETS)
    with connect(box.expose(PORT), timeout=0.5) as client, pytest.raises(TimeoutError):
        for _ in range(200):
            client.sendall(bytes(1 << 20))
    assert box.run_code("1 + 1").text == "2"


def test_many_downloads_that_nobody_reads_fit_in_a_small_sandbox(make_box):
    box = make_box(memory="128m")
    server, exposed = start(box, FLOODS), box.expose(PORT)
    with contextlib.ExitStack() as stack:
        clients = [stack.enter_context(connect(exposed)) for _ in range(100)]
        assert all(client.recv(1) == b"\0" for client in clients)
        assert box.run_code("1 + 1").text == "2"
        assert server.running


def test_a_server_whose_queue_is_full_holds_up_nothing_and_loses_nobody(box):
    code = "input()\nwhile True: server.accept()[0].send(b'!')"
    server, exposed = start(box, LISTENS % 1 + code), box.expose(PORT)
    with contextlib.ExitStack() as stack:
        clients = [stack.enter_context(connect(exposed)) for _ in range(4)]
        assert eventually(lambda: " 02 " in box.commands.run("cat /proc/net/tcp").stdout)  # one is still connecting
        server.write("\n")
        assert [client.recv(1) for client in clients] == [b"!"] * 4


def test_past_the_bound_a_connection_waits_for_a_place(box):
    start(box, GREETS)
    one, other = box.expose(PORT), box.expose(PORT)
    with contextlib.ExitStack() as stack:
        clients = [stack.enter_context(connect(one)) for _ in range(MOST_EXPOSED_CONNECTIONS)]
        assert all(client.recv(1) == b"!" for client in clients)
        last = stack.enter_context(connect(other))
        assert select.select([last], [], [], 0.3)[0] == []
        clients[0].setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, ports._RESET)
        clients[0].close()
        assert last.recv(1) == b"!"


def test_a_half_closed_connection_does_not_keep_its_place_for_ever(box, monkeypatch):
    monkeypatch.setattr(ports, "_HALF_CLOSED", 0.1)
    start(box, GREETS)
    with pytest.raises(ConnectionResetError):
        finish(connect(box.expose(PORT)))
    assert eventually(lambda: not box._core._guest.channel._streams.keys() - {3})  # the server's own


def test_closing_ends_its_connections_and_frees_the_port(box):
    start(box, GREETS)
    exposed = box.expose(PORT)
    with connect(exposed) as client:
        assert client.recv(1) == b"!"
        exposed.close()
        exposed.close()
        with pytest.raises(ConnectionResetError):
            client.recv(1)
    with connect(box.expose(PORT, exposed.port)) as client:
        assert client.recv(1) == b"!"


def test_it_stays_open_with_no_reference_and_across_instances(box):
    port = box.expose(PORT).port
    gc.collect()
    start(box, GREETS)
    with socket.create_connection(("127.0.0.1", port), TIMEOUT) as old:
        assert old.recv(1) == b"!"
        runtime.run_blocking(box._core.replace_instance())
        with pytest.raises(ConnectionResetError):
            old.recv(1)
    start(box)
    assert finish(socket.create_connection(("127.0.0.1", port), TIMEOUT), b"new") == b"new"


def test_it_closes_when_the_lifetime_ends(box):
    exposed = box.expose(PORT)
    box.set_lifetime(0.05)
    assert eventually(lambda: box._core._guest.destroyed.done())
    with pytest.raises(ConnectionRefusedError):
        connect(exposed)
    with pytest.raises(SandboxClosed):
        box.expose(PORT)


@pytest.mark.parametrize("address", HOST_ADDRESSES)
def test_a_taken_port_is_named(box, address):
    port = free_port()  # one that Linux finds free on ::1 may be in use on 127.0.0.1
    with (
        socket.create_server((address, port), family=socket.AF_INET6 if ":" in address else socket.AF_INET),
        pytest.raises(InvalidArgument, match=f"port {port} cannot be used: another program has it"),
    ):
        box.expose(PORT, port)
    assert box.expose(PORT, port).port == port


def test_bad_numbers_are_refused(box):
    for bad in (0, -1, 65536, "3000", True, 1.0, None):
        with pytest.raises(InvalidArgument, match=r"^port must be"):
            box.expose(bad)
    with pytest.raises(InvalidArgument, match=r"^host_port must be"):
        box.expose(PORT, 65536)


def test_stockades_own_listeners_cannot_be_exposed(box):
    found = {port for _, port in listening(box.commands.run("cat /proc/net/tcp*").stdout)}
    assert found == {wire.PROXY_PORT}
    for port in (*found, wire.VNC_PORT):
        with pytest.raises(InvalidArgument, match="Stockade's own"):
            box.expose(port)


def test_another_sandbox_reaches_it_only_if_it_lists_that_very_port(box, make_box):
    box.files.write("page", "served")
    box.commands.start(f"python3 -m http.server {PORT}")
    exposed = box.expose(PORT)
    fetch = f"curl -sf --noproxy '' {exposed.url}/page"
    listed = make_box(allowed_domains=[f"127.0.0.1:{exposed.port}"])
    assert eventually(lambda: listed.commands.run(fetch).stdout == "served")
    wide = make_box(allowed_domains=["*", f"*:{exposed.port}", "localhost", "127.0.0.1"])
    run = wide.commands.run(fetch)
    assert (run.stdout, [each.rule for each in run.denials]) == ("", ["allowed_domains"])


def test_it_is_recorded_with_its_totals(box):
    start(box)
    exposed = box.expose(PORT)
    finish(connect(exposed), b"12345")
    box.close()
    records = list(AuditLog().records(sandbox=box.sandbox_id))
    (opened,) = [each for each in records if each.kind == "control"]
    assert opened.body["code"] == f"expose port {PORT} at 127.0.0.1:{exposed.port}"
    (outcome,) = [each.body for each in records if each.kind == "outcome" and "connections" in each.body]
    assert (outcome["connections"], outcome["sent"], outcome["received"]) == (1, 5, 5)


def test_a_port_that_cannot_be_recorded_is_not_opened(box, monkeypatch):
    async def fail(*_):
        raise AuditError("full")

    with box.expose(PORT) as exposed:
        pass
    monkeypatch.setattr(box._core._gate.trail, "record_action", fail)
    with pytest.raises(AuditError):
        box.expose(PORT, exposed.port)
    with pytest.raises(ConnectionRefusedError):
        connect(exposed)


def test_the_async_class_has_it_too(backend, monkeypatch):
    monkeypatch.setattr(ports, "_PATIENCE", TIMEOUT)

    async def main():
        async with AsyncSandbox(backend=backend) as box:
            async with await box.expose(PORT) as exposed:
                await box.files.write("page", "served")
                await box.commands.start(f"python3 -m http.server {PORT}")
                with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(f"{exposed.url}/page") as page:
                    assert page.read() == b"served"
            with pytest.raises(ConnectionRefusedError):
                connect(exposed)

    asyncio.run(main())
