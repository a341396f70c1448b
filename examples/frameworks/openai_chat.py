"""An agent loop on OpenAI's Chat Completions.

Needs the `openai` package.
Set MODEL and OPENAI_API_KEY, or run it through scripted_model.py.
"""

import os

from openai import OpenAI

from stockade import Sandbox
from stockade.agents.openai import ChatTools

client = OpenAI()
messages = [{"role": "user", "content": "What is the sum of the primes below 1,000?"}]

with Sandbox() as box:
    tools = ChatTools(box)
    for _ in range(10):
        completion = client.chat.completions.create(model=os.environ["MODEL"], messages=messages, tools=tools.schemas)
        message = completion.choices[0].message
        if not (results := tools.dispatch(message.tool_calls)):
            break
        messages += [message, *results]

print(message.content)
