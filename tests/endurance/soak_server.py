"""The lane that uses `stockade serve` through E2B's SDK, and restarts it under sandboxes that must outlive it."""

import asyncio
import contextlib
import itertools
import os
import signal

import soak_checks
from e2b_code_interpreter import AsyncSandbox
from soak_lanes import ROUGH_ROUNDS, Lane
from soak_work import PATIENCE, Wrong, marking, same
from support.host import alive, cgroups_of, descendants, eventually
from support.served import serving

JOBS_PER_RESTART = 20
RESIDENTS = 3
DAY = 86_400
# Spares come and go by the clock, and nothing outside the server can drop them for a count.
CONFIG = """
backend = "native"
[backends.native]
spares = 0
[templates.code-interpreter-v1]
strict_limits = false
"""
# The server loads this as sitecustomize, so that garbage and free memory are not taken for growth.
COUNTER = """
import ctypes, gc, os, signal
def count(*_):
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    os.symlink(str(len(gc.get_objects())), os.path.join(os.path.dirname(__file__), "objects"))
signal.signal(signal.SIGUSR1, count)
"""
WEB = """
import http.server, threading
web = http.server.HTTPServer(("127.0.0.1", 3000), http.server.SimpleHTTPRequestHandler)
threading.Thread(target=web.serve_forever).start()
"""


async def mark(sandbox, token, *history, first="", on_stdout=None):
    code, output = marking(token, history)
    run = await sandbox.run_code(first + code, timeout=PATIENCE, on_stdout=on_stdout)
    same("a cell", (run.error, "".join(run.logs.stdout).lstrip(), run.logs.stderr), (None, output, []))


@contextlib.asynccontextmanager
async def _created(job, template=None):
    sandbox = await AsyncSandbox.create(template, timeout=PATIENCE, **job.lane.sdk)
    try:
        yield sandbox
    finally:
        same("a kill", await sandbox.kill(), True)


async def calls(job):
    async with _created(job) as sandbox:
        await mark(sandbox, job.token, "first")
        await sandbox.files.write("/workspace/mine", job.token)
        same("a command", (await sandbox.commands.run("cat /workspace/mine", timeout=PATIENCE)).stdout, job.token)
        same("a file", await sandbox.files.read("/workspace/mine"), job.token)


async def paused(job):
    async with _created(job) as sandbox:
        await mark(sandbox, job.token, "before")
        same("a pause", await sandbox.pause(), True)
        await mark(await sandbox.connect(timeout=PATIENCE), job.token, "before", "after")


async def forked(job):
    async with _created(job) as sandbox:
        await mark(sandbox, job.token, "parent")
        (child,) = await sandbox.fork(timeout=PATIENCE)
        if isinstance(child, Exception):
            raise child
        async with child:
            await mark(child, job.token, "parent", "child")
            await mark(sandbox, job.token, "parent", "later")


async def port(job):
    async with _created(job) as sandbox:
        await sandbox.files.write("mine", job.token)
        same("a cell's error", (await sandbox.run_code(WEB, timeout=PATIENCE)).error, None)

        def visit():
            with job.lane.served.client() as client:
                return client.get("/mine", headers={"Host": sandbox.get_host(3000)}, timeout=PATIENCE).text

        same("a page", await asyncio.to_thread(visit), job.token)


SHARES = {calls: 12, paused: 1, forked: 1, port: 2}


