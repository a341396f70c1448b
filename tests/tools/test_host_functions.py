import asyncio
import contextlib
import dataclasses
import enum
import functools
import gc
import pathlib
import threading
import weakref
from typing import Annotated, Any, Literal, TypedDict

import msgspec
import pytest
from gate.logs import records_of, unwritable
from support.host import eventually, made_up_secret

from stockade import AsyncSandbox, AuditLog, Context, InvalidArgument, Sandbox, run_many
from stockade.agents import Toolbox
from stockade.protocol import calls
from tools.conftest import stdio


def get_rate(currency: str, amount: float = 1.0) -> float:
    """Converts to dollars.

    At noon's rate."""
    return {"EUR": 2.0}[currency] * amount


def echo(value):
    return value


def printed(box, code, **keys):
    run = box.run_code(code, **keys)
    assert not run.error, str(run)
    return run.stdout.strip()


def tool_records(box):
    return records_of(box, "tool")


class Waiter:
    """An async function that waits until it is cancelled."""

    def __init__(self):
        self.began, self.cancelled = threading.Event(), threading.Event()

        async def wait():
            self.began.set()
            try:
                await asyncio.Event().wait()
            except asyncio.CancelledError:
                self.cancelled.set()
                raise

        self.function = wait


def test_it_is_a_plain_function_with_its_signature_and_docstring(make_box):
    box = make_box(functions=[get_rate])
    assert printed(box, "print(get_rate('EUR', amount=3) * 2)") == "12.0"
    signature = "(currency: str, amount: float = 1.0) -> float"
    assert printed(box, "import inspect; print(inspect.signature(get_rate))") == signature
    assert f"get_rate{signature}\n    Converts to dollars." in printed(box, "help(get_rate)")
    assert box.run_code("get_rate('EUR')").findings == []
    assert box.run_script("print(get_rate('EUR'))").stdout == "2.0\n"
    described = {each.name: each.description for each in Toolbox(box).definitions}
    assert f"\nget_rate{signature}  # Converts to dollars." in described["run_code"]
    assert "get_rate" not in described["run_command"]


def test_values_cross_unchanged_and_others_are_refused(make_box):
    def today():
        return pathlib.Path("/")

    def much():
        return "x" * calls.LONGEST_ANSWER

    def most():
        return "x" * (calls.LONGEST_ANSWER - 10)

    box = make_box(functions=[echo, today, much, most])
    value = [None, True, 10**30, -1.5, "é\0\n", b"\0\xff", {"$": "a", "$$b": {"$": b""}, "": []}]
    assert printed(box, f"print(echo({value!r}) == {value!r}, len(most()))") == f"True {calls.LONGEST_ANSWER - 10}"
    for code, name, words in (
        ("echo({1})", "TypeError", "not set"),
        ("echo({1: 2})", "TypeError", "keys must be strings"),
        ("echo(float('nan'))", "ValueError", "use None"),
        ("echo('\\ud800')", "ValueError", "surrogates"),
        ("a = []; a.append(a); echo(a)", "ValueError", "too deeply"),
        ("echo(bytes(4 << 20))", "ValueError", "4 MiB"),
        ("today()", "TypeError", "The function ran, but"),
        ("much()", "ValueError", "16 MiB"),
    ):
        error = box.run_code(code).error
        assert error.name == name and words in error.value, code


class Row(TypedDict):
    name: str
    count: "Annotated[int, msgspec.Meta(ge=0)]"


def test_arguments_are_checked_before_the_function_runs(make_box):
    seen = []

    def store(
        rows: "list[Row]", /, mode: Literal["a", "w"] = "a", *tags: int, body: str | bytes = "", token="", **more: bool
    ):
        seen.append((rows, mode, tags, body, token, more))

    box = make_box(functions=[functools.partial(store, token="made-up")])
    for arguments in (
        "", "[{'name': 'a'}]", "[{'name': 'a', 'count': -1}]", "[], 'x'", "[], 'a', '1'", "[], 'a', True",
        "[], body=1", "[], other=1", "[], token='mine'", "[], token=True", "[], 'a', mode='w'",
    ):  # fmt: skip
        assert box.run_code(f"store({arguments})").error.name == "TypeError", arguments
    assert seen == []
    assert "made-up" not in printed(box, "store([{'name': 'a', 'count': 1}], 'w', 5, body=b'b', x=True); help(store)")
    assert seen == [([{"name": "a", "count": 1}], "w", (5,), b"b", "made-up", {"x": True})]
    assert [each.body["decision"]["allow"] for each in tool_records(box)] == [False] * 11 + [True]


