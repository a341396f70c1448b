"""Our failure must never look like a wrong answer."""

import errno
import signal
import socket

import pytest
from support.host import eventually

from stockade import AsyncSandbox, BackendUnavailable, CloseReason, Job, Mount, PolicyError, SandboxClosed, run_many

GOOD = Job("good", "print(1)")


def assert_no_answer(result, outcome, name):
    assert (result.outcome, result.answered, result.exit_code) == (outcome, False, None)
    assert result.error.name == name
    assert result.to_dict()["outcome"] == outcome


def test_what_the_policy_or_a_limit_rules_out_is_refused_and_costs_no_other_job(backend):
    refused = {
        "import": (Job("import", "import socket"), "PolicyViolation"),
        "size": (Job("size", "#" * (5 << 20)), "InvalidArgument"),
        "text": (Job("text", "print('\ud800')"), "InvalidArgument"),
        "place": (Job("place", "", files={"/etc/x": ""}), "PermissionError"),
        "file": (Job("file", "", files={"x": bytes(2 << 20)}), "FileError"),
        "key": ({"id": "key", "code": "", "timout": 1}, "InvalidArgument"),
        None: (["no", "job"], "InvalidArgument"),
    }
    jobs = [*(job for job, _ in refused.values()), GOOD]
    results = {each.id: each for each in run_many(jobs, modules=["math"], max_file_size="1m")}
    for job_id, (_, name) in refused.items():
        assert_no_answer(results[job_id], "refused", name)
    assert "'timout' is not" in results["key"].error.value
    assert results["good"].stdout == "1\n"


def test_a_lifetime_shorter_than_the_job_is_a_refusal(backend):
    (result,) = run_many([Job(1, "import time; time.sleep(60)")], lifetime=0.1)
    assert_no_answer(result, "refused", "SandboxClosed")


@pytest.mark.parametrize("failure", [BackendUnavailable("no room"), OSError(errno.EMFILE, "Too many"), KeyError("bug")])
def test_a_sandbox_that_does_not_start_is_unavailable_and_the_batch_goes_on(watched, failure):
    first, second = run_many([Job("first", "print(1)"), GOOD], backend=watched(failures=[failure]), concurrency=1)
    assert_no_answer(first, "unavailable", type(failure).__name__)
    assert second.outcome == "ok"


def test_an_audit_log_that_cannot_be_written_makes_jobs_unavailable(backend, tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("STOCKADE_HOME", str(tmp_path / "file/home"))
    (result,) = run_many([GOOD])
    assert_no_answer(result, "unavailable", "AuditError")


def test_a_policy_that_no_job_could_run_under_ends_the_batch(watched):
    broken = watched(failures=[PolicyError("preload: no such module")] * 100)
    with pytest.raises(PolicyError, match="preload"):
        list(run_many((Job(n, "") for n in range(100)), backend=broken, concurrency=1))
    assert len(broken.failures) == 99


@pytest.fixture
def disturbed(watched, monkeypatch):
    """Runs a long job, and does `harm(instance)` once its code is running."""

    def run(harm, timeout=60):
        counted, run_script = watched(), AsyncSandbox.run_script

        def with_harm(box, code, **keys):
            return run_script(box, code, **keys, on_stdout=lambda _: harm(counted.started[0]))

        monkeypatch.setattr(AsyncSandbox, "run_script", with_harm)
        code = "import os, time; os.write(1, b'up'); time.sleep(60)"
        (result,) = run_many([Job(1, code, timeout=timeout)], backend=counted)
        assert eventually(lambda: not counted.open)
        return result

    return run


def test_a_sandbox_that_is_killed_under_the_job_is_unavailable(disturbed):
    result = disturbed(lambda instance: signal.pidfd_send_signal(instance._supervisor, signal.SIGKILL))
    assert_no_answer(result, "unavailable", "SandboxClosed")


@pytest.mark.parametrize(("reason", "outcome"), [(CloseReason.EVICTED, "unavailable"), (CloseReason.MEMORY, "memory")])
def test_the_engines_reason_for_an_end_decides(disturbed, reason, outcome):
    def end(instance):
        instance.ending = SandboxClosed(reason)
        instance.stream.shutdown(socket.SHUT_RDWR)

    assert disturbed(end).outcome == outcome


def test_a_sandbox_that_stalls_is_unavailable_and_not_a_timeout(disturbed, monkeypatch):
    monkeypatch.setattr("stockade.sandbox.run._BACKSTOP", 0.1)
    result = disturbed(lambda instance: signal.pidfd_send_signal(instance._supervisor, signal.SIGSTOP), timeout=8)
    assert_no_answer(result, "unavailable", "SandboxClosed")


@pytest.mark.parametrize("number", [9, 15])
def test_a_kill_of_unknown_origin_is_tried_once_more_unless_the_job_can_leave_a_trace(watched, tmp_path, number):
    killed = [Job(1, f"import os; os.kill(os.getpid(), {number})")]
    sealed, mounted = watched(), watched()
    (first,) = run_many(killed, backend=sealed)
    (second,) = run_many(killed, backend=mounted, review="log", mounts=[Mount(tmp_path, "/workspace/o", writable=True)])
    assert (first.outcome, len(sealed.started)) == ("crashed", 2)
    assert (second.outcome, len(mounted.started)) == ("crashed", 1)
