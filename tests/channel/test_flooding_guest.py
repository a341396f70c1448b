"""However much a guest sends, the host keeps a bounded part of it and the call ends."""

import contextlib
import errno
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import pytest
from scripted_guest import ENDING, entry, floods, replies
from support.host import TIMEOUT

from stockade import FileError, SandboxClosed, StockadeError
from stockade.protocol import wire
from stockade.sandbox import remote_files

MEBIBYTE = 1 << 20
LARGE = b"x" * wire.CHUNK


@contextlib.contextmanager
def allocating_under(limit):
    """The scripted guest's own buffers count too, since it is a thread of this process."""
    tracemalloc.start()
    try:
        yield
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < limit


def test_the_memory_check_can_fail(scripted):
    box = scripted({"read": floods(wire.DATA, LARGE, 64)})
    with pytest.raises(AssertionError), allocating_under(4 * MEBIBYTE):
        box.files.read("a")


@pytest.mark.parametrize(("payload", "times"), [(LARGE, 100), (b"x", 100_000)], ids=["large", "tiny"])
def test_data_without_credit_closes_the_sandbox(scripted, payload, times):
    def ignores_credit(guest, request):
        for _ in range(100):
            guest.send_raw(wire.frame(wire.DATA, request.stream, payload) * (times // 100))
        guest.end(request, ENDING)

    def gives_no_credit(text):
        scripted.guests[-1].destroyed.wait(TIMEOUT)
        raise InterruptedError

    box = scripted({"cell": ignores_credit})
    with pytest.raises(InterruptedError):
        box.run_code("1", on_stdout=gives_no_credit)
    with pytest.raises(SandboxClosed, match="credit"):
        box.restart()


def test_data_that_nobody_asked_for_closes_the_sandbox(scripted):
    def ignores_credit(guest, request):
        for _ in range(200):
            guest.send(wire.DATA, request, LARGE)

    box = scripted({"restart": ignores_credit})
    with allocating_under(8 * MEBIBYTE), pytest.raises(SandboxClosed, match="credit"):
        box.restart()


@pytest.mark.parametrize(
    ("kind", "payload", "times"),
    [
        pytest.param(wire.DATA, LARGE, 200, id="stdout"),
        pytest.param(wire.STDERR, LARGE, 200, id="stderr"),
        pytest.param(wire.PART, b"text/plain\n" + LARGE, 200, id="one endless result"),
    ],
)
def test_output_is_kept_within_max_output(scripted, kind, payload, times):
    box = scripted({"cell": floods(kind, payload, times, then=ENDING)}, max_output=1000)
    with allocating_under(4 * MEBIBYTE):
        execution = box.run_code("1")
    assert execution.truncated
    assert len(execution.stdout + execution.stderr) <= 1000


@pytest.mark.parametrize("last_expression", [b"", b"1"], ids=["displayed", "last expression"])
@pytest.mark.parametrize("content", [b"", b"x" * 4000], ids=["empty", "full"])
def test_endless_results_are_cut(scripted, content, last_expression):
    def shows(guest, request):
        part = wire.frame(wire.PART, request.stream, b"text/plain\n" + content)
        guest.send_raw((part + wire.frame(wire.SHOWN, request.stream, last_expression)) * 3000)
        guest.end(request, ENDING)

    execution = scripted({"cell": shows}, max_output=100_000).run_code("1")
    assert execution.truncated
    assert 0 < len(execution.results) < 1100
    assert sum(len(result.text) for result in execution.results) <= 100_000


def test_endless_forms_of_one_result_are_cut(scripted):
    def shows(guest, request):
        guest.send_raw(b"".join(wire.frame(wire.PART, request.stream, b"type/%d\n" % n) for n in range(3000)))
        guest.send(wire.SHOWN, request)
        guest.end(request, ENDING)

    assert len(scripted({"cell": shows}).run_code("1").results[0].data) < 100


@pytest.mark.parametrize(
    ("kind", "payload"),
    [
        pytest.param(wire.DATA, b"", id="empty data"),
        pytest.param(wire.DATA, b"x", id="single bytes"),
        pytest.param(wire.SHOWN, b"", id="results"),
        pytest.param(wire.CREDIT, b"\xff" * 4, id="credit"),
        pytest.param(wire.EVENT, b'{"op":"started","pid":1}', id="events"),
    ],
)
def test_endless_tiny_frames_do_not_put_off_a_timeout(scripted, impatient, kind, payload):
    box = scripted({"cell": floods(kind, payload, then=ENDING)})
    assert box.run_code("1", timeout=0.05).outcome == "timeout"


@pytest.mark.parametrize("payload", [b"", b"x"], ids=["empty", "single bytes"])
@pytest.mark.parametrize("call", ["read", "download"])
def test_endless_tiny_frames_do_not_keep_a_transfer_going(scripted, impatient, tmp_path, call, payload):
    box = scripted({"stat": replies(entry("a")), "read": floods(wire.DATA, payload)})
    paths = ["a"] if call == "read" else ["a", tmp_path / "a"]
    with pytest.raises(StockadeError):
        # At the slowest rate that a guest is allowed, this much takes a second.
        getattr(box.files, call)(*paths, max_size=100_000)
    assert not scripted.guests[-1].ran_out
    assert list(tmp_path.iterdir()) == []


def test_endless_file_data_stops_at_the_limit(scripted):
    box = scripted({"read": floods(wire.DATA, LARGE, 200)}, disk="2m")
    with allocating_under(8 * MEBIBYTE), pytest.raises(FileError, match="max_size") as caught:
        box.files.read("a")
    assert caught.value.errno == errno.EFBIG
    assert box.run_code("next").stdout == "next"


@pytest.mark.parametrize(
    "page",
    [[entry("a")] * 1000, [entry("a" * 20_000)] * 10],
    ids=["many entries", "long names"],
)
def test_an_endless_listing_stops(scripted, monkeypatch, page):
    monkeypatch.setattr(remote_files, "MOST_ENTRIES", 5000)
    monkeypatch.setattr(remote_files, "_MOST_LISTING_BYTES", 2 * MEBIBYTE)
    box = scripted({"list": floods(wire.DATA, wire.dumps(page))})
    with pytest.raises(FileError) as caught:
        box.files.list()
    assert caught.value.errno == errno.E2BIG
    assert not scripted.guests[-1].ran_out


def test_a_plain_listing_takes_no_attributes(scripted):
    page = [entry("a", attributes=dict.fromkeys(map(str, range(1000)), ""))]
    with pytest.raises(SandboxClosed, match="attributes that were not asked for"):
        scripted({"list": floods(wire.DATA, wire.dumps(page))}).files.list()


def test_endless_empty_pages_do_not_keep_a_listing_going(scripted):
    with pytest.raises(SandboxClosed, match="stopped answering"):
        scripted({"list": floods(wire.DATA, b"[]")}).files.list()
    assert not scripted.guests[-1].ran_out


def test_others_work_during_a_flood(scripted, neighbour):
    flooding = threading.Event()

    def flood(guest, request):
        flooding.set()
        floods(wire.SHOWN, b"", then=ENDING)(guest, request)

    box = scripted({"cell": flood})
    with ThreadPoolExecutor(1) as pool:
        flooded = pool.submit(box.run_code, "1")
        assert flooding.wait(TIMEOUT)
        assert neighbour.run_code("hello").stdout == "hello"
        box.close()
        assert isinstance(flooded.exception(), SandboxClosed)
