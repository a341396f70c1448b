import contextlib
import gc
import os
import time

import pytest
from support.effort import allowances
from support.guests import carriers_of, scratch_of
from support.host import (
    alive,
    cgroups_of,
    descendants,
    eventually,
    gvisor_of,
    pids_running,
    run_client,
    running_client,
    unique_sleep,
)

from stockade import PolicyViolation, Sandbox, SandboxClosed
from stockade.bench.work import settle


def plant_daemon(box):
    """Leaves a process that ignores polite signals, and gives the host's processes that carry it."""
    sleep = unique_sleep()
    box.commands.run(f"trap '' TERM HUP INT; setsid {' '.join(sleep)} &")
    carriers = eventually(lambda: carriers_of(box, sleep))
    assert carriers
    return carriers


def test_info_describes_the_sandbox(make_box, backend):
    box = make_box(sandbox_id="job-7", metadata={"user": "ada"}, memory="256m")
    info = box.info()
    name = getattr(backend, "name", backend)
    assert (info.sandbox_id, info.status, info.backend, info.metadata) == ("job-7", "running", name, {"user": "ada"})
    assert info.policy.memory == 256 << 20
    assert set(info.limits) >= {"memory", "cpus", "processes", "disk", "max_file_size"}
    assert (info.expires_at - info.started_at).total_seconds() == pytest.approx(3600, abs=30)


def test_an_id_is_only_a_label(make_box):
    first, second = make_box(sandbox_id="../same"), make_box(sandbox_id="../same")
    first.files.write("mine", "")
    assert not second.files.exists("mine")
    first.close()
    assert second.run_code("1").text == "1"


def test_close_ends_every_process_and_every_call(box):
    daemon = plant_daemon(box)
    box.close()
    assert not alive(daemon)
    box.close()
    assert (box.status, box.info().close_reason) == ("closed", "closed")
    calls = (lambda: box.run_code("1"), lambda: box.commands.run("true"), box.files.list, box.restart)
    for call in calls:
        with pytest.raises(SandboxClosed):
            call()


def test_the_end_of_the_lifetime_destroys_a_busy_sandbox(box):
    daemon = plant_daemon(box)
    box.set_lifetime(0.3)
    with pytest.raises(SandboxClosed) as caught:
        box.run_code("while True: pass")
    assert caught.value.reason == "lifetime"
    assert eventually(lambda: not alive(daemon))


def test_the_lifetime_can_be_put_off_as_far_as_max_lifetime(make_box):
    for seconds in allowances(1):
        box = make_box(lifetime=seconds, max_lifetime=1000)
        with contextlib.suppress(SandboxClosed):
            box.set_lifetime(600)
            break
    with pytest.raises(PolicyViolation, match="max_lifetime"):
        box.set_lifetime(1001)
    younger = make_box(lifetime=seconds)
    assert eventually(lambda: younger.status == "closed")
    assert box.run_code("1").text == "1"


def test_a_sandbox_is_destroyed_when_nothing_refers_to_it(backend):
    box = Sandbox(backend=backend)
    daemon, files = plant_daemon(box), box.files
    del box
    gc.collect()
    assert files.list() == []
    assert alive(daemon)
    del files
    gc.collect()
    assert eventually(lambda: not alive(daemon))


OWNER = """
    box = Sandbox(backend=sys.argv[1])
    box.commands.run("trap '' TERM HUP INT; setsid " + " ".join(sys.argv[3:]) + " &")
    box.commands.start("kill -STOP $$")
    box.commands.run("until grep -qsx sleep /proc/[0-9]*/comm; do :; done")
    child = os.fork() if sys.argv[2] == "forked" else None
    if child == 0:
        sys.stdin.read()
        os._exit(0)
    print(child or 0, any("cgroup" in holder for holder in box.info().limits.values()), flush=True)
    print(box._core._guest.instance.host_pid or "", flush=True)
    print(getattr(box._core._guest.instance, "container_id", ""), flush=True)
    sys.stdin.read()
"""


