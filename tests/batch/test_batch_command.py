"""`stockade batch`, as a process."""

import contextlib
import json
import os
import re
import select
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from support.host import eventually

from stockade import Policy
from stockade.bench import workloads
from stockade.bench.work import WrongOutput
from stockade.cli.app import app

ROOT = Path(__file__).parents[2]
COMMAND = [sys.executable, "-m", "stockade", "batch"]
FILES = ["in.jsonl", "--output", "out.jsonl"]
SLEEP = "import time; time.sleep(100)"


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch, backend):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def batch(capfd):
    """Within this process, which is quicker. Gives the exit status, stdout and stderr."""

    def call(*args):
        capfd.readouterr()
        with pytest.raises(SystemExit) as ending:
            app(["batch", *args], prog_name="stockade")
        return ending.value.code, *capfd.readouterr()

    return call


@pytest.fixture
def start():
    with contextlib.ExitStack() as stack:

        def start(*args, **keys):
            process = stack.enter_context(subprocess.Popen([*COMMAND, *args], start_new_session=True, **keys))
            stack.callback(process.kill)
            return process

        yield start


def write_jobs(codes):
    Path("in.jsonl").write_text("".join(json.dumps({"id": key, "code": code}) + "\n" for key, code in codes.items()))


def results():
    return [json.loads(line) for line in Path("out.jsonl").read_text().splitlines()]


def lines_so_far():
    return Path("out.jsonl").read_text().count("\n") if os.path.exists("out.jsonl") else 0


def test_each_job_gets_a_line_and_a_bad_line_can_be_mended_and_resumed(batch):
    Path("harness.py").write_text("N = 5")
    codes = {"a": "import harness, os; print(harness.N, os.environ['V'])", 2: "1 / 0", "c": "print(3)"}
    write_jobs(codes)
    Path("in.jsonl").write_text(Path("in.jsonl").read_text().removesuffix("}\n"))
    status, stdout, stderr = batch(*FILES, "--upload", "harness.py", "--env", "V=v")
    assert (status, stdout) == (2, "")
    assert "in.jsonl, line 3: It is not JSON" in stderr
    assert re.search(r"2 jobs: 1 \w+, 1 \w+\. 1 bad line", stderr)
    found = {each["id"]: each for each in results()}
    assert (found["a"]["stdout"], found["a"]["exit_code"], found["a"]["version"]) == ("5 v\n", 0, 1)
    assert (found[2]["outcome"], found[2]["error"]["name"]) == ("error", "ZeroDivisionError")

    write_jobs(codes)
    status, _, stderr = batch(*FILES, "--resume")
    assert (status, "3 jobs (2 from before)" in stderr) == (0, True)
    assert results() == [*found.values(), results()[2] | {"id": "c", "stdout": "3\n"}]


def test_resume_retries_the_unavailable_but_not_the_refused(batch):
    write_jobs({"fine": "print(1)", "flagged": "import shutil; shutil.rmtree('/workspace/canary')"})
    status, _, stderr = batch(*FILES, "--backend", "docker")  # the tests' DOCKER_HOST leads nowhere
    assert (status, [each["outcome"] for each in results()]) == (125, ["unavailable"] * 2)
    assert stderr.count("is unavailable") == 1
    assert "--resume retries" in stderr

    assert batch(*FILES, "--resume", "--review", "block")[0] == 0
    settled = results()
    assert sorted((each["id"], each["outcome"]) for each in settled) == [("fine", "ok"), ("flagged", "refused")]
    assert batch(*FILES, "--resume")[0] == 0
    assert results() == settled


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (FILES, "Pass --resume"),
        (["in.jsonl", "--output", "./in.jsonl", "--overwrite"], "the file of jobs"),
        (["missing.jsonl", "--output", "out.jsonl", "--overwrite"], "missing.jsonl: No such file"),
        ([*FILES, "--overwrite", "--concurrency", "0"], "concurrency"),
        ([*FILES, "--overwrite", "--memory", "much"], "memory"),
        ([*FILES, "--overwrite", "--resume"], "only one"),
        (["in.jsonl", "--resume"], "needs --output"),
    ],
)
def test_a_mistake_in_the_command_destroys_no_file(batch, args, message):
    write_jobs({1: ""})
    Path("out.jsonl").write_text("earlier")
    status, _, stderr = batch(*args)
    assert (status, message in stderr) == (2, True), stderr
    assert (Path("out.jsonl").read_text(), Path("in.jsonl").read_text()) == ("earlier", '{"id": 1, "code": ""}\n')


