from stockade import BackendUnavailable, LandlockBackend
from support.engines import RUNS_ALL, Refusal, Variant

_NO_MOUNTS = Refusal(BackendUnavailable, "landlock backend cannot give `mounts`")
_WEAKER = {
    "host_paths_exist",  # though it can neither read nor list them
    "host_ids",  # for its user and its processes
    "no_read_only_mounts",  # so a refusal is EACCES
    "files_on_disk",  # so they take no memory
    "no_system_v",
    "moving_workspace",  # with each instance
    "capabilities",  # those that `weaknesses` names; and a plain user cannot empty the bounding set
}
_LANDLOCK = Variant(
    lambda: "landlock",
    dict.fromkeys(("mounts", "writable_mounts", "private_mounts"), _NO_MOUNTS),
    exposes=frozenset({"/proc/1/fd"}),
    weaker=frozenset(_WEAKER),
)
# What an older version leaves to the broker alone.
_BY_VERSION = ("threats/test_destroying", "threats/test_neighbours", "threats/test_secrets", "no_way_past_the_proxy")

VARIANTS = {
    "landlock": _LANDLOCK,
    **{
        f"landlock-{version}": _LANDLOCK._replace(
            backend=lambda version=version: LandlockBackend(version=version), only=() if RUNS_ALL else _BY_VERSION
        )
        for version in (3, 4, 6)
    },
}
