"""Every screen, with long and hostile names: it does its job, fits a phone, keeps text as text, and passes axe."""

import re
import subprocess

import pytest
from gate.web import Resolver, Site
from playwright.sync_api import expect
from support.console import (
    LONG_NAME,
    MARKUP,
    PASSWORD,
    PIXEL,
    RUN_AXE,
    Operator,
    at_both_widths,
    button,
    console_of,
    go,
)
from support.host import TIMEOUT, eventually

from stockade import AuditLog, Decision, Secret
from stockade.server.credentials import OperatorStore

pytestmark = pytest.mark.index

NAME = "<img src=x onerror=alert(1)>" + "w" * 60  # fit for a file
FAULTS = """(isPhone) => {
    const all = (selector) => [...document.querySelectorAll(selector)].filter((each) => each.checkVisibility());
    const box = (each) => each.getBoundingClientRect();
    const found = {
        "off the screen": all("h1, h2, p, a, button, input, select, td, dd, .chip, .label, .outcome")
            .filter((each) => box(each).right > innerWidth || box(each).left < 0),
        "cut off": all("html, .card, .chip, .outcome, .columns > *")
            .filter((it) => it.scrollWidth > it.clientWidth + 1),
        "too small": all("button, input, select, summary, nav a").filter((each) => isPhone && box(each).height < 43.9),
        markup: all("main :is(script, img:not(figure img, .brand img), [onerror])"),
    };
    return Object.entries(found).flatMap(([why, all]) => all.map((it) => `${why}: ${it.outerHTML.slice(0, 200)}`));
}"""


@pytest.fixture
def inspect(blank_page, axe, screen):
    """Checks the screen as it is now. Only the colours differ in the dark."""
    page, faults = blank_page, []

    def inspect(name):
        if page.evaluate("typeof axe") == "undefined":
            page.evaluate(f"{axe}; 0")
        found = page.evaluate(FAULTS, screen == "phone") + page.evaluate(RUN_AXE, {})
        page.emulate_media(color_scheme="dark")
        found += page.evaluate(RUN_AXE, {"runOnly": ["color-contrast", "link-in-text-block"]})
        page.emulate_media(color_scheme="light")
        faults.extend(f"{name}: {each}" for each in found)

    yield inspect
    assert not faults, "\n".join(faults)


def shown(page, text):
    expect(page.get_by_text(text).first).to_be_visible()


@at_both_widths
def test_a_servers_screens(page, inspect, served, ada, grace, create, in_background):
    box = create("asks", metadata={NAME: MARKUP})
    in_background(lambda: box.commands.run("python3 -m http.server 8000", background=True))
    ada.post(f"approvals/{ada.next_request(box)['id']}", json={"allow": True})
    assert eventually(lambda: served.visit(box, 8000).is_success)
    box.create_snapshot(name=(snapshot := f"{'w' * 30}-{box.sandbox_id}"))
    (child,) = box.fork()
    go(page, "approvals")
    shown(page, "Nothing is waiting")
    inspect("no approvals")
    figure = f"import base64\nfrom IPython.display import Image\ndisplay(Image(base64.b64decode({PIXEL!r})))"
    call = in_background(box.run_code, f"{figure}\nprint(eval('1'), {NAME!r}, '\u202e')\n1 / 0")
    expect(button(page, "Deny")).to_be_enabled()
    inspect("a request")
    grace.post(f"approvals/{ada.next_request(box)['id']}", json={"allow": True, "scope": "sandbox", "reason": NAME})
    shown(page, f"No longer waiting. Approved for this sandbox by {LONG_NAME}: {NAME}.")
    inspect("an answered request")
    call.result(TIMEOUT)

    go(page, f"audit?text={box.sandbox_id}&kind=code")
    page.locator(".opener").click()
    shown(page, "ZeroDivisionError")
    shown(page, f"Approved for this sandbox by {LONG_NAME}")
    inspect("the trail")

    go(page, "sandboxes")
    row = page.get_by_role("row").filter(has_text=child.sandbox_id)
    row.get_by_role("button", name="Pause").click()
    inspect("a dialog")
    button(page, "Pause sandbox").click()
    expect(row).to_contain_text(re.compile("Paused.*Fork"))
    expect(page.get_by_role("row").filter(has_text=box.sandbox_id)).to_contain_text("1 port")
    inspect("the sandboxes")
    page.get_by_label("State").select_option("paused")
    expect(page.locator("tbody tr")).to_have_count(1)
    row.get_by_role("link").click()
    button(page, f"Resume {child.sandbox_id}").click()
    button(page, "Resume sandbox").click()
    expect(page.locator(".heading .chip")).to_have_text("Running")
    expect(page.locator(".timeline > li").filter(has_text="By ada")).to_contain_text(["pause the", "resume the"])

    page.locator(".panel").get_by_role("link", name=box.sandbox_id).click()
    expect(page.locator(".panel", has_text="Family")).to_contain_text(re.compile(f"{child.sandbox_id}.*{snapshot}"))
    expect(page.locator(".panel", has_text="Open ports")).to_contain_text(f"8000-{box.sandbox_id}")
    shown(page, "ZeroDivisionError")
    inspect("a sandbox")
    child.kill()

    page.keyboard.press("?")
    inspect("the shortcuts")
    page.keyboard.press("Escape")
    go(page, "sandboxes/missing")
    shown(page, "No such sandbox")
    inspect("no such sandbox")
    page.route("**/api/**", lambda route: route.abort())
    go(page, "audit")
    shown(page, "out of touch")
    shown(page, "The search failed")
    inspect("out of touch")
    page.reload()
    shown(page, "The server does not answer")
    inspect("never in touch")


