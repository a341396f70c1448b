"""A deep agent whose shell and files are a sandbox's.

Needs the `deepagents` extra.
Set MODEL and ANTHROPIC_API_KEY, or run it through scripted_model.py.
"""

import os

from deepagents import create_deep_agent

from stockade import Sandbox
from stockade.agents.deepagents import SandboxBackend

with Sandbox() as box:
    backend = SandboxBackend(box)
    agent = create_deep_agent(f"anthropic:{os.environ['MODEL']}", backend=backend, system_prompt=backend.description)
    state = agent.invoke({"messages": [("user", "What is the sum of the primes below 1,000?")]})

print(state["messages"][-1].text)
