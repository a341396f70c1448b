"""An agent loop on OpenAI's Responses API.

Needs the `openai` package.
Set MODEL and OPENAI_API_KEY, or run it through scripted_model.py.
"""

import os

from openai import OpenAI

from stockade import Sandbox
from stockade.agents.openai import ResponsesTools

client = OpenAI()
items = [{"role": "user", "content": "What is the sum of the primes below 1,000?"}]

with Sandbox() as box:
    tools = ResponsesTools(box)
    for _ in range(10):
        response = client.responses.create(model=os.environ["MODEL"], input=items, tools=tools.schemas)
        if not (results := tools.dispatch(response.output)):
            break
        items += [*response.output, *results]

print(response.output_text)
