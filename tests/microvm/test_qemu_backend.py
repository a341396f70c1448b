import ast
import os
import shutil
import signal
import time
from pathlib import Path

import pytest
from support.endings import HOLD_MEMORY_PAST_DEATH, reason_for_a_crash_after_a_memory_kill
from support.host import alive, descendants, eventually, running_client, status_of

from stockade import BackendUnavailable, InvalidArgument, Mount, Sandbox, SandboxClosed, runtime
from stockade.backends.microvm import machine, qemu
from stockade.backends.microvm.backend import FirecrackerBackend, QemuBackend
from stockade.backends.microvm.boot import obtain_kernel
from stockade.backends.microvm.machine import Machine

FRESH = QemuBackend(spares=0)


def monitor_of(box):
    return box._core._guest.instance.host_pid


@pytest.fixture
def snapshots_used(monkeypatch):
    used, restore = [], qemu._restore

    async def watched(launcher, folder, spec):
        used.append(folder)
        return await restore(launcher, folder, spec)

    monkeypatch.setattr(qemu, "_restore", watched)
    return used


def test_clones_of_a_snapshot_draw_different_numbers_and_know_the_time(make_box, snapshots_used, monkeypatch):
    delays, send = {}, Machine._order

    async def timed(machine, order):
        began = time.monotonic()
        await send(machine, order)
        delays[machine.host_pid] = time.monotonic() - began  # the last order has the time, and is stale by this much

    monkeypatch.setattr(Machine, "_order", timed)
    preload = ["numpy.random", "random", "ssl", "tempfile", "uuid"]
    draw = "import numpy, os, random; print(os.urandom(16).hex(), random.random(), numpy.random.rand())"
    draws = []
    for _ in range(2):
        box = make_box(backend=FRESH, preload=preload)
        draws += box.run_code(draw).stdout.split()
        before = time.time()
        inside = float(box.run_code("import time; time.time()").text)
        assert before - delays[monitor_of(box)] - 1 < inside < time.time() + 1
        time.sleep(2)  # so that the snapshot's own time is wrong for the second clone at least
    assert len(set(draws)) == 6
    assert snapshots_used[-1] == snapshots_used[-2]


def test_policies_that_differ_in_late_limits_share_a_snapshot(make_box, snapshots_used):
    make_box(backend=FRESH)
    box = make_box(backend=FRESH, cpus=0.9, processes=20, disk="8m", max_file_size="1m", paths=["out"])
    assert snapshots_used[-1] == snapshots_used[-2]
    assert box.commands.run("df -k --output=size /tmp | tail -1; ls").stdout.split() == ["8192", "out"]


def test_without_snapshots_it_boots_and_takes_the_callers_kernel(make_box, snapshots_used, tmp_path):
    for path in runtime.run_blocking(obtain_kernel(None, None)):
        Path(shutil.copy(path, tmp_path)).chmod(0o600)
    own = QemuBackend(kernel=tmp_path / "kernel", initrd=tmp_path / "initrd", snapshots=False, spares=0)
    used = len(snapshots_used)
    assert make_box(backend=own).run_code("6 * 7").text == "42"
    assert len(snapshots_used) == used


@pytest.mark.long
def test_a_damaged_snapshot_is_taken_again(make_box, snapshots_used):
    make_box(backend=FRESH, memory="77m").close()  # a size whose snapshot no other test uses
    state = snapshots_used[-1] / "state"
    state.unlink()
    state.write_bytes(b"damaged")
    assert make_box(backend=FRESH, memory="77m").run_code("6 * 7").text == "42"
    assert state.stat().st_size > 1 << 20


def test_the_vm_has_its_own_kernel_the_stated_size_and_no_network_device(make_box):
    code = """
import os, socket
total = int(open("/proc/meminfo").readline().split()[1]) >> 10
total, os.cpu_count(), [name for _, name in socket.if_nameindex()], open("/proc/sys/kernel/random/boot_id").read()
"""
    total, cpus, interfaces, boot_id = ast.literal_eval(make_box(memory="256m").run_code(code).text)
    assert 256 < total <= 360
    assert (cpus, interfaces) == (1, ["lo"])
    assert boot_id != Path("/proc/sys/kernel/random/boot_id").read_text()


