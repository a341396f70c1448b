"""What a desktop adds to its sandbox: the screen, the actions on it, and who may use its mouse and keyboard."""

import asyncio
import base64
import contextlib
import hashlib
import re
from collections.abc import AsyncIterator
from dataclasses import dataclass, field
from typing import Any, Protocol

from stockade.backends.shared import desktops
from stockade.desktop import gestures
from stockade.desktop.client import START_DRIVER, DriverClient
from stockade.desktop.driver import messages
from stockade.desktop.driver.messages import Step
from stockade.desktop.geometry import Point, Region, Size
from stockade.desktop.gestures import Gesture
from stockade.errors import BackendUnavailable, DesktopError
from stockade.gate.actions import Action
from stockade.gate.gate import Gate, Permit
from stockade.policy import Policy
from stockade.protocol.channel import printable
from stockade.protocol.messages import Dial, Helper
from stockade.results import Denial
from stockade.sandbox import arguments
from stockade.sandbox.session import Session

DISPLAY = ":0"
# A person who takes control waits for no more than this to be typed.
_TYPED_AT_ONCE = 100
_BROWSER_START_TIMEOUT = 130
_URL = re.compile(r"(https?://[^\s/]|file:///|about:blank$)[^\x00-\x1f\x7f\ud800-\udfff]*", re.IGNORECASE)
_LONGEST_URL = 8000


@dataclass(frozen=True)
class Observation:
    """What an action on the desktop gives back."""

    text: str = "Done."
    png: bytes | None = field(default=None, repr=False)
    denials: list[Denial] = field(default_factory=list)  # the connections that were refused meanwhile

    def __str__(self) -> str:
        return "\n".join([self.text, *(denial.message for denial in self.denials)])

    def to_content(self) -> list[dict[str, Any]]:
        """The `content` of a `tool_result` in Anthropic's Messages API."""
        content: list[dict[str, Any]] = [{"type": "text", "text": str(self)}]
        if self.png:
            source = {"type": "base64", "media_type": "image/png", "data": base64.b64encode(self.png).decode()}
            content.append({"type": "image", "source": source})
        return content


@dataclass(eq=False)
class Seat:
    """One open page of one person."""

    name: str
    changed: asyncio.Event = field(default_factory=asyncio.Event)  # set when control has changed hands


class Control:
    """Who has the mouse and keyboard: the agent, or one person."""

    def __init__(self, driver: DriverClient) -> None:
        self._driver = driver
        self._changing = asyncio.Lock()
        self._seats: set[Seat] = set()
        self._has_ended = False
        self.holder: Seat | None = None
        self.next_taken = asyncio.Event()  # set, and then replaced, when a person takes control
        self.handed_back = asyncio.Event()  # set while no person has control, and once the desktop has ended
        self.handed_back.set()

    @property
    def is_abandoned(self) -> bool:
        """The holder's page has gone. The agent stays held, since the person may have left a secret on the screen."""
        return self.holder is not None and self.holder not in self._seats

    def may_change(self, name: str) -> bool:
        return self.holder is None or self.holder.name == name or self.is_abandoned

    def join(self, seat: Seat) -> None:
        self._seats.add(seat)
        seat.changed.set()

    def leave(self, seat: Seat) -> None:
        self._seats.discard(seat)
        if seat is self.holder:
            self._tell_seats()

    async def take(self, gate: Gate, seat: Seat) -> None:
        async with self._changing:
            self._require_right(seat.name)
            async with await gate.admit(action_by(seat.name, "take", "take control")) as permit:
                gate.hold()
                self.interrupt()
                try:
                    # It queues behind the step that is under way, so the two never have the keys at once.
                    await self._lift_keys(permit)
                finally:
                    self._set_holder(seat)

    async def hand_back(self, gate: Gate, name: str, insist: bool = False) -> None:
        async with self._changing:
            if self.holder is None:
                return
            if not insist:
                self._require_right(name)
            async with await gate.admit(action_by(name, "hand_back", "hand back control")) as permit:
                self._set_holder(None)
                try:
                    await self._lift_keys(permit)
                finally:
                    gate.release()

    def end(self) -> None:
        self._has_ended = True
        self.handed_back.set()
        self.interrupt()

    def interrupt(self) -> None:
        self.next_taken.set()
        self.next_taken = asyncio.Event()

    async def _lift_keys(self, permit: Permit) -> None:
        try:
            await self._driver.send(permit, messages.Release())
        except DesktopError as error:  # which quotes the guest, and would be shown on the person's page
            raise DesktopError("Control has changed hands, but a key or a button may still be down.") from error

    def _require_right(self, name: str) -> None:
        if self.holder and not self.may_change(name):
            raise DesktopError(f"{self.holder.name} has control, and has to hand it back first.")

    def _set_holder(self, seat: Seat | None) -> None:
        self.holder = seat
        if seat and not self._has_ended:
            self.handed_back.clear()
        else:
            self.handed_back.set()
        self._tell_seats()

    def _tell_seats(self) -> None:
        for each in self._seats:
            each.changed.set()


def with_desktop_limits(policy: Policy) -> Policy:
    """Room for a browser, whose every thread counts as a process, wherever the policy sets no limit of its own."""
    return policy.with_defaults(memory="2g", cpus=2, processes=1024, disk="1g")


class View(Protocol):
    """The web server behind watch()."""

    async def url_for(self, name: str) -> str: ...
    def close(self) -> None: ...


