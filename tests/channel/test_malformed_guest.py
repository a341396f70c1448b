"""A guest that breaks the protocol is destroyed, and the caller gets one of our errors."""

import json
import random

import pytest
from scripted_guest import ENDING, entry, raw, replies, sends
from support.host import TIMEOUT

from stockade import BackendUnavailable, FileError, SandboxClosed, StockadeError
from stockade.protocol import wire

CALLS = {
    "cell": lambda box: box.run_code("1"),
    "script": lambda box: box.run_script("1"),
    "command": lambda box: box.commands.run("true"),
    "restart": lambda box: box.restart(),
    "read": lambda box: box.files.read("a"),
    "write": lambda box: box.files.write("a", "b"),
    "list": lambda box: box.files.list(),
    "stat": lambda box: box.files.stat("a"),
}

ALWAYS_WRONG = {
    "text": raw(b"Segmentation fault (core dumped)\n"),
    "zeros": raw(bytes(100)),
    "4 GiB frame": raw(wire.HEADER.pack(wire.DATA, 1, 2**32 - 1)),
    "frame one byte too long": raw(wire.HEADER.pack(wire.DATA, 1, wire.MAX_FROM_GUEST + 1)),
    "unopened host stream": raw(wire.frame(wire.DATA, 999, b"x")),
    "unopened guest stream": raw(wire.frame(wire.END, 998, b"{}")),
    "request of its own": sends((wire.OPEN, b'{"op":"cell"}')),
    "control frame": sends((wire.CONTROL, b'{"op":"cancel"}')),
    "short credit": sends((wire.CREDIT, b"\1")),
    "untyped part": sends((wire.PART, b"no newline")),
    "unknown event": sends((wire.EVENT, b'{"op":"os.system","pid":1}')),
    "empty reply": sends((wire.END, b"")),
    "reply not ASCII": sends((wire.END, b"\xff\xfe")),
    "reply not an object": sends((wire.END, b"[]")),
    "nested lists": sends((wire.END, b"[" * 200_000 + b"]" * 200_000)),
    "nested objects": sends((wire.END, b'{"a":' * 100_000)),
    "endless number": sends((wire.END, b"9" * 500_000)),
    "wrong failure": sends((wire.FAIL, b'{"errno":2,"message":null}')),
    "wrong last words": raw(wire.frame(wire.FAIL, 0, b"7")),
}


@pytest.mark.parametrize("operation", CALLS)
def test_an_honest_guest_is_believed(scripted, operation):
    box = scripted({})
    CALLS[operation](box)
    assert box.status == "running"


@pytest.mark.parametrize("answer", ALWAYS_WRONG)
def test_a_wrong_answer_to_any_call_closes_the_sandbox(scripted, answer):
    for operation, call in CALLS.items():
        box = scripted({operation: ALWAYS_WRONG[answer]})
        with pytest.raises(SandboxClosed) as caught:
            call(box)
        assert caught.value.reason == box.info().close_reason == "protocol", operation
        assert scripted.guests[-1].destroyed.wait(TIMEOUT)
        assert len(str(caught.value)) < 500


@pytest.mark.parametrize("greeting", ALWAYS_WRONG)
def test_a_wrong_greeting_fails_the_start(scripted, greeting):
    with pytest.raises(BackendUnavailable, match="died as it started"):
        scripted({"start": ALWAYS_WRONG[greeting]})


@pytest.mark.parametrize(
    "fields",
    [
        {"duration": float("nan")},
        {"duration": float("inf")},
        {"duration": -1},
        {"duration": 10**400},
        {"status": 1 << 40},
        {"status": "0"},
        {"peak_memory": 1 << 80},
        {"stopped_by": "magic"},
        {"error": {"name": "E"}},
        {"error": {"name": "E", "value": "", "traceback": "x" * 500_000}},
        {"changes": [["a", "created", False]] * 1001},
        {"changes": [["a", "exploded", False]]},
    ],
    ids=lambda fields: next(iter(fields)),
)
def test_an_ending_out_of_range_closes_the_sandbox(scripted, fields):
    with pytest.raises(SandboxClosed, match="wrong shape"):
        scripted({"cell": replies(ENDING | fields)}).run_code("1")


