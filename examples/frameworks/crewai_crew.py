"""A crew of one, with a sandbox.

Needs the `crewai` extra.
Set MODEL and OPENAI_API_KEY, or run it through scripted_model.py.
"""

import os

from crewai import LLM, Agent, Crew, Task

from stockade import Sandbox
from stockade.agents.crewai import sandbox_tools

with Sandbox() as box:
    analyst = Agent(
        role="Analyst",
        goal="Answer questions by running code",
        backstory="You never guess a number.",
        llm=LLM(model=os.environ["MODEL"], provider="openai"),
        tools=sandbox_tools(box),
    )
    task = Task(description="What is the sum of the primes below 1,000?", expected_output="A number.", agent=analyst)
    print(Crew(agents=[analyst], tasks=[task]).kickoff())
