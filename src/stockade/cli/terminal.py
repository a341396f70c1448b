"""Makes a sandbox's text safe for a terminal, which would otherwise obey the control sequences in it."""

import codecs
import re

RESET = "\x1b[0m"

# Weight, italics, underline and colours. Concealed and blinking text are left out.
_STYLE = r"(?:0?[0-4]?|2[2-4]|[34][0-79]|9[0-7]|10[0-7]|[34]8;5;[0-9]{1,3}|[34]8;2(?:;[0-9]{1,3}){3})"
_STYLE_OR_CONTROL = re.compile(
    rf"(?P<style>\x1b\[(?=[0-9;]{{0,64}}m)(?:{_STYLE};)*{_STYLE}m)|[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f]"
)
_UNFINISHED_STYLE = re.compile(r"\x1b(?:\[[0-9;]{0,64})?\Z")

# Unicode calls these printable, yet they draw nothing: fillers, the blank Braille cell and variation selectors.
_BLANK_GLYPH = re.compile(
    r"[\u034f\u115f\u1160\u17b4\u17b5\u180b-\u180f\u2800\u3164\ufe00-\ufe0f\uffa0\U000e0100-\U000e01ef]"
)


def one_line(text: str) -> str:
    """For a name or a message inside a line of our own: no colour, line break or invisible character survives."""
    if not text.isprintable():
        text = "".join(each if each.isprintable() else _spelled_out(each) for each in text)
    return _BLANK_GLYPH.sub(lambda match: _spelled_out(match[0]), text)


def code_line(text: str) -> str:
    """The same for a line of code or of output, where a tab is only indentation."""
    return one_line(text.replace("\t", "    "))


class TerminalFilter:
    """For a stream: lets through text, newline, tab, carriage return and plain colours, and spells out the rest."""

    def __init__(self) -> None:
        self._decoder = codecs.getincrementaldecoder("utf-8")("backslashreplace")
        self._held = ""
        self._styled = False

    def feed(self, data: bytes) -> str:
        text = self._held + self._decoder.decode(data)
        unfinished = _UNFINISHED_STYLE.search(text)
        end = unfinished.start() if unfinished else len(text)
        self._held = text[end:]
        return _STYLE_OR_CONTROL.sub(self._replacement, text[:end])

    def finish(self) -> str:
        """What was held back, and a reset if colours were used. The filter can then be fed again."""
        rest = one_line(self._held + self._decoder.decode(b"", final=True)) + (RESET if self._styled else "")
        self._held, self._styled = "", False
        return rest

    def _replacement(self, match: re.Match[str]) -> str:
        if match["style"]:
            self._styled = True
            return match[0]
        return _spelled_out(match[0])


def _spelled_out(character: str) -> str:
    return character.encode("unicode_escape").decode()
