"""Each way in which a real cluster turns a sandbox down."""

import secrets
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest
from support.cluster import create, kubectl, live_pods, own_namespace, pod_of, thing
from support.engines.kubernetes import PROFILE, on_the_rig
from support.host import eventually

from stockade import BackendUnavailable, Sandbox


@pytest.fixture(scope="module")
def namespace(cluster):
    with own_namespace() as name:
        yield name


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"image": "localhost/stockade:absent"}, "image: the node cannot get localhost/stockade:absent"),
        ({"image": "Not a name"}, "image: the node cannot get Not a name"),
        ({"image": "localhost/pause:1"}, "Python did not start.*needs Python 3.11"),
        ({"runtime_class": "absent"}, 'runtime_class: .*"absent" not found'),
        ({"seccomp_profile": "absent.json"}, "seccomp_profile: .*absent.json.*each node"),
        ({"node_selector": {"not a key": ""}}, "refused to create pods.*422.*nodeSelector"),
        ({"start_timeout": 0.001}, "did not start in 0.001 s.*kubectl events"),
    ],
    ids=lambda value: "-".join(value) if isinstance(value, dict) else "",
)
def test_a_pod_that_cannot_start_says_why_and_is_deleted(namespace, options, message):
    with pytest.raises(BackendUnavailable, match=message):
        Sandbox(backend=on_the_rig(**{"namespace": namespace, "seccomp_profile": PROFILE, **options}))
    assert live_pods(namespace) == {}


def test_a_pod_that_fits_no_node_says_why_and_is_deleted(namespace):
    for timeout in (2, 8, 32):  # until the scheduler has had time to give its reason
        options = {"node_selector": {"pool": "none"}, "schedule_timeout": timeout}
        with pytest.raises(BackendUnavailable, match="could not be scheduled") as caught:
            Sandbox(backend=on_the_rig(namespace=namespace, seccomp_profile=PROFILE, **options))
        assert live_pods(namespace) == {}
        if "has not looked at it" not in str(caught.value):
            break
    assert "node affinity/selector" in str(caught.value)


def test_a_full_quota_is_named(cluster):
    with own_namespace(thing("v1", "ResourceQuota", "small", spec={"hard": {"limits.memory": "512Mi"}})) as name:
        assert eventually(lambda: "used" in kubectl("get", f"--raw=/api/v1/namespaces/{name}/resourcequotas/small"))
        with pytest.raises(BackendUnavailable, match=f"quota of the namespace '{name}' is used up.*limits.memory"):
            Sandbox(backend=on_the_rig(namespace=name))


@pytest.mark.parametrize("right", [("create", "pods"), ("list", "pods"), ("watch", "pods"), ("get", "pods/exec")])
def test_each_right_of_the_role_is_needed_and_named(cluster, right):
    wording = "use pods/exec" if right[1] == "pods/exec" else " ".join(right)
    with own_namespace(without=right) as name:
        with pytest.raises(BackendUnavailable, match=f"lack the permission to {wording} in the namespace '{name}'"):
            Sandbox(backend=on_the_rig(namespace=name, seccomp_profile=PROFILE))
        assert live_pods(name) == {}


def test_without_the_right_to_delete_the_pod_still_ends_and_a_warning_says_so(cluster, caplog):
    with own_namespace(without=("delete", "pods")) as name:
        Sandbox(backend=on_the_rig(namespace=name, seccomp_profile=PROFILE)).close()
        assert "lack the permission to delete pods" in caplog.text
        assert eventually(lambda: [pod["status"]["phase"] for pod in live_pods(name).values()] == ["Succeeded"])


def test_the_role_reaches_no_other_namespace(cluster):
    with pytest.raises(BackendUnavailable, match="lack the permission"):
        Sandbox(backend=on_the_rig(namespace="stockade"))


def test_a_wrong_token_a_wrong_name_and_a_dead_server_are_told_apart(cluster, tmp_path):
    good = (cluster / "role.kubeconfig").read_text()
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        server = good.split('server: "')[1].split('"')[0]
        changes = {
            "does not accept our credentials": ("token: ", "token: made-up"),
            "cannot be reached.*Hostname mismatch": ("{server:", "{tls-server-name: other.test, server:"),
            "cannot be reached.*Connect call failed": (server, f"https://127.0.0.1:{closed.getsockname()[1]}"),
        }
        for number, (message, change) in enumerate(changes.items()):
            (path := tmp_path / str(number)).write_text(good.replace(*change))
            with pytest.raises(BackendUnavailable, match=message):
                Sandbox(backend=on_the_rig(kubeconfig=path))


def test_the_options_reach_the_pod_and_a_pod_that_waits_starts_once_a_node_fits(namespace):
    name = f"test-{secrets.token_hex(4)}"
    create(thing("node.k8s.io/v1", "RuntimeClass", name, handler="runc"))
    options = {"node_selector": {name: "yes"}, "tolerations": ["dedicated"], "pull_secrets": ["registry"]}
    backend = on_the_rig(namespace=namespace, runtime_class=name, seccomp_profile=PROFILE, **options)
    with ThreadPoolExecutor() as threads:
        starting = threads.submit(Sandbox, backend=backend, image="dev")
        assert eventually(lambda: "Unschedulable" in str(live_pods(namespace)))
        kubectl("label", "node/node", f"{name}=yes")
        with starting.result() as box:
            spec = pod_of(box).latest["spec"]
            assert box.commands.run("git --version").outcome == "ok"
    assert (spec["runtimeClassName"], spec["imagePullSecrets"]) == (name, [{"name": "registry"}])
    assert {"key": "dedicated", "operator": "Exists"} in spec["tolerations"]
