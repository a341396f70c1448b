"""A sandbox agent of the OpenAI Agents SDK, with the SDK's own shell and editing tools.

Needs the `openai-agents` extra. Set MODEL and OPENAI_API_KEY, or run it through scripted_model.py.
"""

import os

from agents import RunConfig, Runner
from agents.sandbox import SandboxAgent, SandboxRunConfig

from stockade.agents.openai_agents import SandboxClient

agent = SandboxAgent(name="coder", model=os.environ["MODEL"])
config = RunConfig(sandbox=SandboxRunConfig(client=SandboxClient(memory="512m")))
print(Runner.run_sync(agent, "What is the sum of the primes below 1,000?", run_config=config).final_output)
