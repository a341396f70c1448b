"""Every action is checked, judged and recorded before it happens, and nothing that the guest answers is believed."""

import asyncio
import hashlib
import re
import typing

import pytest
from anthropic import types as sdk
from gate.logs import records_of, unwritable
from support.host import eventually, made_up_secret

from desktop.conftest import start_desktop
from desktop.pages import picture
from stockade import (
    ApprovalDenied,
    AsyncDesktop,
    AuditError,
    AuditLog,
    BackendUnavailable,
    Desktop,
    DesktopError,
    InvalidArgument,
    PolicyViolation,
    Sandbox,
    SandboxClosed,
)
from stockade.backends.shared import desktops
from stockade.desktop import client, computer_use
from stockade.desktop.driver.messages import ListWindows
from stockade.protocol import messages, wire
from stockade.protocol.channel import Channel

SAMPLES = {
    "coordinate": [30, 40],
    "start_coordinate": [1, 2],
    "region": [0, 0, 20, 20],
    "text": "shift",
    "duration": 0,
    "scroll_direction": "up",
    "scroll_amount": 1,
    "repeat": 2,
}
VERBS = {
    "screenshot": ((), "take a screenshot"),
    "click": ((5, 6), "click at (5, 6)"),
    "move": ((7, 8), "move to (7, 8)"),
    "drag": (((1, 2), (3, 4)), "drag from (1, 2) to (3, 4)"),
    "scroll": (("up", 2), "scroll up by 2"),
    "type": (("a\nb",), "type 'a\\nb'"),
    "press": (("ctrl+s",), "press ctrl+s"),
    "open": (("about:blank",), "open about:blank"),
    "act": (({"action": "double_click", "text": "ctrl"},), "double-click, holding ctrl"),
    "launch": (("xterm",), "xterm"),
}
SECRET = made_up_secret()


class Approver:
    def __init__(self):
        self.asked, self.answer = [], True

    def __call__(self, request):
        self.asked.append(request.code)
        return self.answer


@pytest.fixture(scope="module")
def approver():
    return Approver()


@pytest.fixture(scope="module")
def guarded(approver):
    with start_desktop(size=(400, 300), review="always", approver=approver, env={"TOKEN": SECRET}) as desktop:
        yield desktop


@pytest.fixture(autouse=True)
def approving(approver):
    approver.answer = True


@pytest.fixture
def requests(monkeypatch):
    """What reaches the driver."""
    sent, exchange = [], client.DriverClient._exchange
    monkeypatch.setattr(
        client.DriverClient, "_exchange", lambda *given: sent.append(type(given[2])) or exchange(*given)
    )
    return sent


def test_every_public_name_is_accounted_for():
    added = {name for name in set(dir(Desktop)) - set(dir(Sandbox)) if not name.startswith("_")}
    assert added == {*VERBS, "size", "scaled_size", "controller", "watch", "hand_back"}
    assert added <= set(dir(AsyncDesktop))


@pytest.mark.parametrize("verb", VERBS)
def test_a_refused_action_is_recorded_and_does_not_happen(guarded, approver, requests, verb):
    arguments, line = VERBS[verb]
    approver.answer = False
    with pytest.raises(ApprovalDenied):
        getattr(guarded, verb)(*arguments)
    record = records_of(guarded, "desktop", "command")[-1]
    assert (approver.asked[-1], record.body["code"], record.body["decision"]["allow"]) == (line, line, False)
    assert set(requests) <= {ListWindows}


def test_an_action_that_cannot_be_recorded_does_not_happen(guarded, requests):
    with unwritable(AuditLog().path):
        for verb, (arguments, _) in VERBS.items():
            with pytest.raises(AuditError):
                getattr(guarded, verb)(*arguments)
    assert requests == []


def test_all_the_actions_and_fields_of_anthropics_sdk_are_taken_and_recorded(guarded):
    names = typing.get_args(sdk.ComputerMemberName)
    assert len(names) == 17 and set(names) == set(computer_use.ACTIONS)
    before = len(records_of(guarded, "desktop"))
    for name in sorted(names, reverse=True):
        fields = getattr(sdk, f"Computer{name.title().replace('_', '')}Input").model_fields
        assert {key for key, field in fields.items() if field.is_required()} == set(computer_use.ACTIONS[name][0])
        assert guarded.act({"action": name, **{key: SAMPLES[key] for key in fields}}).text
    guarded.act({"action": "left_mouse_up"})
    assert len(records_of(guarded, "desktop")) == before + 18