@pytest.mark.parametrize("ending", ["exit", "killed", "forked"])
def test_nothing_outlives_the_owner(backend, ending):
    """With "forked", the killed owner leaves a child that still holds every descriptor."""
    sleep = unique_sleep()
    with running_client(OWNER, backend, ending, *sleep) as owner:
        child, has_cgroups = owner.stdout.readline().split()
        kernel, container = owner.stdout.readline().strip(), owner.stdout.readline().strip()
        kernel = kernel or gvisor_of(container)
        daemon = {int(kernel), *descendants(int(kernel))} if kernel else eventually(lambda: pids_running(sleep))
        processes = (descendants(owner.pid) | daemon) - {int(child)}
        assert daemon
        assert bool(cgroups_of(owner.pid, container)) == (has_cgroups == "True")
        if ending == "exit":
            owner.stdin.close()
        else:
            owner.kill()
        owner.wait()
        assert eventually(lambda: not alive(processes))
        assert eventually(lambda: not cgroups_of(owner.pid, container))


def test_a_sandbox_outlives_the_thread_that_made_it(backend):
    code = """
        import threading
        boxes = []
        thread = threading.Thread(target=lambda: boxes.append(Sandbox(backend=sys.argv[1])))
        thread.start()
        thread.join()
        while os.path.exists(f"/proc/self/task/{thread.native_id}"):  # join() returns a little before it ends
            time.sleep(0.01)
        print(boxes[0].run_code("1").text)
    """
    assert run_client(code, backend) == "1\n"


@pytest.mark.needs("forked_callers")
def test_a_forked_caller_gets_its_own_sandboxes_and_cannot_harm_its_parents(backend):
    code = """
        box = Sandbox(backend=sys.argv[1])
        box.run_code("x = 'parent'")
        if os.fork() == 0:
            try:
                box.run_code("x = 'child'")
            except StockadeError as error:
                print("fork" in str(error))
            box.close()
            with Sandbox(backend=sys.argv[1]) as own:
                print(own.run_code("'x' in dir()").text)
            sys.exit()
        print(os.wait()[1], box.run_code("x").text, Sandbox(backend=sys.argv[1]).run_code("1").text)
    """
    env = {**os.environ, "PYTHONWARNINGS": "ignore::DeprecationWarning"}
    assert run_client(code, backend, env=env) == "True\nFalse\n0 'parent' 1\n"


def test_sandboxes_in_a_row_leak_no_descriptors(backend):
    code = """
        from stockade.bench.work import settle  # spares under construction hold a few

        def use(times):
            for _ in range(times):
                with Sandbox(backend=sys.argv[1]) as box:
                    box.run_code("1")
            settle()
            return len(os.listdir("/proc/self/fd"))

        print(-use(2) + use(8))
    """
    assert int(run_client(code, backend)) < 4


def test_no_sandbox_is_handed_out_twice(make_box):
    look = (
        "import json, os\n"
        "print('mark' in dir(), hasattr(json, 'mark'), 'MARK' in os.environ,"
        " sum(map(os.path.exists, {})))"
    )
    leave = "mark = json.mark = os.environ['MARK'] = '1'\n!touch "
    for round_ in range(8):
        box = make_box()
        marks = [f"{folder}/mark" for folder in scratch_of(box)]
        assert box.run_code(look.format(marks)).stdout == "False False False 0\n"
        box.run_code(leave + " ".join(marks))
        assert box.run_code(look.format(marks)).stdout == "True True True 4\n"
        if round_ % 2:
            box.close()


def test_a_spare_does_not_age_or_carry_the_last_callers_env(make_box, slowness):
    said = None
    for seconds in allowances(slowness):
        make_box(env={"FIRST": "1"})
        settle()
        time.sleep(seconds + 0.1)  # the spare is now older than the lifetime that it will get
        with contextlib.suppress(SandboxClosed):
            said = make_box(lifetime=seconds).commands.run("echo ${FIRST:-unset}").stdout
            break
    assert said == "unset\n"
