"""What needs no cluster. The listings follow OpenPBS's manual and source; no PBS server printed them."""

import pytest

from stockade import BackendUnavailable, InvalidArgument, PbsBackend, Sandbox, SlurmBackend
from stockade.backends.schedulers import pbs

KINDS = [SlurmBackend, PbsBackend]
BAD = {
    "partition": ["", "-x", "a b", "a;b", "$(id)", "a\n", 3],
    "account": ["'", "--uid=0"],
    "time": [0, -1, True, float("nan"), float("inf"), "90", "1:30", "00:00:00", "01:61:00", "9999-00:00:00"],
    "queue_timeout": [0, None, "5"],
    "silence": [0],
    "arguments": ["--qos=high", ["sleep"], [""], ["-a\0"], [1]],
    "python": ["python3", "", 3],
    "address": ["a b", "-x", "$(id)"],
    "ports": [5000, range(0), range(5), range(65000, 70000), [], [0], ["60000"], [True]],
}


@pytest.mark.parametrize("kind", KINDS)
def test_a_bad_option_is_named(kind):
    for key, values in BAD.items():
        for value in values:
            with pytest.raises(InvalidArgument, match=f"^{key} must be"):
                kind(**{key: value})


@pytest.mark.parametrize("keys", [{"job_id": "7"}, {"job_id": 0}, {"job_id": 7, "partition": "main"}])
def test_a_bad_allocation_is_named(keys):
    with pytest.raises(InvalidArgument, match="job_id"):
        SlurmBackend(**keys)


@pytest.mark.parametrize(("time", "seconds"), [(None, None), (0.5, 1), ("01:30:00", 5400), ("2-00:00:01", 172801)])
def test_time_is_in_seconds_or_as_on_a_clock(time, seconds):
    assert SlurmBackend(time=time).seconds == seconds


def test_variables_stand_in_for_options_that_are_not_given(monkeypatch):
    monkeypatch.setenv("STOCKADE_SLURM_PARTITION", "short")
    monkeypatch.setenv("STOCKADE_PBS_TIME", "00:10:00")
    made = SlurmBackend(), SlurmBackend(partition="long"), SlurmBackend(job_id=7), PbsBackend()
    assert [(each.partition, each.seconds) for each in made] == [
        ("short", None),
        ("long", None),
        (None, None),
        (None, 600),
    ]


@pytest.mark.parametrize(("name", "program"), [("slurm", "srun"), ("pbs", "qsub")])
def test_a_machine_outside_any_cluster_is_told_so(name, program, monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(BackendUnavailable, match=f"`{program}` is not on PATH.*login node"):
        Sandbox(backend=name)


@pytest.mark.parametrize(
    ("given", "sent"),
    [
        ("-l place=excl", "-l place=excl -l select=1:ncpus=2:mem=900mb"),
        ("-l select=1:ngpus=1", "-l select=1:ngpus=1:ncpus=2:mem=900mb"),
        ("-lselect=ncpus=8:vmem=1gb+2:mem=1gb", "-lselect=ncpus=8:vmem=1gb:mem=900mb+2:mem=1gb"),
        ('-l a=b,select=1:mem=4gb:kind="x,y",c=d', '-l a=b,select=1:mem=4gb:kind="x,y":ncpus=2,c=d'),
    ],
)
def test_a_select_of_the_users_is_completed_and_not_replaced(given, sent):
    assert pbs.with_room(given.split(), 2, 900) == sent.split()


def test_a_listing_is_unfolded():
    listing = (
        "Job Id: 12.server\n    Job_Name = stockade-1\n    job_state = Q\n"
        "    comment = Not Running: Insufficient amount of resource: ncpus (R: 8 A: 2 T:\n\t 64)\n"
        "    Resource_List.walltime = 01:00:00\n\n"
    )
    assert pbs.attributes(listing) == {
        "Job_Name": "stockade-1",
        "job_state": "Q",
        "comment": "Not Running: Insufficient amount of resource: ncpus (R: 8 A: 2 T: 64)",
        "Resource_List.walltime": "01:00:00",
    }


@pytest.mark.parametrize(
    ("record", "ran", "reason"),
    [
        ({"job_state": "F", "Exit_status": "-29"}, 5, "time_limit"),
        ({"job_state": "F", "Exit_status": "271", "Resource_List.walltime": "01:00:00"}, 3595, "time_limit"),
        ({"job_state": "F", "Exit_status": "271", "Resource_List.walltime": "01:00:00"}, 60, "evicted"),
        ({"job_state": "F", "Exit_status": "-27", "Resource_List.walltime": "01:00:00"}, 3595, "memory"),
        ({"job_state": "F"}, 7200, "time_limit"),  # a server with no history
        ({"job_state": "F"}, 60, "crashed"),
        ({"job_state": "S"}, 60, "preempted"),
        ({"job_state": "Q"}, 60, "preempted"),
        ({"job_state": "R"}, 60, None),
        ({}, 60, None),
    ],
)
def test_why_a_pbs_job_ended(record, ran, reason):
    assert (pbs.judge(record, ran, 7200, "") or [None])[0] == reason
