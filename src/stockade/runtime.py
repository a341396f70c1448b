"""The one thread on which all sandboxes run, and the two ways to call into it.

A thread of our own, not the caller's event loop, keeps deadlines, lifetimes and clean-up going while the caller
is busy, blocked or between loops. Callbacks travel the other way, so that the caller's code never holds it up.
"""

import asyncio
import atexit
import contextlib
import contextvars
import inspect
import os
import queue
import threading
import time
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any, Protocol, TypeVar

T = TypeVar("T")

_SIGNAL_LATENCY = 0.25
_FORK_TIMEOUT = 10
_IDLE_WORKER = 2.0
_TICK = 1.0
_LONGEST_STEP = 2 * _TICK


class Caller(Protocol):
    def invoke(self, function: Callable[[], Any]) -> Awaitable[Any]: ...


_caller: contextvars.ContextVar[Caller] = contextvars.ContextVar("caller")
# The guest's call that the present code is part of.
_Serving = tuple["Workers", asyncio.Task[Any]] | None
_serving: contextvars.ContextVar[_Serving] = contextvars.ContextVar("serving", default=None)


class _Clock:
    """The runtime's time. It leaves out the spells in which the runtime could not run, so that no timeout counts them.

    Ctrl-Z, a debugger or a C call that holds the GIL stops us while a guest's answer waits unread in its socket.
    """

    def __init__(self, loop: asyncio.AbstractEventLoop, on_waking: Callable[[], None]) -> None:
        self._loop = loop
        self._on_waking = on_waking
        self._last_seen = time.monotonic()
        self._left_out = 0.0

    def __call__(self) -> float:
        now = time.monotonic()
        step, self._last_seen = now - self._last_seen, now
        if step > _LONGEST_STEP:
            self._left_out += step - _TICK
            self._loop.call_soon_threadsafe(self._on_waking)
        return now - self._left_out

    def tick(self) -> None:
        """So that a long step is never just an idle loop."""
        self._loop.call_later(_TICK, self.tick)


class Alarm:
    """Like call_later(), but by the real clock, for a limit that must not grow while the runtime is stopped."""

    def __init__(self, seconds: float, callback: Callable[[], object]) -> None:
        self.due = time.monotonic() + seconds
        self._callback = callback
        self._timer = current().loop.call_later(seconds, self._ring)
        current().alarms.add(self)

    def cancel(self) -> None:
        self._timer.cancel()
        current().alarms.discard(self)

    def catch_up(self) -> None:
        self._timer.cancel()
        self._timer = current().loop.call_later(self.due - time.monotonic(), self._ring)

    def _ring(self) -> None:
        self.cancel()
        self._callback()


class Runtime:
    def __init__(self) -> None:
        self.pid = os.getpid()
        self.loop = asyncio.new_event_loop()
        self.alarms: set[Alarm] = set()
        clock = self.loop.time = _Clock(self.loop, self._catch_up)  # type: ignore[method-assign]
        self.loop.call_soon(clock.tick)
        self._locals: dict[Callable[[], Any], Any] = {}
        self._tasks: set[asyncio.Task[Any]] = set()
        self.at_exit: list[Callable[[], Awaitable[None]]] = []
        self._forks: dict[int, threading.Event] = {}  # by the thread that forks; set once it has
        self._thread = threading.Thread(target=self.loop.run_forever, name="stockade", daemon=True)
        self._thread.start()
        atexit.register(self._shut_down)
        if hasattr(os, "register_at_fork"):
            # Registered this late so as to run before the hooks that take locks which the loop may need.
            os.register_at_fork(before=self._pause_for_fork, after_in_parent=self._resume_after_fork)

    def local(self, factory: Callable[[], T]) -> T:
        """One instance per runtime, and so per process."""
        if factory not in self._locals:
            self._locals[factory] = factory()
        return self._locals[factory]  # type: ignore[no-any-return]

    def spawn(
        self, coroutine: Coroutine[Any, Any, T], caller: Caller | None = None, serving: _Serving = None
    ) -> asyncio.Task[T]:
        """Starts a task that lives until it ends, whether or not anyone waits. Call it on the runtime's thread."""
        context = contextvars.Context()
        if caller:
            context.run(_caller.set, caller)
        if serving:
            context.run(_serving.set, serving)
        task = self.loop.create_task(coroutine, context=context)
        self._tasks.add(task)
        task.add_done_callback(self._forget)
        return task

    def spawn_soon(self, work: Callable[[], Coroutine[Any, Any, object]]) -> None:
        """spawn() for finalizers: it is safe on any thread, at any moment, and does nothing in a forked child."""
        if self.pid == os.getpid():
            self.loop.call_soon_threadsafe(lambda: self.spawn(work()))

    def _catch_up(self) -> None:
        for alarm in self.alarms:
            alarm.catch_up()

    def _forget(self, task: asyncio.Task[Any]) -> None:
        self._tasks.discard(task)
        if not task.cancelled():
            task.exception()  # it is raised again for whoever waits, so asyncio need not log it

    def _pause_for_fork(self) -> None:
        """A child that was forked while the loop was importing a module would wait for that import for ever."""
        if self.pid != os.getpid() or threading.get_ident() == self._thread.ident:
            return
        paused = threading.Event()
        forked = self._forks[threading.get_ident()] = threading.Event()

        def pause() -> None:
            paused.set()
            forked.wait(_FORK_TIMEOUT)

        self.loop.call_soon_threadsafe(pause)
        paused.wait(_FORK_TIMEOUT)

    def _resume_after_fork(self) -> None:
        if forked := self._forks.pop(threading.get_ident(), None):
            forked.set()

    def _shut_down(self) -> None:
        async def run_hooks() -> None:
            for hook in reversed(self.at_exit):
                await hook()

        if self.pid == os.getpid():
            with contextlib.suppress(TimeoutError, KeyboardInterrupt):
                asyncio.run_coroutine_threadsafe(run_hooks(), self.loop).result(15)


