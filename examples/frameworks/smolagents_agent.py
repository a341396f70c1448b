"""A smolagents CodeAgent. Its code runs in a sandbox, and its tools in this process.

Needs the `smolagents` extra and the `openai` package.
Set MODEL and OPENAI_API_KEY, or run it through scripted_model.py.
"""

import os

from smolagents import CodeAgent, OpenAIModel, tool

from stockade.agents.smolagents import SandboxExecutor


@tool
def get_limit() -> int:
    """Gives the number at which to stop."""
    return 1000


with SandboxExecutor() as executor:
    agent = CodeAgent(
        [get_limit],
        OpenAIModel(os.environ["MODEL"]),
        executor=executor,
        instructions=executor.description,
        additional_authorized_imports=["*"],
    )
    print(agent.run("What is the sum of the primes below the limit?"))