def test_the_number_of_files_is_bounded_by_memory_as_well_as_by_disk(make_box):
    """A fifth of what is above 20 MiB is left for them, at 2 KiB each."""
    assert make_box(disk="1g").run_code("import os; os.statvfs('/tmp').f_files").text == str((1004 << 20) // 5 // 2048)


def test_the_agent_reaches_neither_the_lines_nor_the_disk_nor_the_cgroup(box):
    run = box.commands.run("ls -l /proc/[0-9]*/fd/ /dev /sys /tmp 2>&1")
    assert "null" in run.stdout
    assert not [word for word in ("vport", "vda", "cgroup") if word in run.stdout]
    assert box.run_code("import socket; socket.socket(socket.AF_VSOCK)").error.name == "OSError"


def test_the_monitor_is_unprivileged_and_holds_no_file_open_for_writing(box):
    (pid,) = descendants(monitor_of(box))
    status = status_of(pid)
    assert "0" not in status["Uid"] + status["Gid"] + status["Groups"]
    assert (status["NoNewPrivs"], status["Seccomp"], int(status["CapEff"][0], 16)) == (["1"], ["2"], 0)
    assert Path(f"/proc/{pid}/environ").read_bytes() == b""
    files = [each for each in Path(f"/proc/{pid}/fd").iterdir() if each.is_file() and "derived" in os.readlink(each)]
    assert files
    assert not [each for each in files if each.lstat().st_mode & 0o200]
    for kind in ("user", "pid", "net", "ipc", "uts"):
        assert os.readlink(f"/proc/{pid}/ns/{kind}") != os.readlink(f"/proc/self/ns/{kind}")
    assert box.info().limits["monitor"] == "namespaces of its own"
    box.close()
    assert not alive({pid})


def test_the_monitor_dies_with_its_owner_though_it_is_stopped(backend):
    with running_client("box = Sandbox(backend=sys.argv[1]); print(flush=True); input()", FRESH) as owner:
        assert owner.stdout.readline() == "\n"
        processes = descendants(owner.pid)
        (monitor,) = (pid for pid in processes if not descendants(pid))
        os.kill(monitor, signal.SIGSTOP)  # or it would end because its lines have closed
        owner.kill()
        assert eventually(lambda: not alive(processes))


def test_a_host_that_refuses_namespaces_is_reported_or_refused(make_box, open_folder, monkeypatch, caplog):
    (open_folder / "unshare").write_text("#!/bin/sh\necho made-up refusal >&2; exit 1\n")
    (open_folder / "unshare").chmod(0o755)
    monkeypatch.setenv("PATH", f"{open_folder}:{os.environ['PATH']}")
    machine._try_namespaces.cache_clear()
    assert make_box(backend=FRESH).info().limits["monitor"] == "no namespaces"
    assert "(made-up refusal), so it shares the host's network" in caplog.text
    for kind, keys in ((QemuBackend, {}), (FirecrackerBackend, {"binary": "/bin/true"})):
        with pytest.raises(BackendUnavailable, match=r"made-up refusal.*`require_namespaces`"):
            Sandbox(backend=kind(require_namespaces=True, spares=0, **keys))


def test_kvm_can_be_required(backend, tmp_path, monkeypatch):
    monkeypatch.setattr(qemu, "KVM", str(tmp_path / "kvm"))
    with pytest.raises(BackendUnavailable, match=r"`require_kvm` is set.*kvm is missing"):
        Sandbox(backend=QemuBackend(require_kvm=True))
    monkeypatch.setenv("STOCKADE_REQUIRE_KVM", "1")
    with pytest.raises(BackendUnavailable, match="`require_kvm` is set"):
        Sandbox(backend="qemu")


def test_a_crash_after_an_earlier_memory_kill_is_a_crash(make_box):
    assert reason_for_a_crash_after_a_memory_kill(make_box(memory="256m")) == "crashed"


def test_a_memory_kill_of_the_supervisor_is_the_closing_reason(make_box):
    box = make_box(memory="256m")

    def flood():
        for _ in range(20):
            box.commands.run(["python", "-S", "-c", HOLD_MEMORY_PAST_DEATH])
            box.files.write("ballast", bytes(30 << 20))

    with pytest.raises(SandboxClosed) as caught:
        flood()
    assert caught.value.reason == "memory"


def test_a_kernel_that_does_not_boot_is_reported_with_the_monitors_words(backend, tmp_path):
    (tmp_path / "kernel").write_bytes(b"not a kernel")
    with pytest.raises(BackendUnavailable, match=r"ended as it booted.*qemu"):
        Sandbox(backend=QemuBackend(kernel=tmp_path / "kernel"))
    with pytest.raises(BackendUnavailable, match="is not a file"):
        Sandbox(backend=QemuBackend(kernel=tmp_path / "absent"))


def test_a_kvm_that_hangs_is_given_up_once_and_for_all(make_box, open_folder, monkeypatch):
    program = open_folder / "qemu-system-x86_64"
    program.write_text(f'#!/bin/sh\ncase "$*" in *"-accel kvm"*) echo >>{open_folder}/tries; exec sleep 60;; esac\n')
    program.chmod(0o755)
    (open_folder / "kvm").touch()
    monkeypatch.setenv("PATH", f"{open_folder}:{os.environ['PATH']}")
    monkeypatch.setattr(qemu, "KVM", str(open_folder / "kvm"))
    monkeypatch.setattr(qemu, "_PROBE_TIMEOUT", 2)
    chosen, launch = [], qemu.Qemu.launch

    def launch_until_it_hangs(launcher):
        machine = launch(launcher)
        assert eventually((open_folder / "tries").exists)
        return machine

    monkeypatch.setattr(qemu.Qemu, "launch", launch_until_it_hangs)

    async def boot(launcher, spec):
        chosen.append(launcher.kvm)
        raise BackendUnavailable("far enough")

    monkeypatch.setattr(qemu, "_boot", boot)
    for _ in range(2):
        with pytest.raises(BackendUnavailable, match="far enough"):
            make_box(backend=QemuBackend(snapshots=False))
    with pytest.raises(BackendUnavailable, match=r"`require_kvm` is set.*did not start in 2 s"):
        make_box(backend=QemuBackend(require_kvm=True))
    assert (chosen, (open_folder / "tries").read_text()) == ([False, False], "\n")


@pytest.mark.parametrize("kind", [QemuBackend, FirecrackerBackend])
def test_mounts_are_refused_by_name(backend, kind, tmp_path):
    with pytest.raises(BackendUnavailable, match="`mounts`"):
        Sandbox(backend=kind(), mounts=[Mount(tmp_path, "/workspace/in")])


@pytest.mark.parametrize(
    "keys", [{"require_kvm": 1}, {"kernel": 3}, {"kernel": ""}, {"initrd": "x"}, {"snapshots": "no"}, {"spares": -1}]
)
def test_a_bad_setting_is_named(keys):
    with pytest.raises(InvalidArgument, match=next(iter(keys))):
        QemuBackend(**keys)
