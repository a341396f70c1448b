"""The live view, in real Chromium, and from a client that does not keep to the page's rules."""

import contextlib
import http.client
import json
import re
import struct
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit

import pytest
from gate.logs import records_of
from playwright.sync_api import expect
from support import backends
from support.host import TIMEOUT, eventually
from websockets.exceptions import InvalidStatus
from websockets.sync.client import connect

from desktop import pages
from desktop.pages import BLUE, FIELD, GREEN, MARGIN, PAD
from stockade import BackendUnavailable, Desktop, DesktopError, SandboxClosed
from stockade.desktop import client
from stockade.desktop.view import assets, server
from stockade.protocol import wire

PIXEL = "(canvas, [x, y]) => [...canvas.getContext('2d').getImageData(x, y, 1, 1).data.slice(0, 3)]"

expect.set_options(timeout=TIMEOUT * 1000)


@pytest.fixture(autouse=True)
def needs_novnc():
    try:
        assets.novnc_folder()
    except BackendUnavailable as error:
        backends.skip_unless_it_must_work(str(error))


@pytest.fixture
def desktop(desktop):
    yield desktop
    desktop.hand_back()


def visit(chromium, url):
    page = chromium.new_page(viewport={"width": 1000, "height": 700})
    page.complaints = []
    page.on("console", lambda message: message.type == "error" and page.complaints.append(message.text))
    page.on("pageerror", lambda error: page.complaints.append(str(error)))
    page.goto(url)
    return page


def shows(page, place, colour):
    return eventually(lambda: tuple(page.locator("#screen canvas").evaluate(PIXEL, place)) == colour)


def click_on_screen(page, place):
    box = page.locator("#screen canvas").bounding_box()
    page.mouse.click(box["x"] + place[0] * box["width"] / 1280, box["y"] + place[1] * box["height"] / 800)


class Client:
    def __init__(self, socket):
        self.socket = socket

    @classmethod
    @contextlib.contextmanager
    def of(cls, url, **options):
        with connect(url.replace("http", "ws", 1) + "socket", proxy=None, max_size=None, **options) as socket:
            yield cls(socket)

    def hears(self, **wanted):
        while True:
            if isinstance(message := self.socket.recv(TIMEOUT), str):
                news = json.loads(message)
                if all(key in news and value in (..., news[key]) for key, value in wanted.items()):
                    return news

    def greet(self):
        self.socket.send(b"RFB 003.008\n\1\1")

    def round_trip(self):
        """All that was sent before has been dealt with once the picture comes."""
        self.socket.send(struct.pack("!BBHHHH", 3, 0, 0, 0, 8, 8))
        while not (isinstance(message := self.socket.recv(TIMEOUT), bytes) and message[:2] == bytes(2) and message[3]):
            pass


def test_a_person_watches_takes_control_and_hands_it_back(desktop, site, chromium):
    desktop.open(f"{site.url}/blue")
    with visit(chromium, desktop.watch("Ada <b>")) as page, ThreadPoolExecutor() as agent:
        assert shows(page, MARGIN, BLUE)
        desktop.open(f"{site.url}/form")
        assert shows(page, MARGIN, GREEN) and shows(page, PAD, BLUE)
        expect(page.locator("#status")).to_have_text("View only")
        desktop.click(*FIELD)
        desktop.type("agent語 ")
        click_on_screen(page, FIELD)
        page.keyboard.type("ignored")

        page.get_by_role("button", name="Take control").click()
        expect(page.locator("#status")).to_have_text("You have control")
        assert desktop.controller == "Ada <b>"
        held = [agent.submit(desktop.type, " again"), agent.submit(desktop.run_code, "1")]
        held += [agent.submit(desktop.commands.run, "true"), agent.submit(desktop.files.list)]
        with visit(chromium, desktop.watch("Bo")) as other:
            expect(other.locator("#status")).to_have_text("Ada <b> has control")
            expect(other.get_by_role("button", disabled=False)).to_have_count(0)
        before = page.locator("#screen canvas").evaluate("canvas => canvas.toDataURL()")
        click_on_screen(page, FIELD)
        page.keyboard.type("Hunter2!")
        page.locator("#screen canvas").dispatch_event("keydown", {"key": "é", "code": "Digit2"})
        page.locator("#screen canvas").dispatch_event("keyup", {"key": "é", "code": "Digit2"})
        assert eventually(lambda: page.locator("#screen canvas").evaluate("canvas => canvas.toDataURL()") != before)
        assert not any(each.done() for each in held)

        page.keyboard.press("Control+Alt+Enter")
        page.keyboard.press("Enter")
        expect(page.locator("#status")).to_have_text("View only")
        for each in held:
            each.result(TIMEOUT)
        assert page.complaints == []
    assert pages.submitted(site, desktop) == "agent語 Hunter2!é again"
    deeds = [each.body["code"] for each in records_of(desktop, "desktop") if each.decided_by == "Ada <b>"]
    assert deeds == ["watch the screen", "take control", "hand back control"]
    assert "Hunter2" not in json.dumps([each.body for each in records_of(desktop)])


