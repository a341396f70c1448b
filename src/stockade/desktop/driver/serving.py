"""Answers the host's requests, one at a time. Each is a frame of JSON on stdin, and each answer a frame on stdout."""

import os
import select
import sys
import threading
import time
from collections.abc import Sequence
from typing import Any

from stockade.desktop.driver import activity, pictures_unsafe, programs
from stockade.desktop.driver.browser import Browser
from stockade.desktop.driver.display_unsafe import Display
from stockade.desktop.driver.keyboard_unsafe import Keyboard
from stockade.protocol import wire

Message = dict[str, Any]

# For this long after input, a picture waits for the screen to have been still for that long.
_SETTLING, _STILL_FOR = 1.0, 0.12
# Two clicks nearer than this, in seconds and in pixels, are a double click to most programs.
_DOUBLE_CLICK, _DOUBLE_CLICK_REACH = 0.51, 8
_BUTTONS = (1, 2, 3)


class Driver:
    def __init__(self, settings: Message) -> None:
        self._settings = settings
        self.display = Display.connect() or programs.start_server(settings["size"])
        self._keyboard = Keyboard(self.display)
        self._browser = Browser(settings["browser"])
        self._opening = threading.Thread()
        self._opened: str | Exception = ""
        self._changed_at = self._clicked_at = -_SETTLING
        self._last_click = (0, 0, 0)
        self._mouse_came_last = False
        self._vnc_port = 0
        pictures_unsafe.paint_background(self.display, settings["size"])

    def prepare(self) -> None:
        if not self.display.has_manager():
            programs.start_manager(self.display, self._settings["browser"], self._settings["terminal"])

    def input(self, steps: Sequence[Any]) -> None:
        display, has_clicked = self.display, False
        for kind, *values in steps:
            if kind == "move":
                display.move(*values)
            elif kind == "keys":
                self._let_mouse_finish()
                self._keyboard.provide(values[0])
                for keysym in values[0] if values[1] else reversed(values[0]):
                    self._keyboard.press(keysym, values[1])
            elif kind == "pause":
                display.wait_for_program()
                time.sleep(values[0])
            elif values[0] in _BUTTONS and values[1]:
                self._press_button(values[0], is_new_click=not has_clicked)
                has_clicked = True
            else:
                display.button(*values)
                self._mouse_came_last = True
        display.wait_for_program()
        self._changed_at = time.monotonic()

    def type(self, keysyms: Sequence[int]) -> None:
        self._let_mouse_finish()
        self._keyboard.type(keysyms)
        self._changed_at = time.monotonic()

    def type_for_person(self, keysym: int) -> None:
        self._let_person_finish()
        self.type([keysym])

    def release(self) -> None:
        self._let_person_finish()
        for number in _BUTTONS:
            self.display.button(number, False)
        self._keyboard.release_all()

    def pointer(self) -> Sequence[int]:
        return self.display.pointer()[:2]

    def windows(self) -> list[int]:
        self.display.wait_for_program()
        self._changed_at = time.monotonic()
        return self.display.windows()

    def capture(self, region: Sequence[int], size: Sequence[int]) -> bytes:
        pixels = pictures_unsafe.grab_when_still(self.display, region, _STILL_FOR, self._changed_at + _SETTLING)
        if time.monotonic() < self._changed_at + _SETTLING:
            self._changed_at = -_SETTLING  # it has settled
        return pictures_unsafe.compressed(pictures_unsafe.scaled(pixels, region[2:], size), size[0])

    def open(self, url: str, timeout: float) -> None:
        """On a thread, so that a slow page keeps nobody from watching or taking control."""

        def run(earlier: threading.Thread) -> None:
            if earlier.is_alive():
                earlier.join()
            try:
                self._opened = self._browser.open(url, timeout)
            except Exception as error:
                self._opened = error

        self._opening = threading.Thread(target=run, args=[self._opening], daemon=True)
        self._opening.start()

    def opened(self) -> str | None:
        if not self._opening.ident:
            raise OSError("it was restarted while the page was loading")
        self._opening.join(0.1)
        if self._opening.is_alive():
            return None
        if isinstance(self._opened, Exception):
            raise self._opened
        self.windows()
        return self._opened

    def share(self, port: int) -> None:
        programs.start_vnc(port)
        self._vnc_port = port

    def _let_person_finish(self) -> None:
        """What they did earlier may still be on its way through the VNC server, which is in our session."""
        if self._vnc_port:
            activity.wait_until_read(self._vnc_port)
            activity.wait_until_idle(os.getpid(), self.display.wait_for_manager)

    def _let_mouse_finish(self) -> None:
        """In a browser, keys take a shorter way to the page, and could overtake the click that chose their field."""
        if self._mouse_came_last:
            self._mouse_came_last = False
            self.display.wait_until_idle()

    def _press_button(self, number: int, is_new_click: bool) -> None:
        x, y, _ = self.display.pointer()
        last_number, last_x, last_y = self._last_click
        if is_new_click and number == last_number and max(abs(x - last_x), abs(y - last_y)) <= _DOUBLE_CLICK_REACH:
            time.sleep(max(0, self._clicked_at + _DOUBLE_CLICK - time.monotonic()))
        self.display.button(number, True)
        self.display.wait_for_manager()
        self._last_click, self._clicked_at = (number, x, y), time.monotonic()


def serve(settings: Message) -> None:
    driver, decoder = Driver(settings), wire.Decoder(wire.MAX_FROM_HOST)
    while True:
        driver.display.drop_events()  # this is where Xlib ends the process, if the server has gone
        if sys.stdin not in select.select([sys.stdin, driver.display], [], [])[0]:
            continue
        if not (data := os.read(0, wire.CHUNK)):
            return
        for _, _, payload in decoder.feed(data):
            sys.stdout.buffer.write(_answer(driver, **wire.loads(payload)))
            sys.stdout.buffer.flush()


def _answer(driver: Driver, op: str, **details: object) -> bytes:
    try:
        driver.prepare()
        result = getattr(driver, op)(**details)
    except Exception as error:
        return wire.frame(wire.FAIL, 0, str(error)[:1000].encode(errors="replace"))
    return wire.frame(wire.DATA, 0, result if isinstance(result, bytes) else wire.dumps(result))
