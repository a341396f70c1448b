"""Measures the Kubernetes backend, on a cluster that the user has chosen."""

from stockade import BackendUnavailable, Policy
from stockade.backends.kubernetes import discovery
from stockade.backends.kubernetes.backend import KubernetesBackend
from stockade.bench import speed
from stockade.bench.report import Measurement
from stockade.bench.scale import Scale
from stockade.bench.work import PRINT_ONE


def require_a_chosen_cluster() -> None:
    if not discovery.is_chosen():
        raise BackendUnavailable("No cluster is chosen. Set STOCKADE_KUBERNETES_NAMESPACE to make pods there.")


def spare_against_new_pod(policy: Policy, scale: Scale) -> Measurement:
    ready, cold = KubernetesBackend(), KubernetesBackend(spares=0)
    return speed.alternate(
        lambda: speed.to_first_result(PRINT_ONE, policy, ready),
        "new pod",
        lambda: speed.to_first_result(PRINT_ONE, policy, cold),
        scale,
    )
