"""What an action on the desktop gives back."""

import base64
from dataclasses import dataclass, field
from typing import Any

from stockade.results import Denial


@dataclass(frozen=True)
class Observation:
    text: str = "Done."
    png: bytes | None = field(default=None, repr=False)
    denials: list[Denial] = field(default_factory=list)  # the connections that were refused meanwhile

    def __str__(self) -> str:
        return "\n".join([self.text, *(denial.message for denial in self.denials)])

    def to_content(self) -> list[dict[str, Any]]:
        """The `content` of a `tool_result` in Anthropic's Messages API."""
        content: list[dict[str, Any]] = [{"type": "text", "text": str(self)}]
        if self.png:
            source = {"type": "base64", "media_type": "image/png", "data": base64.b64encode(self.png).decode()}
            content.append({"type": "image", "source": source})
        return content
