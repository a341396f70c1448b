"""Grades a model's answers to a programming problem. Each test of each answer runs in a sandbox of its own."""

from collections import Counter

from stockade import Job, run_many

# The problem: read n, and print the sum of the numbers from 1 to n.
TESTS = [("0\n", "0"), ("4\n", "10"), ("100\n", "5050")]
ANSWERS = {
    "right": "n = int(input()); print(n * (n + 1) // 2)",
    "off by one": "print(sum(range(int(input()))))",
    "loops": "while True: pass",
}

jobs = (
    Job(f"{name}/{number}", code, stdin=given, timeout=1)
    for name, code in ANSWERS.items()
    for number, (given, _) in enumerate(TESTS)
)
passed = Counter()
for result in run_many(jobs, memory="256m"):
    name, _, number = result.id.rpartition("/")
    if not result.answered:  # "refused" or "unavailable": not the model's mistake, so it must not be scored
        raise SystemExit(f"{result.id} was {result.outcome}: {result.error}")
    passed[name] += result.outcome == "ok" and result.stdout.strip() == TESTS[int(number)][1]

for name in sorted(ANSWERS):
    print(f"{name}: {passed[name]}/{len(TESTS)}")
