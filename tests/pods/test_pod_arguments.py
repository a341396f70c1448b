"""What needs no cluster."""

import copy
import dataclasses
import os
import pickle
import types

import pytest
from support.host import made_up_secret

from stockade import BackendUnavailable, InvalidArgument, KubernetesBackend, Sandbox
from stockade.backends.kubernetes import manifest

KUBECONFIG = """
current-context: {0}
clusters: [{{name: {0}, cluster: {{server: "https://{0}.test"}}}}]
users: [{{name: {0}, user: {{token: made-up}}}}]
contexts: [{{name: {0}, context: {{cluster: {0}, user: {0}, namespace: of-{0}}}}}]
"""
DENY_ALL = {"podSelector": {}, "policyTypes": ["Ingress", "Egress"]}
POD = {
    "spec": {
        "securityContext": {"runAsUser": 5, "seccompProfile": {"type": "RuntimeDefault"}},
        "restartPolicy": "Never",
        "containers": [{"image": "image", "command": ["python"], "securityContext": {"readOnlyRootFilesystem": True}}],
    }
}


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *(("namespace", each) for each in ("a/../b", "Upper", "", 5, "a\n")),
        *(("node_selector", each) for each in ("a=b", {"a": 1}, None)),
        *(("cpu_request", each) for each in (0, 2, "100m", float("nan"))),
        *(("user_ids", each) for each in ((0, 5), (9, 5), 1000, (1, 1 << 31))),
        ("image", None),
        ("pull_secrets", "one"),
        ("network_policy_enforced", "false"),
        ("start_timeout", float("inf")),
        ("jobs_per_pod", 0),
        ("batch_backend", "docker"),
    ],
)
def test_a_bad_option_is_named(name, value):
    with pytest.raises(InvalidArgument, match=name):
        KubernetesBackend(**{name: value})


def test_options_come_from_the_environment_unless_given(monkeypatch):
    given = {"NODE_SELECTOR": "a=b, c=", "TOLERATIONS": "x,y", "NETWORK_POLICY_ENFORCED": "False", "NAMESPACE": "env"}
    for name, value in given.items():
        monkeypatch.setenv(f"STOCKADE_KUBERNETES_{name}", value)
    backend = KubernetesBackend(namespace="given")
    assert (backend.node_selector, backend.tolerations) == ({"a": "b", "c": ""}, ("x", "y"))
    assert (backend.network_policy_enforced, backend.namespace) == (False, "given")
    assert {backend, pickle.loads(pickle.dumps(backend))} == {backend}
    assert backend != dataclasses.replace(backend, node_selector={})

    monkeypatch.setenv("STOCKADE_KUBERNETES_NETWORK_POLICY_ENFORCED", "no")
    with pytest.raises(InvalidArgument, match="STOCKADE_KUBERNETES_NETWORK_POLICY_ENFORCED"):
        KubernetesBackend()


@pytest.mark.parametrize(
    ("usual", "asked", "expected"),
    [
        ("host:5000/team/box:1", "dev", "host:5000/team/box:dev"),
        ("host:5000/box", "dev", "host:5000/box:dev"),
        ("host/box:1@sha256:00", "dev", "host/box:dev"),
        ("host/box:1", "other/box", "other/box"),
        ("host/box:1", None, "host/box:1"),
    ],
)
def test_a_bare_image_name_is_a_tag_beside_the_usual_one(usual, asked, expected):
    spec = types.SimpleNamespace(image=asked, desktop=False)
    assert manifest.image_for(KubernetesBackend(image=usual), spec) == expected


def test_a_missing_kubeconfig_is_named_and_the_pods_own_account_is_not_tried_instead(tmp_path, monkeypatch):
    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "cluster.test")
    with pytest.raises(BackendUnavailable, match=f"no kubeconfig at {tmp_path}/absent"):
        Sandbox(backend=KubernetesBackend(kubeconfig=tmp_path / "absent"))


@pytest.mark.parametrize(
    "content",
    ["", "[]", "\0", "token: {}: [", "current-context: absent", KUBECONFIG.format("a").replace("https://", "")],
)
def test_a_broken_kubeconfig_is_named_and_not_quoted(tmp_path, content):
    secret = made_up_secret()
    (tmp_path / "config").write_text(content.replace("{}", secret))
    with pytest.raises(BackendUnavailable, match=f"{tmp_path}/config cannot be used") as caught:
        Sandbox(backend=KubernetesBackend(kubeconfig=tmp_path / "config"))
    assert secret not in str(caught.value)


@pytest.mark.parametrize(("context", "chosen"), [(None, "first"), ("second", "second")])
async def test_of_several_kubeconfigs_the_first_chooses_the_cluster_as_for_kubectl(tmp_path, context, chosen):
    from stockade.backends.kubernetes.api import Credentials

    for name in ("first", "second"):
        (tmp_path / name).write_text(KUBECONFIG.format(name))
    credentials = Credentials(f"{tmp_path}/first{os.pathsep}{tmp_path}/second", context)
    await credentials.refresh()
    assert (credentials.host, credentials.namespace) == (f"https://{chosen}.test", f"of-{chosen}")


