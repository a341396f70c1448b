"""`get_host(port)`."""

import json
import socket
from urllib.parse import urlsplit

import httpx
import pytest
from e2b_code_interpreter import Sandbox
from support.host import TIMEOUT, eventually
from support.served import TEMPLATES, serving
from websockets import ConnectionClosed, InvalidStatus
from websockets.sync.client import connect

from stockade.protocol import wire

SITE = """
import asyncio
from aiohttp import web

async def serve(request):
    if request.path == "/socket":
        line = web.WebSocketResponse(protocols=["chat"])
        await line.prepare(request)
        async for message in line:
            if message.data == "bye":
                await line.close(code=4001)
            else:
                await (line.send_str if isinstance(message.data, str) else line.send_bytes)(message.data * 2)
        return line
    if request.path == "/events":
        await (response := web.StreamResponse()).prepare(request)
        await response.write(b"first\\n")
        await asyncio.Event().wait()
    seen = {"headers": dict(request.headers), "target": request.raw_path, "size": len(await request.read())}
    cookies = ["a=1; Domain=localhost; Path=/", "stockade_console_1=x"]
    return web.json_response(seen, headers=[*(("Set-Cookie", each) for each in cookies), ("Clear-Site-Data", '"*"')])

app = web.Application(client_max_size=1 << 25)
app.router.add_route("*", "/{path:.*}", serve)
web.run_app(app, host="127.0.0.1", port=3000)
"""


def with_site(served, sandbox):
    sandbox.files.write("site_.py", SITE)
    sandbox.commands.run("python site_.py", background=True, timeout=0)
    token = {"E2B-Traffic-Access-Token": sandbox.traffic_access_token}
    assert eventually(lambda: served.visit(sandbox, 3000, headers=token).is_success)
    return sandbox


@pytest.fixture(scope="module")
def site(served):
    with Sandbox.create(**served.sdk) as sandbox:
        yield with_site(served, sandbox)


def test_a_request_arrives_whole_without_our_credentials(served, site):
    assert site.get_host(3000) == f"3000-{site.sandbox_id}.sandbox.localhost:{urlsplit(served.url).port}"
    ours = {
        "X-API-Key": served.key,
        "X-Access-Token": site._envd_access_token,
        "Authorization": f"Bearer {served.key}",
        "E2B-Traffic-Access-Token": site.traffic_access_token,
        "X-Console-Token": "made-up-token",
        "Cookie": "stockade_console_8900=made-up-token; theirs=1",
    }
    answer = served.visit(site, 3000, "/a%2Fb?c=%20", "POST", ours, content=iter([bytes(3 << 20)] * 2))
    seen = answer.json()
    assert (seen["target"], seen["size"]) == ("/a%2Fb?c=%20", 6 << 20)
    assert {name.lower() for name in ours} & {name.lower() for name in seen["headers"]} == {"cookie"}
    assert "made-up" not in answer.text and "theirs=1" in answer.text
    assert answer.headers.get_list("set-cookie") == ["a=1; Path=/"] and "clear-site-data" not in answer.headers
    assert "its-own-key" in served.visit(site, 3000, headers={"X-API-Key": "its-own-key"}).text
    assert served.visit(site, 3000, method="HEAD").content == b""


def test_a_stream_is_not_held_back_and_the_port_is_recorded_once(served, site, records):
    for _ in range(3):
        with httpx.stream(
            "GET", f"{served.url}/events", headers={"Host": site.get_host(3000)}, trust_env=False
        ) as answer:
            assert next(answer.iter_lines()) == "first"
    assert served.visit(site, 3001).status_code == 502
    assert [each.body["port"] for each in records(site, "control") if "port" in each.body] == [3000]


