"""The test cluster as its administrator sees it. Stockade itself never gets these rights."""

import contextlib
import json
import secrets
import subprocess
from pathlib import Path

from stockade.backends.images import engines
from stockade.backends.shared import engine
from support import backends
from support.engines.kubernetes import rig
from support.host import TIMEOUT

DEPLOY = Path(__file__).parents[2] / "deploy" / "kubernetes"
NAMESPACE = "stockade-sandboxes"


def kubectl_command(*arguments):
    tool, config = rig() / "tools/bin/kubectl", rig() / "admin.kubeconfig"
    return [tool, f"--kubeconfig={config}", f"--cache-dir={rig()}/kubectl-cache", *arguments]


def kubectl(*arguments, given=None, check=True):
    text = None if given is None else json.dumps(given)
    done = subprocess.run(kubectl_command(*arguments), input=text, capture_output=True, text=True, timeout=3 * TIMEOUT)
    assert not (check and done.returncode), done.stderr
    return done.stdout if check else done.stderr


def create(*objects):
    kubectl("create", "--validate=false", "--filename=-", given={"apiVersion": "v1", "kind": "List", "items": objects})


def manifests(name):
    import yaml

    return list(yaml.safe_load_all((DEPLOY / name).read_text()))


def server_image():
    name = engines.reference("server")
    with engine.connect("docker", backends.require("docker").host) as client:
        if not engines.find(client, name):
            backends.skip_unless_it_must_work(f"{name} is not built. Run .ci/server_image.sh")
    return name


def pods(namespace=NAMESPACE):
    listing = json.loads(kubectl("get", f"--raw=/api/v1/namespaces/{namespace}/pods"))
    return {pod["metadata"]["name"]: pod for pod in listing["items"]}


def live_pods(namespace):
    return {name: pod for name, pod in pods(namespace).items() if "deletionTimestamp" not in pod["metadata"]}


def pod_of(box):
    return box._core._guest.instance


def thing(version, kind, name, **rest):
    return {"apiVersion": version, "kind": kind, "metadata": {"name": name}, **rest}


@contextlib.contextmanager
def own_namespace(*others, without=None):
    """A copy of the sandboxes' namespace and role, with `others` in it and less the right `without`."""
    name = f"test-{secrets.token_hex(4)}"
    namespace = manifests("00-namespaces.yaml")[0]
    namespace["metadata"]["name"] = name
    _, role, binding = manifests("10-role.yaml")
    for rule in role["rules"]:
        rule["verbs"] = [verb for verb in rule["verbs"] if (verb, *rule["resources"]) != without]
    role["rules"] = [rule for rule in role["rules"] if rule["verbs"]]
    inside = [role, binding, *others]
    create(namespace, *({**each, "metadata": {**each["metadata"], "namespace": name}} for each in inside))
    try:
        yield name
    finally:
        kubectl("delete", f"--raw=/api/v1/namespaces/{name}")
