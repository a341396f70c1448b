"""Presses keys by their keysyms. One that the layout lacks is given to a key that has no meaning of its own."""

import ctypes
import itertools
from collections.abc import Sequence
from ctypes import byref, c_int, c_ulong

from stockade.desktop.driver.display_unsafe import Display
from stockade.desktop.driver.libraries_unsafe import xlib

_SHIFT, _CAPS_LOCK = 0xFFE1, 0xFFE5
_LOCK_MASK = 2
# Those that X's "evdev" key codes leave without a symbol, and that no browser takes for a command.
_SPARE_KEYCODES = (93, 97, 103, 120, 132, 149, 154, 168, 178, 183, 184, 197, 202, 219, 222, 230, 248)


class Keyboard:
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
            self._lend(list(needed))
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

    def _lend(self, keysyms: list[int]) -> None:
        first, width, table = self._table()
        for keycode, keysym in itertools.zip_longest(_SPARE_KEYCODES, keysyms, fillvalue=0):
            row = (keycode - first) * width
            # On both levels, or X would take a capital for the shifted form of its small letter.
            table[row : row + width] = [keysym, keysym, *[0] * (width - 2)]
        # In one request, since every program reads the whole layout again after each.
        start = min(_SPARE_KEYCODES)
        rows = table[(start - first) * width :]
        xlib.XChangeKeyboardMapping(
            self._display.handle, start, width, (c_ulong * len(rows))(*rows), len(rows) // width
        )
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
