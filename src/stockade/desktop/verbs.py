"""A desktop's public methods. Coordinates are the screen's own pixels, except in act()."""

import asyncio
import re
from collections.abc import Mapping
from typing import Any, Literal

from stockade import extras, runtime
from stockade.desktop import computer_use, geometry, gestures
from stockade.desktop.geometry import Point, Space
from stockade.desktop.observation import Observation
from stockade.desktop.screen import Screen
from stockade.desktop.session import DesktopSession
from stockade.errors import DesktopError
from stockade.gate.actions import Action
from stockade.gate.audit.store import user_name
from stockade.sandbox import arguments
from stockade.sandbox.arguments import PathLike
from stockade.sandbox.background import Background
from stockade.sandbox.commands import Command, Commands

Button = Literal["left", "middle", "right"]
Direction = Literal["up", "down", "left", "right"]

_URL = re.compile(r"(https?://[^\s/]|file:///|about:blank$)[^\x00-\x1f\x7f\ud800-\udfff]*", re.IGNORECASE)
_LONGEST_URL = 8000


async def screenshot(session: DesktopSession) -> bytes:
    """A PNG of the screen at its full size. Just after input, it waits up to a second for the screen to be still."""
    return await Screen(session).capture(None, session.size)


async def click(
    session: DesktopSession, x: int, y: int, *, button: Button = "left", count: int = 1, holding: str | None = None
) -> None:
    """`count` is 2 for a double click. `holding` names keys to hold meanwhile, such as "ctrl+shift"."""
    gesture = gestures.click(_point(session, "(x, y)", (x, y)), button, count)
    await Screen(session).perform(gestures.holding("holding", holding, gesture))


async def move(session: DesktopSession, x: int, y: int) -> None:
    await Screen(session).perform(gestures.move(_point(session, "(x, y)", (x, y))))


async def drag(
    session: DesktopSession, start: Point, end: Point, *, button: Button = "left", holding: str | None = None
) -> None:
    gesture = gestures.drag(_point(session, "start", start), _point(session, "end", end), button)
    await Screen(session).perform(gestures.holding("holding", holding, gesture))


async def scroll(
    session: DesktopSession,
    direction: Direction = "down",
    amount: int = 3,
    *,
    at: Point | None = None,
    holding: str | None = None,
) -> None:
    """Turns the wheel by `amount` notches, where the pointer is or else `at`."""
    gesture = gestures.scroll(None if at is None else _point(session, "at", at), direction, amount)
    await Screen(session).perform(gestures.holding("holding", holding, gesture))


async def type_text(session: DesktopSession, text: str) -> None:
    """Types any Unicode text into whatever has the focus. A newline presses Return."""
    await Screen(session).type(text)


async def press(session: DesktopSession, keys: str, *, repeat: int = 1) -> None:
    """Presses a key or a combination, such as "Return" or "ctrl+s"."""
    await Screen(session).perform(gestures.press("keys", keys, repeat))


async def open_url(session: DesktopSession, url: str, *, timeout: float | None = None) -> Observation:
    """Opens a page in a new tab, and waits for it to load. One that fails or is refused is a result, not an error."""
    if not isinstance(url, str) or len(url) > _LONGEST_URL or not _URL.fullmatch(url):
        arguments.refuse("url", f"an http://, https:// or file:/// URL of at most {_LONGEST_URL} characters", url)
    patience = session.policy.timeout if timeout is None else arguments.seconds("timeout", timeout)
    return await Screen(session).open(url, patience)


async def launch(
    session: DesktopSession,
    cmd: Command,
    *,
    cwd: PathLike | None = None,
    env: Mapping[str, str] | None = None,
    wait: float = 10,
) -> Background:
    """Starts a program as commands.start() does, and waits up to `wait` seconds for a new window or for it to end."""
    arguments.command(cmd)
    patience = computer_use.duration("wait", wait)
    session.require_own_process()
    async with session.turn, await session.admit(Action(kind="control", code="look for a new window")) as permit:
        before = set(await session.link.ask(permit, list[int], "windows"))
        process = await Commands(session).start(cmd, cwd=cwd, env=env)
        try:
            async with asyncio.timeout(patience):
                while process.running and before.issuperset(await session.link.ask(permit, list[int], "windows")):
                    await asyncio.sleep(0.02)
                await session.link.tell(permit, "input", steps=[])  # until it has the focus
        except (TimeoutError, DesktopError):
            pass  # the program is running, so the caller must get its handle
        except asyncio.CancelledError:
            runtime.current().spawn(process.kill())  # nobody will get its handle
            raise
        return process


async def act(session: DesktopSession, action: Mapping[str, Any], *, screenshot: bool = False) -> Observation:
    """Takes the input of Anthropic's computer-use tool. Its pictures and coordinates are in `scaled_size`.

    With `screenshot`, an action that gives no picture of its own is followed by one.
    """
    arguments.flag("screenshot", screenshot)
    screen, space = Screen(session), Space(geometry.size_for_models(session.size), session.size)
    seen = await computer_use.act(screen, space, action)
    if seen.png or not screenshot:
        return seen
    return Observation(seen.text, await screen.capture(None, space.size), seen.denials)


async def watch(session: DesktopSession, name: str | None = None) -> str:
    """A URL on this machine's loopback that shows the desktop live. Whoever has it can watch and take control.

    What they do is recorded under `name`, by default the account that runs this program.
    """
    person = user_name() if name is None else arguments.label("name", name)
    extras.require("websockets", "desktop")
    from stockade.desktop.view.server import Server

    await session.gate()
    session.server = session.server or Server(session)
    return await session.server.url_for(person)


async def hand_back(session: DesktopSession) -> None:
    """Gives control back to the agent, whoever has it."""
    await session.control.hand_back(await session.gate(), user_name(), insist=True)


def _point(session: DesktopSession, name: str, value: object) -> Point:
    return Space(session.size, session.size).point(name, value)
