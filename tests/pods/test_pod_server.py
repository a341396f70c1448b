"""`stockade serve` inside the cluster, from its own image and the Kustomize base as it ships."""

import contextlib
import json
import os
import re
import secrets
import subprocess
import time

import pytest
from e2b_code_interpreter import Sandbox
from support.cluster import (
    DEPLOY,
    NAMESPACE,
    create,
    kubectl,
    kubectl_command,
    live_pods,
    manifests,
    server_image,
    thing,
)
from support.host import TIMEOUT, eventually

# Small requests, so that one node holds every test's pods. The server's image has no pandas.
SETTINGS = """
cpu_request = 0.01
memory_request = 0.05
spares = 0
[templates.code-interpreter-v1]
[templates.analyst]
policy = "data_analyst"
preload = []
"""


def volume(path):
    """Unlike a hostPath, a local volume starts as root's and is given to the pod's `fsGroup`, as a cloud's disk is."""
    anywhere = {"matchExpressions": [{"key": "kubernetes.io/hostname", "operator": "Exists"}]}
    spec = {
        "accessModes": ["ReadWriteOnce"],
        "capacity": {"storage": "10Gi"},
        "local": {"path": str(path)},
        "nodeAffinity": {"required": {"nodeSelectorTerms": [anywhere]}},
    }
    return thing("v1", "PersistentVolume", "stockade", spec=spec)


@pytest.fixture
def key(cluster, tmp_path):
    server_image()
    key = f"e2b_{secrets.token_hex(20)}"
    (tmp_path / "server.toml").write_text(manifests("30-server.yaml")[0]["data"]["server.toml"] + SETTINGS)
    ours = {"name": "stockade", "namespace": "stockade"}
    overlay = {
        "resources": [os.path.relpath(DEPLOY.parent, tmp_path)],
        "images": [{"name": "registry.example/stockade", "newName": "localhost/stockade"}],
        "secretGenerator": [{**ours, "literals": [f"api-key={key}"]}],
        "configMapGenerator": [{**ours, "behavior": "merge", "files": ["server.toml"]}],
    }
    (tmp_path / "kustomization.yaml").write_text(json.dumps(overlay))
    (state := tmp_path / "state").mkdir(0o755)
    try:
        create(volume(state))
        kubectl("apply", "--validate=false", f"--kustomize={tmp_path}")
        yield key
    finally:
        kinds = "deployments,services,secrets,persistentvolumeclaims,persistentvolumes"
        kubectl("delete", kinds, "--all", "--wait=false", "--namespace=stockade")


def server_that(holds):
    """The name of the server's pod, once its container's status is as wanted."""

    def find():
        time.sleep(0.5)  # kubectl would take a core from the server
        found = live_pods("stockade").items()
        return [name for name, pod in found if any(map(holds, pod["status"].get("containerStatuses", ())))]

    names = eventually(find, 4 * TIMEOUT)
    assert names, kubectl("logs", "--namespace=stockade", "deployment/stockade")
    return names[0]


@contextlib.contextmanager
def ready_server(key):
    """Gives the SDK's arguments."""
    server_that(lambda status: status["ready"])
    command = kubectl_command(
        "port-forward", "--namespace=stockade", "--address=127.0.0.1", "service/stockade", ":8900"
    )
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as forwarding:
        try:
            url = "http://" + re.search(r"127\.0\.0\.1:\d+", forwarding.stdout.readline())[0]
            yield {"api_key": key, "api_url": url, "sandbox_url": url, "domain": "sandbox.invalid"}
        finally:
            forwarding.kill()


def sandboxes_of(server):
    return [
        pod for pod in live_pods(NAMESPACE).values() if pod["metadata"]["annotations"]["stockade.owner.host"] == server
    ]


@pytest.mark.timeout(360)
def test_the_server_works_with_only_its_role_and_a_new_pod_of_it_keeps_the_sandboxes(key):
    with ready_server(key) as sdk:
        (first,) = live_pods("stockade")
        box = Sandbox.create(**sdk)
        box.files.write("greeting", "hello")
        assert box.commands.run("cat greeting; ls /var/run/secrets 2>/dev/null; true").stdout == "hello"
        box.run_code("answer = 42")
        assert len(sandboxes_of(first)) == 1
        keeps_it_draining = box.commands.run("sleep 100", background=True)
        kubectl("delete", "pod", first, "--namespace=stockade", "--wait=false")
        second = server_that(lambda status: "running" in status["state"])
        time.sleep(3)  # in which a server that did not wait would find the state folder taken
        keeps_it_draining.disconnect()
    with ready_server(key) as sdk:
        assert sandboxes_of(first) == []
        box = Sandbox.connect(box.sandbox_id, **sdk)
        assert (box.files.read("greeting"), box.run_code("answer").text) == ("hello", "42")
        assert len(sandboxes_of(second)) == 1
        box.kill()
        assert eventually(lambda: not sandboxes_of(second))


def test_the_pod_is_given_time_to_drain_and_to_save():
    pod = manifests("30-server.yaml")[2]["spec"]["template"]["spec"]
    seconds = dict(each.split("=") for each in pod["containers"][0]["args"])
    assert pod["terminationGracePeriodSeconds"] > int(seconds["--drain"]) + int(seconds["--save-time"])
