"""On the two-node Slurm of .ci/rigs/slurm.sh. PBS's commands are Slurm's wrappers there."""

import asyncio
import contextlib
import os
import signal
import subprocess
import sys

import pytest
from support.host import (
    descendants,
    eventually,
    made_up_secret,
    pids_running,
    proc_text,
    running_client,
    status_of,
    unique_sleep,
)

from stockade import (
    AsyncSandbox,
    BackendUnavailable,
    PbsBackend,
    Sandbox,
    SandboxClosed,
    SlurmBackend,
    SuperSandbox,
    run_many,
)
from stockade.backends.schedulers import job as jobs

pytestmark = pytest.mark.usefixtures("cluster")
both = pytest.mark.parametrize("kind", [SlurmBackend, PbsBackend], ids=["slurm", "pbs"])
OWNER = "box = Sandbox(backend=sys.argv[1]); print(flush=True); sys.stdin.read()"


def ending_of(box, cause):
    """Why a sandbox closed, when `cause` came about in the middle of an execution."""
    with pytest.raises(SandboxClosed) as caught:
        box.run_script("import time; print(flush=True); time.sleep(90)", timeout=100, on_stdout=lambda _: cause())
    return caught.value


def test_the_time_limit_is_the_closing_reason(cluster, label):
    """Slurm counts in minutes and looks twice a minute, so the end is brought forward."""
    box = Sandbox(backend=SlurmBackend(account=label, time=60))
    number = cluster.job(label)
    ending = ending_of(box, lambda: cluster.ask("scontrol", "update", f"JobId={number}", "EndTime=now+5"))
    assert (ending.reason, ending.detail) == ("time_limit", f"Slurm job {number} ran out of time (raise `time`)")


@both
def test_a_sandbox_has_a_job_with_its_options_until_it_closes(cluster, label, kind, monkeypatch, stockade_home):
    secret, sleep = made_up_secret(), unique_sleep()
    monkeypatch.setenv("API_KEY", secret)
    backend = kind(partition="main", account=label, time="01:30:00")
    with Sandbox(backend=backend, cpus=1.5, memory="640m", env={"GIVEN": secret}) as box:
        number = cluster.job(label)
        asked = [cluster.field(number, name) for name in ("State", "Partition", "TimeLimit", "MinCpus")]
        assert asked == ["RUNNING", "main", "1:30:00", "2"]
        assert cluster.field(number, "MinMemory") == "1G"
        assert box.info().backend == kind.name

        box.commands.start(sleep)
        (pid,) = eventually(lambda: pids_running(sleep))
        assert status_of(pid)["Uid"][0] != "0"
        stepd = [each for each in descendants(1) if f"slurmstepd: [{number}." in proc_text(each, "cmdline")]
        of_the_job = set().union(*map(descendants, stepd))
        assert pid in of_the_job
        assert not box.files.exists(os.path.expanduser("~"))
        assert "SLURM" not in box.commands.run("env").stdout

        records = [cluster.ask("scontrol", "show", "job", number)]
        records += [proc_text(each, name) for each in of_the_job - {pid} for name in ("cmdline", "environ")]
        records += [path.read_text() for path in stockade_home.glob("jobs/*/*")]
        assert "SLURM_JOB_ID" in "".join(records)
        assert secret not in "".join(records)
    assert cluster.is_clear(label)
    assert cluster.field(number, "State") == "COMPLETED"
    assert list(stockade_home.glob("jobs/*")) == []


async def test_super_sandbox_is_a_slurm_job():
    async with SuperSandbox() as box:
        assert ((await box.run_code("6 * 7")).text, box.info().backend) == ("42", "slurm")


@both
def test_a_wait_in_the_queue_is_reported_and_bounded(cluster, label, kind, caplog, monkeypatch):
    wait = jobs.Job._wait_in_queue

    async def wait_once_queued(job, listener):
        await asyncio.to_thread(cluster.job, label, "pending")
        await wait(job, listener)

    monkeypatch.setattr(jobs.Job, "_wait_in_queue", wait_once_queued)
    monkeypatch.setattr(jobs, "_FIRST_LOOK", 0.3)
    monkeypatch.setattr(jobs, "_REPORT_AFTER", 0)
    with pytest.raises(BackendUnavailable, match=r"job \d+ did not start in 6 s.*queue_timeout") as caught:
        Sandbox(backend=kind(partition="closed", account=label, queue_timeout=6))
    assert "is queued" in caplog.text
    assert kind is PbsBackend or "PartitionDown" in str(caught.value)
    assert cluster.is_clear(label)