@dataclasses.dataclass
class Built:
    name: str


@pytest.mark.parametrize(
    "hint", [Built, list[Built], Built | None, pathlib.Path, enum.Enum("Kind", "A"), "Missing", set[int], frozenset]
)
def test_an_annotation_that_would_build_an_object_is_refused(hint):
    def take(it: hint): ...

    with pytest.raises(InvalidArgument, match="take's `it: "):
        AsyncSandbox(functions=[take])


def test_bad_offers_are_refused():
    for keys, words in (
        ({"functions": echo}, "a list of functions"),
        ({"functions": [lambda: 1]}, "Define it with def"),
        ({"functions": [echo, echo]}, "two things named echo"),
        ({"functions": [sorted]}, "would hide"),
        ({"guest_tools": ["notes"]}, "Context"),
        ({"guest_tools": Context()}, "names no server"),
    ):
        with pytest.raises(InvalidArgument, match=words):
            AsyncSandbox(**keys)


def test_an_exception_arrives_with_its_name_and_no_traceback(make_box):
    class NoSuchRow(LookupError):
        pass

    def find(kind: str):
        raise {"own": NoSuchRow("no row 7"), "exit": SystemExit(3), "stop": StopIteration()}[kind] from OSError("cause")

    async def leave():
        raise SystemExit(3)

    box = make_box(functions=[find, leave, get_rate])
    error = box.run_code("find('own')").error
    assert (error.name, error.value) == ("NoSuchRow", "no row 7")
    assert __file__ not in error.traceback and "cause" not in error.traceback
    assert printed(box, "try: find('own')\nexcept LookupError as error: print(error)") == "no row 7"
    assert printed(box, "try: get_rate('X')\nexcept KeyError as error: print(error.args)") == "('X',)"
    names = [box.run_code(code).error.name for code in ("find('exit')", "find('stop')", "leave()", "leave()")]
    assert names == ["SystemExit", "StopIteration", "SystemExit", "SystemExit"]


def test_each_call_is_approved_and_logged_with_env_masked(make_box):
    secret, asked, seen = made_up_secret() + "'\"\\", [], []

    def approver(request):
        asked.append((request.kind, request.code))
        return request.kind != "tool" or "no" not in request.code

    def keep(value: str):
        seen.append(value)
        return value

    box = make_box(functions=[keep], review="always", approver=approver, env={"KEY": secret})
    printed(box, "import os; keep(os.environ['KEY']); _ = keep('x' * 100_000)")
    assert printed(box, "try: keep('no')\nexcept PermissionError as error: print(error)").startswith("Denied by")
    assert seen == [secret, "x" * 100_000]
    assert ("tool", f"keep({'x' * 100_000!r})") in asked
    first, long, refused = (each.body for each in tool_records(box))
    assert (first["code"], first["function"], refused["decision"]["allow"]) == ("keep('[masked]')", "keep", False)
    assert len(long["code"]) < 1100
    assert secret[:-3] not in str([each.body for each in records_of(box)])


def test_a_call_that_cannot_be_recorded_does_not_run(make_box):
    seen, spoilt = [], contextlib.ExitStack()

    def spoil():
        spoilt.enter_context(unwritable(AuditLog().path))

    def keep():
        seen.append(1)

    with spoilt:
        error = make_box(functions=[spoil, keep]).run_code("spoil(); keep()").error
    assert (error.value, seen) == ("The call could not be recorded, so it was not made.", [])


