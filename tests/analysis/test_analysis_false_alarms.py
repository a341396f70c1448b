"""The false-alarm rate on OpenAI's HumanEval, read from the installed `human-eval` package."""

import gzip
import json
from importlib import resources

from stockade.analysis import analyze


def test_at_most_two_percent_of_human_eval_is_flagged():
    data = (resources.files("human_eval") / "data" / "HumanEval.jsonl.gz").read_bytes()
    problems = [json.loads(line) for line in gzip.decompress(data).splitlines()]
    flagged = {
        problem["task_id"]: str(finding)
        for problem in problems
        for finding in analyze(problem["prompt"] + problem["canonical_solution"])
        if finding.is_flagged
    }
    print(f"{len(flagged)} of {len(problems)} flagged: {flagged}")
    assert len(problems) == 164
    assert len(flagged) <= 0.02 * len(problems)
