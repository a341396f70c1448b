"""Calls the console's routes as its page does."""

import json

import httpx

from support.host import TIMEOUT, eventually

PASSWORD = "made-up pass phrase"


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
