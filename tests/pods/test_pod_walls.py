import json

import pytest
from gate.web import GREETING, Site
from support.cluster import DEPLOY, NAMESPACE, kubectl, own_namespace, pod_of, pods
from support.engines.kubernetes import PROFILE, on_the_rig
from support.host import confined, made_up_secret

from stockade import BackendUnavailable, KubernetesSandbox, Policy, Sandbox
from stockade.backends.base import Spec
from stockade.backends.kubernetes import manifest
from stockade.linux import seccomp

KINDS = ["prepared", "stock"]

CALL = """
    import errno, socket, sys
    for kind in (socket.SOCK_STREAM, socket.SOCK_DGRAM):
        try:
            with socket.socket(socket.AF_INET, kind) as line:
                line.settimeout(20)
                line.connect((sys.argv[1], int(sys.argv[2])))
                print("connected")
        except OSError as error:
            print(errno.errorcode[error.errno])
"""
# The handover process is the one process whose parent is outside the container, besides the first.
FIND_THE_HANDOVER = """
    import contextlib, os
    stats = {}
    for pid in filter(str.isdigit, os.listdir("/proc")):
        with contextlib.suppress(FileNotFoundError, ProcessLookupError):
            stats[int(pid)] = open(f"/proc/{pid}/stat").read().split()
    (handover,) = (pid for pid, fields in stats.items() if fields[3] == "0" and pid != 1)
"""


@pytest.mark.parametrize("kind", KINDS)
def test_the_pod_is_restricted_bounded_and_has_no_token(boxes, kind):
    name = pod_of(boxes[kind]).name
    spec = pods()[name]["spec"]
    assert spec["containers"][0]["resources"] == {
        "limits": {"cpu": "1", "memory": "1073741824"},
        "requests": {"cpu": "10m", "memory": "53687092"},
    }
    assert Policy().max_lifetime < spec["activeDeadlineSeconds"] < Policy().max_lifetime + 3600
    assert "kubernetes.io" not in boxes[kind].files.read_text("/proc/mounts").replace("kubernetes.io~empty-dir", "")
    assert boxes[kind].commands.run("env | grep -i kube; ls /var/run/secrets").stdout == ""

    # The namespace that let it in does enforce the level.
    del spec["securityContext"]["seccompProfile"]
    looser = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "looser"}, "spec": spec}
    said = kubectl("create", f"--raw=/api/v1/namespaces/{NAMESPACE}/pods?dryRun=All", "-f-", given=looser, check=False)
    assert 'violates PodSecurity "restricted' in said


def test_paths_need_no_volume_on_a_prepared_node(make_box):
    box = make_box(paths=["out", "out/inner"])
    assert "volumes" not in pod_of(box).latest["spec"]
    assert box.commands.run("id -u; touch out/inner/a top").stdout == "1000\n"
    assert box.files.exists("out/inner/a") and not box.files.exists("top")


def test_no_network_is_true_although_the_cluster_ignores_its_deny_all_policy(boxes):
    neighbour = boxes["declared"]
    address = pod_of(neighbour).latest["status"]["podIP"]
    port = neighbour.run_code("import socket; mock = socket.create_server(('', 0)); mock.getsockname()[1]").text
    assert confined(boxes["prepared"], CALL, address, port).stdout.split() == ["ENETUNREACH"] * 2
    assert confined(boxes["stock"], CALL, address, port).stdout.split() == ["EAFNOSUPPORT"] * 2
    holders = [boxes[kind].info().limits["network"] for kind in (*KINDS, "declared")]
    assert holders == ["network namespace", "seccomp, with no IP sockets", "NetworkPolicy, on the operator's word"]

    # The control: a pod that has only the policy gets through. Its proxy works, too.
    with (
        Site() as site,
        Sandbox(Policy(allowed_domains=[site.target]), backend=on_the_rig(network_policy_enforced=True)) as trusting,
    ):
        assert confined(trusting, CALL, address, port).stdout.split() == ["connected"] * 2
        fetch = f"import urllib.request; print(urllib.request.urlopen({site.url!r}).read().decode(), end='')"
        assert trusting.run_code(fetch).stdout == GREETING


