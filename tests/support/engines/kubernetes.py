"""Only the cluster that .ci/rigs starts is tested, and only with the rights of the role in deploy/kubernetes."""

import os
from pathlib import Path

from stockade import BackendUnavailable
from stockade.backends.kubernetes.backend import KubernetesBackend
from support.engines import SLOW, WITHOUT_USER_CASES, Refusal, Variant, in_the_short_run, landlocked

PROFILE = "stockade.json"


def rig():
    if not os.environ.get("STOCKADE_TEST_KUBERNETES"):
        raise BackendUnavailable(
            'STOCKADE_TEST_KUBERNETES is not set. As root, run: eval "$(.ci/rigs/kubernetes.sh start DIR)"'
        )
    return Path(os.environ["STOCKADE_TEST_KUBERNETES"])


def on_the_rig(**options):
    """Small requests, so that one node holds every test's pods."""
    usual = {"kubeconfig": rig() / "role.kubeconfig", "cpu_request": 0.01, "memory_request": 0.05, "spares": 0}
    return KubernetesBackend(**usual | options)


_CANNOT = {
    **dict.fromkeys(
        ("mounts", "writable_mounts", "private_mounts"), Refusal(BackendUnavailable, "cannot give `mounts`")
    ),
    "packages": Refusal(BackendUnavailable, "cannot give `packages`"),
}

_NETWORK = ("test_an_allowed_site_answers", "test_an_empty_allowlist", "test_a_server_inside")

VARIANTS = {
    "kubernetes": Variant(
        lambda: on_the_rig(seccomp_profile=PROFILE, spares=2),
        _CANNOT,
        only=in_the_short_run(*WITHOUT_USER_CASES, *_NETWORK),
        without=in_the_short_run(*SLOW),
        resolves_names=False,
        weaker=frozenset({"one_oom_score"}),
    ),
    # Sandboxes that share stock pods, as a batch's do. It is not in CI's list.
    "kubernetes-landlock": Variant(
        lambda: on_the_rig(batch_backend="landlock").for_many(4),
        _CANNOT,
        only=("threats/",),
        # These expect the guest to see that a path of this machine's exists.
        without=("test_file_calls_cannot_harm", "test_no_device", "test_the_callers_home"),
        exposes=landlocked.VARIANTS["landlock"].exposes,
        weaker=landlocked.VARIANTS["landlock"].weaker,
    ),
    # As on a cluster whose nodes nobody has prepared: no namespaces, so a volume and no IP sockets.
    "kubernetes-stock": Variant(
        lambda: on_the_rig(spares=1),
        _CANNOT | {"ports": Refusal(BackendUnavailable, "cannot give ports here")},
        only=(
            "test_ports",
            "test_snapshots",
            "test_a_copy_can_lie",
            *("test_disk", "test_processes", "test_empty_files", "test_only_the_scratch", "test_only_the_listed"),
            *(
                "test_cells_and_file_calls_are_held",
                "test_a_workspace_without",
                "test_the_supervisor",
                "test_no_device",
            ),
        ),
    ),
}
