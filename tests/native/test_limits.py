import asyncio
import errno
import os
import signal
from pathlib import Path

import pytest
from support.cpu import hold_to_a_part_of_a_core
from support.host import cgroups_of, confined, eventually, open_paths, run_client

from stockade import AsyncSandbox, BackendUnavailable, NativeBackend, Sandbox
from stockade.bench.work import settle
from stockade.linux import cgroups, syscalls_unsafe


@pytest.fixture
def no_cgroups(monkeypatch):
    monkeypatch.setenv("STOCKADE_CGROUP", "none")
    return NativeBackend(spares=0)


def test_info_tells_the_truth_about_cgroups(box):
    holder = box.info().limits["memory"]
    assert holder in ("cgroup v1", "cgroup v2", "watchdog")
    assert bool(cgroups_of(os.getpid())) == (holder != "watchdog")


def test_a_cgroup_that_vanishes_as_it_is_read_does_not_stop_the_teardown(box, monkeypatch):
    def vanished(path):
        raise OSError(errno.ENODEV, os.strerror(errno.ENODEV))

    if box.info().limits["memory"] == "watchdog":
        pytest.skip("this user has no cgroups")
    instance, released = box._core._guest.instance, []
    release = instance._lease.release
    monkeypatch.setattr(instance._lease, "release", lambda: released.append(release()))
    monkeypatch.setattr(cgroups, "read_file", vanished)
    box.close()
    assert released


def test_the_count_of_memory_kills_never_goes_back(tmp_path):
    cgroup, events = cgroups.Cgroup(2, {"memory": str(tmp_path)}), tmp_path / "memory.events"
    events.write_text("oom 3\noom_kill 2\n")
    assert cgroup.memory_kills() == 2
    events.unlink()
    assert cgroup.memory_kills() == 2


def test_strict_limits_accepts_only_what_the_kernel_enforces(make_box):
    if make_box().info().limits["memory"] == "watchdog":
        with pytest.raises(BackendUnavailable, match="strict_limits"):
            make_box(strict_limits=True)
    else:
        assert "watchdog" not in make_box(strict_limits=True).info().limits.values()


def test_strict_limits_names_the_limits_and_the_cure(no_cgroups):
    with pytest.raises(BackendUnavailable, match=r"`memory` and `cpus`.*STOCKADE_CGROUP"):
        Sandbox(backend=no_cgroups, strict_limits=True, cpus=0.5)


def test_a_change_of_stockade_cgroup_is_not_undone_by_a_spare(make_box, monkeypatch):
    make_box()
    settle()
    monkeypatch.setenv("STOCKADE_CGROUP", "none")
    assert make_box().info().limits["memory"] == "watchdog"


def test_an_unusable_stockade_cgroup_is_an_error(no_cgroups, monkeypatch, tmp_path):
    monkeypatch.setenv("STOCKADE_CGROUP", str(tmp_path))
    with pytest.raises(BackendUnavailable, match="STOCKADE_CGROUP") as caught:
        Sandbox(backend=no_cgroups)
    assert str(tmp_path) in str(caught.value)


def test_the_watchdog_kills_a_hog_that_wakes_in_an_idle_sandbox(make_box, no_cgroups):
    box = make_box(backend=no_cgroups, memory="128m")
    assert box.info().limits["memory"] == "watchdog"
    box.run_code("kept = 1")
    hog = "import time; time.sleep(0.7); held = b'x' * (256 << 20); time.sleep(20)"
    assert box.commands.start(["python", "-S", "-c", hog]).wait().outcome == "memory"
    assert box.run_code("kept").text == "1"


def test_the_watchdog_does_not_count_shared_pages_twice(make_box, no_cgroups):
    code = """
        import os, time
        held = b"x" * (48 << 20)
        for _ in range(6):
            if not os.fork():
                time.sleep(0.4)
                os._exit(0)
        print([os.wait()[1] for _ in range(6)])
    """
    assert confined(make_box(backend=no_cgroups, memory="160m"), code).stdout == "[0, 0, 0, 0, 0, 0]\n"


def test_the_watchdog_sees_a_hog_that_hides_its_memory_map(make_box, no_cgroups):
    code = "import ctypes, time; ctypes.CDLL(None).prctl(4, 0); held = b'x' * (256 << 20); time.sleep(20)"
    assert make_box(backend=no_cgroups, memory="128m").run_code(code).outcome == "memory"


def test_without_cgroups_whole_cpus_are_held_by_an_affinity_that_cannot_be_lifted(make_box, no_cgroups):
    box = make_box(backend=no_cgroups, cpus=1)
    assert box.info().limits["cpus"] == "affinity"
    assert box.run_code("import os; os.sched_setaffinity(0, range(64))").error.name == "PermissionError"
    assert box.run_code("len(os.sched_getaffinity(0))").text == "1"
    assert box.commands.run("env -i /usr/bin/nproc").stdout == "1\n"


