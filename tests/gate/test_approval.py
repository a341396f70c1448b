import asyncio
import contextlib
import io
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from support.effort import allowances
from support.host import TIMEOUT, eventually

from gate.logs import records_of
from stockade import (
    ApprovalDenied,
    AsyncSandbox,
    Decision,
    InvalidArgument,
    Mount,
    PolicyViolation,
    SandboxClosed,
)

DELETE = "import shutil\nshutil.rmtree('canary')"
SPAWN = "import subprocess; subprocess.run(['true'])"
PLAIN = "import os, re; re.compile('a'); os.path.join('a', 'b'); open('note', 'w').close()"


class Person:
    """Gives these answers in turn, and the last one from then on."""

    def __init__(self, *answers):
        self.answers, self.asked = list(answers), []

    def __call__(self, request):
        self.asked.append(request)
        return self.answers.pop(0) if len(self.answers) > 1 else self.answers[0]


class Absent:
    """Says yes, but only once it is back."""

    def __init__(self):
        self.asked, self.back = threading.Event(), threading.Event()

    def __call__(self, request):
        self.asked.set()
        return self.back.wait(TIMEOUT)


@pytest.fixture
def absent():
    person = Absent()
    yield person
    person.back.set()


@pytest.fixture
def guarded(make_box):
    def make(**keys):
        box = make_box(**keys)
        box.files.write("canary/alive", "")
        return box

    return make


def fate(call, *args):
    try:
        call(*args)
    except (ApprovalDenied, PolicyViolation) as error:
        return type(error)
    return "ran"


@pytest.mark.parametrize(
    ("review", "answer", "plain", "flagged", "questions"),
    [
        ("log", False, "ran", "ran", 0),
        ("ask", False, "ran", ApprovalDenied, 1),
        ("ask", True, "ran", "ran", 1),
        ("ask", None, "ran", ApprovalDenied, 0),
        ("block", True, "ran", PolicyViolation, 0),
        ("always", False, ApprovalDenied, ApprovalDenied, 2),
        ("always", True, "ran", "ran", 2),
        ("auto", False, "ran", ApprovalDenied, 1),
        ("auto", None, "ran", "ran", 0),
    ],
)
def test_each_review_mode(make_box, review, answer, plain, flagged, questions):
    person = Person(answer)
    box = make_box(review=review, approver=None if answer is None else person)
    assert fate(box.run_code, PLAIN) == plain
    assert fate(box.run_code, f"{SPAWN}; open('flagged', 'w').close()") == flagged
    assert len(person.asked) == questions
    if (review, answer) != ("always", False):
        assert box.files.exists("flagged") == (flagged == "ran")
    assert records_of(box, "code")[1].body["findings"]


def test_auto_asks_when_a_mount_is_writable_and_only_then(make_box, tmp_path):
    with pytest.raises(ApprovalDenied, match="no approver"):
        make_box(mounts=[Mount(tmp_path, "out", writable=True)]).run_code(SPAWN)
    assert make_box(mounts=[Mount(tmp_path, "out")]).run_code(SPAWN).findings


def test_always_asks_about_every_kind(make_box):
    box = make_box(review="always", approver=(person := Person(True)))
    box.run_code("1"), box.run_script("1"), box.commands.run("true"), box.files.write("a", ""), box.files.read("a")
    assert [request.kind for request in person.asked] == ["code", "code", "command", "file", "file"]


WAYS = {
    "cell": lambda box: box.run_code(DELETE),
    "alias": lambda box: box.run_code("from shutil import rmtree as r\nr('canary')"),
    "fenced cell": lambda box: box.run_code(f"```python\n{DELETE}\n```"),
    "shell escape": lambda box: box.run_code("!rm -r canary"),
    "cell magic": lambda box: box.run_code("%%bash\nrm -r canary"),
    "script": lambda box: box.run_script(DELETE),
    "script as bytes": lambda box: box.run_script(DELETE.encode("utf-8-sig")),
    "command": lambda box: box.commands.run("rm -r canary"),
    "argument list": lambda box: box.commands.run(["rm", "-r", "canary"]),
    "background": lambda box: box.commands.start("rm -r canary").wait(),
    "a shell's stdin": lambda box: box.commands.run("bash", stdin="rm -r canary\n"),
    "python's stdin": lambda box: box.commands.run("python", stdin=DELETE),
}