def test_the_log_masks_env_and_keeps_only_a_screenshots_hash(guarded):
    guarded.type(f"the token is {SECRET}")
    png = guarded.screenshot()
    assert records_of(guarded, "desktop")[-2].body["code"] == "type 'the token is [masked]'"
    outcome = records_of(guarded, "outcome")[-1].body
    assert outcome == {"outcome": "ok", "size": len(png), "sha256": hashlib.sha256(png).hexdigest()}


@pytest.mark.parametrize(
    ("action", "message"),
    [
        ("screenshot", "action must be a dict"),
        ({}, "action must be one of screenshot, zoom"),
        ({"action": ["key"]}, "action must be one of"),
        ({"action": "mouse_move"}, "mouse_move needs coordinate"),
        ({"action": "left_click", "coordinate": [400, 0]}, "x from 0 to 399 and y from 0 to 299"),
        ({"action": "left_click", "coordinate": [0, -1]}, "on the screen"),
        *(
            ({"action": "left_click", "coordinate": bad}, "two whole numbers")
            for bad in ("1,2", [1], [1.5, 2], [True, 1])
        ),
        ({"action": "left_click", "coordinate": [float("nan"), 1]}, "two whole numbers"),
        ({"action": "left_click", "coordinates": [1, 2]}, "does not take 'coordinates'. It takes coordinate, text"),
        ({"action": "left_click", "text": "ctrl", "key": "alt"}, "not in both"),
        ({"action": "left_click_drag", "coordinate": [1, 2]}, "needs start_coordinate"),
        *(
            ({"action": "zoom", "region": bad}, "x0 < x1 <= 400")
            for bad in ([5, 5, 5, 9], [9, 0, 1, 9], [0, 0, 401, 9])
        ),
        ({"action": "scroll", "scroll_direction": "in", "scroll_amount": 1}, "scroll_direction must be one of up"),
        ({"action": "scroll", "scroll_direction": "up", "scroll_amount": 10**9}, "from 0 to 100"),
        *(({"action": "wait", "duration": bad}, "from 0 to 300 seconds") for bad in (-1, 301, "1", float("nan"))),
        ({"action": "key", "text": "hello"}, "'hello' is not a key"),
        ({"action": "key", "text": "ctrl+"}, 'joined by "+"'),
        ({"action": "key", "text": ""}, "a key or a combination"),
        ({"action": "key", "text": "a", "repeat": 0}, "from 1 to 100"),
        ({"action": "hold_key", "text": "a b", "duration": 1}, "one key or combination"),
        ({"action": "type", "text": 5}, "text must be a string"),
        ({"action": "type", "text": "a\x1b[2J"}, "U+001B"),
        ({"action": "type", "text": "\ud800"}, "U+D800"),
        ({"action": "type", "text": "x" * 20_001}, "limit of 20,000"),
    ],
)
def test_a_bad_action_is_refused_clearly(guarded, requests, action, message):
    with pytest.raises(InvalidArgument, match=re.escape(message)):
        guarded.act(action)
    assert requests == []


@pytest.mark.parametrize(
    "url", ["--renderer-cmd-prefix=touch", "javascript:1", "site.test", "http://a\nb", "http://", 5]
)
def test_only_a_url_is_opened(guarded, url):
    with pytest.raises(InvalidArgument, match="url must be"):
        guarded.open(url)


@pytest.mark.parametrize("size", [(0, 0), (199, 800), (5000, 800), "1280x800", (1280,), None])
def test_a_bad_size_is_refused(size):
    with pytest.raises(InvalidArgument, match="size must be"):
        Desktop(size=size)


def test_missing_programs_are_named_with_the_install_command(backend, monkeypatch):
    monkeypatch.setattr(desktops, "PROGRAMS", ("sh", "no-such-server"))
    with pytest.raises(BackendUnavailable, match=r"(?s)needs no-such-server, .*apt-get install .*xvfb.*--desktop"):
        Desktop(backend=backend, memory="333m")


def test_the_commands_rule_holds_for_launch_and_the_menu(make_desktop):
    desktop = make_desktop(commands=["ls"], size=(400, 300))
    with pytest.raises(PolicyViolation, match="commands"):
        desktop.launch("xterm")
    menu = desktop.files.read_text("/tmp/.stockade-desktop/menu.xml")
    assert "Browser" in menu and "Terminal" not in menu