def test_overwrite_starts_afresh(batch):
    write_jobs({1: ""})
    Path("out.jsonl").write_text("earlier")
    assert batch(*FILES, "--overwrite")[0] == 0
    assert [each["id"] for each in results()] == [1]


def test_after_sigkill_resume_completes_it_with_each_id_once(batch, start):
    codes = {number: f"print({number})" for number in range(30)}
    write_jobs({**codes, 3: SLEEP})
    process = start(*FILES, "--concurrency", "3", "--timeout", "100")
    assert eventually(lambda: lines_so_far() >= 8, 60)
    status, _, stderr = batch(*FILES, "--resume")
    assert (status, "Another batch is writing out.jsonl" in stderr) == (125, True)
    process.kill()
    process.wait()
    os.truncate("out.jsonl", os.path.getsize("out.jsonl") - 20)  # as if the kill had come within a write

    write_jobs(codes)
    assert batch(*FILES, "--resume")[0] == 0
    assert sorted((each["id"], each["stdout"]) for each in results()) == [(n, f"{n}\n") for n in codes]


def test_a_terminal_shows_a_bar_and_ctrl_c_writes_no_line_for_a_job_it_stopped(start):
    write_jobs({"slow": SLEEP, "quick": ""})
    ours, theirs = os.openpty()
    process = start(*FILES, "--concurrency", "2", "--timeout", "100", stderr=theirs, env=os.environ | {"TERM": "xterm"})
    screen = b""

    def expect(text):
        nonlocal screen
        while text not in screen:
            assert select.select([ours], [], [], 60)[0], screen
            screen += os.read(ours, 65536)

    try:
        expect(b"1/2")
        os.killpg(process.pid, signal.SIGINT)
        expect(b"1 job: 1 ok. --resume runs the rest.")
        assert process.wait(60) == 130
    finally:
        os.close(ours)
        os.close(theirs)
    assert [each["id"] for each in results()] == ["quick"]


def test_it_streams_from_stdin_to_stdout_and_ends_when_its_reader_does(start):
    process = start("-", stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0)
    process.stdin.write(b'{"id": 1, "code": "print(1)"}\n')
    assert json.loads(process.stdout.readline())["stdout"] == "1\n"
    process.stdout.close()
    process.stdin.write(b'{"id": 2, "code": "print(2)"}\n')
    assert process.wait(60) == 141


def test_the_example_and_the_manuals_program_run():
    example = subprocess.run([sys.executable, ROOT / "examples/grade_answers.py"], capture_output=True, text=True)
    assert example.stdout.splitlines() == ["loops: 0/3", "off by one: 1/3", "right: 3/3"], example.stderr
    (program,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs/batch.md").read_text(), re.DOTALL)
    printed = []
    exec(program, {"print": lambda *words: printed.append(words)})
    assert sorted(printed) == [(n, "ok", f"{n * n}\n") for n in range(10)]


def test_the_benchmark_grades_all_of_human_eval_and_notices_a_wrong_grade():
    answers = workloads.answers()
    assert sum(each.is_right for each in answers) == 164

    def run(given):
        return workloads.in_sandboxes(Policy(), 2, given)

    workloads.grade(answers, run)
    broken = next(each for each in answers if not each.is_right)
    with pytest.raises(WrongOutput, match="should exit with 0, not 1"):
        workloads.grade([broken._replace(is_right=True)], run)
