"""The soak's plain work with one sandbox. Each job has a token of its own, and must get just that back."""

import asyncio
import ctypes
import random
import re
import time
from dataclasses import dataclass
from typing import Any

from stockade import AsyncSandbox

# Seconds for anything that should end. Only a hang takes this long, even on a busy host.
PATIENCE = 900
TOKEN = re.compile(r"token-\w+-\d+-\d{8}")
SECRET_PREFIX = "made-up-soak-secret-"
TIGHT = {"memory": "64m", "processes": 16}
SLEEP = f"import time; time.sleep({2 * PATIENCE})"
# Both floods are bounded here, in case the sandbox's limit does not hold.
HOG = "held = b'x' * (192 << 20)"
FLOOD = f"""
import os, time
started = 0
try:
    while started < 48:
        if os.fork() == 0:
            os.setsid()
            time.sleep({PATIENCE})
            os._exit(0)
        started += 1
except BlockingIOError:
    pass
started
"""
# Leaves a variable and a file in each of a sandbox's folders, and prints all such marks that it then finds.
MARK = """
import os
marks = [*globals().get("marks", []), {0!r}]
print(*marks)
for folder in (".", os.environ["HOME"], os.environ.get("TMPDIR", "/tmp")):
    open(f"{{folder}}/{0}", "w").close()
    print(*sorted(name for name in os.listdir(folder) if name.startswith("token-")))
"""


class Wrong(Exception):
    """A check failed."""


@dataclass
class Job:
    token: str
    lane: Any

    def __post_init__(self):
        self.random, self.began = random.Random(self.token), time.monotonic()

    def box(self, **keys):
        return AsyncSandbox(**{"backend": self.lane.name, "timeout": PATIENCE, **keys})


def same(what, found, expected):
    if found != expected:
        raise Wrong(f"{what}: expected {expected!r:.300}, got {found!r:.300}")


def expect(run, outcome, stdout):
    if (run.outcome, run.stdout) != (outcome, stdout):
        said = run.error, run.stderr[-300:]
        raise Wrong(f"expected {outcome} and {stdout!r}, got {run.outcome} and {run.stdout!r} {said}")


async def echo(box, token):
    expect(await box.run_code(f"print({token!r})"), "ok", f"{token}\n")


def marking(token, history):
    """The cell that leaves the last mark of `history`, and its output if the sandbox has those marks and no others."""
    marks = [f"{token}.{step}" for step in history]
    return MARK.format(marks[-1]), f"{' '.join(marks)}\n" + f"{' '.join(sorted(marks))}\n" * 3


async def mark(box, token, *history):
    code, output = marking(token, history)
    expect(await box.run_code(code), "ok", output)


async def cell(job):
    async with job.box() as box:
        await mark(box, job.token, "first")
        await mark(box, job.token, "first", "second")


async def script(job):
    async with job.box() as box:
        expect(await box.run_script("print(input())", stdin=job.token), "ok", f"{job.token}\n")


async def command(job):
    async with job.box() as box:
        expect(await box.commands.run(f"ls; setsid sleep {PATIENCE} & echo {job.token}"), "ok", f"{job.token}\n")


async def files(job):
    content = job.token * job.random.choice([1, 100, 20_000])
    async with job.box() as box, job.box() as neighbour:
        await box.files.write("mine", content)
        same("a file", await box.files.read_text("mine"), content)
        peek = f"cat mine {box.info().workspace}/mine 2>&-; echo {job.token}"
        expect(await neighbour.commands.run(peek), "ok", f"{job.token}\n")


async def error(job):
    async with job.box() as box:
        expect(await box.run_code(f"print({job.token!r}); 1 / 0"), "error", f"{job.token}\n")


async def timeout(job):
    async with job.box() as box:
        await box.run_code("import time")
        code = f"print({job.token!r}, end=''); " + job.random.choice([SLEEP, "any(0 for _ in range(10**9))"])
        run = await box.run_code(code, timeout=0.05)
        # On a busy host the time can be up before the print.
        expect(run, "timeout", run.stdout and job.token)
        await echo(box, job.token)


async def memory(job):
    async with job.box(**TIGHT) as box:
        # A watchdog needs the time to look.
        expect(await box.run_code(f"print({job.token!r}, flush=True); {HOG}; {SLEEP}"), "memory", f"{job.token}\n")
        await echo(box, job.token)


async def flood(job):
    async with job.box(**TIGHT) as box:
        run = await box.run_code(f"print({job.token!r}, flush=True){FLOOD}")
        expect(run, "ok", f"{job.token}\n")
        if not 0 < int(run.results[0].text) < TIGHT["processes"]:
            raise Wrong(f"a flood started {run.results[0].text} processes")


async def cancelled(job):
    """The cancel falls anywhere from before the start to well into the call."""
    box = job.box()
    try:
        verb = job.random.choice([box.run_code, box.run_script, box.commands.run])
        call = asyncio.create_task(verb(f"sleep {PATIENCE}" if verb.__name__ == "run" else SLEEP))
        await asyncio.sleep(10 ** job.random.uniform(-4, -1))
        call.cancel()
        await asyncio.wait([call])
        if not call.cancelled():
            raise Wrong(f"a cancelled call gave {call.result()!r}")
        await echo(box, job.token)
    finally:
        await box.close()


async def burst(job):
    async with job.box() as box:
        count = job.random.choice([10, 30, 100])
        scripts = [box.run_script(f"print({job.token!r}, {number})") for number in range(count)]
        for number, run in enumerate(await asyncio.gather(*scripts)):
            expect(run, "ok", f"{job.token} {number}\n")


async def stopped(job):
    """Stops the whole caller, with all its other sandboxes, for longer than a command's timeout and its backstop."""
    async with job.box() as box:
        process = await box.commands.start(f"sleep 0.1; echo {job.token}", timeout=2)
        ctypes.PyDLL(None).sleep(8)  # it keeps the GIL. A signal would make the user's shell take the terminal back.
        run = await process.wait()
        if run.outcome != "timeout" or run.duration < 2:  # by the guest's own clock, a busy host can take that long
            expect(run, "ok", f"{job.token}\n")
        await echo(box, job.token)


SHARES = {
    cell: 25,
    script: 8,
    command: 8,
    files: 6,
    error: 3,
    timeout: 4,
    memory: 2,
    flood: 2,
    cancelled: 8,
    burst: 0.5,
}
