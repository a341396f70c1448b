"""`run_many` and `run_many_async`, on real sandboxes."""

import asyncio
import gc
import itertools
import queue
import subprocess
import sys
import time

import pytest
from support.host import eventually

from stockade import AuditLog, Execution, InvalidArgument, Job, PolicyError, run_many, run_many_async
from stockade.batch.running import JobQueue
from stockade.bench.work import settle

SLEEPER = {"id": "slow", "code": "import time; time.sleep(100)", "timeout": 100}
QUICK = {"id": "quick", "code": "print(1)"}


def by_id(results):
    listed = list(results)
    found = {each.id: each for each in listed}
    assert len(found) == len(listed)
    return found


def test_a_job_runs_as_a_script_with_its_input_arguments_and_files(backend):
    code = "import sys, helper; print(helper.N, input(), sys.argv[1:], open('d/b', 'rb').read(), __name__)"
    files = {"helper.py": "N = 7", "d/b": b"\xff"}
    job = Job("a", f"{code}; open('made', 'w'); sys.exit(3)", stdin="hi\n", args=["x y"], files=files)
    (result,) = run_many([job], metadata={"run": "r1"})
    assert isinstance(result, Execution)
    assert (result.id, result.outcome, result.exit_code, result.answered) == ("a", "error", 3, True)
    assert result.stdout == "7 hi ['x y'] b'\\xff' __main__\n"
    assert [each.path for each in result.changed_files] == ["made"]
    (record,) = [each for each in AuditLog().records() if (each.id, each.kind) == (result.execution_id, "code")]
    assert record.body["metadata"] == {"run": "r1", "job": "a"}


def test_jobs_share_nothing_and_no_more_than_concurrency_are_open(watched):
    code = "import os, sys; print(os.listdir('.'), hasattr(sys, 'seen')); open('left', 'w'); sys.seen = 1"
    counted = watched()
    results = by_id(run_many(({"id": n, "code": code} for n in range(12)), backend=counted, concurrency=3))
    assert {n: each.stdout for n, each in results.items()} == dict.fromkeys(range(12), "[] False\n")
    assert (len(counted.started), counted.open) == (12, set())
    assert max(counted.open_counts) <= 3


def test_the_codes_own_endings_are_answers(backend):
    codes = {
        "error": "assert False",
        "timeout": "while True: pass",
        "memory": "x = b'x' * (256 << 20)",
        "crashed": "import os; os.kill(os.getpid(), 9)",
    }
    jobs = [Job(name, code, timeout=0.2 if name == "timeout" else None) for name, code in codes.items()]
    results = by_id(run_many(jobs, memory="128m"))
    assert {name: (each.outcome, each.answered) for name, each in results.items()} == {n: (n, True) for n in codes}


def test_results_come_as_they_finish_and_stopping_early_leaves_nothing(watched):
    counted = watched()
    results = run_many([SLEEPER, QUICK], backend=counted, concurrency=2)
    assert next(results).id == "quick"
    assert eventually(lambda: len(counted.started) == 2)
    began = time.monotonic()
    results.close()
    assert time.monotonic() - began < 50
    assert (len(counted.started), counted.open) == (2, set())


def test_dropping_the_iterator_stops_it_too(watched):
    counted = watched()
    cycle = [run_many([SLEEPER, QUICK], backend=counted, concurrency=2)]
    cycle.append(cycle)
    next(cycle[0])
    del cycle
    gc.collect()
    assert eventually(lambda: not counted.open)


def test_a_program_can_exit_with_a_batch_unfinished(backend):
    program = f"import stockade; left = stockade.run_many({[SLEEPER, QUICK]}, concurrency=2); print(next(left).id)"
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, timeout=60)
    assert (done.returncode, done.stdout, done.stderr) == (0, "quick\n", "")


def test_the_source_may_wait_for_a_result(backend):
    todo = queue.SimpleQueue()
    todo.put(Job(1, "print(2)"))
    printed = []
    for result in run_many(iter(todo.get, None), concurrency=4):
        printed.append(number := int(result.stdout))
        todo.put(Job(number, f"print({number * 2})") if number < 8 else None)
    assert printed == [2, 4, 8]