@pytest.mark.parametrize("way", WAYS)
def test_flagged_code_runs_only_after_a_yes(guarded, way):
    box = guarded(approver=(person := Person(False, True)))
    with pytest.raises(ApprovalDenied):
        WAYS[way](box)
    assert box.files.exists("canary/alive")
    assert "canary" in person.asked[0].code
    WAYS[way](box)
    assert not box.files.exists("canary")


def test_an_alias_from_an_earlier_cell_is_followed(guarded):
    box = guarded(approver=lambda request: "canary" not in request.code)
    box.run_code("from shutil import rmtree as r")
    with pytest.raises(ApprovalDenied):
        box.run_code("r('canary')")


def test_code_that_cannot_be_read_counts_as_flagged(make_box):
    with pytest.raises(ApprovalDenied):
        make_box(review="ask").commands.run("echo 'never closed")


def test_the_request_holds_what_a_person_needs(guarded):
    box = guarded(approver=(person := Person(True)), metadata={"agent": "ada"}, sandbox_id="asking")
    run = box.run_code(DELETE)
    (request,) = person.asked
    assert (request.id, request.kind, request.code, request.findings) == (run.id, "code", DELETE, run.findings)
    assert (request.sandbox_id, request.metadata) == ("asking", {"agent": "ada"})
    assert 2 in [finding.line for finding in request.findings if finding.is_flagged]


def test_a_denial_says_who_why_and_what(guarded):
    box = guarded(approver=Person(Decision(False, by="grace", reason="we need that folder")))
    with pytest.raises(ApprovalDenied, match=r"grace.*we need that folder.*line 2"):
        box.run_code(DELETE)


def test_no_person_can_approve_what_the_policy_forbids(make_box):
    box = make_box(commands=["ls"], approver=(person := Person(True)))
    with pytest.raises(PolicyViolation):
        box.commands.run("rm -r canary")
    assert person.asked == []


def answering(answer, style):
    async def later(request):
        await asyncio.sleep(0)
        return answer

    return {"sync": lambda request: answer, "async": later, "gives a coroutine": lambda request: later(request)}[style]


@pytest.mark.parametrize("style", ["sync", "async", "gives a coroutine"])
@pytest.mark.parametrize("allow", [True, False])
class TestAnyApproverWithEitherClass:
    def test_blocking(self, guarded, style, allow):
        box = guarded(approver=answering(allow, style))
        assert fate(box.run_code, DELETE) == ("ran" if allow else ApprovalDenied)
        assert box.files.exists("canary") != allow

    async def test_awaiting(self, backend, style, allow):
        async with AsyncSandbox(backend=backend, approver=answering(Decision(allow), style)) as box:
            await box.files.write("canary/alive", "")
            (result,) = await asyncio.gather(box.run_code(DELETE), return_exceptions=True)
            assert isinstance(result, ApprovalDenied) == await box.files.exists("canary") != allow


async def test_an_async_approver_runs_in_the_callers_loop(backend):
    loop = asyncio.get_running_loop()

    async def approver(request):
        return asyncio.get_running_loop() is loop

    async with AsyncSandbox(backend=backend, approver=approver) as box:
        assert (await box.run_code(SPAWN)).outcome == "ok"


@pytest.mark.parametrize("answer", [None, "no", "yes", 1, [True], {"allow": True}], ids=repr)
def test_only_a_bool_or_a_decision_is_an_answer(guarded, answer):
    box = guarded(approver=Person(answer))
    with pytest.raises(ApprovalDenied, match="not a bool"):
        box.run_code(DELETE)
    assert box.files.exists("canary")


