"""An agent loop on Anthropic's Messages API.

Needs the `anthropic` package.
Set MODEL and ANTHROPIC_API_KEY, or run it through scripted_model.py.
"""

import os

from anthropic import Anthropic

from stockade import Sandbox
from stockade.agents.anthropic import MessagesTools

client = Anthropic()
messages = [{"role": "user", "content": "What is the sum of the primes below 1,000?"}]

with Sandbox() as box:
    tools = MessagesTools(box)
    for _ in range(10):
        message = client.messages.create(
            model=os.environ["MODEL"], max_tokens=4096, messages=messages, tools=tools.schemas
        )
        if not (results := tools.dispatch(message.content)):
            break
        messages += [{"role": "assistant", "content": message.content}, *results]

print("".join(block.text for block in message.content if block.type == "text"))
