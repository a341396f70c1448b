"""What each action does, as the page that receives it tells."""

import contextlib

import pytest
from gate.web import Resolver, Site
from support.host import eventually

from desktop import pages
from desktop.pages import BLUE, FIELD, GREEN, PAD, picture
from stockade import AsyncDesktop, DesktopError, Policy


@pytest.fixture(scope="class")
def events(site, desktop):
    return pages.Events(site, desktop)


def fields(events, *names):
    return [tuple(each.get(name) for name in names) for each in events]


class TestEvents:
    def test_clicks(self, desktop, events):
        names = ("left_click", "middle_click", "right_click", "double_click", "triple_click")
        for index, name in enumerate(names):
            desktop.act({"action": name, "coordinate": [700 + 50 * index, 400]})
        assert fields(events.since_last("mousedown"), "x", "y", "button", "clicks") == [
            *((700, 400, 0, 1), (750, 400, 1, 1), (800, 400, 2, 1)),
            *((850, 400, 0, 1), (850, 400, 0, 2), (900, 400, 0, 1), (900, 400, 0, 2), (900, 400, 0, 3)),
        ]

    def test_no_click_of_a_quick_series_is_lost(self, desktop, events):
        places = range(700, 1200, 25)
        for x in places:
            desktop.click(x, 450, count=3)
        expected = [(x, kind) for x in places for kind in ("mousedown", "mouseup") * 3]
        assert fields(events.since_last("mousedown", "mouseup"), "x", "kind") == expected

    def test_two_clicks_in_one_place_are_not_a_double_click(self, desktop, events):
        desktop.click(1000, 300)
        desktop.act({"action": "left_click"})
        assert fields(events.since_last("mousedown", "dblclick"), "x", "clicks") == [(1000, 1), (1000, 1)]

    def test_keys_are_held_for_one_action_only(self, desktop, events):
        desktop.act({"action": "left_click", "coordinate": [700, 300], "text": "ctrl+shift"})
        desktop.act({"action": "left_click", "coordinate": [750, 300], "key": "super"})
        desktop.click(800, 300, holding="alt")
        desktop.click(850, 300)
        assert fields(events.since_last("mousedown"), "held") == [("ctrl+shift",), ("meta",), ("alt",), ("",)]

    def test_dragging(self, desktop, events):
        desktop.act({"action": "left_click_drag", "start_coordinate": [700, 500], "coordinate": [1100, 600]})
        desktop.drag((710, 510), (1110, 610), button="right")
        desktop.act({"action": "mouse_move", "coordinate": [720, 520]})
        desktop.act({"action": "left_mouse_down"})
        desktop.move(1120, 620)
        desktop.act({"action": "left_mouse_up"})
        assert fields(events.since_last("mousedown", "mouseup"), "kind", "x", "y", "button") == [
            *(("mousedown", 700, 500, 0), ("mouseup", 1100, 600, 0)),
            *(("mousedown", 710, 510, 2), ("mouseup", 1110, 610, 2)),
            *(("mousedown", 720, 520, 0), ("mouseup", 1120, 620, 0)),
        ]
        assert desktop.act({"action": "cursor_position"}).text == "X=1120,Y=620"

    @pytest.mark.parametrize(("direction", "x", "y"), [("down", 0, 1), ("up", 0, -1), ("right", 1, 0), ("left", -1, 0)])
    def test_scrolling(self, desktop, events, direction, x, y):
        desktop.act({"action": "scroll", "coordinate": PAD, "scroll_direction": direction, "scroll_amount": 2})
        desktop.scroll(direction, 1)
        turns = []

        def total():  # a wheel's events wait for the next frame, so the mark may overtake them
            turns.extend(events.since_last("wheel"))
            return sum(each["deltaX"] for each in turns), sum(each["deltaY"] for each in turns)

        assert eventually(lambda: total() == (360 * x, 360 * y))

    def test_keys(self, desktop, events):
        desktop.type("語")  # which changes the layout
        events.since_last()
        desktop.press("ctrl+S")
        desktop.act({"action": "key", "text": "page_down", "repeat": 2})
        desktop.press("Return ESC super+a ctrl++ A KP_Enter")
        pressed = [each for each in events.since_last("keydown") if each["key"] not in ("Control", "Shift", "Meta")]
        assert fields(pressed, "key", "held") == [
            *(("s", "ctrl"), ("PageDown", ""), ("PageDown", ""), ("Enter", ""), ("Escape", ""), ("a", "meta")),
            *(("+", "ctrl+shift"), ("A", "shift"), ("Enter", "")),
        ]

    def test_holding_a_key(self, desktop, events):
        desktop.act({"action": "hold_key", "text": "shift", "duration": 0.3})
        down, up = events.since_last("keydown", "keyup")
        assert (down["key"], up["key"]) == ("Shift", "Shift") and up["time"] - down["time"] >= 295


def test_more_different_characters_than_there_are_spare_keys_and_caps_lock(desktop, site):
    text = "".join(chr(0x4E00 + 7 * index) + "aZ"[index % 2] for index in range(60))
    desktop.open(f"{site.url}/form")
    desktop.click(*FIELD)
    desktop.press("Caps_Lock")
    desktop.type(text + "\r\nend")
    desktop.press("x Caps_Lock")
    assert pages.submitted(site, desktop) == text + "\nendX"


