"""The driver's calls into Xlib, XTEST and cairo, which the desktop's programs bring: windows, input and pictures."""

import ctypes
import itertools
import select
import time
import zlib
from collections.abc import Callable, Sequence
from ctypes import byref, c_char_p, c_double, c_int, c_long, c_uint, c_ulong, c_void_p
from typing import Any

from stockade.desktop.driver import programs

_TYPES: dict[str, Any] = {"p": c_void_p, "i": c_int, "u": c_uint, "l": c_long, "x": c_ulong, "d": c_double}
_TYPES |= {"s": c_char_p, "-": None}
# A window may close at any moment, and Xlib's own handler would end the process for having asked about it.
_ignore_error = ctypes.CFUNCTYPE(c_int, c_void_p, c_void_p)(lambda display, error: 0)
_PROPERTY_NOTIFY, _CLIENT_MESSAGE = 28, 33
_SUBSTRUCTURE_NOTIFY, _SUBSTRUCTURE_REDIRECT, _PROPERTY_CHANGE = 1 << 19, 1 << 20, 1 << 22
_LONGEST_PROPERTY = 4096
_TIMEOUT = 5.0
_FOR_UNKNOWN_PROGRAMS = 0.03
_SHIFT, _CAPS_LOCK = 0xFFE1, 0xFFE5
_LOCK_MASK = 2
# Those that X's "evdev" key codes leave without a symbol, and that no browser takes for a command.
_SPARE_KEYCODES = (93, 97, 103, 120, 132, 149, 154, 168, 178, 183, 184, 197, 202, 219, 222, 230, 248)
_Z_PIXMAP, _ALL_PLANES, _DEPTH = 2, 0xFFFF_FFFF, 24
_RGB24, _EXTEND_PAD = 1, 3
_LOOK_EVERY = 0.03
_HINT = b"Right-click for the browser and the terminal"


class _Image(ctypes.Structure):
    """The start of an XImage."""

    _fields_ = (*((name, c_int) for name in ("width", "height", "xoffset", "format")), ("data", c_void_p))


class _Event(ctypes.Structure):
    """An XClientMessageEvent, with the room that any XEvent takes. Others start alike, as far as `window`."""

    _fields_ = (
        *(("type", c_int), ("serial", c_ulong), ("send_event", c_int), ("display", c_void_p), ("window", c_ulong)),
        *(("message_type", c_ulong), ("format", c_int), ("data", c_long * 24)),
    )


def _load(name: str, signatures: str) -> Any:
    """Each signature is `name:result:arguments`, in the letters of _TYPES."""
    library = ctypes.CDLL(name)
    for signature in signatures.split():
        symbol, result, arguments = signature.split(":")
        function = getattr(library, symbol)
        function.restype, function.argtypes = _TYPES[result], [_TYPES[each] for each in arguments]
    return library


xlib = _load(
    "libX11.so.6",
    """XOpenDisplay:p:s XConnectionNumber:i:p XDefaultRootWindow:x:p XDefaultVisual:p:pi XSetErrorHandler:p:p
    XSync:i:pi XPending:i:p XNextEvent:i:pp XSendEvent:i:pxilp XSelectInput:i:pxl XFree:i:p XChangeProperty:i:pxxxiisi
    XInternAtom:x:psi XGetWindowProperty:i:pxxllixppppp XCreateSimpleWindow:x:pxiiuuuxx XQueryPointer:i:pxppppppp
    XGetImage:p:pxiiuuxi XDestroyImage:i:p XCreatePixmap:x:pxuuu XSetWindowBackgroundPixmap:i:pxx XClearWindow:i:px
    XDisplayKeycodes:i:ppp XGetKeyboardMapping:p:puip XChangeKeyboardMapping:i:piipi XQueryKeymap:i:pp
    XDestroyWindow:i:px""",
)
xtest = _load("libXtst.so.6", "XTestFakeKeyEvent:i:puix XTestFakeButtonEvent:i:puix XTestFakeMotionEvent:i:piiix")
cairo = _load(
    "libcairo.so.2",
    """cairo_image_surface_create_for_data:p:piiii cairo_xlib_surface_create:p:pxpii cairo_surface_destroy:-:p
    cairo_create:p:p cairo_destroy:-:p cairo_scale:-:pdd cairo_set_source_surface:-:ppdd cairo_get_source:p:p
    cairo_pattern_set_extend:-:pi cairo_paint:-:p cairo_set_source_rgb:-:pddd cairo_set_font_size:-:pd
    cairo_move_to:-:pdd cairo_show_text:-:ps""",
)