@both
@pytest.mark.parametrize("how", ["cancel", "close"])
async def test_giving_up_on_a_queued_sandbox_ends_its_job(cluster, label, kind, how):
    box = AsyncSandbox(backend=kind(partition="closed", account=label, queue_timeout=90))
    starting = asyncio.ensure_future(box.start())
    await asyncio.to_thread(cluster.job, label, "pending")
    if how == "cancel":
        starting.cancel()
    else:
        await asyncio.wait_for(box.close(), 30)
    with pytest.raises(asyncio.CancelledError if how == "cancel" else SandboxClosed):
        await starting
    assert await asyncio.to_thread(cluster.is_clear, label)


@both
@pytest.mark.parametrize(("partition", "state"), [("closed", "pending"), ("main", "running")])
def test_the_owners_death_ends_the_job(cluster, label, kind, partition, state, stockade_home):
    with running_client(OWNER, kind(partition=partition, account=label)) as owner:
        cluster.job(label, state)
        if state == "running":
            owner.stdout.readline()
    assert cluster.is_clear(label)
    assert eventually(lambda: not list(stockade_home.glob("jobs/*")))


def test_the_job_ends_even_if_everything_on_the_owners_machine_dies(cluster, label):
    with running_client(OWNER, SlurmBackend(account=label)) as owner:
        owner.stdout.readline()
        doomed = {owner.pid, *descendants(owner.pid)}
        for number in (signal.SIGSTOP, signal.SIGKILL):
            for pid in doomed:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, number)
    assert cluster.is_clear(label)


@pytest.mark.parametrize(("kind", "partition"), [(SlurmBackend, "spot"), (SlurmBackend, "grace"), (PbsBackend, "spot")])
def test_preemption_is_the_closing_reason(cluster, label, kind, partition):
    box = Sandbox(backend=kind(partition=partition, account=label), memory="40g")
    assert ending_of(box, cluster.preempt).reason == "preempted"
    assert cluster.is_clear(label)


def test_a_job_that_is_cancelled_or_suspended_by_another_says_so(cluster, label):
    for flags, reason, words in (([], "evicted", "was cancelled"), (["--signal=TSTP"], "preempted", "was suspended")):
        box = Sandbox(backend=SlurmBackend(account=label))
        number = cluster.job(label, "running")
        ending = ending_of(box, lambda: cluster.ask("scancel", *flags, number))  # noqa: B023
        assert (ending.reason, ending.detail) == (reason, f"Slurm job {number} {words}")
        assert cluster.is_clear(label)


@pytest.mark.parametrize(
    ("backend", "keys", "message"),
    [
        (SlurmBackend(partition="absent"), {}, "Invalid partition"),
        (PbsBackend(partition="absent"), {}, "Invalid partition"),
        (SlurmBackend(), {"memory": "900g"}, "Memory specification|configuration is not available"),
        (SlurmBackend(job_id=999_999), {}, "Invalid job id"),
        (SlurmBackend(python="/absent/python"), {}, "/absent/python: not found"),
        (PbsBackend(python="/absent/python"), {}, "/absent/python: not found"),
        (SlurmBackend(), {"strict_limits": True}, "On the node: strict_limits"),
    ],
)
def test_a_job_that_cannot_start_gives_the_cause(backend, keys, message):
    with pytest.raises(BackendUnavailable, match=message):
        Sandbox(backend=backend, **keys)


def test_pbs_gets_the_users_own_select(cluster, label):
    with Sandbox(backend=PbsBackend(account=label, arguments=["-l", "select=1:mem=3000mb"])):
        assert cluster.field(cluster.job(label), "MinMemory") == "3000M"