def test_large_calls_from_many_threads_all_arrive(make_box):
    code = (
        "from concurrent.futures import ThreadPoolExecutor as Pool\nsent = [bytes([n]) * 400_000 for n in range(20)]\n"
    )
    assert printed(make_box(functions=[echo]), code + "print(list(Pool(20).map(echo, sent)) == sent)") == "True"


def test_max_calls_ends_them(make_box):
    box = make_box(functions=[echo], max_calls=2)
    assert [bool(box.run_code("echo(1)").error) for _ in range(5)] == [False, False, True, True, True]
    assert "max_calls" in box.run_code("echo(1)").error.value
    assert len(tool_records(box)) == 3


def test_threads_and_forked_processes_call_at_once_within_the_limit(make_box):
    together, now, most = threading.Barrier(calls.MOST_AT_ONCE), set(), []

    def meet(number: int):
        now.add(number)
        together.wait(30)
        most.append(len(now))
        together.wait(30)
        now.remove(number)
        return threading.current_thread().name

    box = make_box(functions=[meet, get_rate])
    code = "from concurrent.futures import *\nprint(set(ThreadPoolExecutor(32).map(meet, range(32))))"
    assert (printed(box, code), max(most)) == ("{'stockade-worker'}", calls.MOST_AT_ONCE)
    code = "import multiprocessing\nwith multiprocessing.Pool(2) as pool: print(sum(pool.map(get_rate, ['EUR'] * 9)))"
    assert printed(box, code) == "18.0"


@pytest.mark.parametrize("code", ["wait()", "with ThreadPoolExecutor() as pool: pool.submit(wait).result()"])
def test_a_timeout_cancels_the_call_and_keeps_the_variables(make_box, code):
    waiter = Waiter()
    box = make_box(functions=[waiter.function, echo])
    printed(box, "from concurrent.futures import ThreadPoolExecutor; echo(1)")
    run = box.run_code(code, timeout=1)
    assert (run.outcome, run.state_kept) == ("timeout", True)
    assert waiter.cancelled.wait(30)
    assert printed(box, "print(echo(1))") == "1"
    assert "cancelled" in [each.body["outcome"] for each in records_of(box, "outcome")]


@pytest.mark.parametrize("ending", ["close", "rollback", "restart"])
def test_the_end_of_its_kernel_cancels_the_call(make_box, ending):
    waiter = Waiter()
    box = make_box(functions=[waiter.function])
    arguments = [box.snapshot()] if ending == "rollback" else []
    printed(box, "import threading; threading.Thread(target=wait).start()")
    assert waiter.began.wait(30)
    getattr(box, ending)(*arguments)
    assert waiter.cancelled.wait(30)


def test_a_function_that_never_returns_holds_up_nothing(make_box):
    go_on = threading.Event()

    def stick():
        go_on.wait(60)

    box = make_box(functions=[stick, echo])
    assert box.run_code("stick()", timeout=0.3).outcome == "timeout"
    assert printed(box, "print(echo(1))") == "1"
    box.close()
    go_on.set()


def test_an_async_sandbox_runs_them_in_its_callers_loop_and_cancels_with_it(backend):
    async def main():
        loop, waiter = asyncio.get_running_loop(), Waiter()

        async def where():
            await box.files.write("note", "text")
            return asyncio.get_running_loop() is loop

        async with AsyncSandbox(backend=backend, functions=[where, waiter.function, get_rate]) as box:
            assert (await box.run_code("print(where(), where(), get_rate('EUR'))")).stdout == "True True 2.0\n"
            cell = asyncio.create_task(box.run_code("wait()"))
            assert await asyncio.to_thread(waiter.began.wait, 30)
            cell.cancel()
            assert await asyncio.to_thread(waiter.cancelled.wait, 30)

    asyncio.run(main())


def test_a_function_may_use_its_own_sandbox_but_not_wait_for_its_caller(make_box):
    def back(verb: str):
        if verb == "fine":
            box.files.write("note", "text")
            return box.commands.run("cat note").stdout + box.run_code("print(echo(1))", kernel=1).stdout
        return str(box.run_code("1") if verb == "run_code" else getattr(box, verb)())

    box = make_box(functions=[back, echo])
    assert printed(box, "print(back('fine'))") == "text1"
    for verb in ("run_code", "snapshot", "fork", "pause"):
        assert "A host function cannot" in box.run_code(f"back({verb!r})").error.value