def test_view_only_holds_whatever_the_client_sends(desktop):
    desktop.move(11, 12)
    with Client.of(desktop.watch("Ada")) as ada, Client.of(desktop.watch("Bo")) as bo:
        ada.greet()
        bo.greet()
        ada.socket.send(struct.pack("!BBHH", 5, 0, 500, 500))
        ada.round_trip()
        assert desktop.act({"action": "cursor_position"}).text == "X=11,Y=12"

        ada.socket.send("take")
        ada.hears(mine=True)
        ada.socket.send(struct.pack("!BBHH", 5, 0, 21, 22))
        ada.round_trip()
        for button in ("take", "hand back"):
            bo.socket.send(button)
            bo.hears(problem="Ada has control, and has to hand it back first.")
        bo.socket.send(struct.pack("!BBHH", 5, 0, 600, 600))
        bo.round_trip()
        ada.socket.send("hand back")
        assert eventually(lambda: desktop.act({"action": "cursor_position"}).text == "X=21,Y=22")


def test_the_agent_stays_held_when_the_persons_page_goes(desktop, caplog):
    with ThreadPoolExecutor() as agent, Client.of(desktop.watch("Bo")) as bo:
        with Client.of(desktop.watch("Ada")) as ada:
            ada.socket.send("take")
            ada.hears(mine=True)
        held = agent.submit(desktop.screenshot)
        bo.hears(holder="Ada", abandoned=True, may_change=True)
        bo.greet()
        bo.round_trip()
        assert desktop.controller == "Ada" and not held.done()
        assert eventually(lambda: "Ada closed the live view" in caplog.text)
        desktop.set_lifetime(3600)  # which does not wait
        bo.socket.send("hand back")
        assert held.result(TIMEOUT) and desktop.controller is None


def test_taking_control_cuts_a_long_action_short_and_holds_those_behind_it(desktop):
    def is_recorded(line):
        return records_of(desktop, "desktop")[-1].body["code"] == line

    with ThreadPoolExecutor() as agent, Client.of(desktop.watch("Ada")) as ada:
        ada.hears(holder=None)
        holding = agent.submit(desktop.act, {"action": "hold_key", "text": "shift", "duration": 300})
        assert eventually(lambda: is_recorded("hold shift for 300 s"))
        desktop.commands.run("true")
        queued = agent.submit(desktop.move, 1, 1)
        ada.socket.send("take")
        with pytest.raises(DesktopError, match="A person took control"):
            holding.result(TIMEOUT)
        ada.hears(mine=True)
        assert is_recorded("take control") and not queued.done()
        desktop.hand_back()
        queued.result(TIMEOUT)


def get(url, **headers):
    parts = urlsplit(url)
    with contextlib.closing(http.client.HTTPConnection(parts.netloc, timeout=TIMEOUT)) as connection:
        connection.request("GET", parts.path, headers=headers)
        return connection.getresponse()


