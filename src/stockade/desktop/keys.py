"""Turns text and the names of keys into X keysyms."""

import re
import unicodedata

from stockade.errors import InvalidArgument
from stockade.policy import values
from stockade.sandbox import arguments

LONGEST_TEXT = 20_000
_MOST_CHORDS, _MOST_IN_CHORD = 100, 8
_UNICODE = 0x100_0000

# Each line starts at a keysym and counts up. A `/` parts the names of one key, and `-` skips one.
_RUNS = {
    0x20: "space exclam quotedbl numbersign dollar percent ampersand apostrophe/quote parenleft parenright asterisk "
    "plus comma minus/dash period/dot slash",
    0x3A: "colon semicolon less equal/equals greater question at",
    0x5B: "bracketleft backslash bracketright asciicircum underscore grave/backtick",
    0x7B: "braceleft bar braceright asciitilde",
    0xFE03: "ISO_Level3_Shift/AltGr",
    0xFE20: "ISO_Left_Tab",
    0xFF08: "BackSpace Tab Linefeed Clear - Return/Enter - - - - - Pause Scroll_Lock Sys_Req - - - - - Escape/Esc",
    0xFF50: "Home Left/ArrowLeft Up/ArrowUp Right/ArrowRight Down/ArrowDown Page_Up/Prior/PgUp Page_Down/Next/PgDn End",
    0xFF61: "Print/PrintScreen - Insert/Ins - Undo Redo Menu/ContextMenu Find Cancel Help Break",
    0xFF7F: "Num_Lock",
    0xFF8D: "KP_Enter - - - - - - - KP_Home KP_Left KP_Up KP_Right KP_Down KP_Page_Up/KP_Prior KP_Page_Down/KP_Next "
    "KP_End KP_Begin KP_Insert KP_Delete",
    0xFFAA: "KP_Multiply KP_Add KP_Separator KP_Subtract KP_Decimal KP_Divide "
    + " ".join(f"KP_{n}" for n in range(10)),
    0xFFBD: "KP_Equal " + " ".join(f"F{n}" for n in range(1, 25)),
    0xFFE1: "shift/Shift_L Shift_R ctrl/Control/Control_L Control_R Caps_Lock - Meta_L Meta_R alt/Alt_L/option Alt_R "
    "super/Super_L/meta/cmd/command/win/windows Super_R",
    0xFFFF: "Delete/Del",
    0x1008FF26: "XF86Back XF86Forward XF86Stop XF86Refresh",
}
_NAMED = {
    name: first + offset
    for first, run in _RUNS.items()
    for offset, names in enumerate(run.split())
    for name in names.split("/")
    if name != "-"
}


def _folded(name: str) -> str:
    return name.lower().replace("_", "")


_BY_FOLDED_NAME = {_folded(name): keysym for name, keysym in _NAMED.items()}
_TYPED_AS = {"\n": _NAMED["Return"], "\r": _NAMED["Return"], "\t": _NAMED["Tab"]}


def of_text(name: str, text: object) -> list[int]:
    if not isinstance(text, str):
        arguments.refuse(name, "a string", text)
    if len(text) > LONGEST_TEXT:
        raise InvalidArgument(f"{name} is over its limit of {LONGEST_TEXT:,} characters. Put long text in a file.")
    return [_of_character(name, each) for each in text.replace("\r\n", "\n")]


def of_chords(name: str, text: object) -> list[list[int]]:
    """Reads "ctrl+s", or several such with spaces between them."""
    if text == " ":
        text = "space"
    if not isinstance(text, str) or len(text) > LONGEST_TEXT or not text.strip():
        arguments.refuse(name, 'a key or a combination, such as "Return" or "ctrl+s"', text)
    chords = re.sub(r"(?<=\w) \+ (?=\S)", "+", text).split()
    if len(chords) > _MOST_CHORDS:
        raise InvalidArgument(f"{name} has more than {_MOST_CHORDS} keys. To enter text, use `type`.")
    return [_of_chord(name, chord) for chord in chords]


def of_chord(name: str, text: object) -> list[int]:
    first, *more = of_chords(name, text)
    if more:
        arguments.refuse(name, 'one key or combination, such as "ctrl+shift"', text)
    return first


def _of_chord(name: str, chord: str) -> list[int]:
    parts = re.findall(r"(?:^|\+)(\+|[^+]+)", chord)
    if "+".join(parts) != chord or len(parts) > _MOST_IN_CHORD:
        arguments.refuse(name, f'up to {_MOST_IN_CHORD} keys joined by "+", such as "ctrl+shift+t"', chord)
    # "ctrl+S" means the key with an S on it, not that Shift is down too.
    return [_of_key(name, part.lower() if part.isascii() and len(parts) > 1 else part) for part in parts]


def _of_key(name: str, key: str) -> int:
    if len(key) == 1:
        return _of_character(name, key)
    if (keysym := _BY_FOLDED_NAME.get(_folded(key))) is None:
        raise InvalidArgument(
            f"{name}: {values.shown(key)} is not a key. Use a single character or a name such as Return, Tab, Escape, "
            'BackSpace, Page_Down, Up or F5, joined to ctrl, alt, shift or super by "+". To enter text, use `type`.'
        )
    return keysym


def _of_character(name: str, character: str) -> int:
    if character in _TYPED_AS:
        return _TYPED_AS[character]
    point = ord(character)
    if unicodedata.category(character) in ("Cc", "Cs"):
        raise InvalidArgument(f"{name} holds U+{point:04X}, which no key types. Press keys such as Escape by name.")
    return point if point < 0x100 else _UNICODE + point
