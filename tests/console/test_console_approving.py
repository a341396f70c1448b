"""A decision is bound to the request that was shown, whatever the keys, the network or another operator do."""

import pytest
from playwright.sync_api import expect
from support.console import LONG_NAME, at_both_widths, button, go, stop_the_clock
from support.host import TIMEOUT, eventually

pytestmark = at_both_widths

# Presses in the very turn in which the buttons appear, however slow the machine is.
PRESS_AT_ONCE = """new MutationObserver((_, observer) => {
    if (document.activeElement.dataset.key) [document.activeElement.click(), observer.disconnect()];
}).observe(document.body, {childList: true, subtree: true})"""
WATCH_THE_BUTTONS = """() => {
    const buttons = [...document.querySelectorAll(".decide button")];
    window.places = new Set();
    (function look() {
        places.add(JSON.stringify(buttons.map((each) => each.getBoundingClientRect())));
        requestAnimationFrame(look);
    })();
}"""


class Agent:
    """Its requests are numbered from 0, in the order in which they wait."""

    def __init__(self, box, operator, in_background):
        self.box, self._operator, self._in_background = box, operator, in_background
        self.calls, self.ids = [], []

    def ask(self, times=1, more=""):
        for _ in range(times):
            self.calls.append(self._in_background(self.box.commands.run, f"kill -0 $$\nrm -f old{len(self.ids)}{more}"))
            self.ids += eventually(lambda: [each for each in self._waiting_ids() if each not in self.ids])

    def answered(self):
        waiting = self._waiting_ids()
        return [number for number, each in enumerate(self.ids) if each not in waiting]

    def _waiting_ids(self):
        return [each["id"] for each in self._operator.waiting_in(self.box)]


@pytest.fixture
def agent(create, ada, in_background):
    return Agent(create("asks"), ada, in_background)


def expect_shown(page, number):
    expect(page.locator(".review .line > code")).to_have_text(["kill -0 $$", f"rm -f old{number}"])


def ready(page, name):
    expect(button(page, name)).to_be_enabled()
    return button(page, name)


def hold(page, pattern):
    """The requests that the page makes from now on, none of which is sent until the test says so."""
    held = []
    page.route(pattern, lambda route: held.append(route))
    return held


def wait_for(page, check):
    assert eventually(lambda: page.evaluate("true") and check())  # playwright hears of requests only during a call


def test_keys_back_and_a_grant_answer_only_what_is_shown(page, agent):
    stop_the_clock(page)
    agent.ask(16)
    agent.ask(more="; eval $UNSET")
    page.get_by_role("link", name="Approvals").click()
    expect(page.locator(".queue li")).to_have_count(17)
    expect(page.locator(".queue li").first).to_contain_text("2: rm -f old0")
    expect(page.locator(".queue li").first).to_contain_text("High risk")
    ready(page, "Approve once")

    held = hold(page, "**/api/approvals/*")
    for key in ("j", "j", "j", "j", "a", "Enter"):
        page.keyboard.press(key)
    wait_for(page, lambda: len(held) == 4)
    page.evaluate(PRESS_AT_ONCE)
    page.unroute("**/api/approvals/*")
    expect(page.locator(".status")).to_contain_text("Not sent")
    expect_shown(page, 4)
    expect(ready(page, "Approve once")).to_be_in_viewport()
    assert agent.answered() == []
    page.keyboard.press("Enter")
    page.keyboard.press("Enter")
    expect_shown(page, 5)
    assert agent.answered() == [4]

    page.get_by_role("link", name="Approvals").click()
    expect_shown(page, 5)
    page.locator(".queue button", has_text="old14").click()
    expect_shown(page, 14)
    page.go_back()
    expect(page.get_by_text("This is not the request that you were looking at")).to_be_in_viewport()
    page.locator(".queue button", has_text="old14").click()
    page.get_by_role("link", name="Audit trail").click()
    page.go_back()
    expect_shown(page, 14)

    ready(page, "Deny").dblclick(delay=50)
    expect_shown(page, 15)
    expect(page.locator(".queue [aria-current]")).to_contain_text("old15")
    expect(page.locator(".toast").last).to_have_text("Denied by ada.")
    assert agent.answered() == [4, 14]

    expect(page.locator(".grant")).to_be_visible()
    expect(page.locator(".grant code")).to_have_text(["delete", "signal"])
    ready(page, "Approve for this sandbox").click()
    expect(page.locator(".queue li")).to_have_count(1)
    assert agent.answered() == list(range(16))
    assert [number for number, call in enumerate(agent.calls[:16]) if call.exception(TIMEOUT)] == [14]