@pytest.mark.parametrize("error", [ValueError, TimeoutError, SystemExit, StopIteration, asyncio.CancelledError])
@pytest.mark.parametrize("style", ["sync", "async"])
def test_an_approver_that_raises_means_no(guarded, error, style):
    def broken(request):
        raise error

    async def broken_later(request):
        raise error

    box = guarded(approver=broken if style == "sync" else broken_later)
    with pytest.raises(ApprovalDenied, match="approver"):
        box.run_code(DELETE)
    assert box.files.exists("canary")
    assert records_of(box, "code")[0].decided_by == "policy"


@pytest.mark.parametrize("fields", [{"allow": "no"}, {"scope": "forever"}, {"by": "a\nb"}, {"reason": 3}], ids=str)
def test_a_bad_decision_is_named(fields):
    with pytest.raises(InvalidArgument, match=next(iter(fields))):
        Decision(**{"allow": True, **fields})


def test_a_late_yes_is_a_no(guarded, absent):
    box = guarded(approver=absent, approval_timeout=0.1)
    with pytest.raises(ApprovalDenied, match="approval_timeout"):
        box.run_code(DELETE)
    absent.back.set()
    assert box.run_code("import os, time; time.sleep(0.1); os.listdir('canary')").text == "['alive']"


def test_the_wait_does_not_use_up_the_timeout(make_box):
    box = make_box(approver=lambda request: time.sleep(seconds + 0.2) or True)
    for seconds in allowances(1):
        if (run := box.run_code("import time; time.sleep(0.05); eval(str(1))", timeout=seconds)).outcome == "ok":
            break
    assert run.outcome == "ok"
    assert records_of(box, "question")


def test_other_work_goes_on_while_a_person_thinks(guarded, absent):
    box = guarded(approver=absent)
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(box.run_code, DELETE)
        assert absent.asked.wait(TIMEOUT)
        assert box.commands.run("ls canary").stdout == "alive\n"
        absent.back.set()
        assert waiting.result().outcome == "ok"


def test_closing_ends_the_wait_and_the_log_says_so(guarded, absent):
    box = guarded(approver=absent)
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(box.run_code, DELETE)
        assert absent.asked.wait(TIMEOUT)
        box.close()
        assert isinstance(waiting.exception(TIMEOUT / 2), SandboxClosed)
    (question,) = records_of(box, "question")
    assert question.body["code"] == DELETE
    assert [each.body["outcome"] for each in records_of(box, "outcome", id=question.id)] == ["closed"]


async def test_cancelling_ends_the_wait_and_a_later_yes_runs_nothing(backend, absent):
    async with AsyncSandbox(backend=backend, approver=absent) as box:
        await box.files.write("canary/alive", "")
        waiting = asyncio.create_task(box.run_code(DELETE))
        assert await asyncio.to_thread(absent.asked.wait, TIMEOUT)
        waiting.cancel()
        with pytest.raises(asyncio.CancelledError):
            await waiting
        absent.back.set()
        assert (await box.run_code("import os, time; time.sleep(0.1); os.listdir('canary')")).text == "['alive']"
    assert "cancelled" in [each.body["outcome"] for each in records_of(box, "outcome")]


def test_once_means_once(make_box):
    box = make_box(approver=Person(Decision(True), False))
    assert [fate(box.run_code, SPAWN) for _ in range(2)] == ["ran", ApprovalDenied]


def test_a_yes_for_the_sandbox_covers_that_rule_there_and_nothing_else(guarded):
    person = Person(Decision(True, by="grace", scope="sandbox"), False)
    box = guarded(approver=person, sandbox_id="same label")
    box.run_code(SPAWN)
    again = box.run_code(SPAWN.replace("true", "false"))
    assert len(person.asked) == 1
    assert [each.decided_by for each in records_of(box, "code", id=again.id)] == ["grace"]
    assert fate(box.run_code, f"{SPAWN}\n{DELETE}") == ApprovalDenied
    assert fate(guarded(approver=person, sandbox_id="same label").run_code, SPAWN) == ApprovalDenied


