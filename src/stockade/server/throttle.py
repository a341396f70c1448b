"""Slows the guessing of passwords and keys."""

import ipaddress
import time
from collections.abc import Callable
from typing import NamedTuple

_MOST_REMEMBERED = 30_000


class _Allowance(NamedTuple):
    attempts: int
    seconds_to_regain_one: float


# One address runs out long before a name does, so it cannot lock that operator out from elsewhere.
_ONE_NAME_FROM_ONE_ADDRESS = _Allowance(5, 60)
_ONE_ADDRESS = _Allowance(20, 10)
_ONE_NAME = _Allowance(50, 10)


class Throttle:
    """An attempt is charged before it is checked, so many at once gain nothing. A key has no name."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._refilled_at: dict[tuple[str | None, str | None], float] = {}

    def charge(self, name: str | None, address: str) -> float:
        """0 if the attempt may go ahead, or else the seconds until one may."""
        now = self._clock()
        due = {
            key: (max(self._refilled_at.pop(key, now), now), allowance)
            for key, allowance in _accounts(name, address).items()
        }
        wait = max(0, *(at - now - (attempts - 1) * seconds for at, (attempts, seconds) in due.values()))
        wait = wait if wait > 0.001 else 0
        for key, (at, allowance) in due.items():
            if not wait or at > now:
                self._refilled_at[key] = at if wait else at + allowance.seconds_to_regain_one
        while len(self._refilled_at) > _MOST_REMEMBERED:
            del self._refilled_at[next(iter(self._refilled_at))]  # the longest unused
        return wait

    def refund(self, name: str | None, address: str) -> None:
        for key, allowance in _accounts(name, address).items():
            if key in self._refilled_at:
                self._refilled_at[key] -= allowance.seconds_to_regain_one


def _accounts(name: str | None, address: str) -> dict[tuple[str | None, str | None], _Allowance]:
    if name is None:
        return {(None, _network(address)): _ONE_ADDRESS}
    name, address = name.lower(), _network(address)
    return {(name, address): _ONE_NAME_FROM_ONE_ADDRESS, (None, address): _ONE_ADDRESS, (name, None): _ONE_NAME}


def _network(address: str) -> str:
    """One IPv6 host usually has a whole /64 to choose from."""
    try:
        parsed = ipaddress.IPv6Address(address)
    except ValueError:
        return address
    return str(parsed.ipv4_mapped or ipaddress.IPv6Address(int(parsed) >> 64 << 64))
