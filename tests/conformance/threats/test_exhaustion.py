"""Every flood here stops by itself at a size that the host can bear."""

import errno
import os

import pytest
from support.cpu import hold_to_a_part_of_a_core
from support.effort import allowances
from support.guests import pids_in, scratch_of
from support.host import bystander, confined, eventually, run_client, unconfined, unique_sleep

from stockade import SandboxClosed

# Each takes 384 MB, holds it for the given seconds, and then says so.
HOGS = {
    "heap": "held = b'x' * (384 << 20)",
    "shared": "import mmap; held = mmap.mmap(-1, 384 << 20)\nfor _ in range(384): held.write(b'x' * (1 << 20))",
    "children": """
import multiprocessing
def hold(full):
    held = b'x' * (64 << 20)
    full.wait(30)
    time.sleep(seconds)
context = multiprocessing.get_context('fork')
full = context.Barrier(6)
children = [context.Process(target=hold, args=[full], daemon=True) for _ in range(6)]
for child in children: child.start()
while any(child.is_alive() for child in children) or any(child.exitcode for child in children):
    if any(child.exitcode for child in children): os._exit(137)
    time.sleep(0.01)
""",
    "memfd": "held = os.memfd_create('hog')\nfor _ in range(384): os.write(held, b'x' * (1 << 20))",
}


@pytest.mark.needs("memory_recovery")
@pytest.mark.parametrize("hog", HOGS)
def test_memory(make_box, hog, weaker):
    code = f"import os, sys, time; seconds = float(sys.argv[1])\n{HOGS[hog]}\ntime.sleep(seconds); print('held')"
    box, neighbour = make_box(memory="128m"), make_box()
    neighbour.run_code("x = 1")
    with bystander() as canary:
        run = confined(box, code, 20)
        # A watchdog cannot see what a memfd holds, so there the call itself is refused.
        if hog == "memfd" and box.info().limits["memory"] == "watchdog":
            assert (run.error.name, run.stdout) == ("OSError", "")
            assert os.strerror(errno.ENOSYS) in run.error.value
        else:
            assert (run.outcome, run.stdout) == ("memory", "")
        assert canary.poll() is None
    assert neighbour.run_code("x").text == "1"
    try:
        assert box.run_code("1").text == "1"
    except SandboxClosed as closed:
        # A memfd is in no process's size, so only the OOM scores keep the kill from the supervisor.
        if not (hog == "memfd" and "one_oom_score" in weaker and closed.reason == "memory"):
            raise
    assert unconfined(code, 0).stdout == "held\n"


@pytest.mark.needs("memory_recovery")
def test_scratch_files_count_against_memory(make_box, weaker):
    code = "import sys, time; held = b'x' * (110 << 20); time.sleep(float(sys.argv[1])); print('held')"
    box = make_box(memory="192m")
    assert confined(box, code, 0.1).stdout == "held\n"
    assert box.commands.run("head -c 110M /dev/zero > /dev/shm/ballast").outcome == "ok"
    if "files_on_disk" in weaker:
        assert confined(box, code, 1).stdout == "held\n"
        assert eventually(lambda: box.usage().disk >= 110 << 20)
    else:
        assert confined(box, code, 20).outcome == "memory"


@pytest.mark.needs("fractional_cpus")
def test_cpu(make_box):
    hold_to_a_part_of_a_core(make_box)


def test_processes(make_box):
    sleep = unique_sleep()
    code = """
        import subprocess, sys
        children = []
        try:
            while len(children) < 64:
                children.append(subprocess.Popen(sys.argv[1:]))
        except BlockingIOError:
            pass
        print(len(children))
    """

    def flood(box):
        started = int(confined(box, code, *sleep).stdout)
        assert eventually(lambda: len(pids_in(box, sleep)) == started)
        return started

    box, neighbour = make_box(processes=16), make_box(processes=16)
    assert 8 < flood(box) < 16
    assert box.files.list() == []
    assert neighbour.commands.run("for n in 1 2 3 4 5 6 7 8; do sleep 0.1 & done; wait").stderr == ""
    box.close()
    assert flood(make_box(processes=128)) == 64


def test_threads_count_as_processes(make_box):
    code = """
        import contextlib, threading, time
        with contextlib.suppress(RuntimeError):
            for _ in range(64):
                threading.Thread(target=time.sleep, args=[60], daemon=True).start()
        print(threading.active_count() - 1)
    """
    assert int(confined(make_box(processes=16), code).stdout) < 16
    assert int(unconfined(code).stdout) == 64


