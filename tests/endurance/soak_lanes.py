"""A lane of the soak: one process that does ten rounds of jobs, and counts what it holds after each."""

import asyncio
import collections
import faulthandler
import itertools
import logging
import random
import sys
import time
import traceback

import soak_checks
from soak_work import PATIENCE, Job

ROUNDS = 10
# Kills and restarts come only in these, since they would also hide what a jail or a server leaks.
ROUGH_ROUNDS = 4


class Lane(logging.Handler):
    """A subclass has `shares`, and says how to start, count and finish."""

    slack = soak_checks.SLACK

    def __init__(self, name, folder, options):
        super().__init__(logging.WARNING)
        self.name, self.folder, self.options = name, folder, options
        self.counts = collections.Counter()
        self.cut_short = 0  # jobs that another one ended, by a kill
        self.problems = []

    def emit(self, record):
        """asyncio and Stockade log what goes wrong outside any call."""
        self.complain(f"logged: {self.format(record)}")

    def complain(self, problem, stack=""):
        self.problems.append(problem)
        self._say(f"PROBLEM {problem:.1000}\n{stack}")

    async def run(self, jobs):
        began, censuses = time.monotonic(), []
        logging.getLogger().addHandler(self)
        logging.captureWarnings(True)
        soak_checks.adopt_orphans()
        await self.start()
        for number in range(1, ROUNDS + 1):
            chance = random.Random(f"{self.options.seed}/{self.name}/{number}")
            drawn = self.draw(number, chance)
            if number == 1:  # so that every kind is done, and all that it imports is loaded before memory is compared
                drawn = self.each_kind()
            elif self.options.minutes:
                drawn = _until(began + self.options.minutes * 60 * number / ROUNDS, drawn)
            else:
                drawn = itertools.islice(drawn, len(range(number - 2, jobs, ROUNDS - 1)))
            tokens = (f"token-{self.options.seed}-{number}-{place:08}" for place in itertools.count())
            await self.round(number, zip(drawn, tokens, strict=False))
            censuses.append(await self.census())
            state = f"{self.counts.total()} jobs, {len(self.problems)} problems, {censuses[-1]}"
            self._say(f"round {number} at {time.monotonic() - began:.0f} s: {state}")
        self.problems += soak_checks.growth(censuses[ROUGH_ROUNDS:], self.slack) + await self.finish()
        records, problems = soak_checks.audit()
        return {
            "jobs": self.counts,
            "cut_short": self.cut_short,
            "audit_records": records,
            "rounds": censuses,
            "problems": self.problems + problems,
        }

    def each_kind(self):
        return list(self.shares)

    def draw(self, number, chance):
        return draws(self.shares, chance)

    async def round(self, number, queue):
        async def work():
            for kind, token in queue:
                await self.do(kind, token)

        await asyncio.gather(*(work() for _ in range(self.options.at_once)))

    async def do(self, kind, token):
        self.counts[kind.__name__] += 1
        faulthandler.dump_traceback_later(2 * PATIENCE, exit=True)  # for a hang that no cancel ends
        try:
            async with asyncio.timeout(PATIENCE):
                await self.attempt(kind, Job(token, self))
        except Exception as error:
            self.complain(f"{kind.__name__} {token}: {type(error).__name__}: {error}", traceback.format_exc())

    async def attempt(self, kind, job):
        await kind(job)

    def _say(self, line):
        sys.stderr.write(f"{self.name}: {line}\n")


def draws(shares, chance):
    while True:
        yield from chance.choices(list(shares), shares.values())


def _until(deadline, drawn):
    return itertools.takewhile(lambda _: time.monotonic() < deadline, drawn)
