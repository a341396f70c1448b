"""The trail and a timeline are the log's truth, or say that they are not."""

import re

from playwright.sync_api import expect
from support.console import PIXEL, at_both_widths, button, go

pytestmark = at_both_widths


def write_files(box, numbers):
    for number in numbers:
        box.files.write(f"note{number}", "")


def test_a_timeline_loses_nothing_of_a_burst_follows_its_end_and_outlasts_back(page, create):
    box, rows, scroller = create(), page.locator(".timeline > li"), page.locator(".scroller")
    waiting = box.commands.run("until test -e note119; do sleep 0.2; done", background=True)
    go(page, f"sandboxes/{box.sandbox_id}")
    expect(rows.last).to_contain_text("Running")
    before = rows.count()
    write_files(box, range(120))
    waiting.wait()
    expect(rows).to_have_count(before + 120)
    expect(rows.filter(has_text="Running")).to_have_count(1)  # the sandbox itself
    scroller.scroll_into_view_if_needed()
    expect(rows.last).to_be_in_viewport()

    box.run_code(
        f"from IPython.display import *\nimport base64\nfor _ in range(6): display(Image(base64.b64decode({PIXEL!r})))"
    )
    expect(dropped := page.get_by_text("The log did not keep 2 figures")).to_be_attached()
    scroller.evaluate("frame => frame.scrollIntoView({block: 'end'})")  # the page, and not the timeline
    expect(dropped).to_be_in_viewport()
    scroller.hover()
    page.mouse.wheel(0, -2000)
    expect(rows.last).not_to_be_in_viewport()
    box.files.write("later", "")
    expect(rows.last).to_contain_text("later")
    expect(rows.last).not_to_be_in_viewport()

    page.get_by_label("Kind").select_option("file")
    expect(page.get_by_text("50 entries so far")).to_be_visible()
    button(page, "Show earlier").click()
    expect(rows).to_have_count(100)
    page.get_by_role("link", name="Audit trail").click()
    expect(page.locator(".trail")).to_be_visible()
    page.go_back()
    expect(rows).to_have_count(100)
    expect(page.get_by_label("Kind")).to_have_value("file")


def test_the_trail_filters_before_it_pages_and_owns_up_to_gaps_and_failures(page, create):
    box, rows = create(), page.locator(".trail .entry")
    box.commands.run("echo early")
    write_files(box, range(105))
    go(page, f"audit?text={box.sandbox_id}")
    expect(rows).to_have_count(50)
    button(page, "Look further back").click()
    expect(rows).to_have_count(100)
    rows.last.get_by_role("link").click()
    expect(page.locator(".timeline")).to_be_visible()
    page.go_back()
    expect(rows).to_have_count(100)
    expect(rows.last).to_be_in_viewport()
    expect(page.get_by_role("searchbox")).to_have_value(box.sandbox_id)

    page.get_by_label("Kind").select_option("command")
    expect(rows).to_have_text([re.compile("echo early")])
    box.commands.run("echo late")
    button(page, "Show newer entries").click()
    expect(rows).to_have_text([re.compile("echo late"), re.compile("echo early")])
    shown_time = rows.first.locator("time").inner_text()

    page.route("**/api/audit?*", lambda route: route.fulfill(status=500, json={"message": "The disk failed."}))
    page.get_by_role("searchbox").fill(shown_time)
    expect(page.get_by_text("The search failed. The disk failed.")).to_be_visible()
    expect(rows).to_have_count(0)
    page.unroute("**/api/audit?*")
    expect(rows.filter(has_text="echo late").filter(has_text=box.sandbox_id)).to_have_count(1)
