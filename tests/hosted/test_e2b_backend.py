"""The e2b backend, through the real SDK, against our own server."""

import asyncio
import base64
import dataclasses
import random
import socket

import e2b
import pytest
from support import backends
from support.engines.hosted import on_our_server, server
from support.host import eventually, made_up_secret, running_client

from stockade import AuditLog, BackendUnavailable, InvalidArgument, Mount, PolicyViolation, Sandbox, SandboxClosed
from stockade.backends.e2b.inside import GREETING
from stockade.backends.e2b.instance import CommandPump


@pytest.fixture(scope="module", autouse=True)
def works():
    backends.require("e2b")


@pytest.fixture(scope="module")
def box():
    with Sandbox(backend=on_our_server(), modules=["json", "os", "signal", "socket", "sys", "time"]) as made:
        yield made


def hosted_ids():
    with server().client() as client:
        return {each["sandboxID"] for each in client.get("/v2/sandboxes").json()}


def id_of(box):
    return box._core._guest.instance.lease.sandbox.sandbox_id


def refusal_of(backend=None, **keys):
    """Also checks that no hosted sandbox is left."""
    before = hosted_ids()
    with pytest.raises(BackendUnavailable) as caught:
        Sandbox(backend=backend or on_our_server(), **keys)
    assert hosted_ids() <= before
    return str(caught.value)


def test_the_gate_and_the_audit_log_cover_a_hosted_sandbox(box):
    run = box.run_code("6 * 7")
    assert run.text == "42"
    with pytest.raises(PolicyViolation, match="subprocess"):
        box.run_code("import subprocess")
    assert [each.kind for each in AuditLog().records() if each.id == run.id] == ["code", "outcome"]


def test_every_byte_survives_the_sdks_text_stream(box):
    content = random.Random(0).randbytes(1 << 20)
    box.files.write("random", content)
    assert box.files.read("random") == content


def test_info_says_what_the_service_holds(box):
    assert box.info().limits == {
        "memory": "the service",
        "cpus": "the service",
        "network": "the service",
        "disk": "the service, at 512 MiB",
        "processes": "rlimit",
        "max_file_size": "rlimit",
    }


def test_the_channel_is_out_of_the_agents_reach(box):
    code = """if True:
        import os, signal
        def parent(pid):
            return int(open(f"/proc/{pid}/stat").read().rpartition(")")[2].split()[1])
        supervisor = parent(os.getppid())
        for pid in (supervisor, parent(supervisor), os.getpid()):
            for attempt in (lambda: os.listdir(f"/proc/{pid}/fd"), lambda: os.kill(pid, signal.SIGCONT)):
                try:
                    attempt()
                    print("done")
                except PermissionError:
                    print("refused")
    """
    assert box.run_script(code).stdout.split() == ["refused"] * 4 + ["done"] * 2


def test_the_services_own_network_is_off_though_its_template_has_one():
    backend = on_our_server(template="networked")
    with Sandbox(backend=backend) as box:
        control = e2b.Sandbox.create("networked", **server().sdk)
        made = [e2b.Sandbox.get_info(each, **server().sdk) for each in (id_of(box), control.sandbox_id)]
        control.kill()
    assert [each.allow_internet_access for each in made] == [False, True]


def test_a_template_that_is_smaller_than_the_policy_is_taken_and_reported():
    with Sandbox(backend=on_our_server(), image="small", cpus=2, disk="64m", strict_limits=True) as box:
        limits = box.info().limits
    assert (limits["memory"], limits["cpus"]) == ("the service, at 256 MiB", "the service, at 1")


@pytest.mark.parametrize(
    ("keys", "named"),
    [
        ({"paths": ["out"]}, "`paths`"),
        ({"packages": ["polars"]}, "`packages`"),
        ({"cpus": 0.5}, "`cpus`"),
        ({"disk": "8m"}, "`disk`"),
        ({"image": "absent"}, "'absent' was not found"),
        ({"image": "locked"}, "`commands` rule"),
    ],
)
def test_what_cannot_be_had_is_refused_by_name(keys, named):
    assert named in refusal_of(**keys)


def test_a_template_without_python_is_named(monkeypatch):
    monkeypatch.setattr("stockade.backends.e2b.instance._COMMAND", "exec no-python3")
    assert "no-python3: not found. The template needs `python3`" in refusal_of()


def test_a_fault_of_the_services_own_is_passed_on():
    refusal = refusal_of(image="unavailable")
    assert "/nonexistent/docker.sock" in refusal and refusal.endswith("its operator has to mend it.")


