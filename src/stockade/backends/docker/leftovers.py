"""Finds Stockade's containers in an engine, and which of them nobody will remove. Everything here blocks."""

import time
from dataclasses import dataclass

from stockade.backends.docker import owners
from stockade.backends.docker.facts import Engine

# No owner takes this long between creating a container and starting it.
_LONGEST_START = 600


@dataclass(frozen=True)
class Listed:
    name: str
    state: str
    age: float  # seconds
    owner: str
    owner_is: owners.Liveness

    @property
    def is_leftover(self) -> bool:
        """Of an owner that we cannot see, only a container that is of no use to it."""
        if self.owner_is != "unknown":
            return self.owner_is == "gone"
        never_started = self.state in ("created", "initialized") and self.age > _LONGEST_START
        return never_started or self.state in ("exited", "dead")


def containers(engine: Engine) -> list[Listed]:
    return [
        Listed(
            name=each["Names"][0].lstrip("/"),
            state=each["State"],
            age=max(0, time.time() - each["Created"]),
            owner=f"{each['Labels'][owners.PID]}@{each['Labels'].get(owners.HOST)}",
            owner_is=owners.liveness(each["Labels"]),
        )
        for each in engine.client.containers(all=True, filters={"label": owners.PID})
    ]
