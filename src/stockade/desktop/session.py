"""A sandbox's session, with a display that is up before anything runs in it."""

import asyncio
from typing import TYPE_CHECKING

from stockade import runtime
from stockade.backends import desktops
from stockade.desktop.control import Control
from stockade.desktop.geometry import Size
from stockade.desktop.link import Link
from stockade.errors import BackendUnavailable, DesktopError, SandboxClosed
from stockade.gate.actions import Action
from stockade.gate.gate import Gate
from stockade.policy import Policy
from stockade.sandbox.session import Session

if TYPE_CHECKING:
    from stockade.desktop.view.server import Server

DISPLAY = ":0"
_RUN_OUR_IMAGES = ("docker", "podman", "gvisor", "qemu", "firecracker")


def with_desktop_limits(policy: Policy) -> Policy:
    """Room for a browser, whose every thread counts as a process, wherever the policy sets no limit of its own."""
    return policy.with_defaults(memory="2g", cpus=2, processes=1024, disk="1g")


class DesktopSession(Session):
    def furnish(self, size: Size) -> None:
        """Call before it starts."""
        self.size = size
        self.policy = with_desktop_limits(self.policy)
        self._env["DISPLAY"] = DISPLAY  # the sandbox's own, whatever the caller passed
        if self._image is None and self._backend.name in _RUN_OUR_IMAGES:
            self._image = "desktop"
        self.link = Link(size, has_terminal=self.policy.commands is None or "xterm" in self.policy.commands)
        self.control = Control(self.link)
        self.turn = asyncio.Lock()  # of the agent's actions
        self.ended = asyncio.Event()
        self.server: Server | None = None
        self._lighting: asyncio.Task[None] | None = None

    async def gate(self) -> Gate:
        gate = await super().gate()
        self._lighting = self._lighting or runtime.current().spawn(self._light(gate))
        await asyncio.shield(self._lighting)
        return gate

    async def _light(self, gate: Gate) -> None:
        action = Action(kind="control", code=f"start a desktop of {self.size[0]}x{self.size[1]}")
        try:
            async with await gate.admit(action) as permit:
                await self.link.tell(permit, "prepare")
        except BaseException as error:
            await self.close()
            if isinstance(error, DesktopError):
                raise BackendUnavailable(f"{error} {self.cure(str(error))}") from None
            raise

    def cure(self, problem: str) -> str:
        if "is not installed" not in problem:
            return "Check that `memory`, `processes` and `disk` leave room for an X server."
        if self.info().backend == "native":
            return f"On Debian, run: {desktops.INSTALL}"
        return f"Use an image from: {desktops.BUILD}"

    async def _ended(self, closed: SandboxClosed) -> None:
        self.ended.set()
        self.control.interrupt()
        if self.server:
            self.server.close()
        await super()._ended(closed)
