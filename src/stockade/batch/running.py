"""`run_many` and `run_many_async`."""

import asyncio
import contextvars
import os
import threading
from collections.abc import AsyncGenerator, AsyncIterable, Generator, Iterable, Mapping
from typing import Any

from stockade import backends, runtime
from stockade.backends.base import Backend
from stockade.batch.attempt import Terms
from stockade.batch.crew import Crew
from stockade.batch.jobs import Job, JobResult, job_or_refusal
from stockade.gate.approval import Approver
from stockade.policy import Policy
from stockade.sandbox import arguments
from stockade.sandbox.facades import AsyncSandbox

JobLike = Job | Mapping[str, Any]

_MOST_AT_ONCE = 100_000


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
    **overrides: Any,
) -> Generator[JobResult, None, None]:
    """Runs each job as `run_script` does, in a sandbox of its own, and yields the results as they finish.

    `jobs` is read as room comes free, on another thread. `concurrency` is the number of cores unless given, and the
    other arguments are those of `Sandbox`. Closing the iterator, or dropping it, ends the jobs under way.
    """
    _check_jobs(jobs, Iterable)
    return run_on_terms(jobs, checked_terms(policy, backend, env, image, approver, metadata, overrides), concurrency)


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
    **overrides: Any,
) -> AsyncGenerator[JobResult, None]:
    """`run_many` for `async for`. `jobs` may also be an async iterable, which is read in the caller's event loop."""
    _check_jobs(jobs, Iterable, AsyncIterable)
    terms = checked_terms(policy, backend, env, image, approver, metadata, overrides)
    return _results_async(jobs, Crew(terms, _concurrency(concurrency)))


def run_on_terms(jobs: Iterable[JobLike], terms: Terms, concurrency: int | None) -> Generator[JobResult, None, None]:
    return _results(jobs, Crew(terms, _concurrency(concurrency)))


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _results(jobs: Iterable[JobLike], crew: Crew) -> Generator[JobResult, None, None]:
    try:
        runtime.run_blocking(crew.start())
        _feed_from_a_thread(jobs, crew)
        while results := runtime.run_blocking(crew.collect()):
            yield from results
        if crew.failure:
            raise crew.failure
    finally:
        crew.stop_from_outside()


async def _results_async(
    jobs: Iterable[JobLike] | AsyncIterable[JobLike], crew: Crew
) -> AsyncGenerator[JobResult, None]:
    feeding = None
    try:
        await runtime.run_awaiting(crew.start())
        if isinstance(jobs, AsyncIterable):
            feeding = asyncio.create_task(_feed(jobs, crew))
        else:
            _feed_from_a_thread(jobs, crew)
        while results := await runtime.run_awaiting(crew.collect()):
            for result in results:
                yield result
        if crew.failure:
            raise crew.failure
    finally:
        if feeding:
            feeding.cancel()
        await runtime.run_awaiting(crew.stop())


def _feed_from_a_thread(jobs: Iterable[JobLike], crew: Crew) -> None:
    """So that a source which waits, perhaps for one of our results, holds none of them back."""

    def feed() -> None:
        failure = None
        try:
            for job in jobs:
                if not runtime.run_blocking(crew.submit(job_or_refusal(job))):
                    break
        except BaseException as error:
            failure = error
        runtime.run_blocking(crew.end_input(failure))

    threading.Thread(target=contextvars.copy_context().run, args=[feed], name="stockade-jobs", daemon=True).start()


async def _feed(jobs: AsyncIterable[JobLike], crew: Crew) -> None:
    failure = None
    try:
        async for job in jobs:
            if not await runtime.run_awaiting(crew.submit(job_or_refusal(job))):
                break
    except BaseException as error:
        failure = error
    await runtime.run_awaiting(crew.end_input(failure))


def _check_jobs(jobs: object, *kinds: type) -> None:
    if not isinstance(jobs, kinds) or isinstance(jobs, str | bytes | Mapping):
        arguments.refuse("jobs", "an iterable of jobs, such as a list of dicts with `id` and `code`", jobs)


def _concurrency(given: int | None) -> int:
    if given is not None and (type(given) is not int or not 1 <= given <= _MOST_AT_ONCE):
        arguments.refuse("concurrency", f"a whole number from 1 to {_MOST_AT_ONCE:,}", given)
    return given or usable_cores()


def checked_terms(
    policy: Policy | str | os.PathLike[str] | None,
    backend: str | Backend,
    env: Mapping[str, str] | None,
    image: str | None,
    approver: Approver | None,
    metadata: Mapping[str, Any] | None,
    overrides: dict[str, Any],
) -> Terms:
    chosen = backends.choose(backend)
    # It is never started. It checks the arguments, so that a bad one is raised here and not once for each job.
    model = AsyncSandbox(
        policy, backend=chosen, env=env, image=image, approver=approver, metadata=metadata, **overrides
    )
    return Terms(model.policy, chosen, arguments.env(env), model.metadata, approver, image)