xlib.XSetErrorHandler(_ignore_error)


class Display:
    """The connection to the X server."""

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
        """Waits until the program with the focus, and its helpers, stay asleep after the server has answered them."""
        if not (window := self._focused()):
            return
        if pids := self._numbers(window, "_NET_WM_PID"):
            programs.wait_until_idle(pids[0], lambda: xlib.XSync(self.handle, False))
        else:
            time.sleep(_FOR_UNKNOWN_PROGRAMS)

    def _focused(self) -> int:
        return next(iter(self._numbers(self.root, "_NET_ACTIVE_WINDOW")), 0)

    def _ping(self, window: int, ping: int) -> None:
        question = [ping, next(self._pings), window]
        self._send(window, window, "WM_PROTOCOLS", question)
        self._await_event(lambda event: event.type == _CLIENT_MESSAGE and event.data[:3] == question, _TIMEOUT)

    def _send(self, receiver: int, window: int, kind: str, data: list[int]) -> None:
        event = _Event(type=_CLIENT_MESSAGE, window=window, message_type=self._atom(kind), format=32)
        event.data[: len(data)] = data
        xlib.XSendEvent(self.handle, receiver, False, _SUBSTRUCTURE_REDIRECT * (receiver == self.root), byref(event))

    def _await_event(self, is_wanted: Callable[[_Event], bool], timeout: float) -> bool:
        deadline, event = time.monotonic() + timeout, _Event()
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


