"""What users stored with a release opens whole."""

import json

import pytest
from support import stored
from support.console import Operator
from support.served import serving
from support.surface import RELEASES

from stockade import AuditLog, Sandbox
from stockade.backends import images

pytestmark = pytest.mark.parametrize("release", RELEASES, ids=lambda release: release.name)


@pytest.fixture
def copy(release, tmp_path):
    return stored.copy_of(release, tmp_path)


def narrowed(now, then):
    """`now` without the keys that later releases have added."""
    if isinstance(now, dict) and isinstance(then, dict):
        return {key: narrowed(now[key], then[key]) for key in then if key in now}
    if isinstance(now, list) and isinstance(then, list) and len(now) == len(then):
        return list(map(narrowed, now, then))
    return now


@pytest.mark.parametrize("read", stored.FORMATS, ids=lambda read: read.__name__)
def test_it_reads_as_it_did_in_the_release(release, copy, read):
    then = json.loads((release / "stored.json").read_text())[read.__name__]
    assert then
    assert narrowed(json.loads(json.dumps(read(copy))), then) == then


def test_new_records_go_on_from_the_stored_chain(copy, backend, monkeypatch):
    log = AuditLog(copy / "home/audit.db")
    before = log.verify()
    monkeypatch.setenv("STOCKADE_HOME", str(copy / "home"))
    with Sandbox(backend=backend) as box:
        box.run_code("'later'")
    after = log.verify(before.head)
    assert after.ok
    assert after.records > before.records


def test_the_stored_key_and_password_open_a_server_with_the_stored_config(copy, backend):
    key, config = (copy / "key.txt").read_text().strip(), (copy / "server.toml").read_text()
    with serving(copy, config, env={"STOCKADE_API_KEY": None}, key=key) as server, server.client() as client:
        made = client.post("/sandboxes", json={"templateID": "base"}).raise_for_status().json()
        assert client.get(f"/sandboxes/{made['sandboxID']}").json()["memoryMB"] == 384
        with Operator(server.url, "operator-1") as operator:
            assert operator.read("audit", sandbox="séance, one")["rows"]


def test_a_stored_image_is_found_by_its_name(copy, monkeypatch):
    monkeypatch.setenv("STOCKADE_HOME", str(copy / "home"))
    for name in ("default", "tools"):
        assert (images.rootfs(name, None) / "usr/local/bin/python").read_text() == "stand-in\n"