class Screen:
    """The session's Extension. It carries out the agent's actions one at a time, each through the gate."""

    def __init__(self, session: Session, size: Size) -> None:
        self.session = session
        self.size = size
        self.driver = DriverClient(size, session.policy.commands is None or "xterm" in session.policy.commands)
        self.control = Control(self.driver)
        self.turn = asyncio.Lock()  # of the agent's actions
        self.ended = asyncio.Event()
        self.view: View | None = None

    async def admit(self, action: Action) -> Permit:
        """Any action on the desktop may find the driver gone, and have to start it again."""
        action.requests = [*action.requests, START_DRIVER]
        return await self.session.admit(action)

    async def prepare(self, gate: Gate) -> None:
        action = Action(code=f"start a desktop of {self.size[0]}x{self.size[1]}", requests=[START_DRIVER])
        try:
            async with await gate.admit(action) as permit:
                await self.driver.send(permit, messages.Prepare())
        except BaseException as error:
            await self.session.close()
            if isinstance(error, DesktopError):
                raise BackendUnavailable(f"{error} {self.cure(str(error))}") from None
            raise

    def cure(self, problem: str) -> str:
        if "is not installed" not in problem:
            return "Check that `memory`, `processes` and `disk` leave room for an X server."
        if self.session.record.backend == "native":
            return f"On Debian, run: {desktops.INSTALL}"
        return f"Use an image from: {desktops.BUILD}"

    def end(self) -> None:
        self.ended.set()
        self.control.end()
        if self.view:
            self.view.close()

    async def perform(self, gesture: Gesture) -> Observation:
        async with self._admitted(gesture.operation, gesture.description) as permit:
            await self.driver.send(permit, messages.Input(gesture.steps))
            return Observation(denials=permit.denials)

    async def type(self, text: object) -> Observation:
        keysyms = gestures.keysyms_of_text("text", text)
        async with self._admitted("type", f"type {text!r}") as permit:
            taken = self.control.next_taken
            for start in range(0, len(keysyms), _TYPED_AT_ONCE):
                if taken.is_set():  # by the time it is handed back, the focus may be anywhere
                    raise DesktopError(f"A person took control after {start} characters, so the rest was not typed.")
                await self.driver.send(permit, messages.Type(keysyms[start : start + _TYPED_AT_ONCE]))
            return Observation(denials=permit.denials)

    async def hold(self, text: object, seconds: float) -> Observation:
        chord = gestures.keysyms_of_chord("text", text)
        async with self._admitted("hold", f"hold {text} for {seconds:g} s") as permit:
            taken = self.control.next_taken  # taking control lifts every key
            try:
                await self.driver.send(permit, messages.Input([Step(keys=chord, down=True)]))
                await wait_at_most(seconds, taken)
            finally:
                if not taken.is_set():
                    await self.driver.send(permit, messages.Input([Step(keys=chord)]))
            await self.session.gate()
            if taken.is_set():
                raise DesktopError("A person took control, so the key was released early.")
            return Observation(denials=permit.denials)

    async def wait(self, seconds: float) -> Observation:
        async with self._admitted("wait", f"wait {seconds:g} s") as permit:
            await wait_at_most(seconds, self.ended)
            await self.session.gate()
            return Observation(denials=permit.denials)

    async def capture(self, region: Region | None, size: Size) -> bytes:
        description = "take a screenshot" + (f" of {region[2]}x{region[3]} at {region[:2]}" if region else "")
        async with self._admitted("screenshot", description) as permit:
            png = await self.driver.capture(permit, region or (0, 0, *self.size), size)
            # Not the picture itself: it may show a secret, or what a person typed.
            permit.result = {"size": len(png), "sha256": hashlib.sha256(png).hexdigest()}
            return png

    async def pointer(self) -> Point:
        async with self._admitted("pointer", "find the pointer") as permit:
            x, y = await self.driver.ask(permit, messages.FindPointer(), messages.Pointer)
            width, height = self.size
            return min(max(x, 0), width - 1), min(max(y, 0), height - 1)

    async def open(self, url: str, *, timeout: float | None = None) -> Observation:
        """Opens a page in a new tab and waits for it to load. A failed or refused page is a result, not an error."""
        if not isinstance(url, str) or len(url) > _LONGEST_URL or not _URL.fullmatch(url):
            arguments.refuse("url", f"an http://, https:// or file:/// URL of at most {_LONGEST_URL} characters", url)
        timeout = self.session.timeout_or_default(timeout)
        async with self._admitted("open", f"open {url}") as permit:
            await self.driver.send(permit, messages.Open(url, timeout))
            deadline = asyncio.get_running_loop().time() + timeout + _BROWSER_START_TIMEOUT
            while (remark := (await self.driver.ask(permit, messages.PollPage(), messages.Page)).remark) is None:
                if asyncio.get_running_loop().time() > deadline:
                    raise DesktopError("The browser does not answer.")
            return Observation(printable(remark), denials=permit.denials)

    @contextlib.asynccontextmanager
    async def _admitted(self, operation: str, description: str) -> AsyncIterator[Permit]:
        """Queues before the gate, since an action that queued after it could run while a person had control."""
        self.session.require_own_process()
        action = Action(kind="desktop", code=description, details={"operation": operation})
        async with self.turn, await self.admit(action) as permit:
            yield permit
            if permit.denials and isinstance(permit.result, dict):
                permit.result["denials"] = [vars(denial) for denial in permit.denials]


async def wait_at_most(seconds: float, event: asyncio.Event) -> None:
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await event.wait()


def action_by(name: str, operation: str, description: str, request: Helper | Dial = START_DRIVER) -> Action:
    return Action(kind="desktop", code=description, by=name, requests=[request], details={"operation": operation})
