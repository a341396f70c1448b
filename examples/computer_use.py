"""Lets Claude carry out a task on a desktop, while you watch.

Needs the `desktop` extra, the `anthropic` package and ANTHROPIC_API_KEY:

    python examples/computer_use.py "Find when Ada Lovelace was born" https://en.wikipedia.org "*.wikipedia.org"
"""

import argparse
import sys
from typing import Any

import anthropic

from stockade import ApprovalDenied, Desktop, DesktopError, InvalidArgument, StockadeError


def carry_out(desktop: Desktop, calls: list[Any]) -> list[dict[str, Any]]:
    """Answers each call. Those after one that failed are not run, since they counted on it."""
    results: list[dict[str, Any]] = []
    has_failed = False
    for call in calls:
        print(f"  {call.name} {call.input!a}")
        content: Any = "Not run, because an earlier action failed."
        if not has_failed:
            try:
                content = desktop.act({"action": call.name, **call.input}).to_content()
            except (ApprovalDenied, DesktopError, InvalidArgument) as error:
                content, has_failed = str(error), True
        result = {"type": "tool_result", "tool_use_id": call.id, "toolset_name": "computer"}
        results.append({**result, "content": content, "is_error": has_failed})
    return results


def work(client: anthropic.Anthropic, model: str, desktop: Desktop, task: str, most_turns: int) -> str:
    messages: list[Any] = [{"role": "user", "content": task}]
    for _ in range(most_turns):
        reply = client.messages.create(
            model=model, max_tokens=4096, tools=[{"type": "computer_toolset_20260801"}], messages=messages
        )
        calls = [block for block in reply.content if block.type == "tool_use"]
        if not calls:
            return "".join(block.text for block in reply.content if block.type == "text")
        messages.append({"role": "assistant", "content": reply.content})
        messages.append({"role": "user", "content": carry_out(desktop, calls)})
    return f"The task was not finished in {most_turns} turns."


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("task")
    parser.add_argument("url", help="the page to start on")
    parser.add_argument("domains", nargs="+", help="all that the browser may reach")
    parser.add_argument("--model", default="claude-opus-5-5")
    parser.add_argument("--turns", type=int, default=30)
    options = parser.parse_args()
    client = anthropic.Anthropic()  # the key stays in this process, where the sandbox cannot see it
    with Desktop(allowed_domains=options.domains) as desktop:
        print(f"Watch, or take control: {desktop.watch()}", flush=True)
        print(desktop.open(options.url))
        answer = work(client, options.model, desktop, options.task, options.turns)
    print("".join(each for each in answer if each.isprintable() or each == "\n"))  # a page may have dictated it


if __name__ == "__main__":
    try:
        main()
    except (StockadeError, anthropic.AnthropicError) as error:
        sys.exit(str(error))
