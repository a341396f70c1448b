"""Commands and terminals, through the real SDK."""

import asyncio

import pytest
from e2b import CommandExitException, InvalidArgumentException, NotFoundException, PtySize, TimeoutException
from e2b_code_interpreter import AsyncSandbox
from support.host import eventually, pids_running, unique_sleep


def test_output_arrives_unaltered_in_two_streams(sandbox):
    with pytest.raises(CommandExitException) as raised:
        sandbox.commands.run(r"printf '\nx\r\n\n\ny'; echo warn >&2; exit 7")
    assert (raised.value.stdout, raised.value.stderr, raised.value.exit_code) == ("\nx\r\n\n\ny", "warn\n", 7)
    assert sandbox.commands.run("yes 語 | head -n 500000").stdout == "語\n" * 500_000


def test_stdin_is_closed_unless_asked_for_and_a_background_job_does_not_hold_the_call(sandbox):
    assert sandbox.commands.run("cat; (sleep 100 &); echo up").stdout == "up\n"
    closed = sandbox.commands.run("sleep 100", background=True)
    with pytest.raises(InvalidArgumentException, match="stdin=True"):
        sandbox.commands.send_stdin(closed.pid, "x")


def test_cwd_and_env(sandbox):
    sandbox.files.make_dir("inner")
    assert sandbox.commands.run("pwd; echo $A", cwd="inner", envs={"A": "b"}).stdout == "/home/user/inner\nb\n"
    with pytest.raises(InvalidArgumentException, match="cwd '/home/user/absent'"):
        sandbox.commands.run("pwd", cwd="absent")


def test_a_process_outlives_its_client_and_takes_input_from_the_next(sandbox):
    first = sandbox.commands.run("cat", background=True, stdin=True)
    first.disconnect()
    assert [(each.pid, each.args[-1]) for each in sandbox.commands.list()] == [(first.pid, "cat")]
    second = sandbox.commands.connect(first.pid)
    sandbox.commands.send_stdin(first.pid, "one ")
    sandbox.commands.stream_input(first.pid, [b"two ", "three"])
    second.close_stdin()
    assert second.wait().stdout == "one two three"
    assert eventually(lambda: not sandbox.commands.list())
    with pytest.raises(NotFoundException):
        sandbox.commands.connect(first.pid)


def test_signals(sandbox, direct):
    trapping = sandbox.commands.run("trap 'echo bye; exit 0' TERM; touch ready; sleep 100 & wait", background=True)
    assert eventually(lambda: sandbox.files.exists("ready"))
    body = {"process": {"pid": trapping.pid}, "signal": "SIGNAL_SIGTERM"}
    assert direct(sandbox).post("/process.Process/SendSignal", json=body).json() == {}
    assert trapping.wait().stdout == "bye\n"
    assert not sandbox.commands.kill(trapping.pid)


def test_a_client_that_does_not_read_holds_its_process_back_and_can_still_kill_it(sandbox, direct, framed):
    start = framed({"process": {"cmd": "/bin/bash", "args": ["-l", "-c", "head -c 400M /dev/zero; touch done"]}})
    with direct(sandbox).stream("POST", "/process.Process/Start", **start):
        (process,) = sandbox.commands.list()

        def written():
            return sandbox.commands.run("grep -h wchar /proc/[0-9]*/io 2>/dev/null | sort -nk2 | tail -1").stdout

        assert eventually(lambda: (now := written()) == written() and int(now.split()[1]) > 1 << 20)
        assert not sandbox.files.exists("done")
        assert sandbox.commands.kill(process.pid)


def test_a_timeout_kills_the_whole_tree(sandbox):
    sleep = unique_sleep()
    with pytest.raises(TimeoutException):
        sandbox.commands.run(f"({' '.join(sleep)}; touch late) & wait", timeout=1)
    assert eventually(lambda: not pids_running(sleep))
    assert not sandbox.files.exists("late")


def test_the_templates_rules_hold_whatever_the_client_asks(create):
    sandbox = create("strict")
    assert sandbox.commands.run("echo hi").stdout == "hi\n"
    with pytest.raises(Exception, match="`commands` rule refuses 'ls'"):
        sandbox.commands.run("echo hi; ls")
    with pytest.raises(Exception, match="`commands` rule refuses"):
        sandbox.pty.create(PtySize(rows=24, cols=80))
    with pytest.raises(Exception, match="`commands` rule refuses 'ls'"):
        sandbox.run_code("ls", language="bash")
    with pytest.raises(Exception, match="`modules` rule refuses `socket`"):
        sandbox.run_code("import socket")
    with pytest.raises(TimeoutException, match=r"time limit of 0\.3 s"):
        create("hasty").commands.run("sleep 100", timeout=0)


def test_a_terminal(sandbox, records):
    terminal = sandbox.pty.create(PtySize(rows=24, cols=80), envs={"A": "b"})
    # Bash writes back the size that it has just read before each prompt, which could undo a resize. So it waits.
    sandbox.pty.send_stdin(terminal.pid, b'touch waiting; read; echo "$A$(stty size)"; exit\n')
    assert eventually(lambda: sandbox.files.exists("waiting"))
    sandbox.pty.resize(terminal.pid, PtySize(rows=30, cols=101))
    sandbox.pty.send_stdin(terminal.pid, b"\n")
    shown = []
    assert terminal.wait(on_pty=shown.append).exit_code == 0
    assert b"b30 101" in b"".join(shown)
    assert "stty size" in records(sandbox, "input")[0].body["code"]


def test_killing_the_sandbox_ends_a_wait_with_the_reason(sandbox):
    waiting = sandbox.commands.run("sleep 100", background=True)
    sandbox.kill()
    with pytest.raises(TimeoutException, match="sandbox was killed"):
        waiting.wait()


async def test_the_async_sdk(served):
    async with await AsyncSandbox.create(**served.sdk) as sandbox:
        seen, changed = [], asyncio.Queue()
        watch = await sandbox.files.watch_dir(".", changed.put_nowait)
        process = await sandbox.commands.run("tee copy", background=True, stdin=True, on_stdout=seen.append)
        await process.send_stdin("hello")
        await process.close_stdin()
        assert (await process.wait()).stdout == "".join(seen) == await sandbox.files.read("copy") == "hello"
        assert (await changed.get()).name == "copy"
        await watch.stop()
        context = await sandbox.create_code_context()
        assert (await sandbox.run_code("6 * 7", context=context)).text == "42"
    assert not await sandbox.is_running()
