"""Every flood here stops by itself at a size that the host can bear."""

import contextlib
import os

import pytest
from support.cpu import hold_to_a_part_of_a_core
from support.host import alive, cgroups_of, descendants, eventually

from stockade import BackendUnavailable, SandboxClosed

HOGS = {
    "heap": "held = b'x' * (384 << 20)",
    "unmapped": "held = os.memfd_create('hog')\nfor _ in range(384): os.write(held, b'x' * (1 << 20))",
    "scratch": "os.system('head -c 130M /dev/zero > ballast')\nheld = b'x' * (80 << 20)",
}


@pytest.fixture
def no_cgroups(backend, monkeypatch):
    monkeypatch.setenv("STOCKADE_CGROUP", "none")


def test_info_says_that_disk_does_not_hold_in_all(box):
    assert box.info().limits["disk"] == "tmpfs, and as much again for /dev/shm"


@pytest.mark.parametrize("watched", [False, True])
@pytest.mark.parametrize("hog", HOGS)
def test_a_hog_closes_its_own_sandbox_with_reason_memory(make_box, request, hog, watched):
    if watched:
        request.getfixturevalue("no_cgroups")
    box, neighbour = make_box(memory="192m", timeout=200), make_box(timeout=200)
    assert box.info().limits["memory"] == "watchdog" or not watched
    assert box.run_code("len(b'x' * (80 << 20)) >> 20").text == "80"
    code = f"import os, time\n{HOGS[hog]}\n"
    with pytest.raises(SandboxClosed) as caught:
        box.run_code(code + "time.sleep(150)")
    assert caught.value.reason == box.info().close_reason == "memory"
    assert neighbour.run_code(code).outcome == "ok"


def test_too_little_memory_to_start_is_named(make_box):
    with pytest.raises(BackendUnavailable, match="`memory`"):
        make_box(memory="32m")


def test_the_watchdog_holds_a_part_of_a_core(make_box, no_cgroups):
    assert hold_to_a_part_of_a_core(make_box).info().limits["cpus"] == "watchdog"


def test_pausing_a_sandbox_as_it_starts_processes_does_not_crash_it(make_box, no_cgroups):
    box = make_box(cpus=0.6, timeout=100)
    assert box.commands.run("for each in $(seq 100); do /bin/true; done; echo done").stdout == "done\n"


def test_affinity_holds_whole_cores_whatever_the_guest_asks(make_box, no_cgroups):
    box = make_box(cpus=1)
    assert box.info().limits["cpus"] == "affinity"
    assert box.run_code("import os; os.sched_setaffinity(0, range(64))").outcome == "ok"
    cores = set()
    for pid in descendants(box._core._guest.instance.host_pid):
        with contextlib.suppress(FileNotFoundError, ProcessLookupError):  # gVisor's helpers come and go
            if _pid_namespace(pid) != _pid_namespace("self"):
                cores |= os.sched_getaffinity(pid)
    assert len(cores) == 1


def _pid_namespace(pid):
    return os.readlink(f"/proc/{pid}/ns/pid")


def test_strict_limits_names_the_limits_and_the_cure(make_box, no_cgroups):
    with pytest.raises(BackendUnavailable, match=r"`memory` and `cpus`.*STOCKADE_CGROUP"):
        make_box(strict_limits=True, cpus=0.5)


def test_closing_leaves_no_process_or_cgroup(make_box):
    box = make_box()
    anchor = box._core._guest.instance.host_pid
    processes = {anchor, *descendants(anchor)}
    cgroups = {each for each in cgroups_of(os.getpid()) if processes & _members(each)}
    assert len(processes) > 4
    assert bool(cgroups) == ("cgroup" in box.info().limits["memory"])
    box.close()
    assert [pid for pid in processes if os.path.exists(f"/proc/{pid}")] == []
    assert eventually(lambda: not any(each.parent.exists() for each in cgroups))


def _members(cgroup):
    try:
        return set(map(int, (cgroup / "cgroup.procs").read_text().split()))
    except OSError:
        return set()


def test_a_sandbox_whose_anchor_is_killed_ends_as_crashed(box):
    anchor = box._core._guest.instance.host_pid
    processes = descendants(anchor)
    os.kill(anchor, 9)
    assert eventually(lambda: box.info().close_reason) == "crashed"
    assert eventually(lambda: not alive(processes))
