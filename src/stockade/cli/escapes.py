"""Lets a sandbox draw on the user's terminal, and do nothing else with it.

Only text and whole sequences from a list come out. So however a terminal would have parsed the rest, it never sees it.
"""

import codecs
import re

_LONGEST = 256
_CONTROLS = "\x00-\x06\x10-\x1f\x7f-\x9f"  # all but bell, backspace, tab, the line ends and the two shifts
_NOT_TEXT = re.compile(f"[{_CONTROLS}]")
_OPENS_STRING = r"(?:\x1b[]PX^_k]|[\x90\x98\x9d-\x9f])"
_STRING_END = re.compile(r"[\x07\x18\x1a\x1b\x9c]")
_SEQUENCE = re.compile(
    rf"(?P<string>{_OPENS_STRING})|(?:\x1b\[|\x9b)[ -?]*+(?:[@-~]|(?P<cut>\Z))?|\x1b[ -/]*+(?:[0-~]|(?P<short>\Z))?|.",
    re.DOTALL,
)
_NUMBER = "[0-9]{0,4}"
_DRAWS = re.compile(
    rf"""\x1b(?: [78DEM=>] | [()][0B]
    | \[ (?: [0-9;:]*m | {_NUMBER}[@A-GILMPSTXZ`abde] | {_NUMBER}(?:;{_NUMBER})?[Hfr] | [012]?[JK]
           | [su] | 4[hl] | !p | [0-6]?\ q ))""",
    re.VERBOSE,
)
# The cursor's place, the terminal's state and kind, and its two colours. No reply quotes the question, or ends a line.
_ASKS = re.compile(r"\x1b\[(?:[56]n|>?0?c)")
_ASKS_COLOUR = re.compile(r"\x1b\]1[01];\?")
_SETS_MODES = re.compile(r"\x1b\[\?([0-9;]+)([hl])")
_OTHER_SCREENS = ("47", "1047", "1049")
# How a shell expects each: cursor keys, reverse video, wrapping, the cursor, the mouse, focus, pasting and batching.
_USUAL = dict.fromkeys(("1", "5", "12", "1000", "1002", "1003", "1004", "1006", "2004", "2026", *_OTHER_SCREENS), "l")
_USUAL |= {"7": "h", "25": "h"}
_PLAIN = "\x1b[0m\x1b(B\x1b)B\x0f\x1b[4l\x1b>\x1b[?7h"
_WHOLE_SCREEN = "\x1b7\x1b[r\x1b8"


class EscapeFilter:
    def __init__(self) -> None:
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._held = ""  # the start of a sequence
        self._string: str | None = None  # the start of the string that we are in
        self._modes: dict[str, str] = {}
        self._has_drawn = self._has_margins = self._has_cursor_shape = self._is_mid_line = False
        self.has_asked = False  # so a reply may be on its way

    def feed(self, data: bytes) -> str:
        text, self._held = self._held + self._decoder.decode(data), ""
        passed, at = [], 0
        while at < len(text):
            found = (_NOT_TEXT if self._string is None else _STRING_END).search(text, at)
            end = found.start() if found else len(text)
            if self._string is not None:
                self._string = (self._string + text[at:end])[:_LONGEST]
                if found:
                    passed.append(self._end_string(found[0]))
            elif end > at:
                passed.append(self._text(text[at:end]))
            if not found:
                break
            if found[0] == "\x07":
                at = end + 1
                continue
            sequence = _SEQUENCE.match(text, end)
            assert sequence
            at = sequence.end()
            if sequence.lastgroup == "string":
                self._string = sequence[0]
            elif sequence.lastgroup:
                self._held = sequence[0][: _LONGEST + 1]
            elif len(sequence[0]) <= _LONGEST:
                passed.append(self._judge(sequence[0]))
        return "".join(passed)

    def undoing(self) -> str:
        """Makes the terminal fit for text of our own: as a shell expects it, in the margin, with nothing below."""
        new_line = "\r\n" * self._is_mid_line
        self._is_mid_line = False
        if not self._has_drawn:
            return new_line
        modes = "".join(f"\x1b[?{mode}{_USUAL[mode]}" for mode in self._modes)
        shape = "\x1b[0 q" * self._has_cursor_shape
        return f"{modes}{_WHOLE_SCREEN * self._has_margins}{_PLAIN}{shape}{new_line}\r\x1b[J"

    def redoing(self) -> str:
        return "".join(f"\x1b[?{mode}{value}" for mode, value in self._modes.items())

    def _text(self, text: str) -> str:
        self._has_drawn |= "\x0e" in text
        if self._modes.keys().isdisjoint(_OTHER_SCREENS) and (visible := text.rstrip("\r")):
            self._is_mid_line = not visible.endswith("\n")
        return text

    def _end_string(self, end: str) -> str:
        string, self._string = self._string or "", None
        if not _ASKS_COLOUR.fullmatch(string):
            return ""
        self.has_asked = True
        return string + ("\x07" if end == "\x07" else "\x1b\\")

    def _judge(self, sequence: str) -> str:
        if _DRAWS.fullmatch(sequence):
            self._has_drawn = True
            self._has_margins |= sequence[-1] == "r"
            self._has_cursor_shape |= sequence[-1] == "q"
            return sequence
        if _ASKS.fullmatch(sequence):
            self.has_asked = True
            return sequence
        if sequence == "\x1bc":  # a full reset would also erase the user's scrollback
            undoing, self._modes = self.undoing(), {}
            return f"{undoing}\x1b[H\x1b[2J"
        if not (setting := _SETS_MODES.fullmatch(sequence)):
            return ""
        modes, value = [mode for mode in setting[1].split(";") if mode in _USUAL], setting[2]
        for mode in modes:
            self._has_drawn, self._modes[mode] = True, value
            if value == _USUAL[mode]:
                del self._modes[mode]
        return f"\x1b[?{';'.join(modes)}{value}" if modes else ""