def test_without_cgroups_a_fraction_of_a_cpu_is_held_by_the_watchdog(make_box, no_cgroups):
    box = hold_to_a_part_of_a_core(lambda **keys: make_box(backend=no_cgroups, **keys))
    assert box.info().limits["cpus"] == "watchdog"


def test_a_pause_does_not_outlast_a_shortage_of_descriptors(make_box, no_cgroups, monkeypatch):
    box = make_box(backend=no_cgroups, cpus=0.1)
    proc, pauses = box._core._guest.instance._watchdog._proc, []
    failures = []
    real_open, real_send = os.open, syscalls_unsafe.pidfd_send_signal

    def send(process, number):
        real_send(process, number)
        if number == signal.SIGSTOP:
            pauses.append(len(failures))

    def open_unless_short(*arguments, **keys):
        if keys.get("dir_fd") == proc and pauses and len(failures) < 20:
            failures.append(arguments)
            raise OSError(errno.EMFILE, os.strerror(errno.EMFILE))
        return real_open(*arguments, **keys)

    monkeypatch.setattr(syscalls_unsafe, "pidfd_send_signal", send)
    monkeypatch.setattr(os, "open", open_unless_short)
    burn = "import time\nend = time.process_time() + 0.05\nwhile time.process_time() < end: pass"
    while 20 not in pauses:  # until it has been paused again, after the shortage
        assert box.run_code(burn).outcome == "ok"


@pytest.mark.parametrize(("cpus", "threads"), [(0.5, "1"), (1.5, "2")])
def test_thread_pools_are_sized_from_cpus(make_box, cpus, threads):
    assert make_box(cpus=cpus).commands.run("printf $OMP_NUM_THREADS").stdout == threads


def test_a_closed_sandbox_leaves_no_cgroup():
    backend = NativeBackend(spares=0)
    with Sandbox(backend=backend, preload=["colorsys"]) as first:
        settle()
        before = cgroups_of(os.getpid())
        with Sandbox(backend=backend, preload=["colorsys"]):
            made = cgroups_of(os.getpid()) - before
        assert bool(made) == any("cgroup" in holder for holder in first.info().limits.values())
        assert eventually(lambda: not made & cgroups_of(os.getpid()))


def test_a_low_soft_limit_on_open_files_is_raised():
    code = """
        import resource
        resource.setrlimit(resource.RLIMIT_NOFILE, (64, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
        boxes = [Sandbox() for _ in range(40)]
        print(sum(int(box.run_code("1").text) for box in boxes))
    """
    assert run_client(code) == "40\n"


def test_a_low_hard_limit_on_open_files_is_an_error_that_passes():
    code = """
        import resource
        resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
        boxes = []
        try:
            while len(boxes) < 64:
                boxes.append(Sandbox())
        except BackendUnavailable as error:
            print(error)
        print(boxes[0].run_code("6 * 7").text)
        for box in boxes:
            box.close()
        print(Sandbox().run_code("6 * 7").text)
    """
    error, old, new = run_client(code).splitlines()
    assert old == new == "42"
    assert "open files" in error


async def test_a_start_that_is_called_off_leaves_no_cgroup():
    backend = NativeBackend(spares=0)
    async with AsyncSandbox(backend=backend):
        await asyncio.to_thread(settle)
        before = cgroups_of(os.getpid())
        for step in range(40):
            box = AsyncSandbox(backend=backend)
            start = asyncio.create_task(box.start())
            await asyncio.sleep(step * 0.0002)
            start.cancel()
            await asyncio.wait([start])
            await box.close()
        assert eventually(lambda: cgroups_of(os.getpid()) <= before)


def test_a_crash_after_an_earlier_memory_kill_is_a_crash(make_box):
    box = make_box(memory="200m")
    hog = "kept = [b'x' * (10 << 20) for _ in range(60)]"
    assert box.commands.run(f'python -c "{hog}"; echo $?').stdout == "137\n"
    signal.pidfd_send_signal(box._core._guest.instance._supervisor, signal.SIGKILL)
    assert eventually(lambda: box.info().close_reason) == "crashed"


def test_a_cgroup_that_goes_as_it_is_opened_leaves_no_descriptor(tmp_path):
    folders = {name: str(tmp_path / name) for name in ("memory", "cpu")}
    os.mkdir(first := next(iter(set(folders.values()))))
    Path(first, "tasks").touch()
    with pytest.raises(FileNotFoundError):
        cgroups.Cgroup(1, folders).open_entrances()
    assert f"{first}/tasks" not in open_paths()