def test_without_ip_sockets_commands_lose_them_too_and_the_rest_works(boxes):
    box = boxes["stock"]
    for family in ("AF_INET", "AF_INET6"):
        run = box.commands.run(["python", "-S", "-c", f"import socket; socket.socket(socket.{family})"])
        assert "Address family not supported" in run.stderr
    code = "import asyncio, multiprocessing as m; asyncio.run(asyncio.sleep(0)); print(m.Pool(2).map(abs, [-4]))"
    assert box.run_script(code).stdout == "[4]\n"
    assert box.commands.run("id -un; stat -c %U . ~ /tmp").stdout.split() == ["user"] * 4


def test_allowed_domains_is_refused_by_name_where_nothing_would_hold_it(cluster):
    with pytest.raises(BackendUnavailable, match=r"cannot give `allowed_domains`.*`seccomp_profile`"):
        Sandbox(Policy(allowed_domains=["site.test"]), backend=on_the_rig())


def test_the_operators_word_is_not_taken_where_the_policy_is_missing(cluster):
    with own_namespace() as namespace, pytest.raises(BackendUnavailable, match="no NetworkPolicy denies"):
        Sandbox(backend=on_the_rig(namespace=namespace, network_policy_enforced=True))


@pytest.mark.parametrize("kind", KINDS)
def test_the_handover_process_is_of_no_use_to_the_agent(boxes, kind):
    code = """
    for name in ("mem", "environ", "fd"):
        with contextlib.suppress(PermissionError):
            os.close(os.open(f"/proc/{handover}/{name}", os.O_RDONLY))
            print("opened", name)
    filters = [open(f"/proc/{pid}/status").read().split("Seccomp_filters:")[1].split()[0] for pid in (handover, "self")]
    print(filters[0] == filters[1])
    """
    assert confined(boxes[kind], FIND_THE_HANDOVER + code).stdout == "True\n"


async def test_a_kubernetes_sandbox_survives_the_death_of_the_handover_process(backend):
    async with KubernetesSandbox(backend=backend) as box:
        run = await confined(box, FIND_THE_HANDOVER + "    os.kill(handover, 9)")
        assert run.outcome == "ok"
        assert (await box.commands.run("sleep 0.5; echo on")).stdout == "on\n"


@pytest.mark.parametrize("kind", KINDS)
def test_nothing_of_the_sandboxs_reaches_the_nodes_disk(boxes, kind):
    box, secret = boxes[kind], made_up_secret()
    log = pod_of(box).latest["spec"]["containers"][0]["terminationMessagePath"]
    run = box.commands.run(f"echo {secret}; chmod 700 /dev/shut; test -e {log} || touch /dev/mqueue/queue")
    assert (run.stdout, run.exit_code) == (f"{secret}\n", 1)
    assert kubectl("logs", pod_of(box).name) == ""


def test_a_pod_that_cannot_mount_after_all_is_replaced_by_one_with_a_volume(cluster, monkeypatch):
    """A node's AppArmor would do that. Here the mount fails for a bad option."""
    monkeypatch.setattr(Spec, "most_files", "none")
    own_kind = {"kubernetes.io/hostname": "node"}
    with Sandbox(backend=on_the_rig(seccomp_profile=PROFILE, node_selector=own_kind)) as box:
        limits = box.info().limits
        assert (limits["disk"], limits["network"]) == ("tmpfs, bytes only", "network namespace")
        assert box.commands.run("touch a && id -un").stdout == "user\n"


def test_a_writable_place_that_disk_does_not_count_is_refused(cluster, monkeypatch):
    ask = manifest.for_pod

    def add_a_folder(*arguments):
        pod = ask(*arguments)
        pod["spec"]["volumes"] = [{"name": "extra", "emptyDir": {}}]
        pod["spec"]["containers"][0]["volumeMounts"] = [{"name": "extra", "mountPath": "/srv"}]
        return pod

    monkeypatch.setattr(manifest, "for_pod", add_a_folder)
    with pytest.raises(BackendUnavailable, match=r"`disk` cannot hold.*/srv"):
        Sandbox(backend=on_the_rig(seccomp_profile=PROFILE))


def test_the_nodes_profile_is_the_policy_and_what_builds_namespaces():
    plain, *sockets = json.loads((DEPLOY / "node" / PROFILE).read_text())["syscalls"]
    wanted = " ".join([*seccomp.ALLOWED.values(), seccomp.CONSTRUCTION, "setns sethostname"]).split()
    assert {*plain["names"], "socket"} == set(wanted)
    assert tuple(rule["args"][0]["value"] for rule in sockets) == seccomp.FAMILIES