class Keyboard:
    """Presses keys by their keysyms. A keysym that the layout lacks is mapped to a spare keycode."""

    def __init__(self, display: Display) -> None:
        self._display = display
        self._places: dict[int, tuple[int, bool]] = {}  # by keysym: the keycode, and whether it takes Shift

    def provide(self, keysyms: Sequence[int]) -> int:
        """Finds a key for as many of these as it can at once, from the start, and says how many that is."""
        self._read_layout()
        needed: dict[int, None] = {}
        count = 0
        for keysym in keysyms:
            if keysym not in self._places or self._places[keysym][0] in _SPARE_KEYCODES:
                if keysym not in needed and len(needed) == len(_SPARE_KEYCODES):
                    break
                needed[keysym] = None
            count += 1
        if needed.keys() - self._places.keys():
            self._map_to_spares(list(needed))
        return count

    def press(self, keysym: int, down: bool) -> None:
        if keysym not in self._places:
            return
        keycode, shifted = self._places[keysym]
        keycodes = [self._places[_SHIFT][0], keycode] if shifted else [keycode]
        for each in keycodes if down else reversed(keycodes):
            self._display.key(each, down)

    def type(self, keysyms: Sequence[int]) -> None:
        is_locked = self._display.pointer()[2] & _LOCK_MASK
        remaining = [_CAPS_LOCK, *keysyms, _CAPS_LOCK] if is_locked else list(keysyms)
        while remaining:
            count = self.provide(remaining)
            for keysym in remaining[:count]:
                self.press(keysym, True)
                self.press(keysym, False)
            del remaining[:count]
            # A program looks a key up when it gets round to it, so the key must keep its meaning until then.
            self._display.wait_for_program()

    def release_all(self) -> None:
        down = ctypes.create_string_buffer(32)
        xlib.XQueryKeymap(self._display.handle, down)
        bits = int.from_bytes(down.raw, "little")
        for keycode in range(256):
            if bits >> keycode & 1:
                self._display.key(keycode, False)
        self._display.wait_for_program()

    def _read_layout(self) -> None:
        """Each time, since the agent may change it too."""
        first, width, table = self._table()
        self._places = {
            table[row + level]: (first + row // width, bool(level))
            for level in (1, 0)
            for row in reversed(range(0, len(table), width))
        }

    def _map_to_spares(self, keysyms: list[int]) -> None:
        first, width, table = self._table()
        for keycode, keysym in itertools.zip_longest(_SPARE_KEYCODES, keysyms, fillvalue=0):
            row = (keycode - first) * width
            # On both levels, or X would take a capital for the shifted form of its small letter.
            table[row : row + width] = [keysym, keysym, *[0] * (width - 2)]
        # In one request, since every program reads the whole layout again after each.
        start = min(_SPARE_KEYCODES)
        rows = table[(start - first) * width :]
        mapping = (c_ulong * len(rows))(*rows)
        xlib.XChangeKeyboardMapping(self._display.handle, start, width, mapping, len(rows) // width)
        self._read_layout()
        self._display.wait_for_program()

    def _table(self) -> tuple[int, int, list[int]]:
        first, last, width = c_int(), c_int(), c_int()
        xlib.XDisplayKeycodes(self._display.handle, byref(first), byref(last))
        count = last.value - first.value + 1
        table = xlib.XGetKeyboardMapping(self._display.handle, first.value, count, byref(width))
        keysyms = (c_ulong * (count * width.value)).from_address(table)[:]
        xlib.XFree(table)
        return first.value, width.value, keysyms


def _grab(display: Display, region: Sequence[int]) -> bytes:
    """`region` is x, y, width and height. Each pixel is blue, green, red and an unused byte."""
    image = xlib.XGetImage(display.handle, display.root, *region, _ALL_PLANES, _Z_PIXMAP)
    if not image:
        raise OSError("the screen no longer has the size that it was given")
    pixels = ctypes.string_at(_Image.from_address(image).data, region[2] * region[3] * 4)
    xlib.XDestroyImage(image)
    return pixels


def grab_when_still(display: Display, region: Sequence[int], still_for: float, deadline: float) -> bytes:
    pixels, changed_at = _grab(display, region), time.monotonic()
    while time.monotonic() < min(changed_at + still_for, deadline):
        time.sleep(_LOOK_EVERY)
        if (latest := _grab(display, region)) != pixels:
            pixels, changed_at = latest, time.monotonic()
    return pixels


def scaled(pixels: bytes, old: Sequence[int], new: Sequence[int]) -> bytes:
    if old == new:
        return pixels
    result = ctypes.create_string_buffer(new[0] * new[1] * 4)
    source = cairo.cairo_image_surface_create_for_data(pixels, _RGB24, *old, old[0] * 4)
    target = cairo.cairo_image_surface_create_for_data(result, _RGB24, *new, new[0] * 4)
    pen = cairo.cairo_create(target)
    cairo.cairo_scale(pen, new[0] / old[0], new[1] / old[1])
    cairo.cairo_set_source_surface(pen, source, 0, 0)
    cairo.cairo_pattern_set_extend(cairo.cairo_get_source(pen), _EXTEND_PAD)
    cairo.cairo_paint(pen)
    cairo.cairo_destroy(pen)
    cairo.cairo_surface_destroy(source)
    cairo.cairo_surface_destroy(target)
    return result.raw


def compressed(pixels: bytes, width: int) -> bytes:
    """What a PNG's IDAT chunk holds. The host writes the rest of the file."""
    rgb = bytearray(len(pixels) // 4 * 3)
    rgb[0::3], rgb[1::3], rgb[2::3] = pixels[2::4], pixels[1::4], pixels[0::4]
    view, length = memoryview(rgb), width * 3
    rows = (view[start : start + length] for start in range(0, len(rgb), length))
    return zlib.compress(b"\0".join([b"", *rows]), 2)  # each row starts with its filter: none


def paint_background(display: Display, size: Sequence[int]) -> None:
    """A model that is shown a blank screen cannot tell what to do with it."""
    pixmap = xlib.XCreatePixmap(display.handle, display.root, *size, _DEPTH)
    surface = cairo.cairo_xlib_surface_create(display.handle, pixmap, xlib.XDefaultVisual(display.handle, 0), *size)
    pen = cairo.cairo_create(surface)
    cairo.cairo_set_source_rgb(pen, 0.16, 0.22, 0.28)
    cairo.cairo_paint(pen)
    cairo.cairo_set_source_rgb(pen, 0.85, 0.88, 0.9)
    cairo.cairo_set_font_size(pen, size[0] / 60)
    cairo.cairo_move_to(pen, size[0] / 30, size[1] - size[0] / 30)
    cairo.cairo_show_text(pen, _HINT)
    cairo.cairo_destroy(pen)
    cairo.cairo_surface_destroy(surface)
    xlib.XSetWindowBackgroundPixmap(display.handle, display.root, pixmap)
    xlib.XClearWindow(display.handle, display.root)
