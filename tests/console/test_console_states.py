"""Brings about each way in which a call or a sandbox can end, and checks the console's words for it."""

import asyncio
import functools
import signal
import subprocess
import sys
from datetime import datetime

import pytest
from credentials.api import Api
from e2b_code_interpreter import Sandbox as Served
from gate.web import Resolver, Site, authority
from support.console import PASSWORD, Operator
from support.host import TIMEOUT, eventually, made_up_secret, running_client
from support.served import serving

from stockade import (
    ApprovalDenied,
    AsyncSandbox,
    Decision,
    Mount,
    PolicyViolation,
    SandboxClosed,
    Secret,
    StockadeError,
)
from stockade.linux import syscalls_unsafe
from stockade.server.console import biography
from stockade.server.console.history import History, Search


@pytest.fixture(autouse=True)
def own_log(backend, tmp_path, monkeypatch):
    monkeypatch.setenv("STOCKADE_HOME", str(tmp_path / "home"))


def rows(**wanted):
    return History().search(Search(**wanted)).rows


def words(row):
    return tuple(row[name] and row[name]["text"] for name in ("verdict", "result"))


def told(**wanted):
    return {row["first_line"]: words(row) for row in rows(**wanted)}


def state_of(name):
    return biography.summary(History(), name)["state"]["text"]


def assert_all_that_is_shown_is_found():
    found = functools.cache(lambda text: [row["id"] for row in rows(text=text)])
    for row in rows():
        moment = f"{datetime.fromisoformat(row['time']):%Y-%m-%d %H:%M:%S}"
        shown = [moment, row["sandbox_id"], row["kind"].title(), row["first_line"], *words(row), *row["notes"]]
        assert [text for text in shown if text and row["id"] not in found(text)] == []


def audit(*arguments):
    command = [sys.executable, "-m", "stockade", "audit", *arguments]
    return " ".join(subprocess.run(command, capture_output=True, text=True, check=True).stdout.split())


def test_every_end_of_a_call(make_box, monkeypatch):
    Resolver(monkeypatch)
    box = make_box(review="log", memory="256m", strict_limits=False, metadata={"tags": {"nightly": True}})
    with Site() as unlisted:
        cells = {
            "1": ("Allowed", "OK"),
            "1 / 0": ("Allowed", "Failed"),
            f"import os; os.system('curl -s site.test:{unlisted.port}')": ("Refused in part", "OK"),
            "import os; os._exit(3)": ("Allowed", "The kernel exited"),
            "import ctypes; ctypes.string_at(0)": ("Allowed", "Crashed with SIGSEGV"),
            "import time; held = b'x' * (400 << 20); time.sleep(20)": ("Allowed", "Out of memory"),
        }
        for code in cells:
            box.run_code(code)
    box.commands.run("exit 3")
    box.commands.run("sleep 60", timeout=0.1)
    with pytest.raises(StockadeError):
        box.files.read("missing")
    box.commands.start("sleep 61").kill()
    box.commands.start("sleep 62")
    assert told()["sleep 62"] == ("Allowed", "Running")
    box.close()
    others = {
        "exit 3": ("Allowed", "Failed, exit 3"),
        "sleep 60": ("Allowed", "Timed out"),
        "read missing": ("Allowed", "Failed"),
        "sleep 61": ("Allowed", "Killed by SIGKILL"),
        "kill the process": ("Allowed", "Done"),
        "sleep 62": ("Allowed", "Cut off as the sandbox ended"),
        f"site.test:{unlisted.port}": ("Refused by policy", "Did not run"),
        "tags={'nightly': True} (native)": (None, "Closed"),
    }
    assert told() == cells | others
    assert_all_that_is_shown_is_found()


