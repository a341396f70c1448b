"""What a terminal would end up showing of output that redraws itself, as a progress bar does."""

import re

# Colours, titles and the like, and clearing the whole screen, which must not take earlier output away.
_IGNORED = re.compile(r"\x1b(?:\[(?![0-9]{0,6}[A-GK]|0?J)[0-?]*+[ -/]*+[@-~]|\][^\a\x1b\n]*+(?:\a|\x1b\\)|\(B|[78])")
_REDRAWS = re.compile(r"\r(?!\n)|[\b]|\x1b\[")
_STEPS = re.compile(r"\x1b\[([0-9]{0,6})([A-GJK])|([\r\n\b])|(.[^\r\n\b\x1b]*)")


def redraws(text: str) -> bool:
    return ("\r" in text or "\b" in text or "\x1b" in text) and bool(_REDRAWS.search(text))


def redrawn(text: str) -> str:
    """The cursor stays within what was written, so the result is no longer than `text`, and the cost is linear."""
    if not redraws(text := _IGNORED.sub("", text)):
        return text
    rows: list[list[str]] = [[]]
    row = column = 0
    for step in _STEPS.finditer(text):
        number, move, line = int(step[1] or 0), step[2] or step[3], rows[row]
        if not move:
            line[column : column + len(step[4])] = step[4]
            column += len(step[4])
        elif move in "JK":
            del line[0 if number else column :]
            del rows[row + 1 if move == "J" else len(rows) :]
        elif move == "\n" and row + 1 == len(rows):
            rows.append([])
        if move:
            count = number or 1
            row = max(0, min(len(rows) - 1, row + count * ((move in "\nBE") - (move in "AF"))))
            column = count - 1 if move == "G" else column + count * ((move == "C") - (move in "\bD"))
            column = 0 if move in "\r\nEF" else max(0, min(len(rows[row]), column))
    return "\n".join("".join(line).rstrip(" ") for line in rows)