# A forked child keeps its parent's runtime here untouched: collecting it would disturb descriptors they share.
_runtimes: dict[int, Runtime] = {}
_creating = threading.RLock()


def current() -> Runtime:
    pid = os.getpid()
    if pid not in _runtimes:
        with _creating:
            if pid not in _runtimes:
                _runtimes[pid] = Runtime()
    return _runtimes[pid]


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_creating._at_fork_reinit)  # type: ignore[attr-defined]


class _Submission:
    """A coroutine on its way to the runtime, which any thread may cancel."""

    def __init__(self, coroutine: Coroutine[Any, Any, Any], caller: Caller, on_done: Callable[[Any], object]) -> None:
        self._runtime = current()
        self._coroutine = coroutine
        self._caller = caller
        self._on_done = on_done
        self._task: asyncio.Task[Any] | None = None
        self._serving = _serving.get()

    def start(self) -> None:
        self._runtime.loop.call_soon_threadsafe(self._watch)

    def cancel(self) -> None:
        """`on_done` is called after this in any case: Ctrl-C may have cut start() short, or lost its first report."""
        self._runtime.loop.call_soon_threadsafe(lambda: self._watch().cancel())

    def _watch(self) -> asyncio.Task[Any]:
        self._task = self._task or self._runtime.spawn(self._coroutine, self._caller, self._serving)
        self._task.add_done_callback(self._on_done)
        return self._task


class _BlockedThread:
    def __init__(self) -> None:
        self.inbox: queue.SimpleQueue[Any] = queue.SimpleQueue()

    def invoke(self, function: Callable[[], Any]) -> Awaitable[Any]:
        answer = asyncio.get_running_loop().create_future()
        self.inbox.put((function, answer))
        return answer

    def receive(self) -> Any:
        """A signal that comes just before the wait begins does not end it, so the wait is made in short pieces."""
        while True:
            try:
                return self.inbox.get(timeout=_SIGNAL_LATENCY)
            except queue.Empty:
                continue


class _OtherLoop:
    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop = loop

    def invoke(self, function: Callable[[], Any]) -> Awaitable[Any]:
        if self._loop.is_closed():
            return in_thread(function)
        return asyncio.wrap_future(asyncio.run_coroutine_threadsafe(OwnThread().invoke(function), self._loop))


class _AnyThread:
    def invoke(self, function: Callable[[], Any]) -> Awaitable[Any]:
        return in_thread(function)


def _spare_loop() -> _OtherLoop:
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="stockade-functions", daemon=True).start()
    return _OtherLoop(loop)


def with_a_loop(caller: Caller | None) -> Caller:
    """The caller's event loop, or else one for the whole process. In a loop that lasts, work can be cancelled."""
    if isinstance(caller, _OtherLoop) and not caller._loop.is_closed() and caller._loop is not current().loop:
        return caller
    return current().local(_spare_loop)


class Workers:
    """The threads on which one guest's calls run. They are kept for a moment, since starting one is slow."""

    def __init__(self) -> None:
        self._jobs: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._lock = threading.Lock()
        self._idle = self.busy = 0

    def serve_this_task(self) -> None:
        """From now on in_thread() uses these threads for it, and for whatever its functions ask of a sandbox."""
        task = asyncio.current_task()
        assert task
        _serving.set((self, task))

    @property
    def is_served(self) -> bool:
        """Whether the present code is part of a call that is under way."""
        serving = _serving.get()
        return serving is not None and serving[0] is self and not serving[1].done()

    def start(self, job: Callable[[], None]) -> None:
        with self._lock:
            if self._idle:
                self._idle -= 1
            else:
                threading.Thread(target=self._work, name="stockade-worker", daemon=True).start()
            self.busy += 1
        context = contextvars.Context()
        context.run(_serving.set, _serving.get())
        self._jobs.put(lambda: context.run(job))

    def _work(self) -> None:
        while True:
            try:
                self._jobs.get(timeout=_IDLE_WORKER)()
            except queue.Empty:
                with self._lock:
                    if self._idle:  # otherwise a job is on its way to us
                        self._idle -= 1
                        return
            else:
                with self._lock:
                    self._idle, self.busy = self._idle + 1, self.busy - 1


