"""Grades the problems in PyPI's `human-eval`, in sandboxes and in bare subprocesses at the same concurrency."""

import dataclasses
import functools
import gzip
import json
import subprocess
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from importlib import resources
from typing import NamedTuple

from stockade.batch.jobs import Job
from stockade.batch.running import run_many, usable_cores
from stockade.bench import speed
from stockade.bench.peers import BARE, Peer
from stockade.bench.report import Measurement
from stockade.bench.scale import Scale
from stockade.bench.work import PRINT_ONE, WrongOutput
from stockade.policy import Policy

_BROKEN_EVERY = 8
_WRONG_ANSWER = "    return NotImplemented\n"


class Answer(NamedTuple):
    name: str
    program: str
    is_right: bool


def human_eval(policy: Policy, scale: Scale) -> Measurement:
    given, concurrency = answers(), usable_cores()
    peer = Peer(BARE.name, lambda _: grade(given, functools.partial(_in_subprocesses, concurrency)))
    ours = functools.partial(grade, given, functools.partial(in_sandboxes, policy, concurrency))
    right = sum(each.is_right for each in given)
    note = f"{right} solutions passed and {len(given) - right} broken ones failed in each round, {concurrency} at once."
    return dataclasses.replace(speed.compare(ours, PRINT_ONE, [peer], scale), note=note)


def answers() -> list[Answer]:
    """Each problem's own solution with its tests, and for some a broken one too."""
    data = (resources.files("human_eval") / "data" / "HumanEval.jsonl.gz").read_bytes()
    found = []
    for index, problem in enumerate(map(json.loads, gzip.decompress(data).splitlines())):
        name, prompt, tests = problem["task_id"], problem["prompt"], problem["test"]
        tests += f"\ncheck({problem['entry_point']})\n"
        found.append(Answer(name, f"{prompt}{problem['canonical_solution']}\n{tests}", True))
        if index % _BROKEN_EVERY == 1:
            found.append(Answer(f"{name}, broken", f"{prompt}{_WRONG_ANSWER}\n{tests}", False))
    return found


def grade(given: Sequence[Answer], run: Callable[[Sequence[Answer]], dict[str, int | None]]) -> None:
    """`run` gives each answer's exit code. Only a program that ran and failed its tests exits with 1."""
    exit_codes = run(given)
    for answer in given:
        expected, got = int(not answer.is_right), exit_codes.get(answer.name)
        if got != expected:
            raise WrongOutput(f"{answer.name} should exit with {expected}, not {got}.")


def in_sandboxes(policy: Policy, concurrency: int, given: Sequence[Answer]) -> dict[str, int | None]:
    exit_codes = {}
    for result in run_many((Job(each.name, each.program) for each in given), policy, concurrency=concurrency):
        if not result.answered:
            raise WrongOutput(f"{result.id} was {result.outcome}: {result.error}")
        exit_codes[str(result.id)] = result.exit_code
    return exit_codes


def _in_subprocesses(concurrency: int, given: Sequence[Answer]) -> dict[str, int | None]:
    def run(answer: Answer) -> tuple[str, int]:
        command = [sys.executable, "-I", "-c", answer.program]
        return answer.name, subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True).returncode

    with ThreadPoolExecutor(concurrency) as threads:
        return dict(threads.map(run, given))
