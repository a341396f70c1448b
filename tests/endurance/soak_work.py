"""What the soak does with one sandbox. Each is given a token of its own, and must get just that back."""

import asyncio
import ctypes

from stockade import AsyncSandbox

TIGHT = {"memory": "64m", "processes": 16}
# Both floods are bounded here, in case the sandbox's limit does not hold.
HOG = "held = b'x' * (192 << 20)"
FLOOD = """
import os, time
started = 0
try:
    while started < 48:
        if os.fork() == 0:
            os.setsid()
            time.sleep(60)
            os._exit(0)
        started += 1
except BlockingIOError:
    pass
started
"""


class Wrong(Exception):
    """A check failed."""


def expect(run, outcome, stdout):
    if (run.outcome, run.stdout) != (outcome, stdout):
        raise Wrong(f"expected {outcome} and {stdout!r}, got {run.outcome} and {run.stdout!r} ({run.error})")


async def echo(box, token):
    expect(await box.run_code(f"print({token!r})"), "ok", f"{token}\n")


async def cell(token, random):
    async with AsyncSandbox(backend="native") as box:
        expect(await box.run_code(f"print('token' in dir()); token = {token!r}"), "ok", "False\n")
        expect(await box.run_code("print(token)"), "ok", f"{token}\n")


async def script(token, random):
    async with AsyncSandbox(backend="native") as box:
        expect(await box.run_script("print(input())", stdin=token), "ok", f"{token}\n")


async def command(token, random):
    async with AsyncSandbox(backend="native") as box:
        expect(await box.commands.run(f"ls; setsid sleep 60 & echo {token}"), "ok", f"{token}\n")


async def files(token, random):
    content = token * random.choice([1, 100, 30_000])
    async with AsyncSandbox(backend="native") as box:
        await box.files.write("mine", content)
        if await box.files.read_text("mine") != content:
            raise Wrong("a file came back changed")


async def error(token, random):
    async with AsyncSandbox(backend="native") as box:
        expect(await box.run_code(f"print({token!r}); 1 / 0"), "error", f"{token}\n")


async def timeout(token, random):
    async with AsyncSandbox(backend="native") as box:
        await box.run_code("import time")
        code = f"print({token!r}, end=''); " + random.choice(["time.sleep(60)", "any(0 for _ in range(10**9))"])
        run = await box.run_code(code, timeout=0.05)
        # On a busy host the time can be up before the print.
        expect(run, "timeout", run.stdout and token)
        await echo(box, token)


async def memory(token, random):
    async with AsyncSandbox(backend="native", **TIGHT) as box:
        # A watchdog needs the time to look.
        run = await box.run_code(f"print({token!r}, flush=True); {HOG}; import time; time.sleep(20)")
        expect(run, "memory", f"{token}\n")
        await echo(box, token)


async def flood(token, random):
    async with AsyncSandbox(backend="native", **TIGHT) as box:
        run = await box.run_code(f"print({token!r}, flush=True){FLOOD}")
        expect(run, "ok", f"{token}\n")
        if not 0 < int(run.results[0].text) < TIGHT["processes"]:
            raise Wrong(f"a flood started {run.results[0].text} processes")


async def cancelled(token, random):
    """The cancel falls anywhere from before the start to well into the call."""
    box = AsyncSandbox(backend="native")
    try:
        verb = random.choice([box.run_code, box.run_script, box.commands.run])
        call = asyncio.create_task(verb("sleep 60" if verb.__name__ == "run" else "import time; time.sleep(60)"))
        await asyncio.sleep(10 ** random.uniform(-4, -1))
        call.cancel()
        await asyncio.wait([call])
        if not call.cancelled():
            raise Wrong(f"a cancelled call gave {call.result()!r}")
        await echo(box, token)
    finally:
        await box.close()


async def burst(token, random):
    async with AsyncSandbox(backend="native", timeout=100) as box:
        scripts = [box.run_script(f"print({token!r}, {number})") for number in range(random.choice([10, 30, 100]))]
        for number, run in enumerate(await asyncio.gather(*scripts)):
            expect(run, "ok", f"{token} {number}\n")


async def stopped(token, random):
    """Stops the whole caller, with all its other sandboxes, for longer than a command's timeout and its backstop."""
    async with AsyncSandbox(backend="native") as box:
        process = await box.commands.start(f"sleep 0.1; echo {token}", timeout=2)
        ctypes.PyDLL(None).sleep(8)  # it keeps the GIL. A signal would make the user's shell take the terminal back.
        expect(await process.wait(), "ok", f"{token}\n")
        await echo(box, token)


SHARES = {
    cell: 45,
    script: 10,
    command: 12,
    files: 10,
    error: 4,
    timeout: 5,
    memory: 2,
    flood: 2,
    cancelled: 10,
    burst: 0.5,
}
