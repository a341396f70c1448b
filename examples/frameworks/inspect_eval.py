"""An Inspect eval, each of whose samples gets a sandbox. It writes its log to ./logs.

Needs the `inspect-ai` extra and the `openai` package.
Set MODEL and OPENAI_API_KEY, or run it through scripted_model.py.
"""

import os

from inspect_ai import Task, eval
from inspect_ai.dataset import Sample
from inspect_ai.scorer import includes
from inspect_ai.solver import generate, use_tools
from inspect_ai.tool import bash

task = Task(
    dataset=[Sample("What is the sum of the primes below 1,000? Write it with no comma.", target="76127")],
    solver=[use_tools(bash(timeout=60)), generate()],
    scorer=includes(),
    sandbox="stockade",
)
(log,) = eval(task, model=f"openai/{os.environ['MODEL']}", display="none")
print(log.samples[0].output.completion)
print("accuracy:", log.results.scores[0].metrics["accuracy"].value)
