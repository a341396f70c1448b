"""Keeps a config's tokens out of what goes to a model. A server or an HTTP library may quote what it was given."""

import json
from collections.abc import Iterable
from typing import Any
from urllib.parse import quote, quote_plus

from stockade.gate.audit.trail import MASK

# Anything shorter is a setting, such as `format=json`, and masking it would blot out ordinary words.
_SHORTEST = 8


class Secrets:
    def __init__(self, given: Iterable[str]) -> None:
        forms = {form for each in given if len(each) >= _SHORTEST for form in _forms(each)}
        self.forms = sorted(forms, key=len, reverse=True)

    def masked(self, text: str) -> str:
        for form in self.forms:
            text = text.replace(form, MASK)
        return text

    def masked_json(self, value: Any) -> Any:
        if isinstance(value, str):
            return self.masked(value)
        if isinstance(value, list):
            return [self.masked_json(each) for each in value]
        if isinstance(value, dict):
            return {self.masked_json(key): self.masked_json(each) for key, each in value.items()}
        return value


def _forms(secret: str) -> tuple[str, ...]:
    """As it is, and as JSON or a URL would spell it."""
    in_json, raw = json.dumps(secret)[1:-1], secret.encode(errors="replace")
    return secret, in_json, in_json.replace("/", "\\/"), quote(raw, safe=""), quote_plus(raw)
