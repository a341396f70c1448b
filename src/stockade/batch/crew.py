"""The jobs under way. It lives on the runtime's thread, so a job crosses threads only on its way in and out."""

import asyncio
import dataclasses
import os
import sys
from collections import deque

from stockade import runtime
from stockade.batch.attempt import Terms, run_job
from stockade.batch.jobs import Job, JobResult
from stockade.errors import StockadeError
from stockade.sandbox.pool import Pool


class Crew:
    """At most `concurrency` jobs run, and as many results again wait for the consumer. Past that, `submit` waits."""

    def __init__(self, terms: Terms, concurrency: int) -> None:
        self._terms = terms
        self._given_backend = terms.backend
        self._concurrency = concurrency
        self._runtime = runtime.current()
        self._running: set[asyncio.Task[None]] = set()
        self._ready: deque[JobResult] = deque()
        self._changed = asyncio.Event()
        self._takes_jobs = True
        # For the consumer to raise at the end. A source's SystemExit, raised here, would stop the runtime's loop.
        self.failure: BaseException | None = None
        self._stopping: asyncio.Task[None] | None = None

    async def start(self) -> None:
        self._caller = runtime.detached_caller()
        self._pool = self._runtime.local(Pool)  # made first, so that at exit it is shut down after us
        self._terms = dataclasses.replace(self._terms, backend=self._given_backend.for_many(self._concurrency))
        self._runtime.at_exit.append(self.stop)

    async def submit(self, job: Job | JobResult) -> bool:
        """False once no more jobs are wanted."""
        while self._takes_jobs and not self._has_room():
            await self._next_change()
        if self._takes_jobs and isinstance(job, JobResult):
            self._ready.append(job)
            self._changed.set()
        elif self._takes_jobs and isinstance(job, Job):
            task = self._runtime.spawn(self._run(job), self._caller)
            self._running.add(task)
            task.add_done_callback(self._finished)
        return self._takes_jobs

    async def end_input(self, failure: BaseException | None = None) -> None:
        """The jobs under way still finish."""
        self._takes_jobs = False
        self.failure = self.failure or failure
        self._changed.set()

    async def collect(self) -> list[JobResult]:
        """Waits for some results. There are none once the batch is over."""
        while not self._ready and (self._takes_jobs or self._running):
            await self._next_change()
        results = list(self._ready)
        self._ready.clear()
        self._changed.set()
        return results

    async def stop(self) -> None:
        """Ends the jobs under way, which get no result, and releases what the backend took for this batch."""
        self._stopping = self._stopping or self._runtime.spawn(self._stop())
        await asyncio.shield(self._stopping)

    def stop_from_outside(self) -> None:
        """Safe on any thread and at any moment, since garbage collection may be what calls it."""
        if sys.is_finalizing() or self._runtime.pid != os.getpid():
            return
        if _running_loop() is self._runtime.loop:
            self._runtime.spawn_soon(self.stop)
        else:
            runtime.run_blocking(self.stop())

    async def _stop(self) -> None:
        await self.end_input()
        for task in self._running:
            task.cancel()
        if self._running:
            await asyncio.wait(self._running)
        try:
            if self._terms.backend is not self._given_backend:
                await self._pool.release(self._terms.backend)
        finally:
            if self.stop in self._runtime.at_exit:
                self._runtime.at_exit.remove(self.stop)

    async def _run(self, job: Job) -> None:
        try:
            self._ready.append(await run_job(job, self._terms))
        except Exception as error:
            await self.end_input(error)

    def _finished(self, task: asyncio.Task[None]) -> None:
        self._running.discard(task)
        if task.cancelled():  # so a job has no result, and the batch must not look complete
            self._takes_jobs = False
            self.failure = self.failure or StockadeError("The batch was stopped while jobs were under way.")
        self._changed.set()

    def _has_room(self) -> bool:
        return len(self._running) < self._concurrency and len(self._ready) < self._concurrency

    async def _next_change(self) -> None:
        self._changed.clear()
        await self._changed.wait()


def _running_loop() -> asyncio.AbstractEventLoop | None:
    try:
        return asyncio.get_running_loop()
    except RuntimeError:
        return None
