"""A desktop's live view inside the console."""

import time

import httpx
import pytest
from playwright.sync_api import expect
from support import backends
from support.console import RUN_AXE, Operator, at_both_widths
from support.host import TIMEOUT, eventually
from websockets.exceptions import InvalidStatus
from websockets.sync.client import connect

from stockade import BackendUnavailable
from stockade.desktop.view import assets

# A red terminal that fills the screen, and saves the first line that is typed into it.
TERMINAL = "xterm -bg '#ff0000' -geometry 300x100+0+0 -e sh -c 'head -n 1 > /tmp/typed; sleep 120'"
MIDDLE = "(canvas) => canvas.width && [...canvas.getContext('2d').getImageData(600, 400, 1, 1).data]"


@pytest.fixture(scope="module")
def desktop(served):
    from e2b import Sandbox, SandboxException

    try:
        assets.novnc_folder()
        box = Sandbox.create("desktop", **served.sdk)
    except (BackendUnavailable, SandboxException) as error:
        if "install" not in str(error):
            raise
        backends.skip_unless_it_must_work(f"a desktop does not work here: {error}")
    yield box
    box.kill()


def open_view(page, box):
    page.get_by_role("link", name=box.sandbox_id).click()
    view = page.frame_locator(".screen iframe")
    expect(view.locator("#take")).to_be_enabled()
    return view, view.locator("#status")


def faults(page, axe):
    """Of the page and of the viewer in it."""
    for frame in page.frames:
        if frame.evaluate("typeof axe") == "undefined":
            frame.evaluate(f"{axe}; 0")
        assert frame.evaluate("document.documentElement.scrollWidth <= innerWidth")
    return page.evaluate(RUN_AXE, {})


def deeds(ada, box):
    """Ada's, since she last opened the view."""
    newest_first = [row["first_line"] for row in ada.trail_of(box, kind="desktop") if row["decided_by"] == "ada"]
    return newest_first[: newest_first.index("watch the screen")][::-1]


def test_an_operator_watches_takes_control_and_hands_back(served, ada, page, desktop, in_background):
    desktop.commands.run(TERMINAL, background=True)
    view, status = open_view(page, desktop)
    canvas = view.locator("#screen canvas")
    expect(status).to_have_text("View only")
    assert eventually(lambda: (pixel := canvas.evaluate(MIDDLE)) and pixel[0] > 240 and pixel[1] < 16)
    canvas.click()
    page.keyboard.type("only watching\n")

    view.locator("#take").click()
    expect(status).to_have_text("You have control")
    held = in_background(desktop.commands.run, "until [ -s /tmp/typed ]; do sleep 0.1; done; cat /tmp/typed")
    canvas.click()
    page.keyboard.type("123 jk\n")  # the console's own shortcuts
    expect(page.locator(".timeline")).to_contain_text("take control")
    assert not held.done()
    view.locator("#hand-back").click()
    assert held.result(TIMEOUT).stdout == "123 jk\n"
    assert deeds(ada, desktop) == ["take control", "hand back control"]
    assert desktop.pause()  # which the open view does not hold up
    desktop.connect()


@at_both_widths
def test_a_second_click_or_a_held_key_undoes_nothing_and_the_keyboard_is_enough(ada, page, desktop, screen):
    view, status = open_view(page, desktop)
    take, hand_back, canvas = view.locator("#take"), view.locator("#hand-back"), view.locator("#screen canvas")
    for button, words in (take, "You have control"), (hand_back, "View only"):
        button.scroll_into_view_if_needed()
        place = button.bounding_box()
        assert place["height"] >= 44 and place["x"] + place["width"] <= page.viewport_size["width"]
        for _ in range(2):  # the second comes after the page has changed
            page.mouse.click(place["x"] + place["width"] / 2, place["y"] + place["height"] / 2)
            expect(status).to_have_text(words)
        assert button.bounding_box() == place

    # In raw mode, so that a stray Return, Ctrl or Alt would show.
    saved = f"/tmp/keys-{screen}"
    script = f"stty raw; touch {saved}; head -c 3 > {saved}"
    terminal = desktop.commands.run(f"xterm -geometry 300x100+0+0 -e sh -c '{script}'", background=True)
    assert eventually(lambda: desktop.files.exists(saved))
    desktop.commands.run(f"until xdotool getactivewindow getwindowpid | grep -qx {terminal.pid}; do sleep 0.05; done")
    page.get_by_role("heading", name=desktop.sandbox_id).click()
    page.keyboard.press("?")
    expect(page.get_by_role("dialog")).to_contain_text("Ctrl+Alt+Enter")
    page.keyboard.press("Escape")
    expect(page.locator("dialog")).to_have_count(0)
    page.keyboard.press("c")
    expect(take).to_be_focused()
    page.keyboard.down("Enter")
    expect(canvas).to_be_focused()
    page.keyboard.down("Enter")  # it repeats
    page.keyboard.up("Enter")
    page.keyboard.type("c")
    page.keyboard.press("Control+Alt+Enter")
    expect(hand_back).to_be_focused()
    page.keyboard.press("Tab")
    page.keyboard.type("ab")
    page.keyboard.press("Control+Alt+Enter")
    page.keyboard.press("Enter")
    expect(status).to_have_text("View only")
    page.keyboard.press("Enter")
    terminal.wait()
    assert desktop.files.read(saved) == "cab"
    assert deeds(ada, desktop) == ["take control", "hand back control"] * 2


