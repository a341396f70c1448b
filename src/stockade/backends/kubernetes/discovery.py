"""Which cluster is meant, by the rules of `kubectl`. Nothing here reads a kubeconfig or connects."""

import os

from stockade.errors import BackendUnavailable


def find(kubeconfig: str | None, context: str | None) -> str | None:
    """The kubeconfig files to use, or None for the pod's own account."""
    named = kubeconfig or os.environ.get("KUBECONFIG")
    paths = named or os.path.expanduser("~/.kube/config")
    if any(os.path.exists(os.path.expanduser(path)) for path in paths.split(os.pathsep)):
        return paths
    if not named and not context and os.environ.get("KUBERNETES_SERVICE_HOST"):
        return None
    raise BackendUnavailable(
        f"There is no kubeconfig at {paths}. Name one with `kubeconfig` or KUBECONFIG, or run in a pod of the cluster."
    )


def is_chosen() -> bool:
    """Whether the user has pointed Stockade at a cluster. A kubeconfig alone may be there for anything."""
    has_option = any(name.startswith("STOCKADE_KUBERNETES_") and value for name, value in os.environ.items())
    return has_option or os.environ.get("STOCKADE_BACKEND") == "kubernetes"