@pytest.mark.parametrize("page", [b"{}", b"[1]", b"[" * 100_000, wire.dumps([entry("a", size=-1)])], ids=len)
def test_a_wrong_listing_closes_the_sandbox(scripted, page):
    with pytest.raises(SandboxClosed, match="broke the protocol"):
        scripted({"list": sends((wire.DATA, page))}).files.list()


def test_a_frame_after_the_end_closes_the_sandbox(scripted):
    box = scripted({"restart": sends((wire.END, b"{}"), (wire.DATA, b"more"))})
    with pytest.raises(SandboxClosed, match="not open"):
        box.restart()
        box.run_code("1")


def test_hanging_up_in_the_middle_of_a_frame_is_a_crash(scripted):
    def cut_short(guest, request):
        guest.send_raw(wire.frame(wire.DATA, request.stream, b"x" * 100)[:50])
        guest.hang_up()

    with pytest.raises(SandboxClosed) as caught:
        scripted({"cell": cut_short}).run_code("1")
    assert caught.value.reason == "crashed"


@pytest.mark.parametrize("name", ["errorcode", "__class__", "SystemExit", "ENOPE", ""])
def test_the_guest_cannot_choose_the_class_of_an_error(scripted, name):
    box = scripted({"read": sends((wire.FAIL, wire.dumps({"errno": name, "message": "\x1b[2Jgone"})))})
    with pytest.raises(FileError) as caught:
        box.files.read("a")
    assert type(caught.value) is FileError
    assert str(caught.value).isprintable()


def test_last_words_cannot_drive_the_terminal(scripted):
    last_words = wire.frame(wire.FAIL, 0, wire.dumps({"errno": "EIO", "message": "\x1b]0;title\x07bye"}))
    with pytest.raises(SandboxClosed, match="bye") as caught:
        scripted({"cell": raw(last_words)}).run_code("1")
    assert str(caught.value).isprintable()


@pytest.mark.parametrize("modified", [float("nan"), float("inf"), 1e300, -1e18])
def test_an_impossible_date_is_survived(scripted, modified):
    assert scripted({"stat": replies(entry("a", modified=modified))}).files.stat("a").modified.year == 1970


@pytest.mark.parametrize(
    "fields",
    [{"error": {"name": "E", "value": "\ud800", "traceback": ""}}, {"changes": [["caf\udce9", "created", False]]}],
    ids=["error", "file name"],
)
def test_a_lone_surrogate_does_not_stop_an_execution_being_printed(scripted, fields):
    assert str(scripted({"cell": replies(ENDING | fields)}).run_code("1")).encode()


def test_random_frames_give_a_result_or_one_of_our_errors(scripted):
    payloads = [b"", b"{}", b"[]", b"\0\0\0\1", b"\xff" * 4, b"text/plain\nhi", b"\n", b"application/json\n[[["]
    payloads += map(wire.dumps, [ENDING, entry("a"), [entry("a")], {"op": "started", "pid": 1}])
    endings = [(wire.END, wire.dumps(ENDING)), (wire.FAIL, wire.dumps({"errno": "ENOENT", "message": "gone"}))]
    chance, seen = random.Random(0), set()
    for _ in range(200):
        operation = chance.choice(list(CALLS))
        frames = [(chance.randint(wire.OPEN, wire.FAIL), chance.choice(payloads)) for _ in range(chance.randrange(4))]
        with scripted({operation: sends(*frames, chance.choice(endings))}) as box:
            try:
                result = CALLS[operation](box)
            except StockadeError as error:
                seen.add(type(error).__name__)
            else:
                seen.add(type(result).__name__)
                assert not hasattr(result, "to_dict") or json.dumps(result.to_dict(), allow_nan=False)
    assert {"Execution", "SandboxClosed", "FileNotFoundError"} <= seen
