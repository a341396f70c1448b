"""Mouse and keyboard actions as the driver's steps, each with the line that an approver and the audit log are given."""

from collections.abc import Sequence
from dataclasses import dataclass

from stockade.desktop import keys
from stockade.desktop.geometry import Point
from stockade.sandbox import arguments

Step = tuple[object, ...]

BUTTONS = {"left": 1, "middle": 2, "right": 3}
DIRECTIONS = {"up": 4, "down": 5, "left": 6, "right": 7}
MOST_REPEATS = 100
_MOST_PRESSES = 1000
_CLICKS = {1: "click", 2: "double-click", 3: "triple-click"}
_DRAG_STOPS = 8


@dataclass(frozen=True)
class Gesture:
    operation: str
    description: str
    steps: Sequence[Step]


def move(to: Point) -> Gesture:
    return Gesture("move", f"move to {to}", [("move", *to)])


def click(at: Point | None, button: object, count: object) -> Gesture:
    number, times = _one_of("button", button, BUTTONS), whole_number("count", count, 1, len(_CLICKS))
    description = _CLICKS[times] if button == "left" else f"{button} {_CLICKS[times]}"
    return _at(at, Gesture("click", description, _clicks(number, times)))


def left_button(down: bool) -> Gesture:
    return Gesture("button", f"{'press' if down else 'release'} the left button", [("button", BUTTONS["left"], down)])


def drag(start: Point, end: Point, button: object) -> Gesture:
    number = _one_of("button", button, BUTTONS)
    steps: list[Step] = [("move", *start), ("button", number, True)]
    # Programs begin a drag only once the pointer has moved, and find its target only at a later move.
    for stop in [*range(1, _DRAG_STOPS + 1), _DRAG_STOPS]:
        place = (a + (b - a) * stop // _DRAG_STOPS for a, b in zip(start, end, strict=True))
        steps += [("move", *place), ("pause", 0.02)]
    description = f"{'' if button == 'left' else f'{button} '}drag from {start} to {end}"
    return Gesture("drag", description, [*steps, ("button", number, False)])


def scroll(at: Point | None, direction: object, amount: object, prefix: str = "") -> Gesture:
    number = _one_of(f"{prefix}direction", direction, DIRECTIONS)
    times = whole_number(f"{prefix}amount", amount, 0, MOST_REPEATS)
    return _at(at, Gesture("scroll", f"scroll {direction} by {times}", _clicks(number, times)))


def press(name: str, text: object, repeat: object) -> Gesture:
    chords, times = keys.of_chords(name, text), whole_number("repeat", repeat, 1, MOST_REPEATS)
    if len(chords) * times > _MOST_PRESSES:
        arguments.refuse("repeat", f"small enough to make at most {_MOST_PRESSES} presses", repeat)
    steps: list[Step] = []
    for chord in chords * times:
        steps += [("keys", chord, True), ("keys", chord, False)]
    return Gesture("press", f"press {text}" + f", {times} times" * (times > 1), steps)


def holding(name: str, text: object, gesture: Gesture) -> Gesture:
    if text is None or text == "":
        return gesture
    chord = keys.of_chord(name, text)
    steps = [("keys", chord, True), *gesture.steps, ("pause", 0), ("keys", chord, False)]
    return Gesture(gesture.operation, f"{gesture.description}, holding {text}", steps)


def whole_number(name: str, value: object, least: int, most: int) -> int:
    if type(value) is not int or not least <= value <= most:
        arguments.refuse(name, f"a whole number from {least} to {most}", value)
    return value


def _at(place: Point | None, gesture: Gesture) -> Gesture:
    if place is None:
        return gesture
    return Gesture(gesture.operation, f"{gesture.description} at {place}", [("move", *place), *gesture.steps])


def _clicks(number: int, times: int) -> list[Step]:
    return [("button", number, down) for _ in range(times) for down in (True, False)]


def _one_of(name: str, value: object, choices: dict[str, int]) -> int:
    if not isinstance(value, str) or value not in choices:
        arguments.refuse(name, f"one of {', '.join(choices)}", value)
    return choices[value]
