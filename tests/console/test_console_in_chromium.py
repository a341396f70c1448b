"""The console as a person uses it."""

import re
import time

from playwright.sync_api import expect
from support.console import MARKUP, PASSWORD, PIXEL, button, stop_the_clock
from support.host import TIMEOUT
from support.served import serving

FLAGGED = "total = 6 * 7\nprint(eval('total'))"


def test_a_new_user_follows_the_printed_link_then_signs_out_and_in(blank_page, tmp_path):
    page = blank_page
    with serving(tmp_path) as fresh:
        page.goto(fresh.url)
        expect(page.get_by_role("heading")).to_have_text("No operators yet")
        link = re.search(r"Console: (\S+)", fresh.log.read_text())[1]
        page.goto(link)
        for label, text in (("Name", "grace"), ("Password", PASSWORD), ("Repeat it", PASSWORD)):
            page.get_by_label(label).fill(text)
        page.keyboard.press("Enter")
        for key, words in (
            ("1", "No sandboxes are running"),
            ("2", "Nothing is waiting"),
            ("3", "Nothing is recorded"),
        ):
            expect(page.locator(".operator")).to_have_text("grace")
            page.keyboard.press(key)
            expect(page.get_by_text(words)).to_be_visible()
        assert page.evaluate("document.cookie") == "" and "setup" not in page.url

        button(page, "Sign out").click()
        expect(button(page, "Sign in")).to_be_visible()
        page.goto(link)
        expect(page.get_by_role("heading")).to_have_text("Sign in")
        page.get_by_label("Name").fill("grace")
        page.get_by_label("Password").fill("wrong")
        button(page, "Sign in").click()
        expect(page.get_by_role("alert")).to_have_text("The name or the password is wrong.")
        page.get_by_label("Password").fill(PASSWORD)
        button(page, "Sign in").click()
        expect(page.locator(".operator")).to_have_text("grace")
    expect(page.get_by_text("This page is out of touch")).to_be_visible()


def test_a_sandbox_appears_with_its_usage_and_is_killed_under_the_operators_name(page, ada, create):
    box = create(metadata={"agent": "reporter"}, timeout=590)
    box.run_code("held = b'x' * (200 << 20)")
    box.commands.run("timeout 60 sh -c 'while :; do :; done'", background=True)
    row = page.get_by_role("row").filter(has_text=box.sandbox_id)
    for text in ("agent reporter", "No network", r"2\d\d MiB of 1 GiB", r"[1-9]\d*% of 1 core", r"\d min \d\d s"):
        expect(row).to_contain_text(re.compile(text))
    row.get_by_role("button", name="Kill").click()
    page.keyboard.press("Enter")  # Cancel has the focus
    assert box.is_running()
    row.get_by_role("button", name="Kill").click()
    button(page, "Kill sandbox").click()
    expect(row).to_have_count(0)
    assert not box.is_running()
    assert [(each["first_line"], each["decided_by"]) for each in ada.trail_of(box, kind="control")] == [
        ("kill the sandbox", "ada")
    ]


def test_requests_arrive_live_and_are_answered_by_keyboard_or_mouse(page, create, in_background):
    box = create("asks")
    page.get_by_role("link", name="Approvals").click()
    stop_the_clock(page)
    running = in_background(box.run_code, FLAGGED)
    expect(page.locator(".line.flagged > code")).to_have_text("print(eval('total'))")
    expect(page.locator(".line.flagged .finding")).to_contain_text("eval")
    expect(page).to_have_title("(1) Approvals · Stockade")
    expect(button(page, "Approve once")).to_be_enabled()
    page.keyboard.press("a")
    assert not running.done()
    page.keyboard.press("Enter")
    assert running.result(TIMEOUT).logs.stdout == ["42\n"]

    in_background(box.run_code, "eval('1')")
    expect(page.locator(".line > code")).to_have_text(["eval('1')"])  # a list waits for the last request to go
    page.get_by_label("Reason").fill("not today")
    button(page, "Deny").click()
    expect(page.get_by_text("Nothing is waiting")).to_be_visible()
    page.goto(f"{page.url.partition('#')[0]}#/sandboxes/{box.sandbox_id}")
    expect(page.locator(".timeline > li")).to_contain_text(
        [re.compile("Approved by ada.*42"), re.compile("Denied by ada.*not today")]
    )


