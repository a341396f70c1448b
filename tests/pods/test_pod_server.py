"""`stockade serve` inside the cluster, from the manifests as they ship."""

import contextlib
import re
import secrets
import subprocess
import sysconfig
from pathlib import Path

import e2b
import pytest
from support.cluster import NAMESPACE, create, kubectl, kubectl_command, manifests, pods, thing
from support.host import TIMEOUT, eventually

import stockade

SMALL = "cpu_request = 0.01\nmemory_request = 0.05\nspares = 0\n"


def volume(name, path, mode):
    """The restricted level forbids a host's folder in a pod, but not in a volume that an administrator made."""
    terms = {"accessModes": [mode], "storageClassName": ""}
    claimed_by = {"namespace": "stockade", "name": name}
    size = {"storage": "10Gi"}
    spec = {**terms, "capacity": size, "hostPath": {"path": str(path)}, "claimRef": claimed_by}
    claim = thing("v1", "PersistentVolumeClaim", name, spec={**terms, "resources": {"requests": size}})
    return thing("v1", "PersistentVolume", name, spec=spec), {**claim, "metadata": claimed_by}


@pytest.fixture
def key(cluster, tmp_path):
    """With no registry here, the server runs in the sandboxes' image and takes its code from this environment."""
    key = f"e2b_{secrets.token_hex(20)}"
    config, claim, deployment, service = manifests("30-server.yaml")
    config["data"]["server.toml"] = config["data"]["server.toml"].replace("registry.example", "localhost") + SMALL
    pod = deployment["spec"]["template"]["spec"]
    server = pod["containers"][0]
    server["image"] = "localhost/stockade:default"
    server["env"].append({"name": "PYTHONPATH", "value": "/mnt/source:/mnt/packages"})
    (state := tmp_path / "state").mkdir()
    state.chmod(0o777)
    secret = {**thing("v1", "Secret", "stockade", stringData={"api-key": key}), "metadata": config["metadata"]}
    objects = [volume("stockade", state, "ReadWriteOnce")[0], secret, config, claim, service]
    for name, path in {"source": Path(stockade.__file__).parents[1], "packages": sysconfig.get_path("purelib")}.items():
        objects += volume(name, path, "ReadOnlyMany")
        pod["volumes"].append({"name": name, "persistentVolumeClaim": {"claimName": name, "readOnly": True}})
        server["volumeMounts"].append({"name": name, "mountPath": f"/mnt/{name}", "readOnly": True})
    objects.append(deployment)
    try:
        create(*objects)
        yield key
    finally:
        everything = {"apiVersion": "v1", "kind": "List", "items": objects}
        kubectl("delete", "--wait=false", "--ignore-not-found", "--filename=-", given=everything)


@contextlib.contextmanager
def forwarded_port():
    command = kubectl_command(
        "port-forward", "--namespace=stockade", "--address=127.0.0.1", "service/stockade", ":8900"
    )
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as forwarding:
        try:
            yield re.search(r"127\.0\.0\.1:\d+", forwarding.stdout.readline())[0]
        finally:
            forwarding.kill()


def test_the_server_makes_sandboxes_with_its_own_account_and_no_more_than_its_role(key):
    def is_ready():
        return any(
            each["ready"] for pod in pods("stockade").values() for each in pod["status"].get("containerStatuses", ())
        )

    def servers_pods():
        found = pods(NAMESPACE).values()
        return [pod for pod in found if pod["metadata"]["annotations"]["stockade.owner.host"] in pods("stockade")]

    assert eventually(is_ready, 3 * TIMEOUT), kubectl("logs", "--namespace=stockade", "deployment/stockade")
    with forwarded_port() as address:
        url = f"http://{address}"
        box = e2b.Sandbox.create(api_key=key, api_url=url, sandbox_url=url, domain="sandbox.invalid")
        box.files.write("/workspace/greeting", "hello")
        assert box.commands.run("cat /workspace/greeting; ls /var/run/secrets 2>/dev/null; true").stdout == "hello"
        assert len(servers_pods()) == 1
        box.kill()
        assert eventually(lambda: not servers_pods())
