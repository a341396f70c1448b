"""The pod that we ask for, and the checks that the cluster kept to it. This is security code."""

import math
import os
import re
import secrets
from collections.abc import Mapping, Sequence
from typing import Any

from stockade.backends.base import Spec
from stockade.backends.kubernetes.handover import RECEIVE_CHANNEL
from stockade.backends.kubernetes.options import Options
from stockade.backends.shared import handshake, layout, owners
from stockade.errors import BackendUnavailable
from stockade.protocol.wire import GUEST_ID

ApiObject = dict[str, Any]

NAME_LABEL, NAME = "app.kubernetes.io/name", "stockade-sandbox"
OWNER_LABEL = "stockade.owner"
CONTAINER = "sandbox"

# The termination log is a file of the node's that anyone may write. It goes under one of the guest's own mounts, or
# else into a folder that nobody may enter.
_COVERED, _SHUT = "/dev/shm", "/dev/shut"
_PAGE = 4096
_SLACK_OF_A_WATCHDOG = 512 << 20
_WAIT_OF_A_SPARE = 300  # for each one ahead of it
_LONGEST_DEADLINE = (1 << 31) - 1
_KEPT_IN_THE_POD = ("securityContext", "runtimeClassName", "restartPolicy")
# Such a process would run beside the agent and as its user, but in the pod's network and without our filter.
_RUN_BY_THE_KUBELET = ("lifecycle", "livenessProbe", "readinessProbe", "startupProbe")
_NO_SIDECARS = {"sidecar.istio.io/inject": "false", "linkerd.io/inject": "disabled"}
_DIRECTIONS = {"Ingress", "Egress"}
# Run by an init container, in the volume: folders that the kubelet made would be root's. The arguments are in hex,
# since the kubelet expands $(NAME) in them.
_MAKE_FOLDERS = """
import os, sys
os.umask(0o022)
for folder in sys.argv[1:]:
    os.makedirs(bytes.fromhex(folder), exist_ok=True)
os.chmod("tmp", 0o1777)
with open("/etc/passwd", "rb") as theirs, open("passwd", "wb") as ours:
    ours.write(b"user:x:%d:%d:user:/home/user:/bin/bash\\n" % (os.getuid(), os.getgid()))
    ours.writelines(line for line in theirs if not line.startswith(b"user:"))
os.mkdir("shut")
open("shut/log", "w").close()
os.chmod("shut", 0)
"""