@both
def test_a_job_gets_the_library_path_that_the_callers_python_needs_and_no_other_variable(kind, tmp_path, monkeypatch):
    python = tmp_path / "python"
    python.write_text('#!/bin/sh\necho "has <$LD_LIBRARY_PATH> <$TZ>"; exit 1\n')
    python.chmod(0o755)
    monkeypatch.setattr("sys.executable", str(python))
    monkeypatch.setenv("LD_LIBRARY_PATH", "/made up/$lib::relative")
    monkeypatch.setenv("TZ", "UTC")
    with pytest.raises(BackendUnavailable, match=r"has </made up/\$lib> <>"):
        Sandbox(backend=kind())
    with pytest.raises(BackendUnavailable, match="has <> <>"):
        Sandbox(backend=kind(python=python))


def test_steps_share_an_allocation_which_outlasts_them(cluster, label):
    request = ["--parsable", "-A", label, "-N2", "-n2", "--mem=2G", "-o", "/dev/null", "-D", "/"]
    number = cluster.ask("sbatch", *request, "--wrap", "sleep 3600").strip()
    try:
        cluster.job(label, "running")
        backend = SlurmBackend(job_id=int(number))
        with Sandbox(backend=backend) as first, Sandbox(backend=backend) as second:
            steps = cluster.ask("squeue", "-h", "-s", "-j", number, "-o", "%j %N").splitlines()
            assert sorted(step.split()[1] for step in steps if step.startswith("stockade")) == ["n1", "n2"]
            with pytest.raises(BackendUnavailable, match="no room"):
                Sandbox(backend=SlurmBackend(job_id=int(number), queue_timeout=1))
            assert first.run_code("1").text == second.run_code("1").text == "1"
        results = run_many([{"id": "a", "code": "pass"}], backend=backend, concurrency=2)
        assert [each.outcome for each in results] == ["ok"]
        assert eventually(lambda: "stockade" not in cluster.ask("squeue", "-h", "-s", "-j", number, "-o", "%j"))
        assert cluster.field(number, "State") == "RUNNING"
    finally:
        cluster.ask("scancel", number)


def test_a_caller_that_fills_an_allocation_can_still_start_steps_in_it(label):
    code = (
        "import os, subprocess, stockade\n"
        "with stockade.Sandbox(backend=stockade.SlurmBackend(queue_timeout=30)):\n"
        "    subprocess.run(['squeue', '-hs', '-j', os.environ['SLURM_JOB_ID'], '-o', '%j'])\n"
        "(result,) = stockade.run_many([{'id': 'a', 'code': '1'}], backend='slurm', concurrency=2)\n"
        "print(result.outcome)"
    )
    done = subprocess.run(
        ["srun", "-A", label, "-c2", "--mem=4G", sys.executable, "-c", code], capture_output=True, text=True
    )
    assert "stockade-" in done.stdout, done.stderr
    assert done.stdout.endswith("ok\n"), done.stderr


@pytest.mark.parametrize(("kind", "arguments", "nodes"), [(SlurmBackend, ["--nodes=2"], "2"), (PbsBackend, [], "1")])
def test_a_batch_takes_one_allocation(cluster, label, kind, arguments, nodes):
    work = [{"id": str(number), "code": f"print({number} ** 2)"} for number in range(40)]
    results = run_many(work, backend=kind(account=label, arguments=arguments), concurrency=3)
    assert {each.id: each.to_dict()["stdout"] for each in results} == {str(n): f"{n**2}\n" for n in range(40)}
    assert cluster.is_clear(label)
    number = cluster.job(label)
    assert [cluster.field(number, name) for name in ("NumNodes", "State")] == [nodes, "COMPLETED"]


def test_a_preempted_batch_blames_no_job_and_takes_another_allocation(cluster, label):
    sleep, results = unique_sleep(), []

    def work():
        yield {"id": "lost", "code": f"import subprocess; subprocess.run({sleep})", "timeout": 100}
        assert eventually(lambda: pids_running(sleep), 90)
        cluster.preempt()
        # A job that starts while the allocation is still going down is lost with it.
        assert eventually(lambda: results) and cluster.is_clear(label)
        assert not pids_running(sleep)
        yield {"id": "later", "code": "pass"}

    for each in run_many(work(), backend=SlurmBackend(partition="spot", account=label), concurrency=2, memory="20g"):
        results.append(each)
    assert {each.id: each.outcome for each in results} == {"lost": "unavailable", "later": "ok"}, results
    assert len(cluster.jobs(label)) == 2
