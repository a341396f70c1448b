import json
import os
import secrets
import subprocess
import sys

import pytest
from support.cluster import NAMESPACE, create, kubectl, live_pods, own_namespace, pod_of, pods, thing
from support.endings import HOLD_MEMORY_PAST_DEATH, reason_for_a_crash_after_a_memory_kill
from support.engines.kubernetes import PROFILE, on_the_rig
from support.host import eventually, run_client, running_client

from stockade import Policy, SandboxClosed


def evict(name):
    eviction = thing("policy/v1", "Eviction", name)
    kubectl("create", f"--raw=/api/v1/namespaces/{NAMESPACE}/pods/{name}/eviction", "-f-", given=eviction)


def preempt(name):
    """With a more important pod that will not share a node with this one."""
    rival = f"rival-{secrets.token_hex(4)}"
    kubectl("label", f"pod/{name}", f"rival={rival}")
    apart = {"labelSelector": {"matchLabels": {"rival": rival}}, "namespaces": [NAMESPACE]}
    rules = {"requiredDuringSchedulingIgnoredDuringExecution": [{**apart, "topologyKey": "kubernetes.io/hostname"}]}
    containers = [{"name": "rival", "image": "localhost/pause:1", "command": ["/usr/bin/sleep", "0"]}]
    spec = {"priorityClassName": rival, "affinity": {"podAntiAffinity": rules}, "restartPolicy": "Never"}
    pod = thing("v1", "Pod", rival, spec={**spec, "containers": containers})
    pod["metadata"]["namespace"] = "default"
    create(thing("scheduling.k8s.io/v1", "PriorityClass", rival, value=1000))
    create(pod)


def delete(name):
    kubectl("delete", f"pod/{name}", "--force")


def bring_the_deadline_forward(name):
    kubectl("patch", f"pod/{name}", '--patch={"spec": {"activeDeadlineSeconds": 1}}')


@pytest.mark.parametrize(
    ("interfere", "reason", "detail"),
    [
        (evict, "evicted", "Eviction API"),
        (preempt, "preempted", "higher priority"),
        (delete, "evicted", "someone deleted its pod"),
        (bring_the_deadline_forward, "time_limit", "activeDeadlineSeconds"),
    ],
)
def test_what_the_cluster_does_to_a_pod_is_the_closing_reason(box, interfere, reason, detail):
    running = box.commands.start("sleep 100")
    interfere(pod_of(box).name)
    with pytest.raises(SandboxClosed, match=detail) as caught:
        running.wait()
    assert caught.value.reason == box.info().close_reason == reason


def test_a_memory_kill_that_takes_the_container_is_the_closing_reason(make_box):
    box = make_box(Policy(memory="96m"))

    def flood():
        for _ in range(20):
            box.commands.run(["python", "-S", "-c", HOLD_MEMORY_PAST_DEATH])
            box.files.write("ballast", bytes(30 << 20))

    with pytest.raises(SandboxClosed, match="whole container") as caught:
        flood()
    assert caught.value.reason == "memory"


def test_a_crash_after_an_earlier_memory_kill_is_a_crash(make_box):
    assert reason_for_a_crash_after_a_memory_kill(make_box(Policy(memory="200m"))) == "crashed"


def test_the_pod_is_deleted_at_the_end_of_the_lifetime(box):
    name = pod_of(box).name
    box.set_lifetime(0.1)
    assert eventually(lambda: name not in pods())


def test_a_killed_owners_pods_end_by_themselves_and_prune_or_the_next_owner_deletes_them(cluster):
    with own_namespace() as name:
        backend = on_the_rig(namespace=name, seccomp_profile=PROFILE)
        env = {**os.environ, "KUBECONFIG": backend.kubeconfig, "STOCKADE_KUBERNETES_NAMESPACE": name}

        def cli(*arguments):
            command = [sys.executable, "-m", "stockade", *arguments, "--backend=kubernetes"]
            return subprocess.run(command, env=env, capture_output=True, text=True, check=True).stdout

        def leave_a_pod():
            code = "box = Sandbox(backend=sys.argv[1]); print(box._core._guest.instance.name, flush=True); input()"
            with running_client(code, backend) as owner:
                pod = owner.stdout.readline().strip()
            assert eventually(lambda: pods(name)[pod]["status"]["phase"] == "Succeeded")
            return pod

        first = leave_a_pod()
        second = leave_a_pod()
        assert first not in live_pods(name)

        (listed,) = json.loads(cli("ps", "--json"))
        assert (listed["name"], listed["owner_is"], listed["leftover"]) == (second, "gone", True)
        assert cli("prune") == f"Removed {second}\n"
        assert live_pods(name) == {}


def test_a_program_that_just_exits_leaves_no_pod_not_even_a_spare(cluster, tmp_path):
    """By the server's name, since names cannot be looked up in the usual way once a process is exiting."""
    config = (cluster / "role.kubeconfig").read_text()
    (tmp_path / "config").write_text(
        config.replace('server: "https://127.0.0.1', 'tls-server-name: 127.0.0.1, server: "https://localhost')
    )
    code = """
        import aiohttp.connector
        aiohttp.connector._DNSCacheTable.expired = lambda *_: True
        box = Sandbox(backend=sys.argv[1])
        print(box.commands.run("sleep 0.2; echo ran").stdout, end="")
    """
    with own_namespace() as name:
        backend = on_the_rig(kubeconfig=tmp_path / "config", namespace=name, seccomp_profile=PROFILE, spares=2)
        assert run_client(code, backend) == "ran\n"
        assert live_pods(name) == {}