def test_zoom_enlarges_a_region(desktop, site):
    desktop.open(f"{site.url}/form")
    zoomed = picture(desktop.act({"action": "zoom", "region": [620, 700, 660, 710]}).png)
    assert (zoomed.size, zoomed.getpixel((590, 100)), zoomed.getpixel((690, 100))) == ((1280, 320), GREEN, BLUE)


def test_an_action_can_bring_a_screenshot(desktop):
    seen = desktop.act({"action": "wait", "duration": 0}, screenshot=True)
    assert picture(seen.png).size == (1280, 800)
    assert [block["type"] for block in seen.to_content()] == ["text", "image"]
    assert desktop.act({"action": "wait", "duration": 0}).png is None


def test_a_page_served_inside_the_sandbox_opens(desktop):
    desktop.files.write("site/index.html", "<title>Inside</title>")
    server = desktop.commands.start("python -m http.server 8123 --directory site")
    assert "Serving" in server.read(30)
    assert "'Inside'" in desktop.open("http://localhost:8123/").text
    assert "'Inside'" in desktop.open("file:///workspace/site/index.html").text
    server.kill()


def test_a_page_opens_whatever_its_title(desktop):
    desktop.files.write("title.html", "<title>" + "&#xF0000;" * 300 + "</title>")
    assert desktop.open("file:///workspace/title.html").text.startswith("Opened the page, titled '\\U000f0000")


def test_a_large_screen_is_scaled_for_the_model(make_desktop):
    desktop = make_desktop(size=(2560, 1440))
    assert desktop.scaled_size == (1429, 804)
    desktop.launch("xterm -bg '#00c850' -geometry 20x5+2000+1000 -e sleep 60")
    full, small = picture(desktop.screenshot()), picture(desktop.act({"action": "screenshot"}).png)
    assert (full.size, small.size) == ((2560, 1440), (1429, 804))
    assert full.getpixel((2060, 1060)) == small.getpixel((1150, 592)) == GREEN != small.getpixel((1100, 592))
    assert picture(desktop.act({"action": "zoom", "region": [1145, 587, 1155, 597]}).png).getpixel((9, 9)) == GREEN
    desktop.act({"action": "mouse_move", "coordinate": [1150, 592]})
    assert desktop.commands.run("xdotool getmouselocation").stdout.startswith("x:2061 y:1061 ")
    assert desktop.act({"action": "cursor_position"}).text == "X=1150,Y=592"


def test_the_menu_starts_the_terminal_and_the_browser(make_desktop, site):
    desktop = make_desktop(allowed_domains=[site.target])
    for row, name in (2, "xterm"), (1, "chromium"):
        desktop.click(5, 5, button="right")
        desktop.press("Down", repeat=row)
        desktop.press("Return")
        search = f"xdotool search --sync --onlyvisible --class {name}"  # it fails if a window closes as it looks
        assert eventually(lambda search=search: desktop.commands.run(search).exit_code == 0)
    assert "running" in desktop.open(f"{site.url}/blue").text
    assert eventually(lambda: picture(desktop.screenshot()).getpixel(PAD) == BLUE)


async def test_async_starts_the_display_for_any_first_call(desktop):
    box = AsyncDesktop(Policy(memory="700m"), size=(640, 480), processes=300)
    try:
        assert (box.policy.memory, box.policy.processes, box.policy.cpus) == (700 << 20, 300, 2)
        assert (await box.commands.run("xdotool getdisplaygeometry")).stdout == "640 480\n"
        terminal = await box.launch(["xterm", "-e", "head -n 1 > line"])
        await box.type("async\n")
        await terminal.wait(30)
        assert await box.files.read_text("line") == "async\n"
        assert (await (await box.launch("no-such-program")).wait()).exit_code == 127
        assert picture(await box.screenshot()).size == (640, 480)
    finally:
        await box.close()


def test_a_page_that_is_opened_gets_the_keyboard(desktop, site):
    login = b"<meta charset=utf-8><form method=post action=/submit><input type=password name=text autofocus>"
    site.pages["/login"] = login
    terminal = desktop.launch("xterm")
    desktop.open(f"{site.url}/login")
    desktop.type("pässwörd語\n")
    assert eventually(lambda: pages.submissions(site)[-1:] == ["pässwörd語"])
    terminal.kill()


def test_https_by_name_and_a_page_that_takes_all_the_memory(make_desktop, monkeypatch):
    Resolver(monkeypatch).answers["site.test"] = ["127.0.0.1"]
    with Site("https") as secure:
        desktop = make_desktop(memory="700m", allowed_domains=[secure.target, f"site.test:{secure.port}"])
        seen = desktop.open(f"https://site.test:{secure.port}/")
    assert "ERR_CERT_AUTHORITY_INVALID" in seen.text and not seen.denials  # the browser does not know the mock's CA
    hog = "<script>kept = Array.from({length: 30}, () => new Uint8Array(50e6).fill(1))</script>"
    desktop.files.write("hog.html", hog)
    with contextlib.suppress(DesktopError):  # if the limit took the whole browser
        assert "Opened" not in desktop.open("file:///workspace/hog.html").text
    assert "Opened" in desktop.open("about:blank").text
