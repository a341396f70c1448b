"""Schemathesis against every operation of the server's own OpenAPI description, with a key and a running sandbox."""

import os
import re

import schemathesis
from hypothesis import HealthCheck, Phase, given, seed, settings
from hypothesis import strategies as st
from schemathesis import GenerationMode
from support import backends
from support.host import eventually
from support.served import TEMPLATES, serving

# A longer hunt: STOCKADE_FUZZ_EXAMPLES=200 STOCKADE_FUZZ_SEED=7 pytest --timeout=0
EXAMPLES = int(os.environ.get("STOCKADE_FUZZ_EXAMPLES", 8))
SEED = int(os.environ.get("STOCKADE_FUZZ_SEED", 1))


class Target:
    """Gives each case the credentials that get it past the door, to where the faults would be."""

    def __init__(self, client):
        self.client = client
        self.faults = {}
        self.statuses = {}
        self.volume = client.post("/volumes", json={"name": "fuzzed"}).json()
        self._start()

    def _start(self):
        self.box = self.client.post("/sandboxes", json={"templateID": "base"}).raise_for_status().json()

    def send(self, case, aims_at_what_exists):
        if aims_at_what_exists and "sandbox_id" in (case.path_parameters or {}):
            case.path_parameters["sandbox_id"] = self.box["sandboxID"]
        if aims_at_what_exists and case.path.startswith("/volumecontent"):
            case.path_parameters["volume_id"] = self.volume["volumeID"]
        if aims_at_what_exists and isinstance(case.body, dict) and "templateID" in case.body:
            case.body["templateID"] = "base"
        headers = {
            "X-API-Key": self.client.headers["X-API-Key"],
            "E2b-Sandbox-Id": self.box["sandboxID"],
            "X-Access-Token": self.box["envdAccessToken"],
        } | ({"Authorization": f"Bearer {self.volume['token']}"} if case.path.startswith("/volumecontent") else {})
        reply = case.call(headers=headers)
        self.statuses.setdefault(case.operation.label, set()).add(reply.status_code)
        if reply.status_code >= 500 or (reply.status_code >= 400 and not reply.json().get("message")):
            self.faults[case.operation.label] = f"{reply.status_code} {reply.text}\n{case.as_curl_command()}"
        for made in set(re.findall(r'"sandboxID":"(\w+)"', reply.text) if reply.status_code == 201 else ()):
            if made != self.box["sandboxID"]:
                self.client.delete(f"/sandboxes/{made}")
        if reply.status_code == 204 and "sandbox_id" in (case.path_parameters or {}):
            self.client.delete(f"/sandboxes/{self.box['sandboxID']}")  # it may have been given a second to live
            self._start()


def fuzz(target, operation, mode):
    @seed(SEED)
    @settings(
        max_examples=EXAMPLES, phases=[Phase.generate], database=None, deadline=None, suppress_health_check=HealthCheck
    )
    @given(operation.as_strategy(generation_mode=mode), st.sampled_from([True, True, True, False]))
    def attempt(case, aims_at_what_exists):
        target.send(case, aims_at_what_exists)

    attempt()


def test_no_request_gets_a_server_error_and_each_refusal_has_a_message(tmp_path, monkeypatch):
    backends.require("native")
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    monkeypatch.chdir(tmp_path)
    with serving(tmp_path, TEMPLATES, "--backend=native") as served, served.client() as client:
        operations = [
            each.ok() for each in schemathesis.openapi.from_url(f"{served.url}/openapi.json").get_all_operations()
        ]
        target = Target(client)
        assert eventually(lambda: client.get("/ready").is_success)
        for operation in operations:
            fuzz(target, operation, GenerationMode.POSITIVE)
            if operation.body or operation.query:
                fuzz(target, operation, GenerationMode.NEGATIVE)
    assert target.faults == {}
    assert "Traceback" not in served.log.read_text()
    assert len(target.statuses) == len(operations) > 25
    succeeded = [name for name, statuses in target.statuses.items() if min(statuses) < 300]
    assert len(succeeded) > len(operations) / 3, target.statuses
