"""Runs many sandboxes, some of which end badly, and checks that nothing is lost, mixed up or left.

python tests/endurance/soak.py [--sandboxes 20000] [--at-once 4] [--seed 0]
"""

import argparse
import asyncio
import collections
import contextlib
import json
import logging
import os
import random
import signal
import sys
import tempfile
import time
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1]))

import soak_checks
from soak_work import SHARES, TIGHT, Wrong, echo, memory, stopped
from support.host import alive, descendants, eventually, proc_text, status_of

from stockade import AsyncSandbox, BackendUnavailable, SandboxClosed

ROUNDS = 10
# Later rounds leave the jail alone, since killing it would also hide what it leaks.
ROUNDS_WITH_KILLS = 4
SANDBOXES_PER_KILL = 200
SANDBOXES_PER_STOP = 1000
TIMEOUT = 120


class Soak(logging.Handler):
    def __init__(self, seed):
        super().__init__(logging.WARNING)
        self.seed = seed
        self.counts = collections.Counter()
        self.problems = []
        self._killing = asyncio.Lock()
        self._kills_ended = 0

    def emit(self, record):
        """asyncio and Stockade log what goes wrong outside any call."""
        self.problems.append(f"logged: {self.format(record)}")

    async def round(self, number, size, at_once):
        chance = random.Random(f"{self.seed}/{number}")
        kills = -(-size // SANDBOXES_PER_KILL) if number < ROUNDS_WITH_KILLS else 0
        stops = size // SANDBOXES_PER_STOP or number == ROUNDS_WITH_KILLS
        jobs = [self.killed_jail] * kills + [stopped] * stops + list(SHARES)
        jobs = [*jobs, *chance.choices(list(SHARES), SHARES.values(), k=max(0, size - len(jobs)))][:size]
        chance.shuffle(jobs)
        queue = enumerate(jobs)

        async def work():
            for place, job in queue:
                await self._one(job, f"token-{self.seed}-{number}-{place}")

        await asyncio.gather(*(work() for _ in range(at_once)))

    async def _one(self, job, token):
        kills_before = self._kills_ended
        self.counts[job.__name__] += 1
        try:
            async with asyncio.timeout(TIMEOUT):
                await job(token, random.Random(token))
        except Exception as error:
            met_a_kill = self._killing.locked() or self._kills_ended > kills_before
            if met_a_kill and job != self.killed_jail and _is_crash(error, job):
                self.counts["of those, ended by another's kill"] += 1
            else:
                self.problems.append(f"{job.__name__} {token}: {error!r}")

    async def killed_jail(self, token, chance):
        """Kills the jail under a running cell, and under whatever else is starting, running or closing."""
        async with self._killing:
            try:
                async with AsyncSandbox(backend="native") as box:
                    await echo(box, token)
                    call = asyncio.create_task(box.run_code("import time; time.sleep(60)"))
                    await asyncio.sleep(chance.uniform(0, 0.01))
                    family, children = _kill(chance.choice(["anchor", "shared_fork_server"]))
                    with contextlib.suppress(SandboxClosed):
                        run = await call
                        if run.outcome != "crashed":  # the guest may live just long enough to say so
                            raise Wrong(f"a cell outlived its jail: {run!r}")
                    if not await asyncio.to_thread(eventually, lambda: not alive(family)):
                        raise Wrong(f"processes outlived their jail: {alive(family)}")
                    _reap(family - children)
                    await asyncio.to_thread(soak_checks.settle)
            finally:
                self._kills_ended += 1


def _is_crash(error, job):
    if isinstance(error, Wrong):
        return "got crashed" in str(error) or "outcome='crashed'" in str(error)
    if isinstance(error, SandboxClosed):  # a memory hog may go down before it has told of its own kill
        return error.reason == "crashed" or (error.reason == "memory" and job is memory)
    return isinstance(error, BackendUnavailable)


def _kill(role):
    """Gives the processes that must end with it, and those of them that are Stockade's to reap."""
    family = descendants(os.getpid())
    children = {pid for pid in family if status_of(pid).get("PPid") == [str(os.getpid())]}
    # Forks share their parent's command line, so the one to kill is the eldest.
    victim = min((pid for pid in family if f"jail.{role}" in proc_text(pid, "cmdline")), key=soak_checks.birth)
    os.kill(victim, signal.SIGKILL)
    return family, children


def _reap(orphans):
    """As init would, had we not adopted them."""
    for pid in orphans:
        with contextlib.suppress(ChildProcessError):
            os.waitpid(pid, os.WNOHANG)


async def quiet_census():
    """With the same spares standing each time, and none that a kill has left dead."""
    for policy in [{}, TIGHT] * 3:
        async with AsyncSandbox(backend="native", **policy) as box:
            await echo(box, "quiet")
    return await asyncio.to_thread(soak_checks.census), dict(box.info().limits)


async def soak(sandboxes, at_once, seed, folder):
    run, began = Soak(seed), time.monotonic()
    logging.getLogger().addHandler(run)
    soak_checks.adopt_orphans()
    await quiet_census()
    before = soak_checks.after_shutdown(folder)
    censuses = []
    for number in range(ROUNDS):
        await run.round(number, len(range(number, sandboxes, ROUNDS)), at_once)
        census, limits = await quiet_census()
        censuses.append(census)
        print(f"round {number + 1} at {time.monotonic() - began:.0f} s: {census}", file=sys.stderr, flush=True)
    run.problems += soak_checks.growth(censuses[ROUNDS_WITH_KILLS:])
    run.problems += soak_checks.leftovers(before, folder)
    records, problems = soak_checks.audit()
    return {
        "seconds": round(time.monotonic() - began),
        "limits": limits,
        "sandboxes": run.counts,
        "audit_records": records,
        "rounds": censuses,
        "problems": run.problems + problems,
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--sandboxes", type=int, default=20_000)
    parser.add_argument("--at-once", type=int, default=4)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    if options.sandboxes < ROUNDS or options.at_once < 1:
        parser.error(f"--sandboxes must be at least {ROUNDS}, and --at-once at least 1")
    with tempfile.TemporaryDirectory(prefix="soak-") as folder, contextlib.chdir(folder):
        # Wherever a file might be left, it is in this folder.
        os.environ.update(STOCKADE_HOME=folder, HOME=folder, TMPDIR=folder)
        tempfile.tempdir = folder
        report = asyncio.run(soak(options.sandboxes, options.at_once, options.seed, Path(folder)))
    print(json.dumps(report, indent=2))
    return 1 if report["problems"] else 0


if __name__ == "__main__":
    sys.exit(main())
