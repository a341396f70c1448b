import dataclasses
import io
import json
import os
import secrets

import pytest
from engine_stand_ins import containers_of, record_of
from support import backends
from support.endings import reason_for_a_crash_after_a_memory_kill
from support.host import made_up_secret, run_client

from stockade import BackendUnavailable, Sandbox, SandboxClosed
from stockade.backends import images
from stockade.backends.docker import api, request
from stockade.backends.shared import engine
from stockade.linux import filters
from stockade.protocol.channel import Channel


@pytest.fixture
def cold(backend):
    """With no spares, each sandbox is built while the test watches."""
    return dataclasses.replace(backend, spares=0)


def test_the_engines_record_shows_the_walls(make_box, client):
    box = make_box(memory="200m", cpus=0.5, processes=50)
    config = record_of(client, box)["HostConfig"]
    assert [config[key] for key in ("Memory", "MemorySwap", "CpuQuota", "PidsLimit")] == [200 << 20] * 2 + [50_000, 50]
    assert (config["LogConfig"]["Type"], config["NetworkMode"], config["ReadonlyRootfs"]) == ("none", "none", True)
    assert box.info().limits["disk"].startswith("tmpfs for each folder, not in all")


def test_the_number_of_files_is_bounded_by_memory_as_well_as_by_disk():
    """A fifth of what is above 20 MiB is left for them, at 2 KiB each."""
    with Sandbox(backend=dataclasses.replace(backends.require("docker"), spares=0), memory="120m") as box:
        assert box.run_code("import os; os.statvfs('/tmp').f_files").text == "10240"


def test_a_crash_after_an_earlier_memory_kill_is_a_crash(make_box):
    assert reason_for_a_crash_after_a_memory_kill(make_box(memory="200m")) == "crashed"


def test_nothing_but_the_scratch_folders_can_be_written(box):
    run = box.commands.run("find / -path /proc -prune -o -type d -writable -prune -print")
    assert sorted(run.stdout.split()) == ["/dev/shm", "/home/user", "/tmp", "/workspace"]


def test_an_images_own_settings_do_not_count(cold, client):
    tag = f"localhost/stockade-test:{secrets.token_hex(4)}"
    base = client.create_container(images.in_engine(client, None, None), ["python"])["Id"]
    changes = ['ENTRYPOINT ["false"]', "USER root", "VOLUME /data", "VOLUME /workspace", "WORKDIR /data"]
    try:
        client.commit(base, *tag.split(":"), changes="\n".join(changes))
    finally:
        client.remove_container(base)
    try:
        assert set(client.inspect_image(tag)["Config"]["Volumes"]) == {"/data", "/workspace"}
        with Sandbox(backend=cold, image=tag) as box:
            run = box.commands.run("id -u; pwd; touch here /data/there")
            assert (run.stdout, run.stderr.count("Read-only")) == ("1000\n/workspace\n", 1)
            assert [each for each in record_of(client, box)["Mounts"] if each["Type"] == "volume"] == []
    finally:
        client.remove_image(tag)


def test_the_clients_proxy_settings_stay_behind(cold, client, machine):
    secret = made_up_secret()
    (machine / "config.json").write_text(
        json.dumps({"proxies": {"default": {"httpProxy": f"http://{secret}.invalid"}}})
    )
    code = """
        from stockade.backends.shared import engine, owners
        client = engine.connect("docker", sys.argv[1].host)
        with Sandbox(backend=sys.argv[1]):
            (own,) = client.containers(filters={"label": f"{owners.PID}={os.getpid()}"})
            print(client.inspect_container(own)["Config"]["Env"])
        print(client._proxy_configs)
    """
    ours, control = run_client(code, cold, env={**os.environ, "DOCKER_CONFIG": str(machine)}).splitlines()
    assert (secret in ours, secret in control) == (False, True)


@pytest.mark.parametrize(
    ("key", "limit"),
    [("MemoryLimit", "memory"), ("SwapLimit", "memory"), ("CpuCfsQuota", "cpus"), ("PidsLimit", "processes")],
)
def test_a_limit_that_the_engine_lacks_is_refused_by_name(cold, key, limit):
    api.look_up(cold.name, cold.host).info[key] = False
    with pytest.raises(BackendUnavailable, match=f"cannot enforce `{limit}`"):
        Sandbox(backend=cold)
    assert api.look_up(cold.name, cold.host).info[key]


