"""A desktop's public methods. Coordinates are the screen's own pixels, except in act()."""

import asyncio
import re
from collections.abc import Mapping
from typing import Any, Literal

from stockade import runtime
from stockade.desktop import computer_use, geometry, gestures
from stockade.desktop.geometry import Point, Space
from stockade.desktop.observation import Observation
from stockade.desktop.screen import Screen
from stockade.desktop.session import DesktopPart
from stockade.errors import DesktopError, require_extra
from stockade.gate.actions import Action
from stockade.gate.audit.store import user_name
from stockade.sandbox import arguments
from stockade.sandbox.arguments import PathLike
from stockade.sandbox.commands import Background, Command, Commands

Button = Literal["left", "middle", "right"]
Direction = Literal["up", "down", "left", "right"]

_URL = re.compile(r"(https?://[^\s/]|file:///|about:blank$)[^\x00-\x1f\x7f\ud800-\udfff]*", re.IGNORECASE)
_LONGEST_URL = 8000


async def screenshot(part: DesktopPart) -> bytes:
    """A PNG of the screen at its full size. Just after input, it waits up to a second for the screen to be still."""
    return await Screen(part).capture(None, part.size)


async def click(
    part: DesktopPart, x: int, y: int, *, button: Button = "left", count: int = 1, holding: str | None = None
) -> None:
    """`count` is 2 for a double click. `holding` names keys to hold meanwhile, such as "ctrl+shift"."""
    gesture = gestures.click(_point(part, "(x, y)", (x, y)), button, count)
    await Screen(part).perform(gestures.holding("holding", holding, gesture))


async def move(part: DesktopPart, x: int, y: int) -> None:
    await Screen(part).perform(gestures.move(_point(part, "(x, y)", (x, y))))


async def drag(
    part: DesktopPart, start: Point, end: Point, *, button: Button = "left", holding: str | None = None
) -> None:
    gesture = gestures.drag(_point(part, "start", start), _point(part, "end", end), button)
    await Screen(part).perform(gestures.holding("holding", holding, gesture))


async def scroll(
    part: DesktopPart,
    direction: Direction = "down",
    amount: int = 3,
    *,
    at: Point | None = None,
    holding: str | None = None,
) -> None:
    """Turns the wheel by `amount` notches, where the pointer is or else `at`."""
    gesture = gestures.scroll(None if at is None else _point(part, "at", at), direction, amount)
    await Screen(part).perform(gestures.holding("holding", holding, gesture))


async def type_text(part: DesktopPart, text: str) -> None:
    """Types any Unicode text into whatever has the focus. A newline presses Return."""
    await Screen(part).type(text)


async def press(part: DesktopPart, keys: str, *, repeat: int = 1) -> None:
    """Presses a key or a combination, such as "Return" or "ctrl+s"."""
    await Screen(part).perform(gestures.press("keys", keys, repeat))


async def open_url(part: DesktopPart, url: str, *, timeout: float | None = None) -> Observation:
    """Opens a page in a new tab, and waits for it to load. One that fails or is refused is a result, not an error."""
    if not isinstance(url, str) or len(url) > _LONGEST_URL or not _URL.fullmatch(url):
        arguments.refuse("url", f"an http://, https:// or file:/// URL of at most {_LONGEST_URL} characters", url)
    timeout = part.session.policy.timeout if timeout is None else arguments.seconds("timeout", timeout)
    return await Screen(part).open(url, timeout)


async def launch(
    part: DesktopPart,
    cmd: Command,
    *,
    cwd: PathLike | None = None,
    env: Mapping[str, str] | None = None,
    wait: float = 10,
) -> Background:
    """Starts a program as commands.start() does, and waits up to `wait` seconds for a new window or for it to end."""
    arguments.command(cmd)
    timeout = computer_use.duration("wait", wait)
    part.session.require_own_process()
    async with part.turn, await part.admit(Action(kind="control", code="look for a new window")) as permit:
        before = set(await part.link.ask(permit, list[int], "windows"))
        process = await Commands(part.session).start(cmd, cwd=cwd, env=env)
        try:
            async with asyncio.timeout(timeout):
                while process.running and before.issuperset(await part.link.ask(permit, list[int], "windows")):
                    await asyncio.sleep(0.02)
                await part.link.tell(permit, "input", steps=[])  # until it has the focus
        except (TimeoutError, DesktopError):
            pass  # the program is running, so the caller must get its handle
        except asyncio.CancelledError:
            runtime.current().spawn(process.kill())  # nobody will get its handle
            raise
        return process


async def act(part: DesktopPart, action: Mapping[str, Any], *, screenshot: bool = False) -> Observation:
    """Takes the input of Anthropic's computer-use tool. Its pictures and coordinates are in `scaled_size`.

    With `screenshot`, an action that gives no picture of its own is followed by one.
    """
    arguments.flag("screenshot", screenshot)
    screen, space = Screen(part), Space(geometry.size_for_models(part.size), part.size)
    seen = await computer_use.act(screen, space, action)
    if seen.png or not screenshot:
        return seen
    return Observation(seen.text, await screen.capture(None, space.size), seen.denials)


async def watch(part: DesktopPart, name: str | None = None) -> str:
    """A URL on this machine's loopback that shows the desktop live. Whoever has it can watch and take control.

    What they do is recorded under `name`, by default the account that runs this program.
    """
    person = user_name() if name is None else arguments.label("name", name)
    require_extra("websockets", "desktop")
    from stockade.desktop.view.server import Server

    await part.session.gate()
    part.server = part.server or Server(part)
    return await part.server.url_for(person)


async def hand_back(part: DesktopPart) -> None:
    """Gives control back to the agent, whoever has it."""
    await part.control.hand_back(await part.session.gate(), user_name(), insist=True)


def _point(part: DesktopPart, name: str, value: object) -> Point:
    return Space(part.size, part.size).point(name, value)
