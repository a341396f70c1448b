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


@pytest.mark.parametrize("profile", [PROFILE, None], ids=["masked-proc", "no-namespaces"])
def test_where_a_pod_cannot_fork_sandboxes_each_job_gets_a_pod(cluster, caplog, profile):
    results = run_many([Job(1, FRESH), Job(2, FRESH)], backend=on_the_rig(seccomp_profile=profile), concurrency=2)
    assert [result.stdout for result in results] == ["[] False\n"] * 2
    assert caplog.text.count("Each job gets a pod of its own") == 1
