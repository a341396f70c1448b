"""The public classes: a sandbox's, with the desktop's verbs added. Coordinates are the screen's, except in act()."""

import asyncio
import functools
import os
from collections.abc import Callable, Coroutine, Mapping, Sequence
from typing import Any, Concatenate, Literal, ParamSpec, TypeVar

from stockade import backends, runtime
from stockade.backends.base import Backend
from stockade.desktop import computer_use, geometry, gestures
from stockade.desktop.driver.messages import Input, ListWindows, Windows
from stockade.desktop.geometry import Point, Size, Space
from stockade.desktop.screen import DISPLAY, Screen, with_desktop_limits
from stockade.errors import DesktopError, require_extra
from stockade.gate.actions import Action
from stockade.gate.approval import Approver
from stockade.gate.audit.store import user_name
from stockade.gate.gate import Permit
from stockade.policy import Policy
from stockade.sandbox import arguments, facades
from stockade.sandbox.arguments import PathLike
from stockade.sandbox.commands import Background, Command, Commands
from stockade.sandbox.facades import AnySandbox, AsyncSandbox, Facade, Sandbox, giving_async_process, giving_process
from stockade.sandbox.session import Session
from stockade.sandbox.tools.config import Config
from stockade.sandbox.tools.model import Context

Button = Literal["left", "middle", "right"]
Direction = Literal["up", "down", "left", "right"]
P = ParamSpec("P")
R = TypeVar("R")
_Verb = Callable[Concatenate[Screen, P], Coroutine[Any, Any, R]]
_RUN_OUR_IMAGES = ("docker", "podman", "gvisor", "qemu", "firecracker")


async def screenshot(screen: Screen) -> bytes:
    """A PNG of the screen at its full size. Just after input, it waits up to a second for the screen to be still."""
    return await screen.capture(None, screen.size)


async def click(
    screen: Screen, x: int, y: int, *, button: Button = "left", count: int = 1, holding: str | None = None
) -> None:
    """`count` is 2 for a double click. `holding` names keys to hold meanwhile, such as "ctrl+shift"."""
    gesture = gestures.click(_point(screen, "(x, y)", (x, y)), button, count)
    await screen.perform(gestures.holding("holding", holding, gesture))


async def move(screen: Screen, x: int, y: int) -> None:
    await screen.perform(gestures.move(_point(screen, "(x, y)", (x, y))))


async def drag(
    screen: Screen, start: Point, end: Point, *, button: Button = "left", holding: str | None = None
) -> None:
    gesture = gestures.drag(_point(screen, "start", start), _point(screen, "end", end), button)
    await screen.perform(gestures.holding("holding", holding, gesture))


async def scroll(
    screen: Screen,
    direction: Direction = "down",
    amount: int = 3,
    *,
    at: Point | None = None,
    holding: str | None = None,
) -> None:
    """Turns the wheel by `amount` notches, where the pointer is or else `at`."""
    gesture = gestures.scroll(None if at is None else _point(screen, "at", at), direction, amount)
    await screen.perform(gestures.holding("holding", holding, gesture))


async def _type(screen: Screen, text: str) -> None:
    """Types any Unicode text into whatever has the focus. A newline presses Return."""
    await screen.type(text)


async def press(screen: Screen, keys: str, *, repeat: int = 1) -> None:
    """Presses a key or a combination, such as "Return" or "ctrl+s"."""
    await screen.perform(gestures.press("keys", keys, repeat))


async def launch(
    screen: Screen,
    cmd: Command,
    *,
    cwd: PathLike | None = None,
    env: Mapping[str, str] | None = None,
    wait: float = 10,
) -> Background:
    """Starts a program as commands.start() does, and waits up to `wait` seconds for a new window or for it to end."""
    arguments.command(cmd)
    timeout = computer_use.duration("wait", wait)
    screen.session.require_own_process()
    async with screen.turn, await screen.admit(Action(kind="control", code="look for a new window")) as permit:
        before = await _windows(screen, permit)
        process = await Commands(screen.session).start(cmd, cwd=cwd, env=env)
        try:
            async with asyncio.timeout(timeout):
                while process.running and before >= await _windows(screen, permit):
                    await asyncio.sleep(0.02)
                await screen.driver.send(permit, Input([]))  # until it has the focus
        except (TimeoutError, DesktopError):
            pass  # the program is running, so the caller must get its handle
        except asyncio.CancelledError:
            runtime.current().spawn(process.kill())  # nobody will get its handle
            raise
        return process