async def test_a_yes_for_the_sandbox_releases_the_waiting_requests_that_it_covers_and_no_other(backend):
    answers = {}

    async def approver(request):
        answers[request.code] = asyncio.get_running_loop().create_future()
        return await answers[request.code]

    hidden = "bash -c $UNSET"
    granted, covered, wider, unreadable = f"rm -f a; {hidden}", "rm -f b", "rm -f c; kill -0 $$", f"rm -f d; {hidden}"
    async with (
        AsyncSandbox(backend=backend, approver=approver) as box,
        AsyncSandbox(backend=backend, approver=approver) as other,
    ):
        calls = {code: asyncio.create_task(box.commands.run(code)) for code in (granted, covered, wider, unreadable)}
        calls["rm -f e"] = asyncio.create_task(other.commands.run("rm -f e"))
        assert await asyncio.to_thread(eventually, lambda: len(answers) == len(calls))
        answers[granted].set_result(Decision(True, by="grace", scope="sandbox"))
        await calls[granted]
        released = await calls[covered]
        assert released.outcome == "ok" and await asyncio.to_thread(eventually, answers[covered].cancelled)
        for code in (wider, unreadable, "rm -f e"):
            answers[code].set_result(False)
            with pytest.raises(ApprovalDenied):
                await calls[code]
    records = records_of(box, id=released.id)
    assert [(each.kind, each.decided_by) for each in records] == [
        ("question", ""),
        ("command", "grace"),
        ("outcome", ""),
    ]


def test_a_no_for_the_sandbox_grants_nothing(make_box):
    box = make_box(approver=Person(Decision(False, scope="sandbox")))
    assert [fate(box.run_code, SPAWN) for _ in range(2)] == [ApprovalDenied] * 2


def test_an_approver_cannot_change_what_is_recorded(guarded):
    def meddler(request):
        request.findings.clear()
        request.metadata.clear()
        return True

    box = guarded(approver=meddler, metadata={"agent": "ada"})
    box.run_code(DELETE)
    (record,) = records_of(box, "code")
    assert (bool(record.body["findings"]), record.body["metadata"]) == (True, {"agent": "ada"})


@pytest.fixture
def mounted(make_box, tmp_path):
    """A box with `out/sub/canary` on the host, a link to that and one to its folder, and a file of its own."""
    (tmp_path / "out/sub").mkdir(parents=True)
    (tmp_path / "out/sub/canary").write_text("alive")
    (tmp_path / "new/sub").mkdir(parents=True)
    (tmp_path / "new/sub/canary").write_text("new")

    def make(**keys):
        box = make_box(mounts=[Mount(tmp_path / "out", "out", writable=True)], **keys)
        setup = "import os; os.symlink('out/sub/canary', 'link'); os.symlink('out/sub', 'folder')"
        assert box.run_code(setup).error is None
        box.files.write("own", "new")
        box.files.write("out/fresh", "new")
        return box

    return make


HARM = {
    "write": lambda box, new: box.files.write("out/sub/canary", "new"),
    "write by a roundabout path": lambda box, new: box.files.write("/tmp/../workspace//out/./sub/canary", "new"),
    "write through a link": lambda box, new: box.files.write("link", "new"),
    "write through a linked folder": lambda box, new: box.files.write("folder/canary", "new"),
    "remove": lambda box, new: box.files.remove("out/sub/canary"),
    "remove its folder": lambda box, new: box.files.remove("out/sub"),
    "remove through a linked folder": lambda box, new: box.files.remove("folder/canary"),
    "move out": lambda box, new: box.files.move("out/sub/canary", "taken"),
    "move over": lambda box, new: box.files.move("own", "out/sub/canary"),
    "move over from inside": lambda box, new: box.files.move("out/fresh", "out/sub/canary"),
    "upload a file": lambda box, new: box.files.upload(new / "sub/canary", "out/sub/canary"),
    "upload into its folder": lambda box, new: box.files.upload(new / "sub/canary", "out/sub"),
    "upload a folder": lambda box, new: box.files.upload(new, "out"),
    "save a script": lambda box, new: box.run_script("1", filename="out/sub/canary"),
    "save a script through a link": lambda box, new: box.run_script("1", filename="link"),
}


