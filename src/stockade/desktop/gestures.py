"""Turns mouse actions, text and the names of keys into the driver's steps."""

import re
import unicodedata
from typing import NamedTuple

from stockade.desktop.driver.messages import Step
from stockade.desktop.geometry import Point
from stockade.errors import InvalidArgument
from stockade.policy import values
from stockade.sandbox import arguments

_LONGEST_TEXT = 20_000
_MOST_CHORDS, _MOST_IN_CHORD = 100, 8
_UNICODE = 0x100_0000

# Each line starts at a keysym and counts up. A `/` separates the names of one key, and `-` skips one.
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
_BY_FOLDED_NAME = {name.lower().replace("_", ""): keysym for name, keysym in _NAMED.items()}
_TYPED_AS = {"\n": _NAMED["Return"], "\r": _NAMED["Return"], "\t": _NAMED["Tab"]}
_BUTTONS = {"left": 1, "middle": 2, "right": 3}
_DIRECTIONS = {"up": 4, "down": 5, "left": 6, "right": 7}
MOST_REPEATS = 100
_MOST_PRESSES = 1000
_CLICKS = {1: "click", 2: "double-click", 3: "triple-click"}
_DRAG_STOPS = 8


class Gesture(NamedTuple):
    operation: str
    description: str  # for the approver and the audit log
    steps: list[Step]


def move(to: Point) -> Gesture:
    return Gesture("move", f"move to {to}", [Step(move=to)])


def click(at: Point | None, button: object, count: object) -> Gesture:
    number, times = _one_of("button", button, _BUTTONS), _whole_number("count", count, 1, len(_CLICKS))
    description = _CLICKS[times] if button == "left" else f"{button} {_CLICKS[times]}"
    return _at(at, Gesture("click", description, _clicks(number, times)))


def left_button(down: bool) -> Gesture:
    description = f"{'press' if down else 'release'} the left button"
    return Gesture("button", description, [Step(button=_BUTTONS["left"], down=down)])


def drag(start: Point, end: Point, button: object) -> Gesture:
    number = _one_of("button", button, _BUTTONS)
    steps = [Step(move=start), Step(button=number, down=True)]
    # Programs begin a drag only once the pointer has moved, and find its target only at a later move.
    for stop in [*range(1, _DRAG_STOPS + 1), _DRAG_STOPS]:
        place = [a + (b - a) * stop // _DRAG_STOPS for a, b in zip(start, end, strict=True)]
        steps += [Step(move=place), Step(pause=0.02)]
    description = f"{'' if button == 'left' else f'{button} '}drag from {start} to {end}"
    return Gesture("drag", description, [*steps, Step(button=number)])


def scroll(at: Point | None, direction: object, amount: object, prefix: str = "") -> Gesture:
    number = _one_of(f"{prefix}direction", direction, _DIRECTIONS)
    times = _whole_number(f"{prefix}amount", amount, 0, MOST_REPEATS)
    return _at(at, Gesture("scroll", f"scroll {direction} by {times}", _clicks(number, times)))


def press(name: str, text: object, repeat: object) -> Gesture:
    chords, times = _read_chords(name, text), _whole_number("repeat", repeat, 1, MOST_REPEATS)
    if len(chords) * times > _MOST_PRESSES:
        arguments.refuse("repeat", f"small enough to make at most {_MOST_PRESSES} presses", repeat)
    steps = [Step(keys=chord, down=down) for chord in chords * times for down in (True, False)]
    return Gesture("press", f"press {text}" + f", {times} times" * (times > 1), steps)


def holding(name: str, text: object, gesture: Gesture) -> Gesture:
    if text is None or text == "":
        return gesture
    chord = keysyms_of_chord(name, text)
    steps = [Step(keys=chord, down=True), *gesture.steps, Step(pause=0), Step(keys=chord)]
    return Gesture(gesture.operation, f"{gesture.description}, holding {text}", steps)


def keysyms_of_text(name: str, text: object) -> list[int]:
    if not isinstance(text, str):
        arguments.refuse(name, "a string", text)
    if len(text) > _LONGEST_TEXT:
        raise InvalidArgument(f"{name} is over its limit of {_LONGEST_TEXT:,} characters. Put long text in a file.")
    return [_read_character(name, each) for each in text.replace("\r\n", "\n")]


def keysyms_of_chord(name: str, text: object) -> list[int]:
    first, *more = _read_chords(name, text)
    if more:
        arguments.refuse(name, 'one key or combination, such as "ctrl+shift"', text)
    return first


def _read_chords(name: str, text: object) -> list[list[int]]:
    """Reads "ctrl+s", or several such with spaces between them."""
    if text == " ":
        text = "space"
    if not isinstance(text, str) or len(text) > _LONGEST_TEXT or not text.strip():
        arguments.refuse(name, 'a key or a combination, such as "Return" or "ctrl+s"', text)
    chords = re.sub(r"(?<=\w) \+ (?=\S)", "+", text).split()
    if len(chords) > _MOST_CHORDS:
        raise InvalidArgument(f"{name} has more than {_MOST_CHORDS} keys. To enter text, use `type`.")
    return [_read_chord(name, chord) for chord in chords]


def _read_chord(name: str, chord: str) -> list[int]:
    parts = re.findall(r"(?:^|\+)(\+|[^+]+)", chord)
    if "+".join(parts) != chord or len(parts) > _MOST_IN_CHORD:
        arguments.refuse(name, f'up to {_MOST_IN_CHORD} keys joined by "+", such as "ctrl+shift+t"', chord)
    # "ctrl+S" means the key with an S on it, not that Shift is down too.
    return [_read_key(name, part.lower() if part.isascii() and len(parts) > 1 else part) for part in parts]


def _read_key(name: str, key: str) -> int:
    if len(key) == 1:
        return _read_character(name, key)
    if (keysym := _BY_FOLDED_NAME.get(key.lower().replace("_", ""))) is None:
        raise InvalidArgument(
            f"{name}: {values.shown(key)} is not a key. Use a single character or a name such as Return, Tab, Escape, "
            'BackSpace, Page_Down, Up or F5, joined to ctrl, alt, shift or super by "+". To enter text, use `type`.'
        )
    return keysym


def _read_character(name: str, character: str) -> int:
    if character in _TYPED_AS:
        return _TYPED_AS[character]
    point = ord(character)
    if unicodedata.category(character) in ("Cc", "Cs"):
        raise InvalidArgument(f"{name} holds U+{point:04X}, which no key types. Press keys such as Escape by name.")
    return point if point < 0x100 else _UNICODE + point


def _whole_number(name: str, value: object, least: int, most: int) -> int:
    if type(value) is not int or not least <= value <= most:
        arguments.refuse(name, f"a whole number from {least} to {most}", value)
    return value


def _at(place: Point | None, gesture: Gesture) -> Gesture:
    if place is None:
        return gesture
    return Gesture(gesture.operation, f"{gesture.description} at {place}", [Step(move=place), *gesture.steps])


def _clicks(number: int, times: int) -> list[Step]:
    return [Step(button=number, down=down) for _ in range(times) for down in (True, False)]


def _one_of(name: str, value: object, choices: dict[str, int]) -> int:
    if not isinstance(value, str) or value not in choices:
        arguments.refuse(name, f"one of {', '.join(choices)}", value)
    return choices[value]
