"""The egress proxy: the host's end of every connection that a sandbox makes."""

from dataclasses import dataclass


@dataclass
class Spent:
    """How much of `max_connections` and `max_transfer` a sandbox has used."""

    connections: int = 0
    transfer: int = 0