class OwnThread:
    """Runs callbacks on the runtime's thread. Only for Stockade's own, which never block."""

    async def invoke(self, function: Callable[[], Any]) -> Any:
        result = function()
        return await result if inspect.isawaitable(result) else result


def run_blocking(coroutine: Coroutine[Any, Any, T]) -> T:
    """Waits for the coroutine and runs its callbacks meanwhile. Ctrl-C cancels it; a second one stops the wait."""
    caller = _BlockedThread()
    call = _Submission(coroutine, caller, caller.inbox.put)
    try:
        call.start()
        while not isinstance(item := caller.receive(), asyncio.Task):
            function, answer = item
            _settle(answer, _finished(function()), None)
    except BaseException:
        call.cancel()
        while not isinstance(caller.receive(), asyncio.Task):
            pass
        raise
    try:
        return item.result()  # type: ignore[no-any-return]
    finally:
        # An exception's traceback holds this frame, and must not keep the sandbox alive through it.
        del item, call


async def run_awaiting(coroutine: Coroutine[Any, Any, T]) -> T:
    """The same from an event loop. Cancelling waits until the sandbox has stopped the work."""
    loop = asyncio.get_running_loop()
    if _caller.get(None) and loop is current().loop:  # part of a call that is here already, such as a tool's
        return await coroutine
    done: asyncio.Future[asyncio.Task[T]] = loop.create_future()
    call = _Submission(coroutine, _OtherLoop(loop), lambda task: _settle(done, task, None))
    try:
        call.start()
        return (await asyncio.shield(done)).result()
    except asyncio.CancelledError:
        call.cancel()
        await done
        raise
    finally:
        del call


def call_back(function: Callable[[], Any]) -> Awaitable[Any]:
    """Runs the caller's function where the caller is: on its waiting thread, or in its event loop."""
    return _caller.get().invoke(function)


def detached_caller() -> Caller:
    """Where callbacks can run once the present call has returned."""
    caller = _caller.get(None)
    return caller if isinstance(caller, _OtherLoop) else _AnyThread()


async def call_apart(function: Callable[[], Any]) -> Any:
    """Starts the caller's function on a thread of its own, where one that blocks stalls no loop and no deadline.

    What it returns is awaited, if it can be, in the caller's event loop.
    """
    (answer,) = await in_thread(lambda: (function(),))
    if not inspect.isawaitable(answer):
        return answer

    async def wait() -> object:
        return await answer

    return await detached_caller().invoke(wait)


def in_thread(function: Callable[[], T]) -> asyncio.Future[T]:
    """Unlike an executor's, this thread cannot hold up the process's exit if the function never returns."""
    answer: asyncio.Future[T] = asyncio.get_running_loop().create_future()

    def run() -> None:
        try:
            _settle(answer, _finished(function()), None)
        except Exception as error:
            _settle(answer, None, error)
        except BaseException as error:  # SystemExit would stop the runtime's loop
            _settle(answer, None, RuntimeError(f"a callback raised {error!r}"))

    try:
        if serving := _serving.get():
            serving[0].start(run)
        else:
            threading.Thread(target=run, name="stockade-worker", daemon=True).start()
    except RuntimeError:
        if threading.main_thread().is_alive():
            raise
        run()  # Python 3.12 starts no thread once the process is exiting
    return answer


async def until_one_ends(*work: Awaitable[object]) -> None:
    tasks = [asyncio.ensure_future(each) for each in work]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
    for task in done:
        task.result()


def _finished(result: Any) -> Any:
    """Lets a coroutine function serve as a callback of the blocking classes."""
    if not inspect.iscoroutine(result):
        return result
    from concurrent.futures import ThreadPoolExecutor

    with ThreadPoolExecutor(1) as pool:
        return pool.submit(asyncio.run, result).result()


def _settle(future: asyncio.Future[Any], result: Any, error: Exception | None) -> None:
    def settle() -> None:
        if future.done():
            return
        if error:
            future.set_exception(RuntimeError(repr(error)) if isinstance(error, StopIteration) else error)
        else:
            future.set_result(result)

    with contextlib.suppress(RuntimeError):  # its loop has closed, so nobody waits
        future.get_loop().call_soon_threadsafe(settle)
