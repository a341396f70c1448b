"""Only the engines that .ci/rigs start are tested, never one that the machine happens to have."""

import os

from stockade import BackendUnavailable
from stockade.backends.docker.backend import DockerBackend, PodmanBackend
from support.engines import PROJECTS, RUNS_ALL, SLOW, WALLS, Refusal, Variant, gvisor, in_the_short_run


def rig(kind):
    variable = f"STOCKADE_TEST_{kind.upper()}_HOST"
    if not os.environ.get(variable):
        raise BackendUnavailable(f'{variable} is not set. As root, run: eval "$(.ci/rigs/{kind}.sh start DIR)"')
    return os.environ[variable]


_CANNOT = {}
if os.geteuid() == 0:
    _CANNOT["writable_mounts"] = Refusal(BackendUnavailable, "mounts: .* the caller is root")
    _CANNOT["private_mounts"] = Refusal(BackendUnavailable, "mounts: .* may not read it")

# Hiding these takes a capability that no container of ours is given.
_SHOWN_BY_GVISOR = frozenset({"/proc/1/environ", "/proc/1/fd", "/dev/fuse"})

# The guest runs another way in an image than on the native backend, and here its own tests cover that.
_GUEST = ("test_commands", "test_kernels", "test_recovery", "test_preload", "test_project")
_USER_CASES = ("test_user_cases",) if RUNS_ALL else ("test_a_hog_does_not",)

VARIANTS = {
    "docker": Variant(
        lambda: DockerBackend(rig("docker"), spares=1),
        _CANNOT,
        only=in_the_short_run(*WALLS, *_GUEST),
        without=in_the_short_run("test_output_does_not_bloat"),
    ),
    "podman": Variant(
        lambda: PodmanBackend(rig("podman"), spares=0),
        _CANNOT,
        only=in_the_short_run(
            "threats/",
            "test_mounts",
            "test_paths",
            "test_nothing_outlives",
            "test_ports",
            "test_direct_clients",
            "test_snapshots",
            *PROJECTS,
            *_USER_CASES,
        ),
        without=(
            "test_a_burst_of_scripts",  # 300 at once need more than the 1,024 open files that this Podman gives
            *in_the_short_run(*SLOW, "test_neighbours", "test_a_fork_flood", "test_empty_files", "test_file_size"),
        ),
    ),
    "docker-runsc": Variant(
        lambda: DockerBackend(rig("docker"), "runsc", spares=0),
        _CANNOT | gvisor.CANNOT,
        only=(
            "test_secrets",
            "test_neighbours",
            "test_ports",
            "test_direct_clients",
            "test_snapshots",
            *PROJECTS,
            *_USER_CASES,
        ),
        without=in_the_short_run("test_neighbours"),
        exposes=_SHOWN_BY_GVISOR,
    ),
}
