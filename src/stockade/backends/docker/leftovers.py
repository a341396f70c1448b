"""Finds Stockade's containers in an engine, and which of them nobody will remove. Everything here blocks."""

import time

from stockade.backends.docker.facts import Engine
from stockade.backends.shared import owners
from stockade.backends.shared.owners import Listed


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
