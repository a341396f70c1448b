"""Finds Stockade's pods in a namespace, and which of them nobody will delete."""

import time
from dataclasses import dataclass
from datetime import datetime

from stockade.backends.kubernetes import manifest, reasons
from stockade.backends.kubernetes.api import Api
from stockade.backends.kubernetes.reasons import Record
from stockade.backends.shared import owners
from stockade.backends.shared.owners import Listed

# Allows for clocks that differ, and lets a living owner learn why its pod ended.
_MARGIN = 60


@dataclass(frozen=True)
class ListedPod(Listed):
    is_useless: bool  # even to an owner that lives

    @property
    def is_leftover(self) -> bool:
        return self.is_useless or self.owner_is == "gone"


async def pods(api: Api, **query: str) -> list[ListedPod]:
    listing = await api.list("pods", labelSelector=f"{manifest.NAME_LABEL}={manifest.NAME}", **query)
    ours = (pod for pod in listing["items"] if owners.PID in pod["metadata"].get("annotations", ()))
    return [describe(pod, time.time()) for pod in ours if "deletionTimestamp" not in pod["metadata"]]


def describe(pod: Record, now: float) -> ListedPod:
    notes, phase = pod["metadata"]["annotations"], pod["status"]["phase"]
    age, owner_is = now - _moment(pod["metadata"]["creationTimestamp"]), owners.liveness(notes)
    if reasons.is_finished(pod):
        changes = (each.get("lastTransitionTime") for each in pod["status"].get("conditions", ()))
        is_useless = now - max(map(_moment, filter(None, changes)), default=now - age) > _MARGIN
    else:
        # No owner waits longer than that for a start.
        is_useless = phase == "Pending" and age > pod["spec"].get("activeDeadlineSeconds", age)
    return ListedPod(
        name=pod["metadata"]["name"],
        state=phase.lower(),
        age=max(0, age),
        owner=f"{notes[owners.PID]}@{notes.get(owners.HOST)}",
        owner_is=owner_is,
        is_useless=is_useless,
    )


def _moment(text: str) -> float:
    return datetime.fromisoformat(text).timestamp()
