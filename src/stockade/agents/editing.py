"""Replaces exact text in a file's bytes, so that all the rest stays as it was, whatever its encoding."""

import codecs
import difflib
import io
import re
from dataclasses import dataclass

from stockade.agents.scripts.lines import numbered
from stockade.errors import InvalidArgument

_MOST_PLACES = 100_000
_MOST_LISTED = 10
_MOST_COMPARED = 50_000  # lines
_LONGEST_LINE = 200
_ONLY_LINE_ENDS = bytes(byte if byte in b"\r\n" else ord("-") for byte in range(256))


@dataclass(frozen=True)
class Edited:
    data: bytes
    count: int
    line: int  # of the first place


def replaced(data: bytes, old_text: str, new_text: str, replace_all: bool, largest: int) -> Edited:
    """LF and CRLF match each other, and the new text gets the line end of the line on which it starts."""
    bom = codecs.BOM_UTF8 if data.startswith(codecs.BOM_UTF8) else b""
    data = data[len(bom) :]
    plain = data.replace(b"\r\n", b"\n")
    old, new = (_encoded(text).removeprefix(bom) for text in (old_text, new_text))
    if not old and plain:
        raise InvalidArgument("the text to replace is empty. To add text, replace a line with itself and the addition.")
    places = _places(plain, old, new, replace_all)
    # Checked first, since the result is built in the host's memory.
    if len(data) + len(places) * (len(new) + new.count(b"\n") - len(old)) > largest:
        raise InvalidArgument("the result would be too large to edit; use a command.")
    # As long as `plain`, with a C for each line end that was CRLF.
    ends = data.translate(_ONLY_LINE_ENDS).replace(b"\r\n", b"C")
    with_crlf, last_end = new.replace(b"\n", b"\r\n"), plain.rfind(b"\n")
    pieces, done, position, line_end = [bom], 0, 0, -1
    for place in places:
        if line_end < min(place, last_end):
            line_end = plain.find(b"\n", min(place, last_end))
        start = position + place - done + ends.count(b"C", done, place)
        pieces += [data[position:start], with_crlf if ends[line_end : line_end + 1] == b"C" else new]
        done = place + len(old)
        position = start + len(old) + ends.count(b"C", place, done)
    return Edited(b"".join([*pieces, data[position:]]), len(places), _line_at(plain, places[0]))


def _encoded(text: str) -> bytes:
    try:
        return text.encode(errors="surrogateescape").replace(b"\r\n", b"\n")
    except UnicodeError:
        raise InvalidArgument("the text holds a lone surrogate.") from None


def _places(plain: bytes, old: bytes, new: bytes, replace_all: bool) -> list[int]:
    # Two that overlap leave it open which one is meant.
    step, most = (len(old) or 1, _MOST_PLACES) if replace_all else (1, _MOST_LISTED)
    places: list[int] = []
    while len(places) <= most and (place := plain.find(old, places[-1] + step if places else 0)) >= 0:
        places.append(place)
    if not places:
        raise InvalidArgument(f"the text to replace was not found. {_hint(plain, old, new)}")
    if len(places) > 1 and not replace_all:
        lines = ", ".join(dict.fromkeys(str(_line_at(plain, place)) for place in places[:most]))
        more = " and later" if len(places) > most else ""
        raise InvalidArgument(
            f"the text occurs multiple times, at line {lines}{more}. Give more of it, or set replace_all."
        )
    if len(places) > most:
        raise InvalidArgument(f"the text occurs over {most:,} times; use a command.")
    return places


def _line_at(plain: bytes, place: int) -> int:
    return plain.count(b"\n", 0, place) + 1


def _hint(plain: bytes, old: bytes, new: bytes) -> str:
    if b"\0" in plain:
        return "The file is binary, or in UTF-16; use code."
    if "\ufffd".encode() in old:
        return "\ufffd stands for bytes that are not UTF-8, so replace the text on either side of it."
    if re.match(rb" *\d{1,12}\t", old):
        return "Leave out the number and the tab that stand before each line as it is read."
    height = min(old.strip().count(b"\n") + 1, 2 * _MOST_LISTED)
    squeezed = plain.translate(None, b" \t")
    if (wanted := old.translate(None, b" \t").lstrip()) and (place := squeezed.find(wanted)) >= 0:
        return f"It differs only in white space from:\n{_excerpt(plain, _line_at(squeezed, place), height)}"
    if len(new) > _MOST_LISTED and (place := plain.find(new)) >= 0:
        said = f"The new text is there already, at line {_line_at(plain, place)}. "
    else:
        said = ""
    # The longest line is the least likely to be like another by chance.
    at, line = max(enumerate(old.strip().split(b"\n", height)[:height]), key=lambda each: len(each[1].strip()))
    lines = [each.strip()[:_LONGEST_LINE] for each in plain.split(b"\n", _MOST_COMPARED)[:_MOST_COMPARED]]
    if (like := _most_like(line.strip()[:_LONGEST_LINE], lines)) is None:
        return f"{said}Read the file again."
    return f"{said}The closest is:\n{_excerpt(plain, max(like - at, 0) + 1, height)}"


def _most_like(wanted: bytes, lines: list[bytes]) -> int | None:
    """difflib is slow, so it sees only the lines that share the most words."""
    words = set(re.findall(rb"\w+", wanted))
    likely = sorted(range(len(lines)), key=lambda at: -len(words.intersection(re.findall(rb"\w+", lines[at]))))
    ratios = {at: difflib.SequenceMatcher(None, wanted, lines[at], autojunk=False).ratio() for at in likely[:20]}
    best = max(ratios, key=ratios.__getitem__)
    return best if wanted and ratios[best] >= 0.6 else None


def _excerpt(plain: bytes, first: int, height: int) -> str:
    return numbered(io.BytesIO(plain), first, first + height - 1, _MOST_LISTED * _LONGEST_LINE)
