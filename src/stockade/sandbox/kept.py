"""Changes that outlasted their sandbox, as `stockade changes` lists, opens and discards them."""

import contextlib
import os
import time
from dataclasses import dataclass

from stockade import backends, runtime
from stockade.errors import StockadeError
from stockade.gate.audit.store import new_id, user_name
from stockade.gate.audit.trail import Trail
from stockade.policy import Policy
from stockade.sandbox.project import copies
from stockade.sandbox.project.applying import KEPT_SECONDS
from stockade.sandbox.project.changes import COMMITS, Changes
from stockade.sandbox.project.store import Store
from stockade.sandbox.record import Record
from stockade.sandbox.session import Session


@dataclass(frozen=True)
class Kept:
    id: str
    project: str | None  # None if its record cannot be read
    sandbox_id: str | None
    started_at: str | None
    is_running: bool


def listed() -> list[Kept]:
    """The oldest first. On the way it removes what a killed caller left with no change in it."""
    found = []
    for store in Store.all():
        is_running = not store.lock()
        try:
            origin = store.origin
            if store.has("applied"):  # it stays for a while, in case of an undo
                if os.stat(f"{store.folder}/applied").st_mtime < time.time() - KEPT_SECONDS and not is_running:
                    store.remove()
            elif not is_running and not store.has("sealed") and copies.holds_nothing(store):
                store.remove()
            else:
                found.append(Kept(store.id, origin.project, origin.sandbox_id, origin.started_at, is_running))
        except StockadeError:
            found.append(Kept(store.id, None, None, None, is_running))
        finally:
            store.unlock()
    return sorted(found, key=lambda each: each.started_at or "")


def load(start_of_id: str) -> Changes:
    store, problem = Store.find(start_of_id), ""
    if copies.may_lack_commits(store):
        problem = _fetch_commits(store) if store.lock() else "the sandbox still runs, so there may be later ones"
    changes = Changes(store)
    if problem:
        changes.left_out[COMMITS] = problem
    return changes


def discard(start_of_id: str) -> str:
    store = Store.find(start_of_id)
    if not store.lock():
        raise StockadeError(f"The sandbox that makes the changes {store.id} still runs. End it first.")
    trail = Trail(store.id, {})
    with contextlib.suppress(StockadeError):  # a damaged store can be discarded too
        trail.sandbox_id, trail.id = store.origin.sandbox_id, store.origin.trail_id
    body = {"code": "discard the changes", "changes": store.id, "decision": {"allow": True}}
    try:
        runtime.run_blocking(trail.record("control", new_id(), body, user_name()))
        store.remove()
    finally:
        store.unlock()
    return store.id


def _fetch_commits(store: Store) -> str:
    """The repository in the layer is the guest's, so only another sandbox may run git on it."""

    async def fetch() -> None:
        policy = Policy(disk=store.origin.limit)
        record = Record(sandbox_id=store.origin.sandbox_id, policy=policy, backend="native")
        session = Session(record, backends.without_spares("native"), {}, None)
        session.copies = reopened = copies.Copies.reopened(policy, store)
        try:
            await session.start()
            store.flag("sealed", await reopened.save())
        finally:
            await session.close()

    try:
        runtime.run_blocking(fetch())
    except StockadeError as error:
        return f"they could not be read: {error}"
    finally:
        store.unlock()
    return ""
