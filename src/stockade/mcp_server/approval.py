"""An approval as an elicitation. Only a form that is sent back with its box ticked is a yes."""

from typing import Any

import mcp.types as types

from stockade.gate.approval import POLICY, Decision

# Nobody can approve what they were not shown, so a longer question is refused, not cut.
LONGEST_QUESTION = 20_000
FORM: dict[str, Any] = {
    "type": "object",
    "properties": {
        "approve": {"type": "boolean", "title": "Run it", "default": False},
        "remember": {
            "type": "boolean",
            "title": "Do not ask again about these rules in this sandbox",
            "default": False,
        },
    },
    "required": ["approve"],
}

CANNOT_ASK = Decision(
    False,
    POLICY,
    "this MCP client cannot ask a person, as it lacks elicitation; the operator may choose another `--review`",
)
TOO_LONG = Decision(False, POLICY, f"it is too long to show to a person (over {LONGEST_QUESTION:,} characters)")


def can_ask(capabilities: types.ClientCapabilities | None) -> bool:
    elicitation = capabilities.elicitation if capabilities else None
    # One that names no mode has forms.
    return elicitation is not None and (elicitation.form is not None or elicitation.url is None)


def as_request(text: str) -> types.ElicitRequest:
    return types.ElicitRequest(params=types.ElicitRequestFormParams(message=text, requested_schema=FORM))


def as_decision(answer: object, client_name: str) -> Decision:
    if not isinstance(answer, types.ElicitResult):
        return Decision(False, POLICY, "the MCP client gave no answer")
    person = f"the user of {client_name}"
    if answer.action == "cancel":
        return Decision(False, person, "the question was dismissed")
    form = answer.content or {}
    if answer.action != "accept" or form.get("approve") is not True:
        return Decision(False, person)
    return Decision(True, person, scope="sandbox" if form.get("remember") is True else "once")
