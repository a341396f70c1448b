"""A LangChain agent with a sandbox.

Needs the `langchain` extra and the `langchain-anthropic` package.
Set MODEL and ANTHROPIC_API_KEY, or run it through scripted_model.py.
"""

import os

from langchain.agents import create_agent

from stockade import Sandbox
from stockade.agents.langchain import sandbox_tools

with Sandbox() as box:
    agent = create_agent(f"anthropic:{os.environ['MODEL']}", sandbox_tools(box))
    state = agent.invoke({"messages": [("user", "What is the sum of the primes below 1,000?")]})

print(state["messages"][-1].text)
