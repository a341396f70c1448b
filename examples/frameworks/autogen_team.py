"""An AutoGen team: one agent writes code, and the other runs it in a sandbox.

Needs the `autogen` extra and the `autogen-ext[openai]` package.
Set MODEL and OPENAI_API_KEY, or run it through scripted_model.py.
"""

import asyncio
import os

from autogen_agentchat.agents import AssistantAgent, CodeExecutorAgent
from autogen_agentchat.teams import RoundRobinGroupChat
from autogen_core.models import ModelInfo
from autogen_ext.models.openai import OpenAIChatCompletionClient

from stockade.agents.autogen import SandboxCodeExecutor

ABILITIES = ModelInfo(
    vision=False, function_calling=False, json_output=False, structured_output=False, family="unknown"
)


async def main() -> None:
    model = OpenAIChatCompletionClient(model=os.environ["MODEL"], model_info=ABILITIES)
    async with SandboxCodeExecutor() as executor:
        coder = AssistantAgent("coder", model, system_message=f"Answer with a python block. {executor.description}")
        team = RoundRobinGroupChat([coder, CodeExecutorAgent("runner", executor)], max_turns=3)
        result = await team.run(task="What is the sum of the primes below 1,000?")
    await model.close()
    print(result.messages[-1].to_text())


asyncio.run(main())
