import json

import pytest

from stockade import Job, Sandbox, SnapshotError, run_many, run_many_async
from stockade.batch.files import encode
from stockade.sandbox import kept
from stockade.sandbox.state import stored


@pytest.fixture(params=[False, True], ids=["exact", "portable"])
def snapshot(request, backend):
    with Sandbox(backend=backend, timeout=20) as box:
        box.run_code("seen = []; os = 'mine'; open('note', 'w').write('kept')")
        return box.snapshot(portable=request.param)


def by_id(jobs, **keys):
    return {each.id: each for each in run_many(jobs, concurrency=2, **keys)}


def test_each_job_sees_the_variables_and_files_and_no_other_jobs(snapshot):
    code = "seen.append(input()); print(seen, os, open('note').read())"
    results = run_many([Job(n, code, stdin=str(n)) for n in range(3)], snapshot=snapshot, concurrency=1)
    snapshot.close()
    assert [each.stdout for each in results] == [f"['{n}'] mine kept\n" for n in range(3)]


def test_a_strict_policy_allows_a_cells_arguments_and_input(snapshot):
    job = Job(1, "import sys; print(input(), sys.argv[1])", stdin="a", args=["b"])
    assert by_id([job], snapshot=snapshot, review="block", modules=[], commands=[])[1].stdout == "a b\n"


def test_a_cell_gets_a_scripts_verdict(snapshot):
    endings = ["pass", "1/0", "x = (", "sys.exit(0)", "sys.exit(3)", "sys.exit('bad')", "sys.exit(256)", "os._exit(0)"]
    endings += [
        "os._exit(4)",
        "os.abort()",
        "input()",
        "raise MemoryError",
        "exit(); print(2)",
        "quit(5)",
        "open(0).read()",
    ]
    jobs = [Job(each, f"import os, sys\nprint(1)\n{each}") for each in endings]
    reads = "import os, sys; print(sys.argv[1:], open(0, 'rb').read(), os.environ['A'])"
    jobs.append(Job("input", reads.encode(), args=["é'"], stdin=b"\xff\r\n", env={"A": "b"}))
    jobs.append(Job("slow", "while True: pass", timeout=0.3))

    def verdicts(**keys):
        return {
            name: (each.outcome, each.exit_code, each.stdout, each.error and each.error.name, each.stderr[-12:])
            for name, each in by_id(jobs, **keys).items()
        }

    cells, scripts = verdicts(snapshot=snapshot), verdicts()
    assert cells.pop("slow")[0] == scripts.pop("slow")[0] == "timeout"
    assert cells == scripts


async def test_a_saved_snapshot_is_read_once(backend, monkeypatch, tmp_path):
    monkeypatch.setenv("STOCKADE_HOME", str(tmp_path))
    with pytest.raises(SnapshotError, match="no snapshot"):
        run_many_async([], snapshot="once")
    with Sandbox(backend=backend) as box:
        box.run_code("x = 7")
        box.snapshot().save("once")
    loads, load = [], stored.load
    monkeypatch.setattr(stored, "load", lambda name: loads.append(name) or load(name))
    assert [each.text async for each in run_many_async([Job(1, "x"), Job(2, "x")], snapshot="once")] == ["7", "7"]
    assert loads == ["once"]


def test_a_command_has_its_own_env_and_its_files_come_back(backend):
    command = "echo $TOKEN | tee out; printf '\\377' > raw; mkfifo pipe; mkdir dir; seq 2000 > big; exit 3"
    collect = ["out", "raw", "none", "pipe", "dir", "big"]
    jobs = [Job(1, command=command, env={"TOKEN": "made-up"}, collect=collect)]
    jobs.append({"id": 2, "command": ["sh", "-c", "cat; echo $TOKEN"], "stdin": "in"})
    found = by_id(jobs, max_output=1000)
    assert (found[1].outcome, found[1].exit_code, found[1].stdout, found[2].stdout) == ("error", 3, "made-up\n", "in\n")
    assert found[1].files == {**dict.fromkeys(collect), "out": b"made-up\n", "raw": b"\xff"}
    line = encode(found[1], ["made-up"])
    assert b"made-up" not in line
    assert json.loads(line)["files"] == {**dict.fromkeys(collect), "out": "[masked]\n", "raw": {"base64": "/w=="}}


@pytest.mark.parametrize(
    "keys",
    [
        {"command": "true", "code": ""},
        {"command": "true", "args": ["a"]},
        {"command": []},
        {"command": 3},
        {"code": "", "collect": "out"},
        {"code": "", "collect": [""]},
        {"code": "", "env": {"A": 1}},
    ],
    ids=str,
)
def test_a_malformed_job_is_refused(backend, keys):
    assert by_id([{"id": 1, **keys}])[1].outcome == "refused"


def test_a_result_leads_to_its_kept_changes(backend, tmp_path):
    (tmp_path / "a.txt").write_text("old\n")
    jobs = [Job("edits", command="echo new > a.txt"), Job("reads", command="cat a.txt")]
    assert by_id(jobs, project=tmp_path)["edits"].kept_changes is None
    found = by_id(jobs, project=tmp_path, keep_changes=True)
    assert found["reads"].kept_changes is None
    assert "+new" in kept.load(found["edits"].kept_changes).patch
    kept.discard(found["edits"].kept_changes)
