"""Every public call refuses a bad argument by name, before anything reaches a guest."""

import inspect
import io
import re
import time

import pytest
from support.effort import at_most_lines

from stockade import AsyncSandbox, BackendUnavailable, InvalidArgument, NativeBackend, PolicyError, Sandbox, runtime

PATHS = [None, 3, "", b"a", "a\0b", "x" * 5000, "\ud800", ["a"]]
OPTIONAL_PATHS = PATHS[1:]
SECONDS = [-1, "5", True, float("nan"), float("inf"), 10**400, 10**5000, [1]]
ENV = ["A=1", [("A", "1")], {"A": 1}, {"A": None}, {1: "a"}, {"": "a"}, {"A=B": "c"}, {"A": "\0"}, {"A": "x" * 200_000}]
WORDS = ["a b", b"a", 3, [1], [None], ["a\0"], {"a"}, ["x" * 200_000]]
CONTENT = [3, ["a"], {"a": 1}, "\ud800"]
SIZES = ["lots", -1, 0, True, 1.5, [1]]
COMMANDS = [None, "", [], [""], 3, b"ls", ["ls", 3], "a\0b", "x" * 200_000]
KERNELS = [None, -1, 256, True, 1.0, "1"]
RUNNING = {"timeout": [0, *SECONDS], "env": ENV, "on_stdout": ["print", 3], "on_stderr": [io.StringIO()]}

# For each call: its required arguments, and bad values by argument.
CALLS = {
    "run_code": (
        {"code": "1"},
        {"code": [None, b"1", 3, ["1"], "\ud800"], "kernel": KERNELS, "on_result": ["print"], **RUNNING}
        | {"language": [None, "", "a b"]},
    ),
    "restart": ({}, {"kernel": KERNELS}),
    "stop_kernel": ({}, {"kernel": KERNELS}),
    "run_script": (
        {"code": "1"},
        {"code": [None, 3, "\ud800"], "args": WORDS, "stdin": CONTENT, "filename": OPTIONAL_PATHS, **RUNNING},
    ),
    "set_lifetime": ({}, {"seconds_from_now": [None, 0, *SECONDS]}),
    "commands.run": ({"cmd": "true"}, {"cmd": COMMANDS, "cwd": OPTIONAL_PATHS, "stdin": CONTENT, **RUNNING}),
    "commands.start": (
        {"cmd": "true"},
        {"cmd": COMMANDS, "cwd": OPTIONAL_PATHS, "terminal": ["yes", (80,), (0, 24), (80.0, 24)], **RUNNING},
    ),
    "files.write": ({"path": "a", "data": "b"}, {"path": PATHS, "data": [None, *CONTENT]}),
    "files.read": ({"path": "a"}, {"path": PATHS, "max_size": SIZES}),
    "files.read_text": (
        {"path": "a"},
        {"path": PATHS, "encoding": ["utf-9", None, "hex", "a\0"], "errors": ["loose", 3], "max_size": SIZES},
    ),
    "files.list": ({}, {"path": PATHS}),
    "files.stat": ({}, {"path": PATHS}),
    "files.exists": ({}, {"path": PATHS}),
    "files.remove": ({}, {"path": PATHS}),
    "files.move": ({"source": "a", "destination": "b"}, {"source": PATHS, "destination": PATHS}),
    "files.upload": ({"host": "a", "guest": "b"}, {"host": PATHS, "guest": PATHS, "exclude": WORDS}),
    "files.download": (
        {"guest": "a", "host": "b"},
        {"guest": PATHS, "host": PATHS, "overwrite": ["false"], "max_size": SIZES, "exclude": WORDS},
    ),
}
# Flags that are harmless to read by their truth.
UNCHECKED = {"binary", "recursive"}


class NeverStarts(NativeBackend):
    async def start(self, spec):
        raise BackendUnavailable("The arguments were accepted.")


def method(box, call):
    part, _, name = call.rpartition(".")
    return getattr(getattr(box, part) if part else box, name)


def naming(argument, error=InvalidArgument):
    return pytest.raises(error, match=rf"^(a name in )?{re.escape(argument)}\b(?s:.{{,400}})$")


@pytest.fixture
def unstarted():
    return AsyncSandbox(backend=NeverStarts())


@pytest.mark.parametrize(("call", "argument"), [(call, name) for call, (_, bad) in CALLS.items() for name in bad])
async def test_a_bad_argument_is_named(unstarted, call, argument):
    required, bad = CALLS[call]
    for value in bad[argument]:
        with naming(argument):
            await method(unstarted, call)(**required | {argument: value})