def test_a_start_that_has_no_descriptor_left_makes_nothing(monkeypatch):
    def used_up():
        raise BackendUnavailable("no descriptor")

    monkeypatch.setattr("stockade.backends.shared.streams.pair", used_up)
    assert refusal_of() == "no descriptor"


def test_mounts_are_refused(tmp_path):
    assert "`mounts`" in refusal_of(mounts=[Mount(tmp_path, "in")])


@pytest.mark.parametrize(
    ("reported", "named"),
    [
        ({"allow_internet_access": None, "network": {"allow_public_traffic": False}}, "internet"),
        ({"network": {"allow_out": ["example.invalid"], "allow_public_traffic": False}}, "internet"),
        ({"network": None}, "allowPublicTraffic"),
        ({"network": {"allow_public_traffic": True}}, "internet"),
        ({"memory_mb": 2048}, 'memory="2048m"'),
    ],
)
def test_a_service_that_ignores_part_of_the_request_is_refused(monkeypatch, reported, named):
    get_info = e2b.AsyncSandbox.get_info

    async def altered(sandbox):
        return dataclasses.replace(await get_info(sandbox), **reported)

    monkeypatch.setattr(e2b.AsyncSandbox, "get_info", altered)
    assert named in refusal_of(memory="512m")


def test_a_wrong_key_is_named_and_never_shown():
    key = f"e2b_{made_up_secret()}"
    backend = on_our_server(api_key=key)
    message = refusal_of(backend)
    assert ("E2B_API_KEY" in message, key in message + repr(backend)) == (True, False)
    with pytest.raises(InvalidArgument) as caught:
        on_our_server(api_key=f"{key}\n")
    assert key not in str(caught.value)


def test_a_service_that_is_not_there_is_named():
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{unheard.getsockname()[1]}"
        assert "E2B_API_URL" in refusal_of(on_our_server(api_url=url, sandbox_url=url))


def test_closing_kills_the_hosted_sandbox_and_a_kill_by_the_service_is_explained():
    closed, killed = Sandbox(backend=on_our_server()), Sandbox(backend=on_our_server())
    closed.close()
    assert hosted_ids() & {id_of(closed), id_of(killed)} == {id_of(killed)}
    with server().client() as client:
        client.delete(f"/sandboxes/{id_of(killed)}").raise_for_status()
    with pytest.raises(SandboxClosed, match="the service ended it"):
        killed.run_code("import time; time.sleep(60)")


def test_the_lease_is_renewed_while_the_owner_lives_and_no_longer():
    code = """
        box = Sandbox(backend=sys.argv[1])
        print(box._core._guest.instance.lease.sandbox.sandbox_id, flush=True)
        sys.stdin.read()
    """
    with running_client(code, on_our_server(lease=15)) as owner, server().client() as client:
        hosted = owner.stdout.readline().strip()
        first_end = client.get(f"/sandboxes/{hosted}").json()["endAt"]
        assert eventually(lambda: client.get(f"/sandboxes/{hosted}").json()["endAt"] > first_end)
        owner.kill()
        assert eventually(lambda: hosted not in hosted_ids())


def test_a_lease_that_cannot_be_renewed_is_the_reason_given(monkeypatch):
    with Sandbox(backend=on_our_server(lease=18)) as box:
        asked = []

        async def refuse(sandbox, *_, **__):
            asked.append(sandbox.sandbox_id)
            raise e2b.SandboxException("over the plan's limit")

        monkeypatch.setattr(e2b.AsyncSandbox, "set_timeout", refuse)
        assert eventually(lambda: asked.count(id_of(box)) > 1)
        with server().client() as client:
            client.delete(f"/sandboxes/{id_of(box)}")
        with pytest.raises(SandboxClosed, match=r"lease could not be renewed \(over the plan's limit"):
            box.run_code("import time; time.sleep(60)")


async def test_the_pump_skips_a_login_banner_joins_split_lines_and_bounds_them():
    pump = CommandPump(lambda error: None)
    text = f"Welcome!\nno newline{GREETING}\n{base64.b64encode(bytes(range(256))).decode()}\n"
    for start in range(0, len(text), 7):
        await pump._decode(text[start : start + 7])
    assert await asyncio.get_running_loop().sock_recv(pump.stream, 999) == bytes(range(256))
    for garbage in ("not base64!\n", "A" * (2 << 20)):
        with pytest.raises(ValueError, match=r"base64|too long"):
            await pump._decode(garbage)
    await pump.stop()
    pump.stream.close()