def for_pod(backend: Options, spec: Spec, owner: str, bootstrap: Sequence[str]) -> ApiObject:
    """Nothing in it is writable: the guest mounts its own folders, or add_volume() does. `bootstrap` ends in code."""
    profile = {"type": "Localhost", "localhostProfile": backend.seccomp_profile}
    before_its_lifetime = backend.start_timeout + _WAIT_OF_A_SPARE * backend.spares
    first, last = backend.user_ids
    pod = {
        "containers": [
            {
                **_container(backend, spec),
                "name": CONTAINER,
                "command": [*bootstrap[:-1], RECEIVE_CHANNEL + bootstrap[-1]],
                "workingDir": "/",
                "terminationMessagePath": f"{_COVERED}/log",
            }
        ],
        "securityContext": {
            "runAsNonRoot": True,
            # A pod has no limit on processes to ask for, and Linux counts RLIMIT_NPROC for each user of the node.
            "runAsUser": first + secrets.randbelow(last - first + 1),
            "runAsGroup": GUEST_ID,
            "seccompProfile": profile if backend.seccomp_profile else {"type": "RuntimeDefault"},
        },
        "automountServiceAccountToken": False,
        "enableServiceLinks": False,
        "dnsPolicy": "None",
        "dnsConfig": {"nameservers": ["127.0.0.1"]},
        "hostname": "stockade",
        "restartPolicy": "Never",
        "terminationGracePeriodSeconds": 1,
        # It cannot be raised later, so it is the furthest that the lifetime could be put off.
        "activeDeadlineSeconds": math.ceil(min(spec.max_lifetime + before_its_lifetime, _LONGEST_DEADLINE)),
        "nodeSelector": {"kubernetes.io/os": "linux", **backend.node_selector},
        "tolerations": [{"key": key, "operator": "Exists"} for key in backend.tolerations],
        "imagePullSecrets": [{"name": name} for name in backend.pull_secrets],
        **({"runtimeClassName": backend.runtime_class} if backend.runtime_class else {}),
    }
    metadata = {
        "name": f"stockade-{secrets.token_hex(8)}",
        "labels": {NAME_LABEL: NAME, OWNER_LABEL: owner, **_NO_SIDECARS},
        "annotations": {**owners.labels(), **_NO_SIDECARS},
    }
    return {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": pod}


def add_volume(pod: ApiObject, spec: Spec) -> None:
    """Cuts the writable folders from one tmpfs, so that `disk` holds for all of them together."""
    copied = layout.copied_folders(spec)

    def part_for(folder: str) -> str:
        """A copy's path can be anything, so it is kept apart from our own names."""
        return f"copies{folder}" if folder in copied else folder[1:]

    writable = layout.writable_folders(spec)
    read_only = {"/etc/passwd": "passwd", _SHUT: "shut"}
    read_only |= {folder: f"copies{folder}" for folder in layout.closed_folders(spec)}
    if "/workspace" not in writable:
        read_only["/workspace"] = "workspace"
    parts = map(part_for, ["/workspace", *writable, *(spec.listed_folders or ())])
    container = pod["spec"]["containers"][0]
    init_container = {
        **container,
        "name": "make-folders",
        "command": [*handshake.COMMAND[:-1], _MAKE_FOLDERS, *(os.fsencode(part).hex() for part in parts)],
        "workingDir": "/mnt",
        "volumeMounts": [{"name": "scratch", "mountPath": "/mnt"}],
    }
    container["terminationMessagePath"] = f"{_SHUT}/log"
    container["volumeMounts"] = [
        *({"name": "scratch", "mountPath": at, "subPath": part, "readOnly": True} for at, part in read_only.items()),
        *({"name": "scratch", "mountPath": folder, "subPath": part_for(folder)} for folder in writable),
    ]
    # Whole pages, or a full one would be over its limit and the kubelet would evict the pod. One more is for passwd.
    size = (spec.room_for_files // _PAGE + 1) * _PAGE
    pod["spec"]["volumes"] = [{"name": "scratch", "emptyDir": {"medium": "Memory", "sizeLimit": str(size)}}]
    pod["spec"]["initContainers"] = [init_container]


def add_room_for_landlock(pod: ApiObject, spec: Spec, sandboxes: int) -> None:
    """A /tmp on the node's disk. Past its size the pod is evicted, so it is more than the watchdogs let them write."""
    size = sandboxes * (2 * spec.room_for_files + _SLACK_OF_A_WATCHDOG)
    pod["spec"]["volumes"] = [{"name": "scratch", "emptyDir": {"sizeLimit": str(size)}}]
    pod["spec"]["containers"][0]["volumeMounts"] = [{"name": "scratch", "mountPath": "/tmp"}]


def _container(backend: Options, spec: Spec) -> ApiObject:
    image = image_for(backend, spec)
    return {
        "image": image,
        **({"imagePullPolicy": "Never"} if image.startswith("localhost/") else {}),
        "resources": {
            "limits": _amounts(spec.cpus, spec.memory),
            "requests": _amounts(spec.cpus * backend.cpu_request, spec.memory * backend.memory_request),
        },
        "securityContext": {
            "allowPrivilegeEscalation": False,
            "readOnlyRootFilesystem": True,
            "capabilities": {"drop": ["ALL"]},
        },
    }


def _amounts(cpus: float, memory: float) -> dict[str, str]:
    return {"cpu": f"{max(1, round(cpus * 1000))}m", "memory": str(math.ceil(memory))}


def image_for(backend: Options, spec: Spec) -> str:
    """A bare name, such as "dev", is another tag in the repository of the backend's image."""
    name = spec.image or ("desktop" if spec.desktop else None)
    if name is None:
        return backend.image
    if os.path.isabs(name):
        raise BackendUnavailable(
            f"image: a cluster cannot run the folder {name}. Push it to a registry, and name that."
        )
    return name if re.search("[/:@]", name) else f"{re.sub(r'(:[^/:@]*)?(@.*)?$', '', backend.image)}:{name}"


def check_kept(asked: ApiObject, made: ApiObject) -> None:
    """A cluster's admission webhooks may change a pod: add a sidecar that shares its network, or mount a token."""
    ours, theirs = asked["spec"], made["spec"]
    changed = [key for key in ("hostNetwork", "hostPID", "hostIPC", "shareProcessNamespace") if theirs.get(key)]
    changed += [key for key in ("containers", "initContainers") if len(ours.get(key, ())) != len(theirs.get(key, ()))]
    changed += [key for key in _KEPT_IN_THE_POD if not _holds(theirs.get(key), ours.get(key))]
    of_the_pod, ours, theirs = ours["securityContext"], ours["containers"][0], theirs["containers"][0]
    changed += [key for key in ("volumeMounts", "envFrom", *_RUN_BY_THE_KUBELET) if ours.get(key) != theirs.get(key)]
    changed += [key for key in ("securityContext", "command") if not _holds(theirs.get(key), ours[key])]
    # A container's own settings take the place of the pod's.
    changed += [key for key, value in of_the_pod.items() if theirs.get("securityContext", {}).get(key, value) != value]
    changed += ["env"] * any("secretKeyRef" in each.get("valueFrom", ()) for each in theirs.get("env", ()))
    if changed:
        raise BackendUnavailable(
            f"The cluster changed the pod's {', '.join(changed)}, so its walls cannot be trusted. Exempt the namespace "
            "from the admission webhook or policy that does so."
        )


def _holds(made: object, asked: object) -> bool:
    if isinstance(made, dict) and isinstance(asked, dict):
        return all(made.get(key) == value for key, value in asked.items())
    return asked is None or made == asked


def check_network_policies(policies: Sequence[ApiObject], labels: Mapping[str, str]) -> None:
    """Checks that they would cut a pod off. Whether the cluster enforces them is the operator's claim."""
    applying = [each for each in policies if _selects(each["spec"].get("podSelector", {}), labels)]
    for policy in applying:
        # Policies add up, so a single rule anywhere is a way through.
        if any(policy["spec"].get(direction.lower()) for direction in policy["spec"]["policyTypes"]):
            raise BackendUnavailable(
                f"network_policy_enforced: the NetworkPolicy {policy['metadata']['name']!r} lets traffic in or out of "
                "sandboxes. Narrow its podSelector, or use a namespace of their own."
            )
    if {direction for policy in applying for direction in policy["spec"]["policyTypes"]} != _DIRECTIONS:
        raise BackendUnavailable(
            "network_policy_enforced: no NetworkPolicy denies sandboxes all traffic. Apply "
            "deploy/kubernetes/20-deny-all.yaml to their namespace."
        )


def _selects(selector: ApiObject, labels: Mapping[str, str]) -> bool:
    def meets(condition: ApiObject) -> bool:
        is_there = labels.get(condition["key"]) in condition["values"] if "values" in condition else None
        has_key = condition["key"] in labels
        answers = {"In": is_there, "NotIn": not is_there, "Exists": has_key, "DoesNotExist": not has_key}
        return bool(answers[condition["operator"]])

    has_labels = selector.get("matchLabels", {}).items() <= labels.items()
    return has_labels and all(map(meets, selector.get("matchExpressions", ())))