def test_websockets(served, site):
    def dial(path):
        line = socket.create_connection(("127.0.0.1", urlsplit(served.url).port))
        return connect(f"ws://{site.get_host(3000)}{path}", sock=line, subprotocols=["chat"])

    with dial("/socket") as line:
        for message in ("text", b"\0\xff"):
            line.send(message)
            assert line.recv(TIMEOUT) == message * 2
        line.send("bye")
        with pytest.raises(ConnectionClosed):
            line.recv(TIMEOUT)
        assert (line.subprotocol, line.close_code) == ("chat", 4001)
    with pytest.raises(InvalidStatus, match="502"), dial("/plain"):
        pass


def test_a_sandboxes_name_leads_to_neither_the_console_nor_our_listeners(served, site, api):
    assert json.loads(served.visit(site, 3000, "/console/").text)["target"] == "/console/"
    for host in (site.get_host(49983), "sandbox.localhost", f"A.{site.get_host(3000)}".upper(), "x.sandbox.localhost."):
        assert api.get("/console/", headers={"Host": host}).status_code == 404
    assert api.get("/console/").status_code == 200
    assert site.run_code("1", language="js").text == "1"
    for port in (wire.PROXY_PORT, wire.KERNEL_PORTS[0]):
        assert "nothing listens" in served.visit(site, port).text


def test_a_private_sandbox_needs_its_token_even_to_be_woken(served, create, site):
    network = {"allow_public_traffic": False, "mask_request_host": "localhost:${PORT}"}
    sandbox = with_site(served, create(network=network, lifecycle={"on_timeout": "pause", "auto_resume": True}))
    sandbox.pause()
    for token in ("", site.traffic_access_token, sandbox._envd_access_token):
        assert served.visit(sandbox, 3000, headers={"E2B-Traffic-Access-Token": token}).status_code == 403
    assert not sandbox.is_running()
    answer = served.visit(sandbox, 3000, headers={"E2B-Traffic-Access-Token": sandbox.traffic_access_token})
    assert answer.json()["headers"]["Host"] == "localhost:3000"


@pytest.mark.parametrize("answer", ["nonsense", "HTTP/1.1 101 X\r\n\r\n", "HTTP/1.1 999 X\r\n\r\n", ""])
def test_an_answer_that_is_not_http(served, sandbox, answer):
    sandbox.run_code(
        "import socket, threading\nserver = socket.create_server(('', 4000))\n"
        f"threading.Thread(target=lambda: server.accept()[0].sendall({answer.encode()})).start()"
    )
    assert "did not answer in HTTP" in served.visit(sandbox, 4000).text


def test_the_template_decides_which_ports_open(backend, tmp_path):
    config = TEMPLATES + "ports = false\n[templates.web]\nstrict_limits = false\nports = [3000]\npublic_ports = false"
    with serving(tmp_path, config, "--drain=0", "--domain=Boxes.test", key="weak") as served:
        closed, web = Sandbox.create(**served.sdk), with_site(served, Sandbox.create("web", **served.sdk))
        assert web.get_host(1) == f"1-{web.sandbox_id}.boxes.test"
        token = {"E2B-Traffic-Access-Token": web.traffic_access_token}
        assert "does not open port 3000" in served.visit(closed, 3000).text
        assert "does not open port 3001" in served.visit(web, 3001, headers=token).text
        assert "need its token" in served.visit(web, 3000).text
        for guess in ("weak", "wrong"):  # what arrives must not tell which is the key
            seen = served.visit(web, 3000, headers={**token, "X-API-Key": guess, "Guess": guess}).json()["headers"]
            assert [name for name, value in seen.items() if value == guess] == ["guess"]


def test_ports_and_volumes_are_off_unless_it_listens_on_loopback(tmp_path):
    from stockade.server import config
    from stockade.server.credentials import KeyStore
    from stockade.server.service import Service
    from stockade.server.stores.store import Store

    for is_local in (True, False):
        service = Service(KeyStore(), Store(str(tmp_path)), "http://a.test", "b.test", is_local, config.load())
        assert {(each.ports, each.volumes) for each in service.registry.config.templates.values()} == {(is_local,) * 2}
