"""Fuzz targets for the server's routing by name and the console's search. No server runs."""

import atexit
import contextlib
import functools
import json
import re
import tempfile
from types import SimpleNamespace

import pytest
from fuzz_frames import run
from starlette.requests import Request

from stockade.gate.audit import store
from stockade.server import ports
from stockade.server.console.app import query_of
from stockade.server.console.history import History, Search
from stockade.server.problems import Problem

ALLOWED = {"decision": {"allow": True}, "metadata": {"team": "Red"}}
RECORDS = [
    ("code", "a1", "policy", {"code": 'print("語 100%_\\n")\n\tx = 1', **ALLOWED}),
    ("outcome", "a1", "", {"outcome": "ok", "stdout": "Needle <a href='b'>", "denials": []}),
    ("command", "a2", "Grace", {"code": "rm -r x", "decision": {"allow": False}}),
    ("code", "a3", "policy", {"code": "fetch(1.5)", **ALLOWED}),
    ("outcome", "a3", "", {"outcome": "timeout", "denials": [{"rule": "allowed_domains"}]}),
]


async def host(data):
    name, _, cookie = data.partition(b"\n")
    reached = []

    async def note(*given):
        reached.append(given[3:])

    async def send(_):
        pass

    layer = ports.Ports(note, SimpleNamespace(domain="box.test:8000", registry=SimpleNamespace(observers=[])))
    layer._forward = note
    await layer({"type": "http", "path": "/console/", "headers": [(b"host", name)]}, None, send)
    bare, colon, port = name.lower().rpartition(b":")
    labels = (bare if colon and (port.isdigit() or not port) else name.lower()).removesuffix(b".").split(b".")
    if labels[-2:] != [b"box", b"test"]:
        assert reached == [()]
    elif reached:
        assert reached[0], "the console was served beside the sandboxes' pages"
        assert labels[:-2] == [("{}-{}".format(*reached[0])).encode()]
    for _, value in ports._for_the_client([(b"Set-Cookie", cookie)]):
        first, *attributes = (each.partition(b"=") for each in value.split(b";"))
        assert first[0].strip(b" \t") != b"stockade_console"
        assert not any(key.strip().lower() == b"domain" and domain for key, _, domain in attributes)


@functools.cache
def home_with_a_log():
    atexit.register((home := tempfile.TemporaryDirectory()).cleanup)
    with contextlib.closing(store.connect(f"{home.name}/audit.db", create=True, timeout=1)) as database:
        for kind, name, by, body in RECORDS:
            with store.writing(database):
                store.append(database, store.Entry(kind, name, "unique", "label", by, json.dumps(body)))
    return home


def search(data):
    try:
        wanted = query_of(Request({"type": "http", "query_string": data}), Search)
    except Problem:
        return
    with pytest.MonkeyPatch.context() as patches:
        patches.setenv("STOCKADE_HOME", home_with_a_log().name)
        history = History()
        found = {row["id"] for row in history.search(wanted).rows}
        every = history.rows(history.stories(["a1", "a2", "a3"], history.seqs).values())
    if not wanted.ids:
        matching = {row["id"] for row, story in every if wanted.matches(row, story)}
        is_whole = (wanted.sandbox, wanted.before, wanted.after) == (None, None, None)
        # Only the case of ASCII letters is ignored.
        assert (
            found == matching if is_whole and not re.search(r"[^\0-\x7f語]", wanted.text or "") else found <= matching
        )


TARGETS = {
    "host": (
        lambda data: run(host(data)),
        [
            b"3000-%s.Box.test.:80\na=b; Domain=box.test; Path=/" % (b"a" * 20),
            b"a.box.test\nstockade_console=1",
            b"[::1]:80",
        ],
    ),
    "search": (
        search,
        [
            b"text=100%25_%5Cn%22&zone=Asia/Tokyo&kind=code&first=1",
            b"text=needle+<a&since=2001-01-01T00:00:00Z&until=9000-01-01T00:00:00%2B05:00",
            b"text=Timed+out&refused=true",
            b"text=rm+-r&by_a_person=1&sandbox=label&before=9&after=1&ids=a1,b",
        ],
    ),
}