async def test_good_arguments_get_as_far_as_the_backend(unstarted):
    with pytest.raises(BackendUnavailable, match="accepted"):
        await unstarted.run_script(b"1", args=("a",), stdin=io.BytesIO(), timeout=0.5, env={"A": ""}, on_stdout=print)


def test_the_table_covers_every_argument(unstarted):
    for call, (_, bad) in CALLS.items():
        assert set(inspect.signature(method(unstarted, call)).parameters) - UNCHECKED == set(bad), call
    for part in ("files", "commands"):
        assert {f"{part}.{name}" for name in dir(getattr(unstarted, part)) if name[0] != "_"} <= set(CALLS)


@pytest.mark.parametrize("sandbox_class", [Sandbox, AsyncSandbox])
@pytest.mark.parametrize(
    ("argument", "values"),
    {
        "policy": [3, {"memory": "1g"}],
        "backend": [3, NativeBackend],
        "env": ENV,
        "image": [3, "python:3.12"],
        "metadata": ["a", [1], {1: 2}],
        "sandbox_id": ["", 3, "x" * 201, "a\nb"],
    }.items(),
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_constructor_argument_is_named(sandbox_class, argument, values):
    for value in values:
        with naming(argument):
            sandbox_class(**{"backend": NeverStarts(), argument: value})


def test_a_bad_override_is_a_policy_error():
    with naming("timeout", PolicyError):
        Sandbox(timeout=-1)
    with pytest.raises(PolicyError, match="Did you mean `timeout`"):
        Sandbox(timeuot=5)


def test_an_unknown_backend_lists_the_known_ones(monkeypatch):
    with pytest.raises(BackendUnavailable, match=r"'nativ'.*native"):
        Sandbox(backend="nativ")
    monkeypatch.setenv("STOCKADE_BACKEND", "nativ")
    with pytest.raises(BackendUnavailable, match="STOCKADE_BACKEND"):
        Sandbox()


@pytest.mark.parametrize("spares", [-1, 1001, 1.0, True, "2", None])
def test_bad_spares_are_named(spares):
    with naming("spares"):
        NativeBackend(spares=spares)


@pytest.mark.parametrize("env", [{"KEY": "made-up-secret\0"}, {"KEY": b"made-up-secret"}, ["KEY=made-up-secret"]])
def test_a_refused_env_does_not_show_its_values(env):
    with pytest.raises(InvalidArgument) as caught:
        AsyncSandbox(env=env)
    assert "made-up" not in str(caught.value)


@pytest.mark.parametrize(
    ("call", "argument", "make"),
    [
        ("run_code", "code", lambda: "x = 1\n" * 10_000_000),
        ("run_code", "code", lambda: "é" * (3 << 20)),
        ("run_script", "code", lambda: bytes(50 << 20)),
        ("run_script", "args", lambda: ["a"] * 3_000_000),
        ("run_script", "args", lambda: ["x" * 100_000] * 200_000),
        ("commands.run", "cmd", lambda: "x" * (50 << 20)),
        ("commands.run", "env", lambda: {f"V{number}": "x" * 100_000 for number in range(100)}),
        ("files.read", "path", lambda: "a/" * (20 << 20)),
    ],
)
async def test_oversized_input_is_refused_without_being_worked_through(unstarted, call, argument, make):
    given = CALLS[call][0] | {argument: make()}
    verb = method(unstarted, call)

    async def on_the_runtime():
        began = time.thread_time()
        with at_most_lines(5000), naming(argument):
            await verb(**given)
        assert time.thread_time() - began < 0.5  # for the work inside C functions, which has no lines

    await runtime.run_awaiting(on_the_runtime())


@pytest.fixture(scope="module")
def real_sandbox():
    with Sandbox(backend=NativeBackend(spares=0)) as box:
        yield box


def test_bad_arguments_to_a_process_are_named(real_sandbox):
    process = real_sandbox.commands.start("cat")
    for argument, call, values in [
        ("timeout", process.read, SECONDS[:5]),
        ("timeout", process.wait, SECONDS[:5]),
        ("data", process.write, [None, *CONTENT, io.StringIO("text")]),
        ("number", process.send_signal, [0, 65, "TERM", True, None]),
    ]:
        for value in values:
            with naming(argument):
                call(value)
    with pytest.raises(InvalidArgument, match="columns, rows"):
        process.resize(0, 24)
    assert process.running


def test_a_file_opened_as_text_is_named_and_leaves_nothing(real_sandbox):
    with naming("data"):
        real_sandbox.files.write("a", io.StringIO("text"))
    with naming("stdin"):
        real_sandbox.commands.run("cat", stdin=io.StringIO("text"))
    assert not real_sandbox.files.exists("a")