@pytest.mark.parametrize("victim", ["Xvfb", "openbox", "driver"])
def test_the_desktop_comes_back_after_the_agent_kills_a_part(guarded, victim):
    pid = "$(ps -o ppid= -C openbox | tail -n 1)" if victim == "driver" else f"$(pgrep -n -x {victim})"
    kill = f"pid={pid}; kill -9 $pid && while ps -o stat= -p $pid | grep -qv Z; do sleep 0.01; done"
    assert guarded.commands.run(kill).exit_code == 0

    def works():
        try:
            window = guarded.launch(["xterm", "-e", "head -n 1 > line"])
            guarded.type(f"{victim}\n")
        except DesktopError:  # the driver had yet to notice
            return False
        window.wait(30)
        return True

    assert eventually(works) and guarded.files.read_text("line") == f"{victim}\n"


def test_a_driver_that_lies_or_hangs_harms_only_its_own_action(make_desktop, monkeypatch):
    desktop = make_desktop(size=(400, 300))
    genuine = Channel.open

    def replace_driver(output):
        code = f"import os, struct, time; os.write(1, {output}); time.sleep(60)"
        liar = wire.encode(messages.Command(["python", "-c", code], None, {}, None, stdin=True))
        monkeypatch.setattr(Channel, "open", lambda channel, _, **keys: genuine(channel, liar, **keys))
        desktop._screen.driver._stream = None

    replace_driver("struct.pack('!BII', 2, 0, 1 << 30)")
    with pytest.raises(DesktopError, match="over the limit"):
        desktop.screenshot()
    replace_driver("struct.pack('!BII', 2, 0, 100_006) + b'[1, 2]' + b' ' * 100_000")
    with pytest.raises(DesktopError, match="over the limit"):
        desktop.act({"action": "cursor_position"})
    replace_driver("struct.pack('!BII', 11, 0, 4) + b'\\x1b[2J'")
    with pytest.raises(DesktopError, match=re.escape("\\x1b[2J")):
        desktop.screenshot()
    replace_driver("struct.pack('!BII', 2, 0, 2) + b'{}'")
    with pytest.raises(DesktopError, match="wrong answer"):
        desktop.act({"action": "cursor_position"})
    replace_driver("struct.pack('!BII', 2, 0, 6) + b'<html>'")
    assert desktop.screenshot()[:24] == b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR" + (400).to_bytes(4) + (300).to_bytes(4)
    replace_driver("b''")
    monkeypatch.setattr(client.DriverClient, "timeout", 0.2)
    with pytest.raises(DesktopError, match="did not answer"):
        desktop.click(1, 1)
    monkeypatch.undo()
    assert picture(desktop.screenshot()).size == (400, 300)


async def test_cancelling_lifts_the_key_and_closing_ends_a_wait(guarded):
    async with AsyncDesktop(size=(400, 300)) as desktop:
        await desktop.launch(["xterm", "-e", "head -n 1 > line"])
        holding = asyncio.create_task(desktop.act({"action": "hold_key", "text": "shift", "duration": 300}))
        assert await asyncio.to_thread(eventually, lambda: records_of(desktop, "desktop"))
        await desktop.commands.run("true")
        holding.cancel()
        await desktop.type("small\n")
        assert (await desktop.commands.run("until [ -s line ]; do sleep 0.02; done; cat line")).stdout == "small\n"
        waiting = asyncio.create_task(desktop.act({"action": "wait", "duration": 300}))
        assert await asyncio.to_thread(eventually, lambda: len(records_of(desktop, "desktop")) == 3)
    with pytest.raises(SandboxClosed):
        await waiting


async def test_cancelling_a_launch_ends_its_program(guarded, requests):
    async with AsyncDesktop(size=(400, 300)) as desktop:
        launching = asyncio.create_task(desktop.launch("echo $$ > pid; exec sleep 600", wait=300))
        await desktop.commands.run("until [ -s pid ]; do sleep 0.02; done")
        assert await asyncio.to_thread(eventually, lambda: requests.count(ListWindows) > 1)
        launching.cancel()
        assert (await desktop.commands.run("while kill -0 $(cat pid); do sleep 0.02; done")).exit_code == 0
