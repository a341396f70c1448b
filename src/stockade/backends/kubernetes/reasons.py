"""Turns what the cluster says into a cause and a cure."""

from typing import Any

from stockade.backends.shared.arguments import one_line
from stockade.backends.shared.handshake import NEEDS_PYTHON
from stockade.errors import BackendUnavailable, CloseReason, SandboxClosed

Record = dict[str, Any]  # an object of the API

_KILLED = 137
_NO_IMAGE = ("ErrImagePull", "ImagePullBackOff", "ErrImageNeverPull", "InvalidImageName")
_NO_CONTAINER = ("CreateContainerError", "CreateContainerConfigError", "RunContainerError")
_GRANT = "Grant the role in deploy/kubernetes/10-role.yaml, or pick another `namespace`."
_LOG_IN = "The cluster does not accept our credentials. Log in again, or renew the kubeconfig."
# By words of the API server's message.
_CAUSES = {
    "exceeded quota": "The quota of {namespace} is used up: {message}. Close sandboxes, ask for less, or raise it.",
    "failed quota": "The quota of {namespace} refuses the pod: {message}. Add a LimitRange with a default for that.",
    "cannot {verb} resource": "We lack the permission to {verb} {resource} in {namespace}: {message}. " + _GRANT,
    "RuntimeClass": "runtime_class: {message}. `kubectl get runtimeclasses` lists those that there are.",
    'namespaces "': "namespace: {message}. Create it, or name another.",
}


class Refused(BackendUnavailable):
    """The API server answered, with an error."""

    status = 0


def plain(text: object) -> str:
    """Fit to stand inside a sentence of ours."""
    return one_line(text, 1000).rstrip(".")


def refusal(status: int, message: str, verb: str, resource: str, namespace: str) -> Refused:
    other = "The cluster refused to {verb} {resource} in {namespace} ({status}): {message}."
    text = next((text for words, text in _CAUSES.items() if words.format(verb=verb) in message), other)
    facts = {"status": status, "message": message, "verb": verb, "resource": resource}
    error = Refused(_LOG_IN if status == 401 else text.format(namespace=f"the namespace {namespace!r}", **facts))
    error.status = status
    return error


def exec_refusal(status: int, namespace: str) -> BackendUnavailable:
    if status == 403:
        return BackendUnavailable(f"We lack the permission to use pods/exec in the namespace {namespace!r}. {_GRANT}")
    cure = "The API server must reach the node, and any proxy before it must pass WebSockets."
    return BackendUnavailable(_LOG_IN if status == 401 else f"The cluster refused to enter the pod ({status}). {cure}")


def is_finished(pod: Record) -> bool:
    return pod["status"].get("phase") in ("Succeeded", "Failed")


def container_of(pod: Record) -> Record:
    return dict(next(iter(pod["status"].get("containerStatuses", ())), {}))


def why_unscheduled(pod: Record) -> str | None:
    scheduled = _condition(pod, "PodScheduled")
    return plain(scheduled.get("message")) if scheduled.get("status") == "False" else None


def why_it_cannot_start(pod: Record) -> BackendUnavailable | None:
    status, image = pod["status"], pod["spec"]["containers"][0]["image"]
    if interference := _interference(pod):
        return BackendUnavailable(f"The pod was {interference.reason} before it started: {interference.detail}.")
    for container in (*status.get("initContainerStatuses", ()), *status.get("containerStatuses", ())):
        state = container["state"].get("waiting") or container["state"].get("terminated") or {}
        reason, said = state.get("reason"), plain(state.get("message") or state.get("reason"))
        if reason in _NO_IMAGE:
            return BackendUnavailable(
                f"image: the node cannot get {image}: {said}. `stockade image export` writes an image as a file to "
                "push to a registry; name that as `image`, with `pull_secrets` if it is private."
            )
        if reason in _NO_CONTAINER and "seccomp" in said:
            return BackendUnavailable(
                f"seccomp_profile: {said}. Copy deploy/kubernetes/node/stockade.json to /var/lib/kubelet/seccomp on "
                "each node, or leave the option out."
            )
        if reason in _NO_CONTAINER:
            return BackendUnavailable(f"The node could not make the container: {said}.")
        if reason == "OOMKilled":
            return BackendUnavailable("The pod ran out of memory as it started. Raise `memory`.")
        if state.get("exitCode") and not status.get("reason"):
            return BackendUnavailable(f"The pod's Python did not start: {said}. {NEEDS_PYTHON}")
    if is_finished(pod):
        return BackendUnavailable(f"The pod ended as it started: {plain(status.get('message') or status['phase'])}.")
    return None


def ending(pod: Record) -> SandboxClosed | None:
    """None for as long as nothing has ended it."""
    if interference := _interference(pod):
        return interference
    if not is_finished(pod):
        return None
    state = container_of(pod).get("state", {}).get("terminated", {})
    # A runtime says OOMKilled after any memory kill, even one that process 1 survived.
    if state.get("exitCode") == _KILLED and state.get("reason") == "OOMKilled":
        return SandboxClosed(CloseReason.MEMORY, "the kernel killed its whole container")
    if state.get("exitCode") == _KILLED and state.get("reason") == "Error":
        return SandboxClosed(CloseReason.CRASHED, "something on its node killed it, perhaps for want of memory")
    if state.get("exitCode") == 0:
        return SandboxClosed(CloseReason.CRASHED, "the connection to its pod was lost")
    said = pod["status"].get("message") or state.get("message") or f"exit code {state.get('exitCode')}"
    return SandboxClosed(CloseReason.CRASHED, f"its pod failed: {plain(said)}")


def _interference(pod: Record) -> SandboxClosed | None:
    status, disruption = pod["status"], _condition(pod, "DisruptionTarget")
    is_deleted = "deletionTimestamp" in pod["metadata"]
    if status.get("reason") == "DeadlineExceeded":
        return SandboxClosed(CloseReason.TIME_LIMIT, "its pod's activeDeadlineSeconds have passed")
    if status.get("reason") == "Evicted":
        return SandboxClosed(CloseReason.EVICTED, plain(status.get("message") or "by its node"))
    # The condition alone is only an intention, which may be dropped.
    if disruption.get("status") == "True" and (is_deleted or is_finished(pod)):
        reason = CloseReason.PREEMPTED if disruption.get("reason") == "PreemptionByScheduler" else CloseReason.EVICTED
        return SandboxClosed(reason, plain(disruption.get("message") or disruption.get("reason")))
    return SandboxClosed(CloseReason.EVICTED, "someone deleted its pod") if is_deleted else None


def _condition(pod: Record, kind: str) -> Record:
    return next((each for each in pod["status"].get("conditions", ()) if each["type"] == kind), {})