def test_an_endless_source_is_read_only_a_little_ahead(monkeypatch):
    taken, rooms, has_room = itertools.count(), [], JobQueue._has_room
    monkeypatch.setattr(JobQueue, "_has_room", lambda queue: rooms.append(has_room(queue)) or rooms[-1])
    results = run_many(({"id": number} for number in taken), concurrency=3)
    assert [each.id for each in itertools.islice(results, 200)] == list(range(200))
    assert eventually(lambda: not rooms[-1])  # the feeder waits, which one without a bound never would
    results.close()
    assert next(taken) <= 200 + 3 * 3


@pytest.mark.parametrize("failure", [KeyError("gone"), SystemExit(4)])
def test_a_source_that_fails_loses_no_result(backend, failure):
    def source():
        yield QUICK
        raise failure

    results = run_many(source())
    assert next(results).stdout == "1\n"
    with pytest.raises(type(failure)):
        next(results)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"concurrency": 0}, InvalidArgument, "concurrency"),
        ({"concurrency": True}, InvalidArgument, "concurrency"),
        ({"jobs": "jobs.jsonl"}, InvalidArgument, "jobs"),
        ({"jobs": QUICK}, InvalidArgument, "jobs"),
        ({"env": {"A": 1}}, InvalidArgument, "env"),
        ({"memroy": "1g"}, PolicyError, "`memory`"),
    ],
)
@pytest.mark.parametrize("run", [run_many, run_many_async])
def test_a_bad_argument_is_raised_by_the_call_itself(run, arguments, error, message):
    with pytest.raises(error, match=message):
        run(**{"jobs": [QUICK], **arguments})


def test_a_backend_made_for_the_batch_is_shut_down_after_its_last_spare(watched):
    given = watched(shared=watched(spares=2))
    assert len(by_id(run_many([QUICK, {**QUICK, "id": 2}], backend=given, concurrency=5))) == 2
    settle()  # makes now any spares that the pool still meant to make
    assert given.events == ["for 5"]
    assert given.shared.events[-1] == "shut down with 0 open"
    assert given.shared.events.count("shut down with 0 open") == 1


def test_the_callers_own_backend_is_not_shut_down(watched):
    given = watched()
    list(run_many([QUICK], backend=given, concurrency=1))
    assert given.events == ["for 1", "start"]


def test_stopping_does_not_wait_for_a_clusters_queue(watched):
    given = watched(shared=watched(is_stuck=True))
    results = run_many([QUICK, {"id": "malformed"}], backend=given, concurrency=2)
    assert next(results).id == "malformed"
    assert eventually(lambda: given.shared.events)
    results.close()
    assert given.shared.events == ["start", "gave up", "shut down with 0 open"]


async def test_async_takes_an_async_source_and_asks_an_async_approver_in_the_callers_loop(backend):
    loop = asyncio.get_running_loop()

    async def source():
        for name in ("yes", "no"):
            await asyncio.sleep(0)
            yield Job(name, "print(1)")

    async def approver(request):
        return asyncio.get_running_loop() is loop and request.metadata["job"] == "yes"

    results = [each async for each in run_many_async(source(), review="always", approver=approver)]
    assert {each.id: each.outcome for each in results} == {"yes": "ok", "no": "refused"}


async def test_cancelling_the_consumer_leaves_nothing(watched):
    counted, first = watched(), asyncio.Event()

    async def consume():
        async for _ in run_many_async([SLEEPER, QUICK], backend=counted, concurrency=2):
            first.set()

    consumer = asyncio.create_task(consume())
    await first.wait()
    assert await asyncio.to_thread(eventually, lambda: len(counted.started) == 2)
    consumer.cancel()
    await asyncio.wait([consumer])
    assert (consumer.cancelled(), len(counted.started), counted.open) == (True, 2, set())
