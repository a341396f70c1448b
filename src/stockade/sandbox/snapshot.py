"""A sandbox's variables and files at one moment, from which any number of others can start."""

import asyncio
import builtins
import dataclasses
import os
import uuid
from datetime import UTC, datetime
from typing import Self

from stockade import runtime
from stockade.backends.base import Backend
from stockade.backends.shared import packages
from stockade.errors import InvalidArgument, PolicyError, SnapshotError, StockadeError
from stockade.gate.actions import Action
from stockade.gate.audit.store import new_id, user_name
from stockade.gate.audit.trail import Trail
from stockade.gate.network.access import Lineage
from stockade.policy import Mount, Policy, model
from stockade.protocol.channel import printable
from stockade.results import Restored
from stockade.sandbox import arguments
from stockade.sandbox.lifecycle import Origin
from stockade.sandbox.session import Session
from stockade.sandbox.session import why_not_exact as why_not_exact
from stockade.sandbox.state import stored
from stockade.sandbox.state.carrying import Captured

# What a file has no say in: each would open something of the host's.
_NEVER_FROM_DISK = ("mounts", "project", "hide", "programs", "allowed_domains", "secrets", "keep_changes")
# These bound the caller's own memory, and a network or functions that the file did not bring.
_NEVER_RAISED = ("max_output", "max_connections", "max_transfer", "max_calls")

PORTABLE_FORM = "the portable form of a snapshot"  # the purpose of the sandbox that makes it


@dataclasses.dataclass(frozen=True)
class _Parent:
    """What only a snapshot that has never left this process passes on."""

    policy: Policy
    backend: Backend
    image: str | None
    trail_id: str
    masked: list[str]  # those of the snapshot's that no file has chosen
    lineage: Lineage