@at_both_widths
def test_a_library_user_sees_what_the_agent_did(blank_page, inspect, make_box, tmp_path, monkeypatch):
    page, home, project = blank_page, tmp_path / "home", tmp_path / NAME
    monkeypatch.setenv("STOCKADE_HOME", str(home))
    Resolver(monkeypatch)
    project.mkdir()
    (project / NAME).write_text("old\n")
    git = "git -c user.name=a -c user.email=a@example.org"
    subprocess.run(f"git init -q; git add .; {git} commit -qm first", shell=True, cwd=project, check=True)

    with console_of(home) as link, Site() as site:
        page.goto(url := link.partition("/console/")[0])
        shown(page, "No operators yet")
        inspect("no operators")
        page.goto(link)
        for name in ("Grace Hopper", "zoë"):
            page.get_by_label("Name").fill(name)
            shown(page, "with no space or accent")
        assert not page.evaluate("document.forms[0].name.checkValidity()")
        inspect("set-up")
        for label, text in (("Name", LONG_NAME), ("Password", PASSWORD), ("Repeat it", PASSWORD)):
            page.get_by_label(label).fill(text)
        page.keyboard.press("Enter")
        shown(page, "No sandbox is recorded yet")
        inspect("no log")
        with Operator(url) as stranger:
            assert stranger.get("audit").status_code == 401
            assert stranger.get("welcome", headers={"Host": "rebound.test"}).status_code == 400

        box = make_box(
            sandbox_id=NAME,
            project=project,
            keep_changes=True,
            allowed_domains=[f"GET {site.target}/page"],
            secrets={"TOKEN": Secret("made-up-token", hosts=["site.test"])},
            approver=lambda request: Decision(True, MARKUP),
        )
        box.files.write(f"{project}/{NAME}", f"{MARKUP}\ndiff --git a/forged b/forged\n")
        box.commands.run(f"echo 1 > .envrc; {git} commit -qam '{MARKUP}'; rm -f none")
        box.commands.run(f"curl -s {site.url}/page '{site.url}/<script>'")
        page.get_by_role("link", name=NAME).click()
        expect(page.locator("h1")).to_have_text(NAME)
        shown(page, f"Approved by {MARKUP}")
        page.get_by_role("link", name="Connections").click()
        expect(page.locator(".entry")).to_contain_text(
            ["rule allowed_domainsRefused by policy", f"/pagerule GET {site.target}/pageAllowed"]
        )
        page.locator(".opener").first.click()
        expect(page.locator(".entry .notice")).to_contain_text("/<script>")
        inspect("connections")

        page.get_by_role("link", name="Changes").click()
        expect(page.locator(".line.removed")).to_have_text(["-old"])
        expect(page.locator(".line.added")).to_have_text(["+1", f"+{MARKUP}", "+diff --git a/forged b/forged"])
        box.close()
        button(page, "Refresh").click()
        expect(page.locator(".changes li")).to_contain_text([".envrcMarked", f"modified{NAME}", MARKUP])
        expect(page.locator(".heading .chip")).to_have_text("Closed")
        inspect("changes")
        assert (project / NAME).read_text() == "old\n"

        box = make_box(sandbox_id="rotated")
        AuditLog().rotate()
        box.files.write("later", "")
        go(page, "sandboxes/rotated")
        shown(page, "Its start was pruned or rotated out of the log")

        OperatorStore().set_password(LONG_NAME, PASSWORD[::-1])
        shown(page, "You were signed out, because your password was changed")
        inspect("sign-in")