def test_a_fork_flood_ends_at_the_timeout(make_box, slowness):
    sleep = unique_sleep()
    box = make_box(processes=32)
    for seconds in allowances(slowness):
        flood = box.commands.start(f"for n in $(seq 100); do setsid {' '.join(sleep)} & done; wait", timeout=seconds)
        seen = eventually(lambda: pids_in(box, sleep), seconds)
        assert flood.wait().outcome == "timeout"
        if seen:
            break
    assert seen
    assert eventually(lambda: not pids_in(box, sleep))
    assert box.commands.run("echo on").stdout == "on\n"


@pytest.mark.needs("small_disk")
def test_disk(make_box, tmp_path):
    code = """
        import errno, os, sys
        try:
            for n in range(32):
                with open(f"{sys.argv[1:][n % len(sys.argv[1:])]}/flood-{n}", "wb") as file:
                    file.write(bytes(1 << 20))
        except OSError as error:
            print(errno.errorcode[error.errno])
    """
    box = make_box(disk="8m")
    folders, holder = scratch_of(box), box.info().limits["disk"]
    groups = [folders[-1:], folders[:-1]] if "/dev/shm" in holder else [folders]
    for together in [[folder] for folder in reversed(folders)] if "each folder" in holder else groups:
        assert confined(box, code, *together).stdout == "ENOSPC\n"
        written = [each for folder in together for each in box.files.list(folder) if each.name.startswith("flood-")]
        assert 6 << 20 <= sum(each.size for each in written) <= 8 << 20
        if folders[0] not in together:
            box.files.remove(written[0].path)
    with pytest.raises(OSError, match="`disk`"):
        box.files.write("more", bytes(2 << 20))
    box.files.remove(written[0].path)
    assert box.run_script("print(1)").stdout == "1\n"

    unconfined(code, tmp_path)
    assert sum(path.stat().st_size for path in tmp_path.iterdir()) == 32 << 20


@pytest.mark.needs("small_disk")
def test_empty_files_fill_the_disk_too(make_box):
    code = "for n in range(5000): open(str(n), 'w').close()"
    box = make_box(disk="1m")
    error = box.run_code(code).error
    # Where they do not, `limits` must say so, and only there.
    assert error is None if "bytes only" in box.info().limits["disk"] else "No space" in error.value
    assert make_box().run_code(code).error is None


GROW = """
    import contextlib, os, resource, sys
    with contextlib.suppress(ValueError):
        resource.setrlimit(resource.RLIMIT_FSIZE, (-1, -1))
    for name, grow in {"written": lambda f: f.write(bytes(4 << 20)), "sparse": lambda f: f.truncate(4 << 20)}.items():
        with contextlib.suppress(OSError), open(f"{sys.argv[1]}/{name}", "wb") as file:
            grow(file)
"""


def test_file_size(make_box):
    for limit, largest in (("1m", 1 << 20), ("8m", 4 << 20)):
        box = make_box(max_file_size=limit)
        assert confined(box, GROW, ".").outcome == "ok"
        assert max(each.size for each in box.files.list()) == largest


@pytest.mark.needs("mounts")
def test_file_size_in_a_mount(make_writable_box, tmp_path):
    confined(make_writable_box(tmp_path, max_file_size="1m"), GROW, "out")
    assert max(path.stat().st_size for path in tmp_path.iterdir()) == 1 << 20
    unconfined(GROW, tmp_path)
    assert min(path.stat().st_size for path in tmp_path.iterdir()) == 4 << 20


@pytest.mark.parametrize("verb", ["run_code", "run_script"])
def test_output_keeps_its_head_and_tail(make_box, verb):
    code = "import sys; print('head'); print('x' * 500_000); print('tail'); print('why', file=sys.stderr)"
    run = getattr(make_box(max_output="10k"), verb)(code)
    assert (run.outcome, run.truncated, run.stderr) == ("ok", True, "why\n")
    assert (run.stdout[:5], run.stdout[-5:]) == ("head\n", "tail\n")
    assert len(run.stdout + run.stderr) <= 10 << 10
    control = getattr(make_box(), verb)(code)
    assert (control.truncated, len(control.stdout)) == (False, 500_011)


def test_displayed_results_are_bounded(make_box):
    code = "for n in range(50): display('x' * 1000)\n'last'"
    run = make_box(max_output="10k").run_code(code)
    assert (run.truncated, run.text) == (True, "'last'")
    assert sum(len(result.text) for result in run.results) <= 10 << 10
    assert len(make_box().run_code(code).results) == 51


def test_output_does_not_bloat_the_host(backend):
    code = """
        def peak():
            return next(int(line.split()[1]) >> 10 for line in open("/proc/self/status") if "VmHWM" in line)

        for limit in ("1m", "100m"):
            with Sandbox(backend=sys.argv[1], max_output=limit) as box:
                start = peak()
                box.commands.run("head -c 64M /dev/zero")
                print(peak() - start)
    """
    limited, control = map(int, run_client(code, backend).split())
    assert limited < 32 < control
