"""Anthropic's computer-use tool: its actions, their fields, and what each does here."""

from collections.abc import Mapping
from typing import Any

from stockade.desktop import gestures
from stockade.desktop.geometry import Space, size_for_models
from stockade.desktop.gestures import Gesture
from stockade.desktop.screen import Observation, Screen
from stockade.errors import InvalidArgument
from stockade.policy import values
from stockade.sandbox import arguments

_LONGEST_DURATION = 300

_CLICKS = {
    "left_click": ("left", 1),
    "right_click": ("right", 1),
    "middle_click": ("middle", 1),
    "double_click": ("left", 2),
    "triple_click": ("left", 3),
}
# The fields that each action needs, and those that it may have. Held keys are `text`, or `key` from some models.
ACTIONS: dict[str, tuple[tuple[str, ...], tuple[str, ...]]] = {
    "screenshot": ((), ()),
    "zoom": (("region",), ()),
    "key": (("text",), ("repeat",)),
    "hold_key": (("text", "duration"), ()),
    "type": (("text",), ()),
    "cursor_position": ((), ()),
    "mouse_move": (("coordinate",), ()),
    "left_mouse_down": ((), ()),
    "left_mouse_up": ((), ()),
    **dict.fromkeys(_CLICKS, ((), ("coordinate", "text", "key"))),
    "left_click_drag": (("start_coordinate", "coordinate"), ("text", "key")),
    "scroll": (("scroll_direction", "scroll_amount"), ("coordinate", "text", "key")),
    "wait": (("duration",), ()),
}


async def act(screen: Screen, action: Mapping[str, Any], *, screenshot: bool = False) -> Observation:
    """Takes the input of Anthropic's computer-use tool. Its pictures and coordinates are in `scaled_size`.

    With `screenshot`, an action that gives no picture of its own is followed by one.
    """
    arguments.flag("screenshot", screenshot)
    space = Space(size_for_models(screen.size), screen.size)
    seen = await _perform(screen, space, action)
    if seen.png or not screenshot:
        return seen
    return Observation(seen.text, await screen.capture(None, space.size), seen.denials)


async def _perform(screen: Screen, space: Space, action: object) -> Observation:
    name, fields = _read(action)
    if name == "screenshot":
        return Observation("The screen, {}x{}.".format(*space.size), await screen.capture(None, space.size))
    if name == "zoom":
        region = space.region("region", fields["region"])
        png = await screen.capture(region, space.fitted(region))
        return Observation("The region, enlarged. Coordinates still refer to the whole screenshot.", png)
    if name == "cursor_position":
        return Observation("X={},Y={}".format(*space.from_screen(await screen.pointer())))
    if name == "type":
        return await screen.type(fields["text"])
    if name == "hold_key":
        return await screen.hold(fields["text"], duration("duration", fields["duration"]))
    if name == "wait":
        return await screen.wait(duration("duration", fields["duration"]))
    if name == "key":
        return await screen.perform(gestures.press("text", fields["text"], fields.get("repeat", 1)))
    held = "key" if "key" in fields else "text"
    return await screen.perform(gestures.holding(held, fields.get(held), _with_mouse(name, fields, space)))


def duration(name: str, value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 <= value <= _LONGEST_DURATION:
        arguments.refuse(name, f"from 0 to {_LONGEST_DURATION} seconds", value)
    return value


def _with_mouse(name: str, fields: Mapping[str, Any], space: Space) -> Gesture:
    at = space.point("coordinate", fields["coordinate"]) if "coordinate" in fields else None
    if name in _CLICKS:
        return gestures.click(at, *_CLICKS[name])
    if name == "scroll":
        return gestures.scroll(at, fields["scroll_direction"], fields["scroll_amount"], prefix="scroll_")
    if at is None:
        return gestures.left_button(down=name == "left_mouse_down")
    if name == "mouse_move":
        return gestures.move(at)
    return gestures.drag(space.point("start_coordinate", fields["start_coordinate"]), at, "left")


def _read(action: object) -> tuple[str, dict[str, Any]]:
    if not isinstance(action, Mapping):
        arguments.refuse("action", 'a dict such as {"action": "screenshot"}', action)
    fields = {key: value for key, value in action.items() if value is not None}
    name = fields.pop("action", None)
    if not isinstance(name, str) or name not in ACTIONS:
        arguments.refuse("action", f"one of {', '.join(ACTIONS)}", name)
    needed, optional = ACTIONS[name]
    if missing := [key for key in needed if key not in fields]:
        raise InvalidArgument(f"{name} needs {' and '.join(missing)}.")
    if unknown := [key for key in fields if key not in (*needed, *optional)]:
        known = ", ".join(key for key in (*needed, *optional) if key != "key") or "no other field"
        raise InvalidArgument(f"{name} does not take {values.shown(unknown[0])}. It takes {known}.")
    if "key" in fields and "text" in fields:
        raise InvalidArgument(f"{name} takes the keys to hold in `text` or in `key`, not in both.")
    return name, fields