async def test_every_end_of_a_question(backend):
    answers = {"rm -f yes": Decision(True, "grace"), "rm -f no": Decision(False, "grace")}

    async def approver(request):
        return answers.get(request.code) or await asyncio.Future()

    async def begun(code, expected):
        call = asyncio.create_task(box.commands.run(code))
        assert await asyncio.to_thread(eventually, lambda: told().get(code) == expected)
        return call

    async with AsyncSandbox(backend=backend, approver=approver, approval_timeout=0.05, commands=["rm"]) as box:
        for code, error in (("rm -f late", ApprovalDenied), ("date", PolicyViolation)):
            with pytest.raises(error):
                await box.commands.run(code)
    async with AsyncSandbox(backend=backend, approver=approver) as box:
        await box.commands.run("rm -f yes")
        with pytest.raises(ApprovalDenied):
            await box.commands.run("rm -f no")
        waiting = ("Waiting for approval", None)
        for call in (await begun("sleep 60", ("Allowed", "Running")), await begun("rm -f withdrawn", waiting)):
            call.cancel()
            await asyncio.wait([call])
        last = await begun("rm -f last", waiting)
    with pytest.raises(SandboxClosed):
        await last
    assert told(kind="command") == {
        "rm -f late": ("Not answered", "Did not run"),
        "date": ("Refused by policy", "Did not run"),
        "rm -f yes": ("Approved by grace", "OK"),
        "rm -f no": ("Denied by grace", "Did not run"),
        "sleep 60": ("Allowed", "Cancelled"),
        "rm -f withdrawn": ("Not answered", "Withdrawn by the agent"),
        "rm -f last": ("Not answered", "The sandbox ended first"),
    }
    assert_all_that_is_shown_is_found()


def test_every_end_of_a_librarys_sandbox(make_box, tmp_path):
    for label, limit in (("old", {"lifetime": 0.5}), ("idle", {"idle_timeout": 0.2})):
        make_box(sandbox_id=label, **limit)
    with pytest.raises(StockadeError):
        make_box(sandbox_id="unborn", mounts=[Mount(tmp_path / "missing", "data")])
    code = """
        box = Sandbox(backend="native", sandbox_id="orphan", approver=lambda _: print(flush=True) or time.sleep(60))
        box.commands.start("sleep 60")
        box.commands.run("rm -f x")"""
    with running_client(code) as client:
        client.stdout.readline()
        assert state_of("orphan") == "Running"
    assert told(sandbox="orphan", kind="command") == {
        "sleep 60": ("Allowed", "Its caller died"),
        "rm -f x": ("Not answered", "Its caller died"),
    }
    expected = {
        "old": "Its time ran out",
        "idle": "Closed when idle",
        "unborn": "Did not start",
        "orphan": "Its caller died",
    }
    eventually(lambda: "Running" not in map(state_of, expected))
    assert {label: state_of(label) for label in expected} == expected

    box = make_box(backend="auto", sandbox_id="chosen", review="log")
    box.pause()
    assert state_of("chosen") == told(sandbox="chosen")["(native)"][1] == "Paused"
    assert_all_that_is_shown_is_found()
    with box.snapshot() as snapshot:
        assert state_of("chosen") == "Running"
        syscalls_unsafe.pidfd_send_signal(box._core.instance._supervisor, signal.SIGKILL)
        assert eventually(lambda: state_of("chosen") == "Crashed")
        box.rollback(snapshot)
    assert (state_of("chosen"), biography.summary(History(), "chosen")["backend"]) == ("Running", "native")
    assert audit("list", "--kind=sandbox", "--sandbox=chosen").endswith("(native) - no end recorded")
    assert "backend native" in audit("show", rows(sandbox="chosen")[0]["id"])


def about(name):
    return biography.surroundings(history := History(), biography.summary(history, name))


def test_a_port_is_listed_while_it_is_open(box):
    with box.expose(8000) as port:
        assert about(box.sandbox_id)["ports"] == [{"port": 8000, "host_port": int(port.url.strip("/").split(":")[2])}]
    assert about(box.sandbox_id)["ports"] == []


