import itertools
import json
import os
import shutil
from pathlib import Path

import pytest
from support.host import alive, descendants, eventually, proc_text, running_client

from microvm import firecracker_stand_in
from stockade import BackendUnavailable, Sandbox
from stockade.backends.microvm import cache
from stockade.backends.microvm.backend import FirecrackerBackend
from stockade.backends.microvm.qemu import emulation_options

NO_VSOCK = "import socket; socket.socket(socket.AF_VSOCK)"


class StandIn:
    def __init__(self, folder):
        self._folder = folder
        self.binary, self.jailer = folder / "firecracker", folder / "jailer"
        # The system's Python, since the one under test may be in a home that the monitor's user cannot enter.
        for program in (self.binary, self.jailer):
            program.write_text("#!/usr/bin/python3 -I\n" + Path(firecracker_stand_in.__file__).read_text())
            program.chmod(0o755)
        (folder / "log").touch()
        (folder / "log").chmod(0o666)
        self.configure()

    def configure(self, **faults):
        settings = {"qemu": shutil.which("qemu-system-x86_64"), "emulation": emulation_options(), **faults}
        (self._folder / "settings.json").write_text(json.dumps(settings))

    def backend(self, **keys):
        return FirecrackerBackend(binary=self.binary, spares=0, **keys)

    def logged(self, key, value):
        entries = map(json.loads, (self._folder / "log").read_text().splitlines())
        return {entry[key]: entry[value] for entry in entries if key in entry}


@pytest.fixture
def stand_in(backend, open_folder):
    return StandIn(open_folder)


def start_folders():
    return set(cache.folder().glob("starting-*"))


def test_a_guest_boots_from_the_requests_and_serves(stand_in):
    with Sandbox(backend=stand_in.backend(), memory="256m", paths=["out"]) as box:
        assert (box.info().backend, box.run_code("6 * 7").text) == ("firecracker", "42")
        box.files.write("out/data", content := os.urandom(1 << 20))
        assert box.files.read("out/data") == content
        assert box.commands.run("touch top").exit_code == 1
        assert box.run_code(NO_VSOCK).error.name == "OSError"
        monitor = box._core._guest.instance.host_pid
        for pid, kind in itertools.product(descendants(monitor), ("user", "pid", "net", "ipc", "uts")):
            assert os.readlink(f"/proc/{pid}/ns/{kind}") != os.readlink(f"/proc/self/ns/{kind}")
        assert os.readlink(f"/proc/{monitor}/cwd").endswith(" (deleted)")
        processes = {monitor, *descendants(monitor)}
    assert eventually(lambda: not alive(processes))

    requests = stand_in.logged("target", "body")
    assert list(requests) == ["/machine-config", "/boot-source", "/drives/root", "/vsock", "/actions"]
    assert requests["/machine-config"] == {"vcpu_count": 1, "mem_size_mib": 360, "smt": False}
    assert stand_in.logged("program", "uid")["firecracker"] != 0


@pytest.mark.long
def test_a_jailed_vm_dies_with_its_owner(stand_in):
    if os.geteuid():
        with pytest.raises(BackendUnavailable, match="jailer needs root"):
            Sandbox(backend=stand_in.backend(jailer=stand_in.jailer))
        return
    code = """
        from stockade.backends.microvm.backend import FirecrackerBackend
        box = Sandbox(backend=FirecrackerBackend(binary=sys.argv[1], jailer=sys.argv[2], spares=0))
        print(box.run_code("6 * 7").text, flush=True)
        sys.stdin.read()
    """
    with running_client(code, stand_in.binary, stand_in.jailer) as owner:
        assert owner.stdout.readline() == "42\n"
        processes = descendants(owner.pid)
        assert len(processes) == 4  # unshare, the shell, the stand-in and its QEMU
        owner.kill()
        assert eventually(lambda: not alive(processes))
    users = stand_in.logged("program", "uid")
    assert users["jailer"] == 0 != users["firecracker"]


@pytest.mark.parametrize("target", ["/machine-config", "/actions"])
def test_a_refused_request_is_reported_and_ends_the_start(stand_in, target):
    stand_in.configure(refuse=target)
    before = descendants(os.getpid())
    with pytest.raises(BackendUnavailable, match=f"refused PUT {target} with 400.*made-up fault.*CONFIG_ACPI"):
        Sandbox(backend=stand_in.backend())
    assert list(stand_in.logged("target", "body"))[-1] == target
    commands = [proc_text(pid, "comm") for pid in alive(descendants(os.getpid()) - before)]
    assert "firecracker\n" not in commands


def test_a_crash_is_reported_with_the_last_output(stand_in):
    stand_in.configure(die_at="/vsock")
    with pytest.raises(BackendUnavailable, match=r"PUT /vsock.*made-up crash"):
        Sandbox(backend=stand_in.backend())


def test_what_a_killed_owner_left_is_swept_by_a_later_start(stand_in):
    abandoned = cache.folder() / f"starting-{os.urandom(4).hex()}"
    abandoned.mkdir()
    os.utime(abandoned, (0, 0))
    stand_in.configure(refuse="/machine-config")
    with pytest.raises(BackendUnavailable, match="refused"):
        Sandbox(backend=stand_in.backend())
    assert abandoned not in start_folders()


def test_a_missing_binary_is_named(backend, tmp_path):
    with pytest.raises(BackendUnavailable, match="Install Firecracker"):
        Sandbox(backend=FirecrackerBackend(binary=tmp_path / "firecracker"))


@pytest.mark.parametrize(
    ("target", "body", "fault"),
    [
        ("/actions", {"action_type": "InstanceStart"}, "expected PUT /machine-config"),
        ("/machine-config", {"vcpu_count": 1}, "missing"),
        ("/machine-config", {"vcpu_count": 1.0, "mem_size_mib": 128}, "wrong type"),
        ("/machine-config", {"vcpu_count": 1, "mem_size_mib": 128, "extra": 1}, "unknown"),
        ("/machine-config", {"vcpu_count": 33, "mem_size_mib": 128}, "bad size"),
    ],
)
def test_the_stand_in_is_strict(target, body, fault):
    with pytest.raises(firecracker_stand_in.Fault, match=fault):
        firecracker_stand_in.check("PUT", target, body, {})


@pytest.mark.skipif(
    not (shutil.which("firecracker") and os.access("/dev/kvm", os.R_OK | os.W_OK)),
    reason="needs the real Firecracker on PATH, and KVM",
)
def test_the_real_firecracker():
    jailers = [None, shutil.which("jailer")] if os.geteuid() == 0 else [None]
    for jailer in set(jailers):
        with Sandbox(backend=FirecrackerBackend(jailer=jailer, spares=0)) as box:
            assert box.run_code("import os; os.getuid()").text == "1000"
            box.files.write("data", content := os.urandom(4 << 20))
            assert box.files.read("data") == content
            assert box.run_code(NO_VSOCK).error.name == "OSError"
