"""Calls the console's routes as its page does."""

import contextlib
import json
import os
import signal
import subprocess
import sys

import httpx
import pytest

from support.host import TIMEOUT, eventually

PASSWORD = "made-up pass phrase"
LONG_NAME = "grace.brewster.murray.hopper@computing.laboratory.example.org"
MARKUP = "<img src=x onerror=alert(1)><script>alert(2)</script>"
PIXEL = "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mNk+M9QDwADhgGAWjR9awAAAABJRU5ErkJggg=="
SCREENS = {"desktop": {"width": 1280, "height": 800}, "phone": {"width": 360, "height": 640}}
RUN_AXE = """async (options) => (await axe.run({ preload: false, resultTypes: ["violations"], ...options })).violations
    .map(({ id, nodes }) => `${id}: ${nodes[0].html} ${nodes[0].failureSummary}`)"""

at_both_widths = pytest.mark.parametrize("screen", SCREENS)


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def go(page, view):
    page.goto(f"{page.url.partition('#')[0]}#/{view}")


def stop_the_clock(page, seconds_on=0):
    """The page moves on by itself only after a prompt reply, which a busy machine may not give."""
    page.evaluate("seconds => { const now = Date.now() + 1000 * seconds; Date.now = () => now }", seconds_on)


@contextlib.contextmanager
def console_of(home):
    """Runs `stockade console`, and gives the link that it prints."""
    command, env = [sys.executable, "-m", "stockade", "console", "--port=0"], {**os.environ, "STOCKADE_HOME": str(home)}
    with subprocess.Popen(command, env=env, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        try:
            yield process.stdout.readline().split()[1]
            process.send_signal(signal.SIGINT)
            assert (process.communicate(timeout=TIMEOUT), process.returncode) == (("", ""), 0)
        finally:
            process.kill()


class Operator(httpx.Client):
    def __init__(self, url, name=None, password=PASSWORD, **options):
        super().__init__(base_url=f"{url}/console/api/", timeout=TIMEOUT, trust_env=False, **options)
        self._to_sign_in = name and {"name": name, "password": password}

    def __enter__(self):
        super().__enter__()
        if self._to_sign_in:
            self.headers["X-Console-Token"] = self.post("session", json=self._to_sign_in).json()["token"]
        return self

    def read(self, path, **parameters):
        return self.get(path, params=parameters).raise_for_status().json()

    def waiting_in(self, box):
        return [each for each in self.read("overview")["approvals"] if each["sandbox_id"] == box.sandbox_id]

    def next_request(self, box):
        return eventually(lambda: self.waiting_in(box))[0]

    def trail_of(self, box, **filters):
        return self.read("audit", sandbox=box.sandbox_id, **filters)["rows"]

    def lend_session_to(self, page):
        (cookie,) = self.cookies.jar
        page.context.add_cookies([{"name": cookie.name, "value": cookie.value, "domain": "127.0.0.1", "path": "/"}])
        page.add_init_script(f"localStorage.setItem('stockade.token', {json.dumps(self.headers['X-Console-Token'])})")
