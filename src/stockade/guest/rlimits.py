"""Resource limits that are lowered for good."""

import resource


def lower(limit: int, value: int) -> None:
    """A limit that is lower already stays."""
    hard = resource.getrlimit(limit)[1]
    value = value if hard == resource.RLIM_INFINITY else min(value, hard)
    resource.setrlimit(limit, (value, value))
