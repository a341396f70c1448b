"""Undoes what happens to a cell on its way from a model or an editor."""

import re

_FENCE = re.compile(r"(`{3,}|~{3,})[ \t]*([\w+-]*)[^\n`]*")
_SHELLS = ("bash", "sh", "shell")


def repair_cell(code: str) -> str:
    code = code.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")
    language = ""
    if code.lstrip().startswith(("```", "~~~")):
        opening, _, rest = code.strip().partition("\n")
        body, _, closing = rest.rpartition("\n")
        fence = _FENCE.fullmatch(opening)
        if fence and closing.strip().startswith(fence[1]) and not closing.strip().strip(fence[1][0]):
            code, language = body, fence[2].lower()
    code = _dedented(code)
    return f"%%bash\n{code}" if language in _SHELLS else code


def _dedented(code: str) -> str:
    """Goes by the first statement, so that a string with lines at the margin does not stop it."""
    lines = code.split("\n")
    first = next((line for line in lines if line.strip() and not line.lstrip().startswith("#")), "")
    indent = first[: len(first) - len(first.lstrip(" \t"))]
    return "\n".join(line.removeprefix(indent) for line in lines) if indent else code
