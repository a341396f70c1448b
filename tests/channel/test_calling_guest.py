"""A guest chooses each call of a host function. Whatever it sends, only checked calls run, and the host is bounded."""

import threading

import pytest
from gate.logs import records_of
from scripted_guest import ENDING

from stockade import SandboxClosed
from stockade.protocol import calls, wire
from stockade.sandbox.functions import serving


def framed(text):
    return wire.COUNT.pack(len(text)) + text


def answers_to(scripted, sent, **keys):
    answers = []

    def cell(guest, request):
        answers.extend(calls.unpack(guest.read_answer(guest.connect(each, "functions"))) for each in sent)
        guest.end(request, ENDING)

    box = scripted({"cell": cell}, **keys)
    box.run_code("1")
    return box, answers


def test_a_bad_call_is_refused_and_recorded_as_text(scripted):
    seen = []

    def keep(value):
        seen.append(value)

    values = [b"NaN", b"1e999", b'"\\ud800"', b'{"$":"!"}', b'{"$":1}', b'{"$":"","a":1}', b"[" * 200 + b"]" * 200]
    bad = [b"", b"\xff", b"[" * 100_000, b"{}", b'["keep",{},{}]', b'[["keep"],[],{}]', b'["keep",[1],{},1]']
    bad += [b'["__class__",[],{}]', b'["keep",[],{"\\u001b[2J":1}]', b'["\\u001b",[],{}]', b'["tools.list",["a"],{}]']
    bad += [b'["keep",[%s],{}]' % each for each in (*values, b"9" * 5000)]
    sent = [*map(framed, bad), wire.COUNT.pack(calls.LONGEST_CALL + 1), framed(b'["keep",[7],{}]')]
    box, answers = answers_to(scripted, sent, functions=[keep])
    assert ([len(each) for each in answers], seen) == ([3] * (len(sent) - 1) + [1], [7])
    assert "4 MiB" in answers[-2][2]
    bodies = [each.body for each in records_of(box, "tool")]
    assert len(bodies) == len(sent)
    assert all(each["code"].isprintable() and (each["decision"]["reason"] or "").isprintable() for each in bodies)


def test_refusals_cannot_fill_the_log(scripted):
    sent = [framed(b'["%s",[],{}]' % (b"x" * 10_000))] * 20
    box, _ = answers_to(scripted, sent, functions=[framed], max_calls=3)
    assert [len(str(each.body)) < 2000 for each in records_of(box, "tool")] == [True] * 4


@pytest.mark.parametrize(("functions", "why"), [([], "not offered"), ([framed], "too many")])
def test_a_guest_that_opens_what_it_may_not_is_destroyed(scripted, functions, why):
    def cell(guest, request):
        for _ in range(calls.MOST_AT_ONCE + 1):
            guest.connect(b"", "functions")

    with pytest.raises(SandboxClosed, match=why):
        scripted({"cell": cell}, functions=functions).run_code("1")


def test_calls_that_it_abandons_cannot_pile_up_threads(scripted, monkeypatch):
    monkeypatch.setattr(serving, "_MOST_THREADS", 5)
    began, go_on, answers = threading.Semaphore(0), threading.Event(), []

    def stick():
        began.release()
        go_on.wait(60)

    def cell(guest, request):
        for _ in range(5):
            call = guest.connect(framed(b'["stick",[],{}]'), "functions")
            began.acquire(timeout=30)
            guest.end(call)
        answers.append(guest.read_answer(guest.connect(framed(b'["stick",[],{}]'), "functions")))
        guest.end(request, ENDING)

    scripted({"cell": cell}, functions=[stick]).run_code("1")
    go_on.set()
    assert b"Too many cancelled calls" in answers[0]
