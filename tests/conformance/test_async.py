import asyncio
import threading

import pytest
from support.effort import allowances
from support.host import TIMEOUT, run_client, unique_sleep

from stockade import AsyncSandbox, Sandbox, SandboxClosed


@pytest.fixture
async def async_box(backend):
    async with AsyncSandbox(backend=backend) as box:
        yield box


async def test_every_verb_can_be_awaited(async_box, tmp_path):
    await async_box.files.write("a", "1")
    assert (await async_box.run_code("open('a').read()")).text == "'1'"
    assert (await async_box.run_script("print(input())", stdin="2")).stdout == "2\n"
    assert (await async_box.commands.run("cat a")).stdout == "1"
    process = await async_box.commands.start("cat")
    await process.write("3")
    assert await process.read(TIMEOUT) == "3"
    await process.close_stdin()
    assert (await process.wait(TIMEOUT)).exit_code == 0
    await async_box.restart()
    await async_box.files.download("a", tmp_path)
    assert (tmp_path / "a").read_text() == "1"


async def test_it_starts_at_the_first_call(backend):
    box = AsyncSandbox(backend=backend)
    assert box.status == "created"
    first, second = await asyncio.gather(box.run_code("x = 1"), box.run_code("x"))
    assert (first.outcome, second.text, box.status) == ("ok", "1", "running")
    await box.close()
    with pytest.raises(SandboxClosed):
        await box.run_code("1")


async def test_a_callback_may_be_async_and_runs_on_the_callers_thread(async_box):
    heard = []

    async def on_stdout(text):
        await asyncio.sleep(0)
        heard.append((text, threading.current_thread()))

    await async_box.commands.run("printf x", on_stdout=on_stdout)
    assert heard == [("x", threading.current_thread())]


async def test_the_sync_class_works_inside_a_running_loop(backend):
    with Sandbox(backend=backend) as box:
        assert box.run_code("1 + 1").text == "2"


def test_one_sandbox_serves_one_loop_after_another(backend):
    box = AsyncSandbox(backend=backend)
    asyncio.run(box.run_code("x = 1"))
    assert asyncio.run(box.run_code("x")).text == "1"
    asyncio.run(box.close())


async def test_many_sandboxes_at_once_keep_their_answers_apart(backend):
    async def use(number):
        async with AsyncSandbox(backend=backend) as box:
            await box.files.write("n", str(number))
            return int((await box.run_code("int(open('n').read())")).text)

    assert await asyncio.gather(*map(use, range(12))) == list(range(12))


async def test_waiting_in_the_queue_does_not_count_against_the_timeout(async_box):
    for seconds in allowances(1):
        slow = async_box.run_code(f"import time; time.sleep({seconds + 0.5})")
        first, second = await asyncio.gather(slow, async_box.run_code("1", timeout=seconds))
        if second.outcome == "ok":
            break
    assert (first.outcome, second.outcome) == ("ok", "ok")


async def started(verb, code):
    printed = asyncio.Event()
    task = asyncio.create_task(verb(code, timeout=100, on_stdout=lambda _: printed.set()))
    await asyncio.wait_for(printed.wait(), TIMEOUT)
    return task


async def cancel(task):
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task


async def test_cancelling_a_cell_interrupts_it_and_keeps_the_variables(async_box):
    await cancel(await started(async_box.run_code, "import time; x = 1; print('go'); time.sleep(99); x = 2"))
    run = await asyncio.wait_for(async_box.run_code("x"), TIMEOUT)
    assert (run.stdout, run.text) == ("", "1")


async def test_the_next_cell_says_so_if_cancelling_cost_the_variables(async_box):
    code = "import signal; signal.signal(signal.SIGINT, signal.SIG_IGN); x = 1; print('go')\nwhile True: pass"
    await cancel(await started(async_box.run_code, code))
    run = await asyncio.wait_for(async_box.run_code("'x' in dir()"), TIMEOUT)
    assert (run.text, run.state_kept) == ("False", False)


async def test_a_cell_cancelled_in_the_queue_never_runs(async_box):
    code = "import os, time; print('go')\nwhile not os.path.exists('go'): time.sleep(0.01)"
    running = await started(async_box.run_code, code)
    queued = asyncio.create_task(async_box.run_code("ran = True"))
    await asyncio.create_task(async_box.files.exists("go"))  # calls start in order, so the cell is now in the queue
    await cancel(queued)
    await async_box.files.write("go", "")
    assert (await running).outcome == "ok"
    assert (await async_box.run_code("'ran' in dir()")).text == "False"


async def test_cancelling_a_command_kills_its_tree(async_box):
    sleep = unique_sleep()
    task = await started(async_box.commands.run, f"setsid {' '.join(sleep)} & echo go; wait")
    look = f"cat /proc/[0-9]*/cmdline 2>&- | grep -qzx '[1]{sleep[1][1:]}'"
    assert (await async_box.commands.run(f"until {look}; do :; done")).outcome == "ok"
    await cancel(task)
    assert (await async_box.commands.run(f"while {look}; do :; done")).outcome == "ok"


async def test_closing_ends_a_call_under_way(async_box):
    task = await started(async_box.run_code, "import time; print('go'); time.sleep(99)")
    await async_box.close()
    with pytest.raises(SandboxClosed) as caught:
        await task
    assert caught.value.reason == "closed"


def test_ctrl_c_interrupts_a_blocking_call(backend):
    code = """
        import signal
        signal.signal(signal.SIGINT, signal.default_int_handler)
        with Sandbox(backend=sys.argv[1]) as box:
            cell = "import time; x = 1; print(); time.sleep(999); x = 2"
            try:
                box.run_code(cell, timeout=999, on_stdout=lambda _: os.kill(os.getpid(), signal.SIGINT))
            except KeyboardInterrupt:
                print("interrupted", box.run_code("x").text)
    """
    assert run_client(code, backend) == "interrupted 1\n"
