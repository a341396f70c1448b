"""Starts the X server, the window manager and the VNC server, and tells when a program has nothing left to do."""

import contextlib
import itertools
import os
import shlex
import socket
import subprocess
import time
from collections.abc import Callable, Sequence
from typing import TypeVar

from stockade.desktop.driver.messages import Settings

T = TypeVar("T")

_FOLDER = "/tmp/.stockade-desktop"
_START_TIMEOUT = 45
_IDLE_TIMEOUT = 2.0  # a busy page is never idle
_READ_TIMEOUT = 5.0
_LOOKS = 2


def start(argv: Sequence[str], keeping: Sequence[int] = (), name: str = "") -> "subprocess.Popen[bytes]":
    os.makedirs(_FOLDER, exist_ok=True)
    with open(f"{_FOLDER}/{name or argv[0]}.log", "wb") as log:
        try:
            return subprocess.Popen(argv, stdin=subprocess.DEVNULL, stdout=log, stderr=log, pass_fds=keeping)
        except FileNotFoundError:
            raise OSError(f"{argv[0]} is not installed") from None


def failure(name: str) -> OSError:
    with open(f"{_FOLDER}/{name}.log", errors="replace") as log:
        return OSError(f"{name} did not start: {' '.join(log.read().split())[-600:] or 'it gave no reason'}")


def start_server(size: Sequence[int], connect: Callable[[], T | None]) -> T:
    argv = ["Xvfb", os.environ["DISPLAY"], "-screen", "0", f"{size[0]}x{size[1]}x24", "-dpi", "96", "-noreset"]
    return _start_and_wait([*argv, "-nolisten", "tcp", "-extension", "GLX", "-s", "0"], connect)


def start_manager(settings: Settings, is_running: Callable[[], bool], answers_within: Callable[[float], bool]) -> None:
    entries = {"Browser": settings.browser, **({"Terminal": ["xterm"]} if settings.has_terminal else {})}
    os.makedirs(_FOLDER, exist_ok=True)
    for name, text in ("rc.xml", _openbox_config()), ("menu.xml", _menu(entries)):
        with open(f"{_FOLDER}/{name}", "w") as file:
            file.write(text)
    # It may drop a question that comes as it starts, so the first waits are short. A busy host needs longer ones.
    waits = (min(0.2 * 2**tries, 3) for tries in itertools.count())
    argv = ["openbox", "--config-file", f"{_FOLDER}/rc.xml"]
    _start_and_wait(argv, lambda: is_running() and answers_within(next(waits)))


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
    process, deadline = start(argv), time.monotonic() + _START_TIMEOUT
    while not (answer := probe()):
        if process.poll() is not None or time.monotonic() > deadline:
            process.kill()
            raise failure(argv[0])
        time.sleep(0.005)
    return answer


def _menu(entries: dict[str, Sequence[str]]) -> str:
    item = '<item label="{}"><action name="Execute"><command><![CDATA[{}]]></command></action></item>'
    items = "".join(item.format(label, shlex.join(argv)) for label, argv in entries.items())
    return (
        f'<openbox_menu xmlns="http://openbox.org/3.4/menu"><menu id="root" label="Start">{items}</menu></openbox_menu>'
    )


def _openbox_config() -> str:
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
        f"<keyboard>{keyboard}</keyboard><mouse>{''.join(mouse)}</mouse><menu><file>{_FOLDER}/menu.xml</file></menu>"
        "</openbox_config>"
    )


def wait_until_idle(pid: int, between_looks: Callable[[], object]) -> None:
    """Looks at the threads of the program's whole session, since a browser is many processes."""
    deadline, quiet_looks = time.monotonic() + _IDLE_TIMEOUT, 0
    session = _session_of(pid)
    others = {int(name) for name in os.listdir("/proc") if name.isdigit()} - {os.getpid()}
    members = [each for each in others if _session_of(each) == session]
    while quiet_looks < _LOOKS and time.monotonic() < deadline:
        time.sleep(0.002)
        between_looks()
        quiet_looks = 0 if any(map(_is_busy, members)) else quiet_looks + 1


def wait_until_read(port: int) -> None:
    """Until the server on this port has read all that was sent to it."""
    deadline = time.monotonic() + _READ_TIMEOUT
    while _has_unread(port) and time.monotonic() < deadline:
        time.sleep(0.005)


def _has_unread(port: int) -> bool:
    with open("/proc/net/tcp") as file:
        rows = [line.split() for line in file][1:]
    return any(int(row[1].partition(":")[2], 16) == port and int(row[4].partition(":")[2], 16) for row in rows)


def _session_of(pid: int) -> int | None:
    try:
        return os.getsid(pid)
    except (OSError, OverflowError):
        return None


def _is_busy(pid: int) -> bool:
    with contextlib.suppress(OSError, IndexError):  # it has ended
        for thread in os.listdir(f"/proc/{pid}/task"):
            with open(f"/proc/{pid}/task/{thread}/stat", "rb", buffering=0) as file:
                if file.read(256).rpartition(b")")[2].split()[0] in (b"R", b"D"):
                    return True
    return False
