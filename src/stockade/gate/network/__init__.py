"""The egress proxy: the host's end of every connection that a sandbox makes."""

from collections.abc import Sequence
from dataclasses import dataclass

from stockade.protocol.wire import OWN_HOSTS


@dataclass
class Spent:
    """How much of `max_connections`, `max_transfer` and `max_calls` a sandbox has used."""

    connections: int = 0
    transfer: int = 0
    calls: int = 0


def bypass_settings(allowed: Sequence[str]) -> dict[str, str]:
    """Lets clients reach the sandbox's own loopback directly. They match by suffix, and not all of them by port."""
    direct = ",".join(host for host in OWN_HOSTS if not any(host in entry for entry in allowed))
    return {"no_proxy": direct, "NO_PROXY": direct}
