"""Carries actions out on the screen, one at a time, each through the gate."""

import asyncio
import contextlib
import hashlib
from collections.abc import AsyncIterator
from typing import Annotated, Any, cast

from stockade.desktop import keys
from stockade.desktop.geometry import Point, Region, Size
from stockade.desktop.gestures import Gesture
from stockade.desktop.observation import Observation
from stockade.desktop.session import DesktopPart
from stockade.errors import DesktopError
from stockade.gate.actions import Action
from stockade.gate.gate import Permit
from stockade.protocol.channel import printable
from stockade.protocol.messages import Bounds

# A person who takes control waits for no more than this to be typed.
_TYPED_AT_ONCE = 100
_BROWSER_START = 130
_Remark: Any = Annotated[str, Bounds(max_length=1000)] | None


class Screen:
    def __init__(self, part: DesktopPart) -> None:
        self._part = part
        self._link = part.link

    async def perform(self, gesture: Gesture) -> Observation:
        async with self._admitted(gesture.operation, gesture.description) as permit:
            await self._link.tell(permit, "input", steps=gesture.steps)
            return Observation(denials=permit.denials)

    async def type(self, text: object) -> Observation:
        keysyms = keys.of_text("text", text)
        async with self._admitted("type", f"type {text!r}") as permit:
            taken = self._part.control.next_taken
            for start in range(0, len(keysyms), _TYPED_AT_ONCE):
                if taken.is_set():  # by the time it is handed back, the focus may be anywhere
                    raise DesktopError(f"A person took control after {start} characters, so the rest was not typed.")
                await self._link.tell(permit, "type", keysyms=keysyms[start : start + _TYPED_AT_ONCE])
            return Observation(denials=permit.denials)

    async def hold(self, text: object, seconds: float) -> Observation:
        chord = keys.of_chord("text", text)
        async with self._admitted("hold", f"hold {text} for {seconds:g} s") as permit:
            taken = self._part.control.next_taken  # taking control lifts every key
            try:
                await self._link.tell(permit, "input", steps=[("keys", chord, True)])
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(seconds):
                        await taken.wait()
            finally:
                if not taken.is_set():
                    await self._link.tell(permit, "input", steps=[("keys", chord, False)])
            await self._part.session.gate()
            if taken.is_set():
                raise DesktopError("A person took control, so the key was released early.")
            return Observation(denials=permit.denials)

    async def wait(self, seconds: float) -> Observation:
        async with self._admitted("wait", f"wait {seconds:g} s") as permit:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(seconds):
                    await self._part.ended.wait()
            await self._part.session.gate()
            return Observation(denials=permit.denials)

    async def capture(self, region: Region | None, size: Size) -> bytes:
        description = "take a screenshot" + (f" of {region[2]}x{region[3]} at {region[:2]}" if region else "")
        async with self._admitted("screenshot", description) as permit:
            png = await self._link.capture(permit, region or (0, 0, *self._part.size), size)
            # Not the picture itself: it may show a secret, or what a person typed.
            permit.result = {"size": len(png), "sha256": hashlib.sha256(png).hexdigest()}
            return png

    async def pointer(self) -> Point:
        async with self._admitted("pointer", "find the pointer") as permit:
            x, y = await self._link.ask(permit, tuple[int, int], "pointer")
            width, height = self._part.size
            return min(max(x, 0), width - 1), min(max(y, 0), height - 1)

    async def open(self, url: str, timeout: float) -> Observation:
        async with self._admitted("open", f"open {url}") as permit:
            await self._link.tell(permit, "open", url=url, timeout=timeout)
            deadline = asyncio.get_running_loop().time() + timeout + _BROWSER_START
            while (remark := await self._link.ask(permit, cast(type[str | None], _Remark), "opened")) is None:
                if asyncio.get_running_loop().time() > deadline:
                    raise DesktopError("The browser does not answer.")
            return Observation(printable(remark), denials=permit.denials)

    @contextlib.asynccontextmanager
    async def _admitted(self, operation: str, description: str) -> AsyncIterator[Permit]:
        """The turn comes first: an action that queued after the gate could run while a person had control."""
        self._part.session.require_own_process()
        action = Action(kind="desktop", code=description, details={"operation": operation})
        async with self._part.turn, await self._part.admit(action) as permit:
            yield permit
            if permit.denials and isinstance(permit.result, dict):
                permit.result["denials"] = [vars(denial) for denial in permit.denials]