@pytest.mark.index
@at_both_widths
def test_control_that_was_left_is_shown_and_can_be_handed_back(ada, page, desktop, in_background, axe):
    view, status = open_view(page, desktop)
    view.locator("#take").click()
    expect(status).to_have_text("You have control")
    assert faults(page, axe) == []
    held = in_background(desktop.commands.run, "echo on", timeout=0)
    page.get_by_role("link", name="Sandboxes /").click()
    expect(page.locator("#toasts")).to_contain_text("You still have control")
    row = page.get_by_role("row").filter(has_text=desktop.sandbox_id)
    expect(row).to_contain_text("ada left in control")
    view, status = open_view(page, desktop)
    expect(status).to_have_text("You left in control")
    expect(view.locator("#hand-back")).to_be_enabled()
    assert faults(page, axe) == []
    page.go_back()
    assert ada.post(f"sandboxes/{desktop.sandbox_id}/hand-back", json={"holder": "bo"}).status_code == 409
    button = row.get_by_role("button", name="Hand back")
    assert button.evaluate("(it) => it.scrollWidth <= it.clientWidth && (innerWidth > 400 || it.offsetHeight >= 44)")
    button.click()
    assert not held.done() and page.evaluate("document.documentElement.scrollWidth <= innerWidth")
    page.get_by_role("dialog").get_by_role("button", name="Hand back").click()
    assert held.result(TIMEOUT).stdout == "on\n"
    expect(row).not_to_contain_text("in control")
    assert deeds(ada, desktop) == ["hand back control"]


def test_a_takeover_outlasts_the_sandboxs_timeout_and_a_call_that_gave_up_never_runs(ada, page, create, in_background):
    from e2b import TimeoutException

    def take_control():
        view.locator("#take").click()
        expect(status).to_have_text("You have control")
        first_end = box.get_info().end_at
        assert eventually(lambda: box.get_info().end_at > first_end)

    box = create("desktop")
    view, status = open_view(page, box)
    take_control()
    assert ada.post(f"sandboxes/{box.sandbox_id}/pause").status_code == 409
    box.set_timeout(3)  # which does not wait
    past_its_end = time.monotonic() + 3.5
    patient = in_background(box.commands.run, "echo on", timeout=0)
    with pytest.raises(TimeoutException, match="ada has control of the desktop, so this call was not carried out"):
        box.commands.run("touch stale", timeout=3)
    for call in (box.files.make_dir, lambda path, **keys: box.files.write(path, "text", **keys)):
        with pytest.raises((TimeoutException, httpx.TimeoutException)):
            call("stale", request_timeout=0.5)
    time.sleep(max(0, past_its_end - time.monotonic()))
    assert box.is_running() and not patient.done()
    box.set_timeout(600)
    view.locator("#hand-back").click()
    assert patient.result(TIMEOUT).stdout == "on\n"
    assert not box.files.exists("stale")

    take_control()
    box.set_timeout(2)
    page.go_back()
    assert eventually(lambda: not box.is_running())  # the clock runs again once the person has left


def test_the_socket_needs_the_ticket_its_cookie_and_our_origin_and_ends_with_the_session(served, ada, desktop):
    def dial(address, operator, origin=served.url):
        cookie = "; ".join(f"{name}={value}" for name, value in operator.cookies.items())
        url = f"{served.url.replace('http', 'ws')}/console/{address}socket"
        headers = {"Cookie": cookie, "X-API-Key": served.key}
        return connect(url, origin=origin, additional_headers=headers, proxy=None, open_timeout=TIMEOUT)

    with Operator(served.url, "ada") as second:
        address = second.post(f"sandboxes/{desktop.sandbox_id}/view").json()["address"]
        for attempt in (("view/made-up/", second), (address, ada), (address, second, "http://127.0.0.1:1")):
            with pytest.raises(InvalidStatus, match="403"), dial(*attempt):
                pass
        assert httpx.get(f"{served.url}/console/{address}", trust_env=False).status_code == 401
        with dial(address, second) as socket:
            assert socket.recv(TIMEOUT)
            second.delete("session")
            for _ in socket:
                pass
            assert socket.close_code == 1000