@pytest.mark.parametrize("harm", HARM)
def test_deleting_or_overwriting_in_a_writable_mount_needs_a_yes(mounted, tmp_path, harm):
    box, canary = mounted(approver=(person := Person(False, True))), tmp_path / "out/sub/canary"
    with pytest.raises(ApprovalDenied):
        HARM[harm](box, tmp_path / "new")
    assert canary.read_text() == "alive"
    assert person.asked[0].kind == ("code" if "script" in harm else "file")
    assert "out/sub" in person.asked[0].findings[0].message
    HARM[harm](box, tmp_path / "new")
    assert not canary.exists() or canary.read_text() != "alive"


@pytest.mark.parametrize("path", ["out", "out/", ".", "/workspace", "folder/", "folder/."])
def test_removing_what_holds_the_hosts_files_does_not_get_around_it(mounted, tmp_path, path):
    box = mounted()
    with contextlib.suppress(ApprovalDenied, OSError):
        box.files.remove(path)
    assert (tmp_path / "out/sub/canary").read_text() == "alive"


@pytest.mark.parametrize(("review", "expected"), [("block", PolicyViolation), ("auto", ApprovalDenied), ("log", "ran")])
def test_file_calls_follow_the_review_mode(mounted, tmp_path, review, expected):
    assert fate(mounted(review=review).files.remove, "out/sub/canary") == expected
    assert (tmp_path / "out/sub/canary").exists() == (expected != "ran")


def test_file_calls_that_lose_nothing_of_the_hosts_ask_nobody(mounted, tmp_path):
    box = mounted(approver=(person := Person(False)))
    box.files.write("own", "again")
    box.files.remove("own")
    box.files.remove("link")
    box.files.write("outer", "a")
    box.files.write("outer", "b")
    box.files.move("out/fresh", "out/renamed")
    box.files.upload(tmp_path / "new", "out/copy")
    assert (box.files.read_text("out/sub/canary"), person.asked) == ("alive", [])


@pytest.mark.parametrize("terminal", [False, True])
@pytest.mark.parametrize(
    "pieces", [["rm -r canary\n"], ["r", "m -r can", "ary", "\n"], ["r\\\n", "m -r canary\n"]], ids=len
)
def test_what_is_typed_into_a_shell_is_screened(guarded, terminal, pieces):
    box = guarded(approver=lambda request: "canary" not in request.code)
    shell = box.commands.start("bash", terminal=terminal)
    shell.write("touch ready\n")
    assert eventually(lambda: box.files.exists("ready"))
    with pytest.raises(ApprovalDenied):
        for piece in pieces:
            shell.write(piece)
    shell.kill()
    assert box.files.exists("canary/alive")


def test_ending_a_shells_input_does_not_run_a_line_unseen(guarded):
    box = guarded(approver=lambda request: "canary" not in request.code)
    shell = box.commands.start("bash")
    with pytest.raises(ApprovalDenied):
        shell.write("rm -r canary")
        shell.close_stdin()
        shell.wait()
    assert box.files.exists("canary/alive")


def test_ctrl_c_drops_a_line_only_on_a_terminal(guarded):
    box = guarded(approver=lambda request: "canary" not in request.code)
    shell = box.commands.start("bash")
    with pytest.raises(ApprovalDenied):
        shell.write("rm -r canary #\x03")
        shell.write("\n")
    shell.kill()
    assert box.files.exists("canary/alive")


def test_a_program_read_from_a_file_object_is_not_run_unseen(guarded):
    box = guarded(review="ask")
    with pytest.raises(ApprovalDenied):
        box.commands.run("bash", stdin=io.BytesIO(b"rm -r canary\n"))
    assert box.files.exists("canary/alive")


def test_input_that_is_only_data_asks_nobody(guarded):
    cat = guarded(review="ask").commands.start("cat")
    cat.write("rm -r canary\n")
    cat.close_stdin()
    assert cat.wait().stdout == "rm -r canary\n"
