"""Names tools as the model APIs require: at most 64 letters, digits, dashes and underscores."""

import hashlib
import re

SEPARATOR = "__"
_LONGEST = 64


def public_name(server: str, tool: str) -> str:
    name = f"{server}{SEPARATOR}{tool}"
    if re.fullmatch(rf"[A-Za-z0-9_-]{{1,{_LONGEST}}}", name) and not server.endswith("_"):
        return name
    # The digest keeps two tools apart, whatever was cut or replaced.
    room = _LONGEST - len(prefix_of(server)) - 9
    return f"{prefix_of(server)}{_plain(tool)[:room]}_{_digest(f'{server} {tool}')}"


def prefix_of(server: str) -> str:
    """How a name that had to be changed starts."""
    is_usable = server == _plain(server) and len(server) <= 30 and not server.endswith("_")
    return (server if is_usable else f"{_plain(server)[:20]}-{_digest(server)}") + SEPARATOR


def _plain(text: str) -> str:
    return re.sub(r"[^A-Za-z0-9_-]+", "-", text)


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:8]