class Snapshot:
    """Take one with `box.snapshot()`, or `Snapshot.load(name)`. Its methods block, also for an AsyncSandbox."""

    id: str
    size: int  # bytes, some of which it may share with other snapshots of its sandbox
    exact: bool  # an image of each kernel's memory, and not its serialised variables
    lost: builtins.list[str]  # a line for each thing that it does not carry
    taken_at: str
    sandbox_id: str  # of the sandbox that it was taken from

    def __init__(self, state: Captured, about: stored.About, parent: _Parent | None = None) -> None:
        self._held: Captured | None = state
        self._about, self._parent = about, parent
        self.id, self.taken_at, self.sandbox_id = about.id, about.taken_at, about.sandbox_id
        self.size, self.exact, self.lost = sum(part.size for part in state.parts()), state.exact, list(state.lost)

    def __repr__(self) -> str:
        return (
            f"<Snapshot {self.id} {'exact' if self.exact else 'portable'}, {self.size:,} bytes, {len(self.lost)} lost>"
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Frees its memory, as far as no sandbox that came from it needs that. A saved copy stays."""
        self._held = None

    def save(self, name: str) -> None:
        """Writes it to disk, with a portable form beside an image, in place of any that had this name."""
        stored.path_of(name)
        state = self._state()
        if state.add_variables:
            runtime.run_blocking(state.add_variables())
        _record(f"save the snapshot {self.id} as {name}", self.sandbox_id, self._parent)
        stored.save(name, state, self._about)

    @classmethod
    def load(cls, name: str) -> "Snapshot":
        return cls(*stored.load(name))

    @staticmethod
    def list() -> builtins.list[str]:
        """The names of those that are saved."""
        return stored.names()

    @staticmethod
    def remove(name: str) -> None:
        """Sandboxes that came from it run on."""
        if not os.path.lexists(path := stored.path_of(name)):
            raise SnapshotError(f"There is no snapshot {name!r}. See `stockade snapshots list`.")
        _record(f"remove the snapshot {name}", name, None)
        try:
            os.unlink(path)
        except OSError as error:
            raise SnapshotError(f"{path} cannot be removed: {error.strerror}.") from error

    def _state(self) -> Captured:
        if self._held is None:
            raise SnapshotError(f"The snapshot {self.id} was closed. Take another, or load a saved one.")
        return self._held


def _record(what: str, sandbox_id: str, parent: _Parent | None) -> None:
    trail = Trail(sandbox_id, {})
    trail.id = parent.trail_id if parent else trail.id
    runtime.run_blocking(trail.record("control", new_id(), {"code": what, "decision": {"allow": True}}, user_name()))


def resolve(given: object) -> Snapshot:
    if not isinstance(given, Snapshot | str):
        arguments.refuse("snapshot", "a Snapshot, or the name of a saved one", given)
    return given if isinstance(given, Snapshot) else Snapshot.load(given)


def origin_of(snapshot: Snapshot) -> Origin:
    try:
        return _origin(snapshot._state(), snapshot._about, snapshot._parent)
    except InvalidArgument as error:
        raise SnapshotError(f"The snapshot {snapshot.id} is damaged: {error}") from None


def _origin(state: Captured, about: stored.About, parent: _Parent | None) -> Origin:
    env, trusted = arguments.env(about.env), dict.fromkeys(parent.masked if parent else ())
    others = [each for each in (*about.masked, *env.values()) if each not in trusted]
    return Origin(state, about.id, about.sandbox_id, env, list(trusted), others, parent.lineage if parent else None)


def place_of(snapshot: Snapshot) -> tuple[Backend, str | None] | None:
    """The backend and the image that its sandbox had."""
    return (snapshot._parent.backend, snapshot._parent.image) if snapshot._parent else None


def policy_of(snapshot: Snapshot) -> Policy:
    if snapshot._parent:
        return snapshot._parent.policy
    said = snapshot._about.policy
    keys = {key: value for key, value in said.items() if key in model.KEYS and key not in _NEVER_FROM_DISK}
    if keys.get("review") == "log":  # it would switch off the caller's approver
        del keys["review"]
    if not str(keys.get("workdir")).startswith(("/workspace", "/tmp", "/home/user")) or said.get("project"):
        keys.pop("workdir", None)
    try:
        policy = Policy(**keys)
    except PolicyError as error:
        raise SnapshotError(f"The snapshot {snapshot.id} is damaged: {printable(str(error))}") from None
    usual = Policy()
    policy = policy.replace(**{key: None for key in _NEVER_RAISED if getattr(policy, key) > getattr(usual, key)})
    # Building them would have the host download whatever the file names.
    is_at_hand = policy.package_set is None or packages.is_built(policy.package_set)
    return policy if is_at_hand else policy.replace(packages=None, extra_packages=None)


def not_passed_on(snapshot: Snapshot, policy: Policy) -> list[str]:
    """The keys that its sandbox had, and that a child with this policy goes without."""
    keys = (*_NEVER_FROM_DISK, "packages")
    return [key for key in keys if key != "keep_changes" and snapshot._about.policy.get(key) and not policy.sets(key)]


async def take(session: Session, *, portable: bool = False) -> Snapshot:
    """Its variables and files as they are now, once any cell has ended. It runs on.

    `portable` serialises the variables, even where an exact image could be had.
    """
    return await _take(session, arguments.flag("portable", portable), with_kernels=True)


async def take_files(session: Session) -> Snapshot:
    return await _take(session, portable=True, with_kernels=False)


async def add_portable_form(snapshot: Snapshot) -> None:
    if add_variables := snapshot._state().add_variables:
        await add_variables()


def write(snapshot: Snapshot, path: str) -> None:
    """After add_portable_form(). It is for the server, which keeps its own folders and quotas."""
    stored.write(path, snapshot._state(), snapshot._about)


def read(path: str, with_kernels: bool = True) -> Snapshot:
    state, about = stored.read(path)
    return Snapshot(state if with_kernels else Captured(state.files, {}, False, [], ""), about)


async def _take(session: Session, portable: bool, with_kernels: bool) -> Snapshot:
    snapshot_id = str(uuid.uuid4())
    session.require_snapshots()
    async with session.between_cells():
        gate = await session.gate()
        trail = gate.trail
        async with await session.admit(Action(code=f"take the snapshot {snapshot_id}")) as permit:
            state = await session.capture(portable, with_kernels)
            shared = (each.guest for each in session.policy.mounts if each.writable and not session.record.is_served)
            state.lost += [f"the files in {printable(each)}, which is the host's own folder" for each in shared]
            permit.result = {
                "exact": state.exact,
                "size": sum(part.size for part in state.parts()),
                "lost": state.lost[:100],
            }
    record, now = session.record, datetime.now(UTC).isoformat(timespec="seconds")
    as_given = {key: each for key, each in session.policy.to_dict().items() if key in session.policy.given()}
    if as_given.pop("extra_packages", None):  # a saved policy has no profile for them to add to
        as_given["packages"] = list(session.policy.package_set or ())
    about = stored.About(
        snapshot_id, record.sandbox_id, now, as_given, session.env, [*trail.hidden_in_output(), *trail.hidden()]
    )
    parent = _Parent(session.policy, session.backend, record.image, trail.id, trail.hidden(), gate.access.lineage)
    if state.exact and state.kernels:
        state.add_variables = _Conversion(dataclasses.replace(state), about, parent)
    return Snapshot(state, about, parent)


class _Conversion:
    """Serialises an image's variables in a sandbox of its own, which can reach nothing."""

    def __init__(self, state: Captured, about: stored.About, parent: _Parent) -> None:
        self._state, self._about, self._parent = state, about, parent
        self._turn = asyncio.Lock()

    async def __call__(self) -> None:
        async with self._turn:
            if not all(each.variables for each in self._state.kernels.values()):
                try:
                    await self._convert()
                except StockadeError as error:
                    raise SnapshotError(f"The snapshot's portable form could not be made: {error}") from error

    async def _convert(self) -> None:
        state, about, policy = self._state, self._about, self._parent.policy
        mounts = [each if each.is_layered else Mount(each.host, each.guest) for each in policy.mounts]
        # Pickling touches every object, and so copies the pages that it would otherwise share.
        policy = policy.replace(
            mounts=mounts,
            allowed_domains=(),
            secrets=None,
            memory=2 * policy.memory,
            keep_changes=False,
            idle_pause=None,
            idle_timeout=None,
            lifetime=policy.max_lifetime,
        )
        origin = _origin(state, about, self._parent)
        async with Session.apart(policy, self._parent.backend, PORTABLE_FORM, origin) as session:
            for number, kernel in state.kernels.items():
                saved, lost = await session.carrier.save_variables(number)
                kernel.variables = saved.variables
                state.lost_if_portable += map(printable, lost)


async def rollback(session: Session, snapshot: Snapshot | str) -> Restored:
    """Puts its variables and files back to those of `snapshot`, also after a crash. Every process ends.

    Its id, policy, approvals and budgets stay as they are now.
    """
    session.require_snapshots()
    found = await runtime.in_thread(lambda: resolve(snapshot)) if isinstance(snapshot, str) else resolve(snapshot)
    return await session.roll_back(origin_of(found))
