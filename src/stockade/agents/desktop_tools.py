"""The tools that a desktop adds. Pass them in `tools`, with a Desktop as the sandbox."""

from collections.abc import Awaitable, Callable
from typing import Annotated, Literal

import msgspec
from msgspec import UNSET, Meta, UnsetType

from stockade.agents import replies
from stockade.agents.descriptions import say_commands, say_network, say_review
from stockade.agents.replies import Reply
from stockade.agents.tool import Arguments, Tool
from stockade.desktop import computer_use, geometry, gestures
from stockade.desktop.facades import AsyncDesktop
from stockade.desktop.screen import Observation
from stockade.errors import ApprovalDenied, DesktopError
from stockade.sandbox import arguments
from stockade.sandbox.facades import AsyncSandbox

_Point = Annotated[list[int], Meta(min_length=2, max_length=2)]


class _Computer(Arguments):
    action: Annotated[str, Meta(extra_json_schema={"enum": list(computer_use.ACTIONS)})]
    coordinate: Annotated[
        _Point | UnsetType, Meta(description="[x, y] to move, click, scroll or drag to. Without it, the pointer stays.")
    ] = UNSET
    start_coordinate: Annotated[_Point | UnsetType, Meta(description="[x, y] where left_click_drag starts.")] = UNSET
    text: Annotated[
        str | UnsetType,
        Meta(
            description='For type, any text. For key and hold_key, a key such as "Return" or "ctrl+s". '
            'For a click, a drag or scroll, keys to hold meanwhile, such as "shift".'
        ),
    ] = UNSET
    repeat: Annotated[int | UnsetType, Meta(description=f"How often key presses, to {gestures.MOST_REPEATS}.")] = UNSET
    scroll_direction: Literal["up", "down", "left", "right"] | UnsetType = UNSET
    scroll_amount: Annotated[int | UnsetType, Meta(description="Notches of the wheel.")] = UNSET
    duration: Annotated[float | UnsetType, Meta(description="Seconds, for wait and hold_key.")] = UNSET
    region: Annotated[list[int] | UnsetType, Meta(description="[x0, y0, x1, y1] for zoom to enlarge.")] = UNSET


class _OpenUrl(Arguments):
    url: Annotated[str, Meta(description="Starts with http://, https:// or file:///.")]


class _Launch(Arguments):
    command: Annotated[str, Meta(description="A bash command line, such as xterm.")]


def desktop_tools(size: geometry.Size) -> tuple[Tool, ...]:
    width, height = geometry.size_for_models(size)
    return (
        Tool(
            "computer",
            f"Use the mouse and keyboard of the sandbox's Linux desktop, which is {width}x{height} pixels. "
            "Each action is followed by a screenshot. A person may take control, and calls then wait for them.",
            _Computer,
            _computer,
            (say_review,),
        ),
        Tool(
            "open_url",
            "Open a page in a new tab of the desktop's browser, wait for it to load, and take a screenshot.",
            _OpenUrl,
            _open_url,
            (say_network,),
        ),
        Tool(
            "launch",
            "Start a program on the desktop, wait for its window, and take a screenshot. It goes on running.",
            _Launch,
            _launch,
            (say_commands, say_review),
        ),
    )


async def _computer(box: AsyncSandbox, given: _Computer) -> Reply:
    return await _shown(box, lambda desktop: desktop.act(msgspec.to_builtins(given)))


async def _open_url(box: AsyncSandbox, given: _OpenUrl) -> Reply:
    return await _shown(box, lambda desktop: desktop.open(given.url))


async def _launch(box: AsyncSandbox, given: _Launch) -> Reply:
    async def launch(desktop: AsyncDesktop) -> Observation:
        process = await desktop.launch(given.command)
        return Observation("It is running." if process.running else f"It has ended.\n{await process.wait()}")

    return await _shown(box, launch)


async def _shown(desktop: AsyncSandbox, action: Callable[[AsyncDesktop], Awaitable[Observation]]) -> Reply:
    if not isinstance(desktop, AsyncDesktop):
        arguments.refuse("sandbox", "a Desktop or an AsyncDesktop, for this tool", "a plain sandbox")
    try:
        seen = await action(desktop)
    except DesktopError as error:
        return Reply(f"[error] {error}", is_error=True)
    try:
        png = seen.png or (await desktop.act({"action": "screenshot"})).png
    except (ApprovalDenied, DesktopError) as error:  # the model must not take this to mean that nothing was done
        return Reply(f"{seen}\n[no screenshot] {error}")
    if png and (figure := replies.as_figure(png)):
        return Reply(str(seen), (figure,))
    return Reply(f"{seen}\n[no screenshot] An image has to be {replies.LIMITS}.")
