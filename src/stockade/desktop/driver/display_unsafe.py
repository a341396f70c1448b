"""The connection to the X server: windows, the pointer, and knowing when input has been taken in."""

import ctypes
import itertools
import select
import time
from collections.abc import Callable
from ctypes import byref, c_int, c_uint, c_ulong

from stockade.desktop.driver import activity
from stockade.desktop.driver.libraries_unsafe import Event, xlib, xtest

_PROPERTY_NOTIFY, _CLIENT_MESSAGE = 28, 33
_SUBSTRUCTURE_NOTIFY, _SUBSTRUCTURE_REDIRECT, _PROPERTY_CHANGE = 1 << 19, 1 << 20, 1 << 22
_LONGEST_PROPERTY = 4096
_TIMEOUT = 5.0
_FOR_UNKNOWN_PROGRAMS = 0.03


class Display:
    def __init__(self, handle: int) -> None:
        self.handle = handle
        self.root: int = xlib.XDefaultRootWindow(handle)
        self._pings = itertools.count(1)
        xlib.XSelectInput(handle, self.root, _SUBSTRUCTURE_NOTIFY)  # a ping's answer goes to the root

    @classmethod
    def connect(cls) -> "Display | None":
        handle = xlib.XOpenDisplay(None)
        return cls(handle) if handle else None

    def fileno(self) -> int:
        return int(xlib.XConnectionNumber(self.handle))

    def drop_events(self) -> None:
        self._await_event(lambda event: False, 0)

    def windows(self) -> list[int]:
        return self._numbers(self.root, "_NET_CLIENT_LIST")

    def pointer(self) -> tuple[int, int, int]:
        """Its place, and the mask of the buttons and modifiers that are down."""
        window, x, y, unused, mask = c_ulong(), c_int(), c_int(), c_int(), c_uint()
        xlib.XQueryPointer(self.handle, self.root, *map(byref, (window, window, x, y, unused, unused, mask)))
        return x.value, y.value, mask.value

    def set_resources(self, text: bytes) -> None:
        """The defaults that X programs start with."""
        name, kind = self._atom("RESOURCE_MANAGER"), self._atom("STRING")
        xlib.XChangeProperty(self.handle, self.root, name, kind, 8, 0, text, len(text))

    def move(self, x: int, y: int) -> None:
        xtest.XTestFakeMotionEvent(self.handle, 0, x, y, 0)

    def button(self, number: int, down: bool) -> None:
        xtest.XTestFakeButtonEvent(self.handle, number, down, 0)

    def key(self, keycode: int, down: bool) -> None:
        xtest.XTestFakeKeyEvent(self.handle, keycode, down, 0)

    def has_manager(self) -> bool:
        """The root's property outlives a manager that was killed, but the window that it names does not."""
        check = "_NET_SUPPORTING_WM_CHECK"
        return any(self._numbers(window, check) == [window] for window in self._numbers(self.root, check))

    def wait_for_manager(self, timeout: float = _TIMEOUT) -> bool:
        """The window manager holds each click while it moves the focus.

        Keys must not overtake that, and the server loses a second click that comes meanwhile.
        """
        xlib.XSync(self.handle, False)
        self.drop_events()
        if not self.has_manager():
            return False
        # It answers by setting several properties. With a new window, the rest of one answer cannot pass for the next.
        window = xlib.XCreateSimpleWindow(self.handle, self.root, 0, 0, 1, 1, 0, 0, 0)
        xlib.XSelectInput(self.handle, window, _PROPERTY_CHANGE)
        self._send(self.root, window, "_NET_REQUEST_FRAME_EXTENTS", [])
        answered = self._await_event(lambda event: (event.type, event.window) == (_PROPERTY_NOTIFY, window), timeout)
        xlib.XDestroyWindow(self.handle, window)
        return answered

    def wait_for_program(self) -> None:
        """Waits until the program with the focus has read all the input so far."""
        self.wait_for_manager()
        window, ping = self._focused(), self._atom("_NET_WM_PING")
        if window and ping in self._numbers(window, "WM_PROTOCOLS"):
            self._ping(window, ping)
        else:
            self.wait_until_idle()

    def wait_until_idle(self) -> None:
        """Waits until the program with the focus, and its helpers, sleep on although the server has answered them."""
        if not (window := self._focused()):
            return
        if pids := self._numbers(window, "_NET_WM_PID"):
            activity.wait_until_idle(pids[0], lambda: xlib.XSync(self.handle, False))
        else:
            time.sleep(_FOR_UNKNOWN_PROGRAMS)

    def _focused(self) -> int:
        return next(iter(self._numbers(self.root, "_NET_ACTIVE_WINDOW")), 0)

    def _ping(self, window: int, ping: int) -> None:
        question = [ping, next(self._pings), window]
        self._send(window, window, "WM_PROTOCOLS", question)
        self._await_event(lambda event: event.type == _CLIENT_MESSAGE and event.data[:3] == question, _TIMEOUT)

    def _send(self, receiver: int, window: int, kind: str, data: list[int]) -> None:
        event = Event(type=_CLIENT_MESSAGE, window=window, message_type=self._atom(kind), format=32)
        event.data[: len(data)] = data
        xlib.XSendEvent(self.handle, receiver, False, _SUBSTRUCTURE_REDIRECT * (receiver == self.root), byref(event))

    def _await_event(self, is_wanted: Callable[[Event], bool], timeout: float) -> bool:
        deadline, event = time.monotonic() + timeout, Event()
        while True:
            while xlib.XPending(self.handle):
                xlib.XNextEvent(self.handle, byref(event))
                if is_wanted(event):
                    return True
            if (left := deadline - time.monotonic()) <= 0:
                return False
            select.select([self], [], [], left)

    def _atom(self, name: str) -> int:
        return int(xlib.XInternAtom(self.handle, name.encode(), False))

    def _numbers(self, window: int, name: str) -> list[int]:
        kind, bits, count, rest, data = c_ulong(), c_int(), c_ulong(), c_ulong(), ctypes.POINTER(c_ulong)()
        results = map(byref, (kind, bits, count, rest, data))
        xlib.XGetWindowProperty(self.handle, window, self._atom(name), 0, _LONGEST_PROPERTY, False, 0, *results)
        numbers: list[int] = data[: count.value] if bits.value == 32 else []
        xlib.XFree(data)
        return numbers