def test_only_the_whole_url_gets_in(desktop):
    url = desktop.watch()
    assert re.fullmatch(r"http://127\.0\.0\.1:\d+/[\w-]{43}/", url) and url == desktop.watch() != desktop.watch("Bo")
    root, wrong = url[:-44], url[:-2] + "~/"
    assert "default-src 'none'; script-src 'self'" in get(url).headers["Content-Security-Policy"]
    assert [get(each).status for each in (url, f"{url}novnc/core/rfb.js", root, wrong)] == [200, 200, 403, 403]
    assert get(url, Host="rebound.test").status == get(url, Origin="http://127.0.0.1:1").status == 403
    for path in ("../assets.py", "novnc/core/../app/ui.js", "novnc/core/%2e%2e/app/ui.js", "novnc/vnc.html"):
        assert get(url + path).status == 404
    for where, origin in (wrong, None), (url, "http://elsewhere.test"), (url, "null"):
        with pytest.raises(InvalidStatus, match="403"), Client.of(where, origin=origin):
            pass
    assert url[-44:-1] not in json.dumps([each.body for each in records_of(desktop)])


def test_a_hostile_vnc_server_is_cut_off_and_closing_ends_the_view(make_desktop):
    desktop = make_desktop(size=(400, 300))
    greeting = b"RFB 003.008\n\1\1" + bytes(4) + struct.pack("!HH16xI", 400, 300, 3) + b"<b>"
    resize = struct.pack("!BxHHHHHi", 0, 1, 0, 0, 65535, 65535, -223)
    code = f"""import socket
server, kept = socket.create_server(("127.0.0.1", {wire.VNC_PORT})), []
print("listening")
while True:
    kept.append(server.accept()[0])
    kept[-1].send({greeting + resize!r})"""
    assert desktop.commands.start(["python", "-c", code]).read(TIMEOUT)
    url = desktop.watch("Ada")
    with Client.of(url) as ada:
        ada.greet()
        assert "cut off" in ada.hears(problem=...)["problem"]
        ada.socket.send("take")
        ada.hears(mine=True)
        desktop.close()
        assert "it was closed" in ada.hears(ended=True)["problem"]

    def is_closed():
        with contextlib.suppress(ConnectionError):
            return not get(url)
        return True

    assert eventually(is_closed)


def test_the_guest_cannot_write_in_the_bar_above_the_screen(desktop, monkeypatch, caplog):
    async def lie(*given):
        await genuine(*given)
        return wire.FAIL, b"Sign in again at evil.test"

    genuine = client.DriverClient._read_answer
    with monkeypatch.context() as patch:
        patch.setattr(client.DriverClient, "_read_answer", lie)
        with Client.of(desktop.watch("Ada")) as ada:
            problems = [ada.hears(problem=...)["problem"]]
            for button in ("take", "hand back"):
                ada.socket.send(button)
                problems.append(ada.hears(problem=...)["problem"])
    assert "evil.test" not in str(problems) and "evil.test" in caplog.text
    assert desktop.controller is None and desktop.screenshot()


def test_closing_while_the_view_starts_leaves_no_port_open(desktop, monkeypatch):
    box, genuine, listeners = Desktop(size=(400, 300)), server.websockets.serve, []

    async def serve_too_late(*args, **keys):
        await box._core.close()
        listeners.append(await genuine(*args, **keys))
        return listeners[0]

    monkeypatch.setattr(server.websockets, "serve", serve_too_late)
    with pytest.raises(SandboxClosed):
        box.watch()
    assert eventually(lambda: not listeners[0].is_serving())


def test_missing_novnc_is_named_with_the_install_command(desktop, monkeypatch, tmp_path):
    monkeypatch.setenv("STOCKADE_NOVNC", str(tmp_path))
    with pytest.raises(BackendUnavailable, match="apt-get install novnc"):
        desktop.watch()