async def watch(screen: Screen, name: str | None = None) -> str:
    """A URL on this machine's loopback that shows the desktop live. Whoever has it can watch and take control.

    What they do is recorded under `name`, by default the account that runs this program.
    """
    person = user_name() if name is None else arguments.label("name", name)
    require_extra("websockets", "desktop")
    from stockade.desktop.view.server import ViewServer

    await screen.session.gate()
    screen.view = screen.view or ViewServer(screen)
    return await screen.view.url_for(person)


async def hand_back(screen: Screen) -> None:
    """Gives control back to the agent, whoever has it."""
    await screen.control.hand_back(await screen.session.gate(), user_name(), insist=True)


async def _windows(screen: Screen, permit: Permit) -> set[int]:
    return set((await screen.driver.ask(permit, ListWindows(), Windows)).ids)


def _point(screen: Screen, name: str, value: object) -> Point:
    return Space(screen.size, screen.size).point(name, value)


def _on_session(verb: _Verb[P, R]) -> Callable[Concatenate[Session, P], Coroutine[Any, Any, R]]:
    @functools.wraps(verb)
    def call(session: Session, /, *args: P.args, **kwargs: P.kwargs) -> Coroutine[Any, Any, R]:
        assert isinstance(session.extension, Screen)
        return verb(session.extension, *args, **kwargs)

    return call


def _called(verb: _Verb[P, R]) -> Callable[Concatenate[Facade[Session], P], R]:
    return facades.blocking(_on_session(verb))


def awaited(verb: _Verb[P, R]) -> Callable[Concatenate[Facade[Session], P], Coroutine[Any, Any, R]]:
    return facades.awaitable(_on_session(verb))


class _Desktop(AnySandbox):
    _is_desktop = True

    def __init__(
        self,
        policy: Policy | str | os.PathLike[str] | None = None,
        *,
        size: Size = geometry.USUAL_SIZE,
        backend: str | Backend = "auto",
        env: Mapping[str, str] | None = None,
        image: str | None = None,
        approver: Approver | None = None,
        mcp_config: Config | None = None,
        metadata: Mapping[str, Any] | None = None,
        sandbox_id: str | None = None,
        functions: Sequence[Callable[..., Any]] | None = None,
        guest_tools: Context | None = None,
        **overrides: Any,
    ) -> None:
        """Takes a sandbox's arguments, and the screen's `size`. Limits that the policy leaves unset suit a browser."""
        self._size = geometry.screen_size(size)
        super().__init__(
            with_desktop_limits(facades.effective_policy(policy, overrides)),
            backend=backend,
            env={**arguments.env(env), "DISPLAY": DISPLAY},  # the sandbox's own, whatever the caller passed
            image="desktop" if image is None and backends.choose(backend).name in _RUN_OUR_IMAGES else image,
            approver=approver,
            mcp_config=mcp_config,
            metadata=metadata,
            sandbox_id=sandbox_id,
            functions=functions,
            guest_tools=guest_tools,
        )

    @staticmethod
    def _awaitable_class() -> type[AsyncSandbox]:
        return AsyncDesktop

    def _extend(self, session: Session) -> Screen:
        self._screen = Screen(session, self._size)
        return self._screen

    @property
    def size(self) -> Size:
        return self._size

    @property
    def scaled_size(self) -> Size:
        """Of act()'s screenshots and coordinates: `size`, or less where a model could not take so large an image."""
        return geometry.size_for_models(self._size)

    @property
    def controller(self) -> str | None:
        """The person who has taken control, if anyone has."""
        holder = self._screen.control.holder
        return holder.name if holder else None


class Desktop(_Desktop, Sandbox):
    """A sandbox with a screen, a mouse and a keyboard. It is running when the constructor returns."""

    screenshot = _called(screenshot)
    click = _called(click)
    move = _called(move)
    drag = _called(drag)
    scroll = _called(scroll)
    type = _called(_type)
    press = _called(press)
    launch = giving_process(_called(launch))
    open = _called(Screen.open)
    act = _called(computer_use.act)
    watch = _called(watch)
    hand_back = _called(hand_back)


class AsyncDesktop(_Desktop, AsyncSandbox):
    """`Desktop` for asyncio. It starts at `async with`, or at its first call."""

    screenshot = awaited(screenshot)
    click = awaited(click)
    move = awaited(move)
    drag = awaited(drag)
    scroll = awaited(scroll)
    type = awaited(_type)
    press = awaited(press)
    launch = giving_async_process(awaited(launch))
    open = awaited(Screen.open)
    act = awaited(computer_use.act)
    watch = awaited(watch)
    hand_back = awaited(hand_back)
