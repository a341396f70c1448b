"""What a desktop adds to its sandbox: a display that is up before anything runs in it."""

import asyncio
from typing import TYPE_CHECKING

from stockade.backends.shared import desktops
from stockade.desktop.control import Control
from stockade.desktop.geometry import Size
from stockade.desktop.link import START_DRIVER, Link
from stockade.errors import BackendUnavailable, DesktopError
from stockade.gate.actions import Action
from stockade.gate.gate import Gate, Permit
from stockade.policy import Policy
from stockade.sandbox.session import Session

if TYPE_CHECKING:
    from stockade.desktop.view.server import Server

DISPLAY = ":0"


def with_desktop_limits(policy: Policy) -> Policy:
    """Room for a browser, whose every thread counts as a process, wherever the policy sets no limit of its own."""
    return policy.with_defaults(memory="2g", cpus=2, processes=1024, disk="1g")


class DesktopPart:
    def __init__(self, session: Session, size: Size) -> None:
        self.session = session
        self.size = size
        self.link = Link(size, has_terminal=session.policy.commands is None or "xterm" in session.policy.commands)
        self.control = Control(self.link)
        self.turn = asyncio.Lock()  # of the agent's actions
        self.ended = asyncio.Event()
        self.server: Server | None = None

    async def admit(self, action: Action) -> Permit:
        """Any action on the desktop may find the driver gone, and have to start it again."""
        action.requests = [*action.requests, START_DRIVER]
        return await self.session.admit(action)

    async def prepare(self, gate: Gate) -> None:
        action = Action(code=f"start a desktop of {self.size[0]}x{self.size[1]}", requests=[START_DRIVER])
        try:
            async with await gate.admit(action) as permit:
                await self.link.tell(permit, "prepare")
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
        self.control.interrupt()
        if self.server:
            self.server.close()
