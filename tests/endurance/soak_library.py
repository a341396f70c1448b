"""The lane that uses Stockade as a library, on one backend, and kills that backend's shared processes."""

import asyncio
import collections
import contextlib
import math
import os
import signal
import time

import soak_checks
import soak_features
import soak_work
from credentials.api import Api
from gate.web import authority
from soak_lanes import ROUGH_ROUNDS, Lane, draws
from soak_work import PATIENCE, SECRET_PREFIX, SLEEP, TOKEN, Job, Wrong, echo, memory, stopped
from support.host import alive, descendants, eventually, proc_text, status_of

from stockade import BackendUnavailable, SandboxClosed, StockadeError, runtime
from stockade.sandbox.snapshot import why_not_exact

JOBS_PER_KILL = 200
JOBS_PER_STOP = 1000
VICTIMS = {"native": ["anchor", "shared_fork_server"], "landlock": ["warden"]}


class Listener(Api):
    """Forgets each request once it has been asked about, so that it adds nothing to the caller's memory."""

    def __init__(self):
        super().__init__()
        self._heard = collections.defaultdict(list)

    def heard(self, path):
        while self.requests:
            request = self.requests.pop()
            self._heard[request.path].append(request.headers.get("authorization"))
        self.peers.clear()
        return self._heard.pop(path, [])


class LibraryLane(Lane):
    shares = soak_work.SHARES | soak_features.SHARES

    async def start(self):
        self._killing, self._last_kill = asyncio.Lock(), -math.inf
        authority().cert_pem.write_to_path(roots := str(self.folder / "roots.pem"))
        os.environ["SSL_CERT_FILE"] = roots
        self.api = await asyncio.to_thread(Listener)
        if self.name == "native":
            await runtime.run_awaiting(why_not_exact())  # its answer is cached in a file
        await self._use_once()
        self._before = soak_checks.after_shutdown(self.folder)

    def each_kind(self):
        return [stopped] * (self.name == "native") + list(self.shares)

    def draw(self, number, chance):
        """A short run has kills only in round 2, among plain work."""
        for place, kind in enumerate(draws(soak_work.SHARES if number == 2 else self.shares, chance), 1):
            is_early = number == 2 and place in (1, 4, 7)
            if is_early or (number <= ROUGH_ROUNDS and place % JOBS_PER_KILL == 0):
                yield self.killed_jail
            yield stopped if place % JOBS_PER_STOP == 0 else kind

    async def attempt(self, kind, job):
        try:
            await kind(job)
        except Exception as error:
            if kind == self.killed_jail or not (self.has_killed_since(job.began) and _is_crash(error, kind, job.token)):
                raise
            self.cut_short += 1

    def has_killed_since(self, moment):
        return self._killing.locked() or self._last_kill > moment

    def emit(self, record):
        if not record.getMessage().startswith("The changes to "):  # a project's job discards those that a kill keeps
            super().emit(record)

    async def census(self):
        await self._use_once()
        return await asyncio.to_thread(soak_checks.census)

    async def finish(self):
        return await asyncio.to_thread(soak_checks.leftovers, self._before, self.folder)

    async def _use_once(self):
        """So that a jail stands, even after a kill."""
        await asyncio.to_thread(soak_checks.drop_spares)
        async with Job("", self).box() as box:
            await echo(box, "quiet")

    async def killed_jail(self, job):
        """Kills the jail under a running cell, and under whatever else is starting, running or closing."""
        async with self._killing:
            try:
                async with job.box() as box:
                    await echo(box, job.token)
                    call = asyncio.create_task(box.run_code(SLEEP))
                    await asyncio.sleep(job.random.uniform(0, 0.01))
                    family, children = _kill(job.random.choice(VICTIMS[self.name]))
                    with contextlib.suppress(SandboxClosed):
                        run = await call
                        if run.outcome != "crashed":  # the guest may live just long enough to say so
                            raise Wrong(f"a cell outlived its jail: {run!r}")
                    if not await asyncio.to_thread(eventually, lambda: not alive(family), PATIENCE / 2):
                        raise Wrong(f"processes outlived their jail: {alive(family)}")
                    _reap(family - children)
                    await asyncio.to_thread(soak_checks.drop_spares)
            finally:
                self._last_kill = time.monotonic()


def _is_crash(error, kind, token):
    """A kill never excuses a secret, or another job's token."""
    if SECRET_PREFIX in str(error) or set(TOKEN.findall(str(error))) - {token}:
        return False
    if kind in soak_features.SHARES:  # these can be cut at many points
        return isinstance(error, StockadeError | Wrong | OSError)
    if isinstance(error, Wrong):
        return "got crashed" in str(error) or "outcome='crashed'" in str(error)
    if isinstance(error, SandboxClosed):  # a memory hog may go down before it has told of its own kill
        return error.reason == "crashed" or (error.reason == "memory" and kind is memory)
    return isinstance(error, BackendUnavailable)


def _kill(role):
    """Gives the processes that must end with it, and those of them that are Stockade's to reap."""
    family = descendants(os.getpid())
    children = {pid for pid in family if status_of(pid).get("PPid") == [str(os.getpid())]}
    for child in children:  # on a busy host, a jail that was slow may stand beside its replacement
        in_role = [pid for pid in {child, *descendants(child)} if f"jail.{role}" in proc_text(pid, "cmdline")]
        if in_role:  # forks share their parent's command line, so the one to kill is the eldest
            with contextlib.suppress(ProcessLookupError):
                os.kill(min(in_role, key=soak_checks.birth), signal.SIGKILL)
    return family, children


def _reap(orphans):
    """As init would, had we not adopted them."""
    for pid in orphans:
        with contextlib.suppress(ChildProcessError):
            os.waitpid(pid, os.WNOHANG)
