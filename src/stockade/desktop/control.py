"""Who has the mouse and keyboard: the agent, or one person."""

import asyncio

from stockade.desktop.link import START_DRIVER, Link
from stockade.errors import DesktopError
from stockade.gate.actions import Action
from stockade.gate.gate import Gate, Permit


class Seat:
    """One open page of one person."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.news = asyncio.Event()  # set when control has changed hands


class Control:
    def __init__(self, link: Link) -> None:
        self._link = link
        self._changing = asyncio.Lock()
        self._seats: set[Seat] = set()
        self.holder: Seat | None = None
        self.next_taken = asyncio.Event()  # set, and then replaced, when a person takes control

    @property
    def is_abandoned(self) -> bool:
        """The holder's page has gone. The agent stays held, since the person may have left a secret on the screen."""
        return self.holder is not None and self.holder not in self._seats

    def may_change(self, name: str) -> bool:
        return self.holder is None or self.holder.name == name or self.is_abandoned

    def join(self, seat: Seat) -> None:
        self._seats.add(seat)
        seat.news.set()

    def leave(self, seat: Seat) -> None:
        self._seats.discard(seat)
        if seat is self.holder:
            self._set_holder(seat)

    async def take(self, gate: Gate, seat: Seat) -> None:
        async with self._changing:
            self._require_right(seat.name)
            async with await gate.admit(_by(seat.name, "take", "take control")) as permit:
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
            async with await gate.admit(_by(name, "hand_back", "hand back control")) as permit:
                self._set_holder(None)
                try:
                    await self._lift_keys(permit)
                finally:
                    gate.release()

    def interrupt(self) -> None:
        self.next_taken.set()
        self.next_taken = asyncio.Event()

    async def _lift_keys(self, permit: Permit) -> None:
        try:
            await self._link.tell(permit, "release")
        except DesktopError as error:  # which quotes the guest, and would be shown on the person's page
            raise DesktopError("Control has changed hands, but a key or a button may still be down.") from error

    def _require_right(self, name: str) -> None:
        if self.holder and not self.may_change(name):
            raise DesktopError(f"{self.holder.name} has control, and has to hand it back first.")

    def _set_holder(self, seat: Seat | None) -> None:
        self.holder = seat
        for each in self._seats:
            each.news.set()


def _by(name: str, operation: str, description: str) -> Action:
    return Action(kind="desktop", code=description, by=name, requests=[START_DRIVER], details={"operation": operation})
