"""`run_many` and `run_many_async`: they feed jobs to a bounded queue on the runtime's thread, and yield its results."""

import asyncio
import contextvars
import copy
import dataclasses
import os
import sys
import threading
from collections import deque
from collections.abc import AsyncGenerator, AsyncIterable, Generator, Iterable, Mapping
from functools import partial
from typing import Any

from stockade import backends, runtime
from stockade.backends.base import Backend
from stockade.batch.jobs import BatchSettings, Job, JobResult, job_or_refusal, run_job
from stockade.errors import StockadeError
from stockade.gate.approval import Approver
from stockade.policy import Policy
from stockade.sandbox import arguments
from stockade.sandbox import snapshot as snapshots
from stockade.sandbox.facades import AsyncSandbox, offer_of
from stockade.sandbox.pool import Pool
from stockade.sandbox.snapshot import Snapshot

JobLike = Job | Mapping[str, Any]

_MOST_AT_ONCE = 100_000


class JobQueue:
    """The jobs under way. Its coroutines run on the runtime's thread.

    At most `concurrency` jobs run, and as many results wait for the consumer. Past that, `submit` waits.
    """

    def __init__(self, settings: BatchSettings, concurrency: int | None) -> None:
        if concurrency is not None and (type(concurrency) is not int or not 1 <= concurrency <= _MOST_AT_ONCE):
            arguments.refuse("concurrency", f"a whole number from 1 to {_MOST_AT_ONCE:,}", concurrency)
        self._settings = settings
        self._given_backend = settings.backend
        self._concurrency = concurrency or usable_cores()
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
        self._settings = dataclasses.replace(self._settings, backend=self._given_backend.for_many(self._concurrency))
        self._runtime.at_exit.append(self.stop)

    async def submit(self, job: Job | JobResult) -> bool:
        """False once no more jobs are wanted. A malformed job is queued as its refusal."""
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
            if self._settings.backend is not self._given_backend:
                await self._pool.release(self._settings.backend)
        finally:
            if self.stop in self._runtime.at_exit:
                self._runtime.at_exit.remove(self.stop)

    async def _run(self, job: Job) -> None:
        try:
            self._ready.append(await run_job(job, self._settings))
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


def run_many(
    jobs: Iterable[JobLike],
    policy: Policy | str | os.PathLike[str] | None = None,
    *,
    backend: str | Backend = "auto",
    concurrency: int | None = None,
    env: Mapping[str, str] | None = None,
    image: str | None = None,
    approver: Approver | None = None,
    metadata: Mapping[str, Any] | None = None,
    snapshot: Snapshot | str | None = None,
    **overrides: Any,
) -> Generator[JobResult, None, None]:
    """Runs each job as `run_script` does, in a sandbox of its own, and yields the results as they finish.

    `jobs` is read as room comes free, on another thread. `concurrency` is the number of cores unless given, and the
    other arguments are those of `Sandbox`. Closing the iterator, or dropping it, ends the jobs under way.
    With a `snapshot`, each sandbox starts from that, and a job's code runs as a cell among its variables.
    """
    _check_jobs(jobs, Iterable)
    settings = checked_settings(policy, backend, env, image, approver, metadata, overrides, snapshot)
    return results_of(jobs, JobQueue(settings, concurrency))


def run_many_async(
    jobs: Iterable[JobLike] | AsyncIterable[JobLike],
    policy: Policy | str | os.PathLike[str] | None = None,
    *,
    backend: str | Backend = "auto",
    concurrency: int | None = None,
    env: Mapping[str, str] | None = None,
    image: str | None = None,
    approver: Approver | None = None,
    metadata: Mapping[str, Any] | None = None,
    snapshot: Snapshot | str | None = None,
    **overrides: Any,
) -> AsyncGenerator[JobResult, None]:
    """`run_many` for `async for`. `jobs` may also be an async iterable, which is read in the caller's event loop."""
    _check_jobs(jobs, Iterable, AsyncIterable)
    settings = checked_settings(policy, backend, env, image, approver, metadata, overrides, snapshot)
    return _results_async(jobs, JobQueue(settings, concurrency))


def checked_settings(
    policy: Policy | str | os.PathLike[str] | None,
    backend: str | Backend,
    env: Mapping[str, str] | None,
    image: str | None,
    approver: Approver | None,
    metadata: Mapping[str, Any] | None,
    overrides: dict[str, Any],
    snapshot: Snapshot | str | None = None,
) -> BatchSettings:
    if snapshot is not None:
        snapshot = copy.copy(snapshots.resolve(snapshot))  # the caller may close its own before the last job starts
        if backend == "auto" and (place := snapshots.place_of(snapshot)):
            backend, image = place[0], image or place[1]
    chosen = backends.choose(backend)
    new = partial(AsyncSandbox, env=arguments.env(env), approver=approver, image=image, snapshot=snapshot)
    # It is never started. It checks the arguments, so that a bad one is raised here and not once for each job.
    model = new(policy, backend=chosen, metadata=metadata, **overrides)
    offered = {key: overrides[key] for key in ("functions", "guest_tools", "mcp_config") if key in overrides}
    new = partial(new, metadata=model.metadata, **offered)
    return BatchSettings(model.policy, chosen, new, calls_out=bool(offer_of(model)))


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def results_of(jobs: Iterable[JobLike], queue: JobQueue) -> Generator[JobResult, None, None]:
    try:
        runtime.run_blocking(queue.start())
        _feed_from_a_thread(jobs, queue)
        while results := runtime.run_blocking(queue.collect()):
            yield from results
        if queue.failure:
            raise queue.failure
    finally:
        queue.stop_from_outside()


async def _results_async(
    jobs: Iterable[JobLike] | AsyncIterable[JobLike], queue: JobQueue
) -> AsyncGenerator[JobResult, None]:
    feeding = None
    try:
        await runtime.run_awaiting(queue.start())
        if isinstance(jobs, AsyncIterable):
            feeding = asyncio.create_task(_feed(jobs, queue))
        else:
            _feed_from_a_thread(jobs, queue)
        while results := await runtime.run_awaiting(queue.collect()):
            for result in results:
                yield result
        if queue.failure:
            raise queue.failure
    finally:
        if feeding:
            feeding.cancel()
        await runtime.run_awaiting(queue.stop())


def _feed_from_a_thread(jobs: Iterable[JobLike], queue: JobQueue) -> None:
    """A source may block, perhaps on one of our results. On its own thread it cannot delay them."""

    def feed() -> None:
        failure = None
        try:
            for job in jobs:
                if not runtime.run_blocking(queue.submit(job_or_refusal(job))):
                    break
        except BaseException as error:
            failure = error
        runtime.run_blocking(queue.end_input(failure))

    threading.Thread(target=contextvars.copy_context().run, args=[feed], name="stockade-jobs", daemon=True).start()


async def _feed(jobs: AsyncIterable[JobLike], queue: JobQueue) -> None:
    failure = None
    try:
        async for job in jobs:
            if not await runtime.run_awaiting(queue.submit(job_or_refusal(job))):
                break
    except BaseException as error:
        failure = error
    await runtime.run_awaiting(queue.end_input(failure))


def _check_jobs(jobs: object, *kinds: type) -> None:
    if not isinstance(jobs, kinds) or isinstance(jobs, str | bytes | Mapping):
        arguments.refuse("jobs", "an iterable of jobs, such as a list of dicts with `id` and `code`", jobs)


def _running_loop() -> asyncio.AbstractEventLoop | None:
    try:
        return asyncio.get_running_loop()
    except RuntimeError:
        return None