def test_nothing_moves_under_a_finger_and_both_operators_see_the_one_decision(page, agent, grace, screen):
    agent.ask(3)
    go(page, f"approvals/{agent.ids[1]}")
    deny = ready(page, "Deny")
    deny.evaluate("button => button.scrollIntoView({block: 'center'})")
    place = deny.bounding_box()
    middle = place["x"] + place["width"] / 2, place["y"] + place["height"] / 2
    page.evaluate(WATCH_THE_BUTTONS)
    grace.post(f"approvals/{agent.ids[0]}", json={"allow": True})
    agent.ask(9)
    expect(page.locator(".queue li")).to_have_count(11)

    page.context.set_offline(True)
    expect(page.get_by_role("alert")).to_contain_text("out of touch")
    expect(page.get_by_role("alert")).to_be_in_viewport()
    press = page.touchscreen.tap if screen == "phone" else page.mouse.click
    press(*middle)
    expect(page.locator(".status")).to_have_text("Your answer may not have arrived. The request stays here.")
    expect(page.locator(".queue li")).to_have_count(11)
    assert agent.answered() == [0]

    held = hold(page, "**/api/approvals/*")
    page.context.set_offline(False)
    press(*middle)
    wait_for(page, lambda: held)
    assert held[0].request.post_data_json["allow"] is False
    won = grace.post(f"approvals/{agent.ids[1]}", json={"allow": True}).json()
    assert won["action"]["verdict"]["text"] == f"Approved by {LONG_NAME}"
    page.unroute("**/api/approvals/*")
    expect(page.locator(".status p")).to_have_text(f"No longer waiting. Approved by {LONG_NAME}.")
    expect_shown(page, 1)
    assert page.evaluate("places.size") == 1
    assert agent.calls[1].result(TIMEOUT).exit_code == 0

    button(page, "Continue").click()
    expect_shown(page, 2)
    held = hold(page, f"**/api/approvals/{agent.ids[2]}")
    ready(page, "Deny").click()
    wait_for(page, lambda: held)
    held[0].fetch()
    held[0].abort()  # the answer counted, and its reply is lost
    expect(page.locator(".status p")).to_have_text("No longer waiting. Denied by ada.")

    button(page, "Continue").click()
    expect_shown(page, 3)
    held = hold(page, f"**/api/approvals/{agent.ids[3]}")
    ready(page, "Approve once").click()
    wait_for(page, lambda: held)
    slow = held[0].fetch()
    stop_the_clock(page, 60)
    expect(page.locator(".status p")).to_have_text("No longer waiting. Approved by ada.")
    held[0].fulfill(response=slow)
    expect(page.locator(".toast")).to_have_text("Approved by ada.")
    expect_shown(page, 3)


def test_a_server_that_hangs_does_not_pass_for_an_empty_queue(page):
    page.add_init_script(
        "const { timeout } = AbortSignal; window.hurry = () => AbortSignal.timeout = () => timeout(50)"
    )
    page.reload()
    go(page, "approvals")
    expect(page.get_by_text("Nothing is waiting")).to_be_visible()
    page.evaluate("void hurry()")
    hold(page, "**/api/**")
    expect(page.get_by_text("Requests may be waiting")).to_be_visible()
    expect(page.get_by_role("alert")).to_contain_text("out of touch")
    expect(page).to_have_title("(?) Approvals · Stockade")