def test_a_request_that_goes_away_is_not_replaced_under_the_pointer(page, ada, create, in_background):
    first, second = create("asks"), create("asks")
    for box, code in ((first, "eval('1')"), (second, "eval('2')")):
        in_background(box.run_code, code)
        ada.next_request(box)
    page.get_by_role("link", name="Approvals").click()
    expect(page.locator(".queue li")).to_have_count(2)
    expect(button(page, "Approve once")).to_be_enabled()
    first.kill()
    expect(page.get_by_text("No longer waiting")).to_be_visible()
    expect(page.locator(".line > code")).to_have_text("eval('1')")
    expect(button(page, "Approve once")).to_be_disabled()
    button(page, "Continue").click()
    expect(page.locator(".line > code")).to_have_text("eval('2')")


def test_padding_and_invisible_characters_hide_nothing_from_the_approver(page, create, in_background):
    filler = "x = 1\n" * 3000
    in_background(create("asks").run_code, f"a = 1{chr(10) * 500}{filler}b = '\u202e';{' ' * 5000}eval('1')\n{filler}")
    page.get_by_role("link", name="Approvals").click()
    expect(page.locator(".line.flagged > code")).to_have_text(r"b = '\u{202e}';5,000 spaceseval('1')")
    expect(page.locator(".gap")).to_have_text(["499 blank lines", "Show lines 699 to 3498", "Show lines 3504 to 6501"])
    expect(page.get_by_text("not all are shown")).to_be_visible()
    assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")
    page.locator("button.gap").first.click()
    expect(page.locator("button.gap").first).to_have_text("Show lines 1699 to 3498")


def test_the_trail_is_searched_and_a_timeline_shows_all_of_a_sandbox_as_text(page, create):
    box, mark = create(metadata={MARKUP: MARKUP}), f"mark-{time.time_ns()}"
    expect(page.get_by_role("row").filter(has_text=box.sandbox_id)).to_contain_text(MARKUP)
    box.run_code(f"print({MARKUP!r}, {mark[::-1]!r}[::-1])")
    shows = f"display(HTML({MARKUP!r}), SVG('<svg onload=\"alert(3)\"/>'), Image(base64.b64decode({PIXEL!r})))"
    box.run_code(f"import base64\nfrom IPython.display import *\n{shows}\nraise ValueError({MARKUP!r})")
    box.run_code("import urllib.request\nurllib.request.urlopen('http://made-up.invalid/')")

    page.keyboard.press("3")
    expect(page.get_by_role("heading", name="Audit trail")).to_be_visible()
    page.keyboard.press("/")
    page.keyboard.type(mark)
    expect(page.locator(".trail .entry")).to_have_count(1)
    for key in ("Escape", "j", "Enter"):
        page.keyboard.press(key)
    expect(page.locator(".output.stdout pre")).to_have_text(f"{MARKUP} {mark}")
    page.reload()
    expect(page.get_by_role("searchbox")).to_have_value(mark)

    page.get_by_role("link", name=box.sandbox_id).click()
    expect(page.locator(".output.error").first).to_contain_text(f"ValueError: {MARKUP}")
    expect(page.locator(".timeline figure img")).to_have_js_property("naturalWidth", 1)
    expect(page.locator(".timeline .notice.bad").first).to_contain_text("made-up.invalid")
    box.commands.run("echo later")
    expect(page.locator(".timeline > li").last).to_contain_text(re.compile("stdout.*later"))
    box.kill()
    expect(page.locator(".ending")).to_contain_text("Closed on")
    assert page.locator("main :is(script, iframe, img:not(figure img), [onerror], [onload])").count() == 0

    page.goto(f"{page.url.partition('#')[0]}#/audit?kind=sandbox&text={box.sandbox_id}")
    page.locator(".trail .entry").filter(has_text=box.sandbox_id).filter(has_text="Closed").get_by_role(
        "button"
    ).click()
    expect(page.locator(".trail dl.facts").first).to_contain_text(f"KeyenvironmentTemplatebaseMetadata{MARKUP}")


def test_the_theme_follows_the_system_until_it_is_switched(page):
    def is_dark():
        return (
            int(re.search(r"\d+", page.evaluate("getComputedStyle(document.documentElement).backgroundColor"))[0]) < 99
        )

    assert not is_dark()
    page.emulate_media(color_scheme="dark")
    assert is_dark()
    button(page, "Switch between light and dark").click()
    page.reload()
    assert not is_dark()


def test_output_is_shown_as_a_terminal_would_leave_it(page, create):
    box = create()
    box.run_code(r"print('10%\r\x1b[32m99%\x1b[0m')")
    page.goto(f"{page.url.partition('#')[0]}#/sandboxes/{box.sandbox_id}")
    expect(page.locator(".output.stdout pre")).to_have_text("99%")
