from stockade import BackendUnavailable, LandlockBackend
from support.engines import Refusal, Variant

_NO_MOUNTS = Refusal(BackendUnavailable, "landlock backend cannot give `mounts`")
_CANNOT = dict.fromkeys(("mounts", "writable_mounts", "private_mounts"), _NO_MOUNTS)
# What an older version leaves to the broker alone.
_BY_VERSION = ("threats/test_destroying", "threats/test_neighbours", "threats/test_secrets")

VARIANTS = {
    "landlock": Variant(lambda: "landlock", _CANNOT),
    **{
        f"landlock-{version}": Variant(
            lambda version=version: LandlockBackend(version=version), _CANNOT, only=_BY_VERSION
        )
        for version in (3, 4, 6)
    },
}