async def test_plain_http_is_only_for_this_machine_and_carries_no_token(tmp_path):
    from stockade.backends.kubernetes.api import Credentials

    async def headers_for(server):
        (tmp_path / "config").write_text(KUBECONFIG.format("a").replace("https://a.test", server))
        credentials = Credentials(f"{tmp_path}/config", None)
        await credentials.refresh()
        return credentials.request_options["headers"]

    assert await headers_for("https://a.test") == {"Authorization": "Bearer made-up"}
    assert await headers_for("http://127.0.0.1:8001") == {}
    with pytest.raises(BackendUnavailable, match="must be https://"):
        await headers_for("http://a.test")


@pytest.mark.parametrize(
    ("selector", "applies"),
    [
        ({}, True),
        ({"matchLabels": {"app": "other"}}, False),
        ({"matchExpressions": [{"key": "app", "operator": "In", "values": ["box"]}]}, True),
        ({"matchExpressions": [{"key": "app", "operator": "NotIn", "values": ["box"]}]}, False),
        ({"matchExpressions": [{"key": "tier", "operator": "NotIn", "values": ["web"]}]}, True),
        ({"matchExpressions": [{"key": "tier", "operator": "Exists"}]}, False),
        ({"matchExpressions": [{"key": "tier", "operator": "DoesNotExist"}]}, True),
    ],
)
def test_any_policy_that_opens_a_way_undoes_the_deny_all(selector, applies):
    opening = {
        "metadata": {"name": "dns"},
        "spec": {"podSelector": selector, "policyTypes": ["Egress"], "egress": [{}]},
    }
    if applies:
        with pytest.raises(BackendUnavailable, match="'dns' lets traffic"):
            manifest.check_network_policies([{"spec": DENY_ALL}, opening], {"app": "box"})
    else:
        manifest.check_network_policies([{"spec": DENY_ALL}, opening], {"app": "box"})


def test_a_policy_for_one_direction_is_not_enough():
    with pytest.raises(BackendUnavailable, match="no NetworkPolicy denies"):
        manifest.check_network_policies([{"spec": {**DENY_ALL, "policyTypes": ["Ingress"]}}], {})


@pytest.mark.parametrize(
    ("in_container", "key", "value"),
    [
        (False, "hostNetwork", True),
        (False, "initContainers", [{}]),
        (False, "securityContext", {"runAsUser": 6}),
        (True, "volumeMounts", [{"mountPath": "/var/run/secrets"}]),
        (False, "restartPolicy", "Always"),
        (True, "securityContext", {}),
        (True, "livenessProbe", {"exec": {"command": ["true"]}}),
        (True, "lifecycle", {"preStop": {"exec": {"command": ["true"]}}}),
        (True, "env", [{"valueFrom": {"secretKeyRef": {}}}]),
    ],
)
def test_a_pod_that_admission_has_loosened_is_refused(in_container, key, value):
    made = copy.deepcopy(POD)
    made["spec"]["securityContext"]["seLinuxOptions"] = {}
    manifest.check_kept(POD, made)
    (made["spec"]["containers"][0] if in_container else made["spec"])[key] = value
    with pytest.raises(BackendUnavailable, match=f"changed the pod's {key},"):
        manifest.check_kept(POD, made)


@pytest.mark.parametrize(("key", "value"), [("runAsUser", 1000), ("seccompProfile", {"type": "Unconfined"})])
def test_a_container_may_repeat_the_pods_security_context_but_not_override_it(key, value):
    made = copy.deepcopy(POD)
    context = made["spec"]["containers"][0]["securityContext"]
    context |= POD["spec"]["securityContext"]
    manifest.check_kept(POD, made)
    context[key] = value
    with pytest.raises(BackendUnavailable, match=f"changed the pod's {key},"):
        manifest.check_kept(POD, made)


@pytest.mark.parametrize(
    ("status", "state", "reason"),
    [
        ({"reason": "Evicted", "message": "low on \x1b[2Jmemory"}, {"exitCode": 137, "reason": "OOMKilled"}, "evicted"),
        ({}, {"exitCode": 137, "reason": "Error"}, "crashed"),
        ({}, {"exitCode": 1, "reason": "OOMKilled"}, "crashed"),
        ({}, {"exitCode": 137, "reason": "ContainerStatusUnknown"}, "crashed"),
    ],
)
def test_only_a_memory_kill_of_its_own_is_blamed_on_the_sandbox(status, state, reason):
    from stockade.backends.kubernetes.pod import why_it_ended

    status = {"phase": "Failed", "containerStatuses": [{"state": {"terminated": state}}], **status}
    ending = why_it_ended({"metadata": {}, "status": status})
    assert (ending.reason, ending.detail.isprintable()) == (reason, True)


@pytest.mark.parametrize(
    ("phase", "age", "is_leftover"),
    [
        ("Running", 5000, False),
        ("Pending", 900, False),
        ("Pending", 5000, True),
        ("Failed", 5, False),
        ("Failed", 99, True),
    ],
)
def test_a_strangers_pod_is_left_over_only_once_it_is_of_no_use(phase, age, is_leftover):
    from stockade.backends.kubernetes import cluster

    metadata = {"name": "a", "creationTimestamp": "1970-01-01T00:00:00Z", "annotations": {"stockade.owner.pid": "1"}}
    pod = {"metadata": metadata, "spec": {"activeDeadlineSeconds": 1000}, "status": {"phase": phase}}
    assert cluster.describe(pod, now=age).is_leftover == is_leftover
