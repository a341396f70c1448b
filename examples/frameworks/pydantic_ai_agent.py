"""A Pydantic AI agent whose workspace is a sandbox.

Needs the `pydantic-ai` extra and the `openai` package.
Set MODEL and OPENAI_API_KEY, or run it through scripted_model.py.
"""

import os

from pydantic_ai import Agent, RunContext

from stockade import Sandbox
from stockade.agents.pydantic_ai import SandboxWorkspace


async def execute(ctx: RunContext, command: str) -> str:
    """Runs a shell command."""
    result = await ctx.workspace.run(command, shell=True)
    return result.stdout + result.stderr


with Sandbox() as box:
    agent = Agent(f"openai:{os.environ['MODEL']}", tools=[execute], capabilities=[SandboxWorkspace(box)])
    print(agent.run_sync("What is the sum of the primes below 1,000?").output)