class ServerLane(Lane):
    shares = SHARES
    # It remembers how its last 2,000 sandboxes ended, and the SDK keeps a varying number of connections open.
    slack = soak_checks.SLACK | {"caller_kib": 8192, "objects": 5000, "descriptors": 16}

    async def start(self):
        self.served, self._running = None, contextlib.ExitStack()
        self._residents = {}  # by token, the sandbox's id and its marks
        (self.folder / "sitecustomize.py").write_text(COUNTER)
        await self._start_server()

    async def round(self, number, queue):
        if not 1 < number <= ROUGH_ROUNDS:
            await super().round(number, queue)
            return
        while batch := list(itertools.islice(queue, JOBS_PER_RESTART + 1)):
            await super().round(number, iter(batch[1:]))
            if number == 2 or len(batch) > JOBS_PER_RESTART:  # the shortest run has one restart
                is_kill = self.counts["restarted"] > 2 * self.counts["killed_and_restarted"]
                await self.do(self.killed_and_restarted if is_kill else self.restarted, batch[0][1])

    async def restarted(self, job):
        """SIGTERM comes while each resident runs a cell, which must still end once, with its own output."""

        async def mark_slowly(token, begun):
            try:
                pause = "import time; print(flush=True); time.sleep(0.3)"
                await self._visit(token, first=pause, on_stdout=lambda _: begun.set())
            finally:
                begun.set()

        await self._admit(job)
        events = {token: asyncio.Event() for token in self._residents}
        cells = asyncio.gather(*itertools.starmap(mark_slowly, events.items()))
        for begun in events.values():
            await begun.wait()
        await self._restart(signal.SIGTERM)
        await cells
        await self._visit_all()

    async def killed_and_restarted(self, job):
        """Only paused sandboxes outlive a SIGKILL."""
        await self._admit(job)
        for sandbox_id, _ in self._residents.values():
            await AsyncSandbox.pause(sandbox_id, **self.sdk)
        await self._restart(signal.SIGKILL)
        await self._visit_all()

    async def census(self):
        sandbox = await AsyncSandbox.create(timeout=PATIENCE, **self.sdk)  # so that a jail stands
        await sandbox.kill()
        (counted := self.folder / "objects").unlink(missing_ok=True)
        self.served.process.send_signal(signal.SIGUSR1)
        await asyncio.to_thread(eventually, counted.is_symlink, PATIENCE)
        counts = await asyncio.to_thread(soak_checks.census_of, self.served.process.pid)
        return {**counts, "objects": int(os.readlink(counted))}

    async def finish(self):
        await self.do(self.last_visit, "")
        await asyncio.to_thread(self._stop_server, signal.SIGTERM)
        stores = [*self.folder.glob("tmp/*"), *self.served.home.glob("server*/*/*"), *self.served.home.glob("snap*/*")]
        left = {"files": stores, "mounts": soak_checks.mounts(os.getpid(), self.folder)}
        return [f"{name} left: {sorted(map(str, found))[:10]}" for name, found in left.items() if found]

    async def last_visit(self, job):
        await self._visit_all()
        while self._residents:
            await self._evict()

    async def _admit(self, job):
        if len(self._residents) == RESIDENTS:
            await self._evict()
        sandbox = await AsyncSandbox.create(timeout=DAY, **self.sdk)
        self._residents[job.token] = sandbox.sandbox_id, []
        await self._visit(job.token)

    async def _evict(self):
        sandbox_id, _ = self._residents.pop(next(iter(self._residents)))
        same("a kill", await AsyncSandbox.kill(sandbox_id, **self.sdk), True)

    async def _visit(self, token, **options):
        sandbox_id, history = self._residents[token]
        history.append(len(history))
        await mark(await AsyncSandbox.connect(sandbox_id, timeout=DAY, **self.sdk), token, *history, **options)

    async def _visit_all(self):
        listed = {each.sandbox_id for each in await AsyncSandbox.list(**self.sdk).next_items()}
        same("the server's sandboxes", listed, {sandbox_id for sandbox_id, _ in self._residents.values()})
        for token in self._residents:
            await self._visit(token)

    async def _restart(self, number):
        await asyncio.to_thread(self._stop_server, number)
        await self._start_server()

    async def _start_server(self):
        """On a new port, since another program may have taken the old one."""
        flags = f"--drain={PATIENCE}", f"--save-time={PATIENCE}"
        env, key = {"PYTHONPATH": str(self.folder)}, self.served and self.served.key
        server = serving(self.folder, CONFIG, *flags, env=env, key=key, timeout=PATIENCE)
        self.served = await asyncio.to_thread(self._running.enter_context, server)
        self.sdk = {**self.served.sdk, "request_timeout": PATIENCE}
        with self.served.client() as client:
            if not await asyncio.to_thread(eventually, lambda: client.get("/ready").status_code == 200, PATIENCE):
                raise Wrong("the server did not become ready")

    def _stop_server(self, number):
        process = self.served.process
        cgroups = cgroups_of(process.pid)  # by name, since its pid may soon be another's
        process.send_signal(number)
        with self._running:
            status = process.wait(PATIENCE)
        if status != (-number if number == signal.SIGKILL else 0):
            self.complain(f"the server exited with {status}")
        if any(word in (log := self.served.log.read_text()) for word in ("Traceback", "WARNING", "ERROR")):
            self.complain(f"the server logged: {log[-3000:]}")

        def left():
            return [*alive(descendants(os.getpid())), *filter(os.path.exists, cgroups)]

        if not eventually(lambda: not left(), soak_checks.TIMEOUT):
            self.complain(f"processes or cgroups outlived the server: {left()}")
        with contextlib.suppress(ChildProcessError):  # as init would, had we not adopted them
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass
