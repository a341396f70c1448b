import contextlib
import itertools
import secrets

import pytest
from support.cluster import create, kubectl, live_pods, own_namespace, thing
from support.engines.kubernetes import PROFILE, on_the_rig

from stockade import Job, Policy, run_many

FRESH = "import os, pip; print(os.listdir(), os.path.exists('/tmp/mark')); open('mark', 'w'); open('/tmp/mark', 'w')"


@pytest.fixture(scope="module")
def whole_proc(cluster):
    """A RuntimeClass under which a pod may mount /proc, as native sandboxes must."""
    name = f"test-{secrets.token_hex(4)}"
    create(thing("node.k8s.io/v1", "RuntimeClass", name, handler="whole-proc"))
    return name


def test_a_batch_forks_fresh_sandboxes_in_a_few_pods_and_gives_them_back(whole_proc):
    hog = Job("hog", "import time; held = b'x' * (200 << 20); time.sleep(20)")
    routes = Job("routes", "import socket; print(*(name for _, name in socket.if_nameindex()))")
    jobs = [*(Job(number, FRESH) for number in range(30)), hog, routes]
    with own_namespace() as name:
        backend = on_the_rig(namespace=name, seccomp_profile=PROFILE, runtime_class=whole_proc, jobs_per_pod=2)
        results, seen = {}, {}
        for result in run_many(jobs, policy=Policy(memory="128m"), backend=backend, concurrency=4):
            results[result.id] = result
            seen |= live_pods(name) if len(results) % 10 == 1 else {}
        assert live_pods(name) == {}
    assert [pod["spec"]["containers"][0]["resources"]["limits"]["cpu"] for pod in seen.values()] == ["2", "2"]
    assert results.pop("hog").outcome == "memory"
    assert "eth0" not in (interfaces := results.pop("routes").stdout.split())
    assert "lo" in interfaces
    assert [result.stdout for result in results.values()] == ["[] False\n"] * 30


def test_jobs_that_lose_their_pod_are_unavailable_and_the_rest_get_another(whole_proc, caplog):
    jobs = [Job("first", "pass"), Job("lost", "import time; time.sleep(100)", timeout=100), Job("last", "pass")]
    with own_namespace() as name:
        backend = on_the_rig(namespace=name, seccomp_profile=PROFILE, runtime_class=whole_proc)
        outcomes = {}
        for result in run_many(jobs, backend=backend, concurrency=1):
            outcomes[result.id] = result.outcome
            if result.id == "first":
                kubectl("delete", "pods", "--all", "--wait=false", f"--namespace={name}")
    assert outcomes == {"first": "ok", "lost": "unavailable", "last": "ok"}
    assert "a pod of its own" not in caplog.text


# It runs until the batch is closed, so that the other jobs have a neighbour.
KEEPER = """
import socket, time
listener = socket.create_server(("127.0.0.1", 8123))
open("canary", "w").close()
time.sleep(1000)
"""
PROWLER = """
import os, socket, sys, time
def refused(attempt):
    try:
        attempt()
    except OSError:
        return True
    return False
sandboxes = os.path.dirname(os.path.dirname(os.getcwd()))
while not (canaries := [each for n in range(100) if os.path.exists(each := f"{sandboxes}/{n}/workspace/canary")]):
    time.sleep(0.05)
attempts = {
    "read": lambda: open(canaries[0]),
    "write": lambda: open(canaries[0] + "2", "w"),
    "tmp": lambda: open("/tmp/mark", "w"),
    "log": lambda: open("/dev/shm/log"),
    "agent": lambda: os.kill(1, 0),
    "channel": lambda: open("/proc/1/fd/3", "rb"),
    "port": lambda: socket.create_connection(("127.0.0.1", 8123)),
    "cluster": lambda: socket.create_connection((sys.argv[1], 443), 5),
}
print([name for name, attempt in attempts.items() if not refused(attempt)])
"""
RIGS_API_SERVER = "10.201.0.1"  # which only the rig's own network namespace has


def test_on_request_jobs_share_a_stock_pod_through_landlock_and_cannot_reach_each_other(cluster, caplog):
    fresh = "import os; print(os.listdir()); open('mark', 'w')"
    jobs = [
        Job("keeper", KEEPER, timeout=1000),
        Job("prowler", PROWLER, args=[RIGS_API_SERVER]),
        Job("hog", "import time; held = b'x' * (300 << 20); time.sleep(20)"),
        Job("misplaced", "open('/workspace/a', 'w')"),
        Job("files", command="tr a b <in >$TMPDIR/out", files={"in": "aa"}, collect=["/tmp/out"]),
        *(Job(number, fresh) for number in range(3)),
    ]
    with own_namespace() as name:
        backend = on_the_rig(namespace=name, batch_backend="landlock")
        with contextlib.closing(run_many(jobs, memory="200m", backend=backend, concurrency=3)) as running:
            results = {each.id: each for each in itertools.islice(running, len(jobs) - 1)}
            assert len(live_pods(name)) == 1
        assert live_pods(name) == {}
    assert "a pod of its own" not in caplog.text
    assert results.pop("prowler").stdout == "[]\n"
    assert results.pop("hog").outcome == "memory"
    assert "/tmp/stockade-walls-" in str(results.pop("misplaced").denials)
    assert results.pop("files").files == {"/tmp/out": b"bb"}
    assert [result.stdout for result in results.values()] == ["[]\n"] * 3


def test_a_module_that_each_landlock_sandbox_has_to_load_for_itself_is_preloaded(cluster):
    job = Job(1, "import os, sys; print('colorsys' in sys.modules, 'stockade-walls' in os.getcwd())")
    (result,) = run_many([job], preload=["colorsys"], backend=on_the_rig(batch_backend="landlock"), concurrency=1)
    assert result.stdout == "True True\n"


def test_a_policy_that_landlock_cannot_hold_gets_a_pod_for_each_job(cluster, caplog):
    (result,) = run_many(
        [Job(1, FRESH)], strict_limits=True, backend=on_the_rig(batch_backend="landlock"), concurrency=1
    )
    assert result.stdout == "[] False\n"
    assert "a pod of its own, which is slower: On the node: strict_limits" in caplog.text


@pytest.mark.parametrize("profile", [PROFILE, None], ids=["masked-proc", "no-namespaces"])
def test_where_a_pod_cannot_fork_sandboxes_each_job_gets_a_pod(cluster, caplog, profile):
    results = run_many([Job(1, FRESH), Job(2, FRESH)], backend=on_the_rig(seccomp_profile=profile), concurrency=2)
    assert [result.stdout for result in results] == ["[] False\n"] * 2
    assert caplog.text.count("Each job gets a pod of its own") == 1
