"""Joins one page's WebSocket to a desktop.

Binary messages are VNC. Text messages are the page's two buttons, and in the other direction JSON for it to show.
A person believes what the page shows outside the screen, so that never quotes the guest.
"""

import asyncio
import contextlib
import json
import logging
from collections.abc import Awaitable, Callable
from functools import partial

from stockade import runtime
from stockade.desktop.driver.messages import Share, Type
from stockade.desktop.screen import Screen, Seat, action_by, wait_at_most
from stockade.desktop.view import rfb
from stockade.errors import DesktopError, StockadeError
from stockade.gate.gate import Permit
from stockade.gate.network.endpoints import GuestEndpoint
from stockade.protocol import messages, wire
from stockade.sandbox import arguments

Receive = Callable[[], Awaitable[bytes | str | None]]
Send = Callable[[bytes | str], Awaitable[None]]

_DIAL = messages.Dial("127.0.0.1", wire.VNC_PORT)
_GREETING_TIMEOUT = 30
_INPUT_TIMEOUT = 10
_MOST_PIECES_WAITING = 1000

_logger = logging.getLogger("stockade")


async def serve(screen: Screen, name: str, receive: Receive, send: Send) -> None:
    """Serves a person whom the caller has authenticated, until they or the desktop go. `receive` gives None at the end.

    `receive` and `send` run on the caller's event loop.
    """
    name, receive_there = arguments.label("name", name), partial(runtime.call_back, receive)
    await Bridge(screen, name, receive_there, lambda message: runtime.call_back(partial(send, message))).run()


async def hand_back_as(screen: Screen, name: str) -> None:
    """As that person's button would."""
    await screen.control.hand_back(await screen.session.gate(), name)


async def wait_for_hand_back(screen: Screen) -> None:
    await screen.control.handed_back.wait()


class Bridge:
    """Runs on the runtime's thread. The buttons work even while the guest withholds its picture."""

    def __init__(self, screen: Screen, name: str, receive: Receive, send: Send) -> None:
        self._screen = screen
        self._control = screen.control
        self._seat = Seat(name)
        self._receive = receive
        self._send_to_page = send
        self._from_page: asyncio.Queue[bytes] = asyncio.Queue(_MOST_PIECES_WAITING)
        self._caught_up = asyncio.Event()  # with all that the page has sent
        self._caught_up.set()
        self._wanted = asyncio.Event()

    async def run(self) -> None:
        try:
            async with await self._screen.admit(
                action_by(self._seat.name, "watch", "watch the screen", _DIAL)
            ) as permit:
                self._control.join(self._seat)
                try:
                    await runtime.until_one_ends(
                        self._listen(), self._report(), self._show(permit), self._screen.ended.wait()
                    )
                finally:
                    self._control.leave(self._seat)
            await self._screen.session.gate()  # raises with the reason, if it is the sandbox that has ended
            if self._control.holder is self._seat:
                warning = "%s closed the live view of %s while in control. The agent waits until someone hands back."
                _logger.warning(warning, self._seat.name, self._screen.session.record.sandbox_id)
        except StockadeError as error:
            await self._tell(problem=str(error), ended=True)

    async def _listen(self) -> None:
        while (message := await self._receive()) is not None:
            if isinstance(message, str):
                await self._press(message)
            elif message:
                self._caught_up.clear()
                try:
                    self._from_page.put_nowait(message)
                except asyncio.QueueFull:
                    raise DesktopError("The desktop is not taking input. Reload the page.") from None

    async def _press(self, button: str) -> None:
        try:
            if button == "take":
                await self._control.take(await self._screen.session.gate(), self._seat)
            elif button == "hand back":
                await wait_at_most(_INPUT_TIMEOUT, self._caught_up)  # their last keys go first, unless the guest stalls
                await self._control.hand_back(await self._screen.session.gate(), self._seat.name)
        except StockadeError as error:
            await self._tell(problem=str(error))

    async def _report(self) -> None:
        control, seat = self._control, self._seat
        while await seat.changed.wait():
            seat.changed.clear()
            await self._tell(
                sandbox=self._screen.session.record.sandbox_id,
                holder=control.holder.name if control.holder else None,
                mine=control.holder is seat,
                you=seat.name,
                abandoned=control.is_abandoned,
                may_change=control.may_change(seat.name),
            )

    async def _show(self, permit: Permit) -> None:
        try:
            await self._screen.driver.send(permit, Share(wire.VNC_PORT))
            with contextlib.closing(GuestEndpoint(permit.open(_DIAL, may_idle=True))) as guest:
                await self._relay(guest, permit)
        except rfb.BadMessage as error:
            problem = f"The picture was cut off, because the view was sent {error}."
        except (EOFError, OSError):
            problem = "The picture has stopped. Reload the page to start it again."
        except DesktopError as error:
            _logger.warning("The live view of %s has no picture. %s", self._screen.session.record.sandbox_id, error)
            problem = f"The desktop could not share its screen. {self._screen.cure(str(error))}"
        await self._tell(problem=problem)
        while True:
            await self._next_from_page()

    async def _next_from_page(self) -> bytes:
        if self._from_page.empty():
            self._caught_up.set()
        return await self._from_page.get()

    async def _relay(self, guest: GuestEndpoint, permit: Permit) -> None:
        server, viewer, size = rfb.Reader(guest.read), rfb.Reader(self._next_from_page), self._screen.size
        async with asyncio.timeout(_GREETING_TIMEOUT):
            await rfb.greet_server(server, guest.write, size)
            await rfb.greet_viewer(viewer, self._send, size)
        await runtime.until_one_ends(self._pass_input(viewer, guest, permit), self._pass_pictures(server))

    async def _pass_input(self, viewer: rfb.Reader, guest: GuestEndpoint, permit: Permit) -> None:
        while message := await rfb.from_viewer(viewer):
            if message[0] == rfb.UPDATE_REQUEST:
                self._wanted.set()
            elif self._control.holder is not self._seat:
                continue  # this is what makes it view-only
            if (foreign := rfb.foreign_key(message)) is None:
                await guest.write(message)
            elif foreign[1]:
                await self._screen.driver.send(permit, Type([foreign[0]], for_person=True))

    async def _pass_pictures(self, server: rfb.Reader) -> None:
        """One for each request, since a browser would store all that a guest cared to send."""
        while update := await rfb.update_from_server(server, self._screen.size):
            await self._wanted.wait()
            self._wanted.clear()
            await self._send(update)

    async def _tell(self, **news: object) -> None:
        await self._send(json.dumps(news))

    async def _send(self, message: bytes | str) -> None:
        # Each web server raises its own error for a page that has gone, and `receive` is about to say so anyway.
        with contextlib.suppress(Exception):
            await self._send_to_page(message)