@pytest.mark.parametrize("portable", [False, True])
def test_they_last_through_restarts_and_snapshots_but_only_where_given(make_box, portable):
    box = make_box(functions=[get_rate])
    use = "print(get_rate('EUR'), twice(), alias('EUR'))"
    box.restart()
    assert printed(box, "print(get_rate('EUR'))", kernel=3) == "2.0"
    printed(box, "%reset -f\nalias = get_rate\ndef twice(): return 2 * get_rate('EUR')\ntwice()")
    snapshot = box.snapshot(portable=portable)
    assert snapshot.lost == []
    with box.fork() as child:
        assert printed(child, use) == "2.0 4.0 2.0"
    box.rollback(snapshot)
    box.pause()
    assert printed(box, use) == "2.0 4.0 2.0"
    snapshot.save(name := f"functions-{portable}")
    assert printed(make_box(snapshot=name, functions=[get_rate]), use) == "2.0 4.0 2.0"
    for child in (make_box(snapshot=name), make_box(snapshot=snapshot), make_box(snapshot=name, functions=[echo])):
        assert [child.run_code(each).error.name for each in ("twice()", "alias('EUR')")] == ["NameError"] * 2


def test_a_sandbox_that_its_function_refers_to_is_still_collected(backend):
    class Owner:
        def size(self) -> Any:
            return len(self.box.files.list())

    owner = Owner()
    owner.box = Sandbox(backend=backend, functions=[owner.size])
    assert printed(owner.box, "print(size())") == "0"
    held = weakref.ref(owner.box)
    del owner
    assert eventually(lambda: gc.collect() is None or held() is None)


def test_a_batch_has_them_and_never_repeats_a_job_that_could_call_them(backend):
    seen = []

    def pay():
        seen.append(1)

    (result,) = run_many(
        [{"id": 1, "code": "import os; pay(); os.kill(os.getpid(), 15)"}], backend=backend, functions=[pay]
    )
    assert (result.outcome, seen) == ("crashed", [1])


def test_only_the_tools_that_the_context_opens_can_be_called(with_servers):
    servers = {"notes": stdio("notes_server"), "my-rates": {"type": "function_tool", "tools": [get_rate]}}
    servers["closed"] = {"type": "function_tool", "tools": [echo]}
    assert with_servers(servers).run_code("tools").error.name == "NameError"
    context = Context("s-1", allowed_tools=["notes", "my-rates__get_rate"], blocked_tools=["peek"])
    box = with_servers(servers, guest_tools=context)
    assert printed(box, "print(dir(tools), tools.my_rates.get_rate('EUR', 2))") == "['my_rates', 'notes'] 4.0"
    assert printed(box, "print(tools.notes.summarize(text='a'), tools.notes.whose('other'))") == "summary of a s-1"
    assert "tools.notes.summarize(text: str)\n    Shortens a text." in printed(box, "print(tools.notes)")
    assert printed(box, "print(tools.notes.draw()['images'][0]['data'])") == repr(b"\x89PNG made up")
    names = [box.run_code(f"tools.{each}").error.name for each in ("notes.fail()", "notes.peek", "closed")]
    assert names == ["ToolFailure", "AttributeError", "AttributeError"]
    past = "import sys; sys.modules['stockade.guest.python.functions']._call('tools.call', {}, {{}})"
    assert "blocked_tools" in box.run_code(past.format(["notes", "peek", {"path": "/"}])).error.value
    assert box.run_code(past.format(["closed", "echo", {"value": 1}])).error.name == "NameError"
    assert tool_records(box)[0].body["code"] == 'my-rates__get_rate {"currency": "EUR", "amount": 2}'
    with box.fork() as child:
        assert printed(child, "print(tools.my_rates.get_rate('EUR'))") == "2.0"
    with box.fork(guest_tools=Context(allowed_tools=["notes__peek", "my-rates"])) as child:
        assert printed(child, "print(dir(tools.notes))") == "['peek']"