def test_a_family_is_told_apart_from_another_with_its_label(make_box):
    parents = []
    for child in ("first", "second"):
        with make_box(sandbox_id="parent").fork(sandbox_id=child):
            parents.append(biography.summary(History(), "parent")["sandbox"])
    for parent, child in zip(parents, ("first", "second"), strict=True):
        assert len(about(parent)["snapshots"]) == 1
        assert [each["sandbox_id"] for each in about(parent)["children"]] == [child]
        assert (about(child)["parent"]["sandbox"], about(child)["siblings"]) == (parent, [])


def test_connections_have_their_rule_their_secrets_and_their_approver(make_box, tmp_path, monkeypatch, request):
    Resolver(monkeypatch).answers = {name: ["127.0.0.1"] for name in ("site.test", "other.test", "no.site.test")}
    authority().cert_pem.write_to_path(roots := str(tmp_path / "ca.pem"))
    monkeypatch.setenv("SSL_CERT_FILE", roots)
    request.addfinalizer((api := Api()).close)
    with Site() as site:
        box = make_box(
            allowed_domains=["@ask", api.address, site.target],
            secrets={"TOKEN": Secret(made_up_secret(), hosts=[api.host])},
            approver=lambda asked: Decision("other" in asked.code, "grace", scope="sandbox"),
            review="log",
        )
        box.commands.run(f'curl -s -H "Authorization: Bearer $TOKEN" {api.url}/first {api.url}/second')
        box.commands.run(f"curl -s other.test:{site.port}; curl -s no.site.test:{site.port}")
        assert eventually(lambda: not rows(kind="connection", text="Open"))
        box.close()
    assert {row["first_line"]: (*words(row), *row["notes"]) for row in rows(kind="connection")} == {
        f"GET {api.host}/first": ("Allowed", "OK", f"rule {api.host}", "secrets TOKEN"),
        f"GET {api.host}/second": ("Allowed", "Sent", f"rule {api.host}", "secrets TOKEN"),
        f"GET other.test:{site.port}": ("Approved by grace", "OK", f"rule other.test:{site.port}"),
        f"no.site.test:{site.port}": ("Denied by grace", "Did not run", "rule allowed_domains"),
    }
    assert told(kind="control", by_a_person=True) == {
        f"connect to other.test:{site.port}": ("Approved for this sandbox by grace", "Done"),
        f"connect to no.site.test:{site.port}": ("Denied by grace", "Did not run"),
    }
    assert_all_that_is_shown_is_found()
    listed = audit("list")
    assert f"connect to other.test:{site.port} approved by grace (for the sandbox) -" in listed
    assert "no end recorded" not in listed


def test_every_end_of_a_servers_sandbox(tmp_path):
    with serving(tmp_path) as server:
        server.stockade("operators", "add", "ada", input=PASSWORD)
        closed, killed, paused, frozen, lost = (Served.create("base", **server.sdk) for _ in range(5))
        for box in (killed, frozen, lost):
            box.commands.run("sleep 60", background=True)
        closed.kill()
        with Operator(server.url, "ada") as ada:
            ada.delete(f"sandboxes/{killed.sandbox_id}").raise_for_status()
            for box in (paused, frozen):
                ada.post(f"sandboxes/{box.sandbox_id}/pause").raise_for_status()
        boxes = [each.sandbox_id for each in (closed, killed, paused, frozen, lost)]
        assert list(map(state_of, boxes)) == ["Closed", "Killed", "Put on disk", "Paused", "Running"]
        assert told(sandbox=killed.sandbox_id)["kill the sandbox"] == ("By ada", "Done")
        assert told(sandbox=killed.sandbox_id)["sleep 60"] == ("Allowed", "Cut off as the sandbox ended")
        assert biography.summary(History(), lost.sandbox_id)["backend"] == "native"
        server.process.kill()
        server.process.wait(TIMEOUT)
        assert state_of(lost.sandbox_id) == "Its caller died"
    with serving(tmp_path, key=server.key) as server:
        assert eventually(lambda: state_of(lost.sandbox_id) == "Lost with the server")
        Served.connect(paused.sandbox_id, **server.sdk)
        assert state_of(paused.sandbox_id) == "Running"
        assert_all_that_is_shown_is_found()