def test_a_warning_about_a_limit_is_a_refusal_and_leaves_nothing(cold, client, monkeypatch):
    own, made = api.look_up(cold.name, cold.host).client, []
    create = own.create_container_from_config

    def create_with_warning(config, name):
        answer = create(config, name)
        if config["HostConfig"]["Memory"] != 199 << 20:
            return answer
        made.append(answer["Id"])
        return {**answer, "Warnings": ["Your kernel does not support PIDs limit capabilities. PIDs limit discarded."]}

    monkeypatch.setattr(own, "create_container_from_config", create_with_warning)
    with pytest.raises(BackendUnavailable, match=r"cannot enforce `processes`.*discarded"):
        Sandbox(backend=cold, memory="199m")
    assert made[0] not in containers_of(client, os.getpid())


def test_capabilities_that_the_engine_adds_are_noticed(cold, monkeypatch):
    honest = request.for_container

    def generous(*args):
        creation = honest(*args)
        creation["HostConfig"]["CapAdd"] = ["CAP_KILL"]
        return creation

    monkeypatch.setattr(request, "for_container", generous)
    with pytest.raises(BackendUnavailable, match="capabilities"):
        Sandbox(backend=cold)


def test_an_unknown_runtime_or_image_is_named(cold):
    with pytest.raises(BackendUnavailable, match="no runtime 'missing'"):
        Sandbox(backend=dataclasses.replace(cold, runtime="missing"))
    with pytest.raises(BackendUnavailable, match="pull localhost/missing:1"):
        Sandbox(backend=cold, image="localhost/missing:1")


def test_podman_does_not_pretend_to_take_a_runtime():
    with pytest.raises(BackendUnavailable, match=r"runtime"):
        Sandbox(backend=dataclasses.replace(backends.require("podman"), runtime="runsc"))


def test_under_runsc_the_kernel_is_gvisors():
    """gVisor gives a fixed version of its own, and its root comes over 9P."""
    look = "cat /proc/version; grep ' / ' /proc/mounts"
    with Sandbox(backend=backends.require("docker-runsc")) as box, Sandbox(backend=backends.require("docker")) as plain:
        inside, control = box.commands.run(look).stdout, plain.commands.run(look).stdout
    assert ("Sun Jan 10 15:06:54 PST 2016" in inside, " 9p " in inside, os.uname().release in inside) == (
        True,
        True,
        False,
    )
    assert os.uname().release in control


@pytest.mark.timeout(300)
def test_a_container_that_dies_of_memory_says_so(cold, monkeypatch):
    """Files in several folders together pass the limit, and no kill can free them."""
    monkeypatch.setattr(Channel, "timeout", 240)  # on a busy host the guest may thrash for long before it is killed
    with Sandbox(backend=cold, memory="128m") as box, pytest.raises(SandboxClosed) as caught:
        for number in range(40):
            box.files.write(f"{['/tmp', '/workspace', '/dev/shm'][number % 3]}/{number}", io.BytesIO(bytes(5 << 20)))
    assert caught.value.reason == "memory"


def test_a_container_that_someone_kills_has_crashed(box, client):
    client.kill(record_of(client, box)["Id"])
    with pytest.raises(SandboxClosed) as caught:
        box.run_code("1")
    assert caught.value.reason == "crashed"


def test_auto_takes_the_engine_where_user_namespaces_are_refused(backend):
    code = """
        import errno, pyseccomp
        refusal = pyseccomp.SyscallFilter(pyseccomp.ALLOW)
        new_user = pyseccomp.Arg(0, pyseccomp.MASKED_EQ, 1 << 28, 1 << 28)
        for call in ("unshare", "clone"):
            refusal.add_rule(pyseccomp.ERRNO(errno.EPERM), call, new_user)
        refusal.load()
        sys.stderr = sys.stdout
        with Sandbox() as box:
            print(box.info().backend, box.run_code("6 * 7").text)
    """
    notice, result = run_client(
        code, env={**os.environ, "DOCKER_HOST": backend.host, "STOCKADE_BACKEND": ""}
    ).splitlines()
    assert (f"using {backend.name}" in notice, result) == (True, f"{backend.name} 42")


def test_dockers_profile_holds_for_a_process_that_is_not_the_guests():
    backend = backends.require("docker")
    code = "import ctypes; libc = ctypes.CDLL(None); print(libc.personality(0xFFFFFFFF), libc.unshare(0x10000000))"
    with Sandbox(backend=backend) as box, engine.connect("docker", backend.host) as client:
        record = record_of(client, box)
        assert client.exec_start(client.exec_create(record["Id"], ["python", "-c", code])) == b"-1 -1\n"
    assert json.loads(record["HostConfig"]["SecurityOpt"][1].removeprefix("seccomp=")) == json.loads(filters.profile())
