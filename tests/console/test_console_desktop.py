"""A desktop's live view inside the console."""

import httpx
import pytest
from playwright.sync_api import expect
from support import backends
from support.console import Operator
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


def test_an_operator_watches_takes_control_and_hands_back(served, ada, page, desktop, in_background):
    desktop.commands.run(TERMINAL, background=True)
    page.get_by_role("link", name=desktop.sandbox_id).click()
    view = page.frame_locator(".screen iframe")
    status, canvas = view.locator("#status"), view.locator("#screen canvas")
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
    by_ada = [row["first_line"] for row in ada.trail_of(desktop, kind="desktop") if row["decided_by"] == "ada"]
    assert by_ada[::-1] == ["watch the screen", "take control", "hand back control"]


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
