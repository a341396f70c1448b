"""Starts the X server, the window manager and the VNC server."""

import itertools
import os
import shlex
import socket
import subprocess
import time
from collections.abc import Callable, Sequence
from typing import TypeVar

from stockade.desktop.driver.display_unsafe import Display

T = TypeVar("T")

FOLDER = "/tmp/.stockade-desktop"
_TIMEOUT = 45
# xterm's own font is too small to read in a screenshot, and lacks most scripts.
_RESOURCES = b"XTerm*faceName: Monospace\nXTerm*faceNameDoublesize: Noto Sans Mono CJK JP\nXTerm*faceSize: 11\n"


def start(argv: Sequence[str], keeping: Sequence[int] = (), name: str = "") -> "subprocess.Popen[bytes]":
    os.makedirs(FOLDER, exist_ok=True)
    with open(_log_of(name or argv[0]), "wb") as log:
        try:
            return subprocess.Popen(argv, stdin=subprocess.DEVNULL, stdout=log, stderr=log, pass_fds=keeping)
        except FileNotFoundError:
            raise OSError(f"{argv[0]} is not installed") from None


def failure(name: str) -> OSError:
    with open(_log_of(name), errors="replace") as log:
        return OSError(f"{name} did not start: {' '.join(log.read().split())[-600:] or 'it gave no reason'}")


def start_server(size: Sequence[int]) -> Display:
    argv = ["Xvfb", os.environ["DISPLAY"], "-screen", "0", f"{size[0]}x{size[1]}x24", "-dpi", "96", "-noreset"]
    display = _start_and_wait([*argv, "-nolisten", "tcp", "-extension", "GLX", "-s", "0"], Display.connect)
    display.set_resources(_RESOURCES)
    return display


def start_manager(display: Display, browser: Sequence[str], has_terminal: bool) -> None:
    entries = {"Browser": browser, **({"Terminal": ["xterm"]} if has_terminal else {})}
    os.makedirs(FOLDER, exist_ok=True)
    for name, text in ("rc.xml", _settings()), ("menu.xml", _menu(entries)):
        with open(f"{FOLDER}/{name}", "w") as file:
            file.write(text)
    # It may drop a question that comes as it starts, so the first waits are short. A busy host needs longer ones.
    waits = (min(0.2 * 2**tries, 3) for tries in itertools.count())
    argv = ["openbox", "--config-file", f"{FOLDER}/rc.xml"]
    _start_and_wait(argv, lambda: display.has_manager() and display.wait_for_manager(next(waits)))


def start_vnc(port: int) -> None:
    def is_listening() -> bool:
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    # It needs no password, since whatever can reach it in here can reach the X server too.
    argv = ["x11vnc", "-norc", "-listen", "127.0.0.1", "-rfbport", str(port), "-no6", "-nopw", "-shared", "-forever"]
    argv += ["-noshm", "-nosel", "-nobell", "-noscr", "-nowf", "-noxrecord", "-nolookup", "-repeat", "-xkb", "-quiet"]
    argv += ["-noadd_keysyms"]  # it would press a new key before programs have heard of it, so the driver types those
    if not is_listening():
        _start_and_wait(argv, is_listening)


def _start_and_wait(argv: Sequence[str], probe: Callable[[], T | None]) -> T:
    process, deadline = start(argv), time.monotonic() + _TIMEOUT
    while not (answer := probe()):
        if process.poll() is not None or time.monotonic() > deadline:
            process.kill()
            raise failure(argv[0])
        time.sleep(0.005)
    return answer


def _log_of(name: str) -> str:
    return f"{FOLDER}/{name}.log"


def _menu(entries: dict[str, Sequence[str]]) -> str:
    item = '<item label="{}"><action name="Execute"><command><![CDATA[{}]]></command></action></item>'
    items = "".join(item.format(label, shlex.join(argv)) for label, argv in entries.items())
    return (
        f'<openbox_menu xmlns="http://openbox.org/3.4/menu"><menu id="root" label="Start">{items}</menu></openbox_menu>'
    )


def _settings() -> str:
    """One workspace and few shortcuts, so that nothing vanishes and nearly every key reaches the program."""

    def on(context: str, button: str, gesture: str, *names: str) -> str:
        actions = "".join(f'<action name="{name}"><menu>root</menu></action>' for name in names)
        bind = f'<mousebind button="{button}" action="{gesture}">{actions}</mousebind>'
        return f'<context name="{context}">{bind}</context>'

    mouse = [
        *(on("Client", button, "Press", "Focus", "Raise") for button in ("Left", "Middle", "Right")),
        on("Titlebar", "Left", "Press", "Focus", "Raise"),
        on("Titlebar", "Left", "Drag", "Move"),
        on("Titlebar", "Left", "DoubleClick", "ToggleMaximize"),
        on("Top Bottom Left Right TLCorner TRCorner BLCorner BRCorner", "Left", "Drag", "Resize"),
        on("Maximize", "Left", "Click", "ToggleMaximize"),
        on("Close", "Left", "Click", "Close"),
        on("Root", "Right", "Press", "ShowMenu"),
    ]
    keys = {"A-F4": "Close", "A-Tab": "NextWindow", "A-S-Tab": "PreviousWindow", "W-d": "ToggleShowDesktop"}
    keyboard = "".join(f'<keybind key="{key}"><action name="{name}"/></keybind>' for key, name in keys.items())
    return (
        '<openbox_config xmlns="http://openbox.org/3.4/rc">'
        "<theme><name>Clearlooks</name><titleLayout>LMC</titleLayout><animateIconify>no</animateIconify></theme>"
        "<desktops><number>1</number></desktops>"
        f"<keyboard>{keyboard}</keyboard><mouse>{''.join(mouse)}</mouse><menu><file>{FOLDER}/menu.xml</file></menu>"
        "</openbox_config>"
    )
