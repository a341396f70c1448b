"""Answers the host's requests, one at a time."""

import os
import select
import sys
import threading
import time
from collections.abc import Sequence

from stockade.desktop.driver import messages, programs, x11_unsafe
from stockade.desktop.driver.programs import Browser
from stockade.desktop.driver.x11_unsafe import Display, Keyboard
from stockade.protocol import wire

# For this long after input, a picture waits for the screen to have been still for that long.
_SETTLING, _STILL_FOR = 1.0, 0.12
# Two clicks nearer than this, in seconds and in pixels, are a double click to most programs.
_DOUBLE_CLICK, _DOUBLE_CLICK_REACH = 0.51, 8
_BUTTONS = (1, 2, 3)
# xterm's own font is too small to read in a screenshot, and lacks most scripts.
_RESOURCES = b"XTerm*faceName: Monospace\nXTerm*faceNameDoublesize: Noto Sans Mono CJK JP\nXTerm*faceSize: 11\n"
_REQUESTS = wire.Reader[messages.Request](messages.Request)


class Driver:
    def __init__(self, settings: messages.Settings) -> None:
        self._settings = settings
        if (display := Display.connect()) is None:
            display = programs.start_server(settings.size, Display.connect)
            display.set_resources(_RESOURCES)
        self.display = display
        self._keyboard = Keyboard(self.display)
        self._browser = Browser(settings.browser)
        self._opening = threading.Thread()
        self._opened: str | Exception = ""
        self._changed_at = self._clicked_at = -_SETTLING
        self._last_click = (0, 0, 0)
        self._mouse_came_last = False
        self._vnc_port = 0
        x11_unsafe.paint_background(self.display, settings.size)

    def answer(self, request: messages.Request) -> wire.Message | bytes | None:
        if not self.display.has_manager():
            programs.start_manager(self._settings, self.display.has_manager, self.display.wait_for_manager)
        match request:
            case messages.Input(steps):
                self._input(steps)
            case messages.Type(keysyms, for_person):
                if for_person:
                    self._let_person_finish()
                self._let_mouse_finish()
                self._keyboard.type(keysyms)
                self._changed_at = time.monotonic()
            case messages.Release():
                self._let_person_finish()
                for number in _BUTTONS:
                    self.display.button(number, False)
                self._keyboard.release_all()
            case messages.Share(port):
                programs.start_vnc(port)
                self._vnc_port = port
            case messages.Capture(region, size):
                return self._capture(region, size)
            case messages.Open(url, timeout):
                self._open(url, timeout)
            case messages.PollPage():
                return messages.Page(self._poll_page())
            case messages.FindPointer():
                return messages.Pointer(*self.display.pointer()[:2])
            case messages.ListWindows():
                self._let_program_finish()
                return messages.Windows(self.display.windows())
        return None

    def _input(self, steps: list[messages.Step]) -> None:
        display, has_clicked = self.display, False
        for step in steps:
            if step.move is not None:
                display.move(*step.move)
            elif step.keys is not None:
                self._let_mouse_finish()
                self._keyboard.provide(step.keys)
                for keysym in step.keys if step.down else reversed(step.keys):
                    self._keyboard.press(keysym, step.down)
            elif step.button is None:
                display.wait_for_program()
                time.sleep(step.pause or 0)
            elif step.button in _BUTTONS and step.down:
                self._press_button(step.button, is_new_click=not has_clicked)
                has_clicked = True
            else:
                display.button(step.button, step.down)
                self._mouse_came_last = True
        self._let_program_finish()

    def _capture(self, region: Sequence[int], size: Sequence[int]) -> bytes:
        pixels = x11_unsafe.grab_when_still(self.display, region, _STILL_FOR, self._changed_at + _SETTLING)
        if time.monotonic() < self._changed_at + _SETTLING:
            self._changed_at = -_SETTLING  # it has settled
        return x11_unsafe.compressed(x11_unsafe.scaled(pixels, region[2:], size), size[0])

    def _open(self, url: str, timeout: float) -> None:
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

    def _poll_page(self) -> str | None:
        if not self._opening.ident:
            raise OSError("it was restarted while the page was loading")
        self._opening.join(0.1)
        if self._opening.is_alive():
            return None
        if isinstance(self._opened, Exception):
            raise self._opened
        self._let_program_finish()
        return self._opened

    def _let_program_finish(self) -> None:
        self.display.wait_for_program()
        self._changed_at = time.monotonic()

    def _let_person_finish(self) -> None:
        """What they did earlier may still be on its way through the VNC server, which is in our session."""
        if self._vnc_port:
            programs.wait_until_read(self._vnc_port)
            programs.wait_until_idle(os.getpid(), self.display.wait_for_manager)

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


def serve(settings: messages.Settings) -> None:
    driver, decoder = Driver(settings), wire.Decoder(wire.MAX_FROM_HOST)
    while True:
        driver.display.drop_events()  # this is where Xlib ends the process, if the server has gone
        if sys.stdin not in select.select([sys.stdin, driver.display], [], [])[0]:
            continue
        if not (data := os.read(0, wire.CHUNK)):
            return
        for _, _, payload in decoder.feed(data):
            sys.stdout.buffer.write(_answer(driver, _REQUESTS.decode(payload)))
            sys.stdout.buffer.flush()


def _answer(driver: Driver, request: messages.Request) -> bytes:
    try:
        result = driver.answer(request)
    except Exception as error:
        return wire.frame(wire.FAIL, 0, str(error)[:1000].encode(errors="replace"))
    return wire.frame(wire.DATA, 0, result if isinstance(result, bytes) else wire.dumps(wire.to_plain(result)))
