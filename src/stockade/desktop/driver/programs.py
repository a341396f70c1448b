"""The programs that the driver starts and waits for: the X server, the window manager, VNC and the browser."""

import contextlib
import errno
import fcntl
import itertools
import json
import os
import select
import shlex
import socket
import struct
import subprocess
import time
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from stockade.desktop.driver.messages import Settings
from stockade.linux import syscalls_unsafe

T = TypeVar("T")

_FOLDER = "/tmp/.stockade-desktop"
_START_TIMEOUT = 45
_IDLE_TIMEOUT = 2.0  # a busy page is never idle
_READ_TIMEOUT = 5.0
_LOOKS = 2
_Json = dict[str, Any]
_BROWSER_TIMEOUT = 60
# Chromium takes the pipe on descriptors 3 and 4. Bash, since other shells know no descriptor above 9.
_ON_PIPE = 'exec "${@:2}" --remote-debugging-pipe 3<&"$1" 4>&"$1"'
# Steering it would otherwise make pages treat it as a test robot, though an agent or a person is at the keys.
_AS_USUAL = "--disable-blink-features=AutomationControlled"
_LOADED_AND_DRAWN = """new Promise(done => {
    const drawn = () => requestAnimationFrame(() => requestAnimationFrame(() => done(document.title)));
    document.readyState === "complete" ? drawn() : addEventListener("load", drawn);
})"""
_SOCKET_CALL = {"x86_64": 41, "aarch64": 198}
_LOAD, _JUMP_IF_EQUAL, _RETURN = 0x20, 0x15, 0x06
_NUMBER, _FIRST_ARGUMENT = 0, 16  # offsets in struct seccomp_data
_ALLOW, _FAIL_WITH = 0x7FFF_0000, 0x5_0000


def _start(argv: Sequence[str], keeping: Sequence[int] = (), name: str = "") -> "subprocess.Popen[bytes]":
    os.makedirs(_FOLDER, exist_ok=True)
    with open(f"{_FOLDER}/{name or argv[0]}.log", "wb") as log:
        try:
            return subprocess.Popen(argv, stdin=subprocess.DEVNULL, stdout=log, stderr=log, pass_fds=keeping)
        except FileNotFoundError:
            raise OSError(f"{argv[0]} is not installed") from None


def _failure(name: str) -> OSError:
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
    process, deadline = _start(argv), time.monotonic() + _START_TIMEOUT
    while not (answer := probe()):
        if process.poll() is not None or time.monotonic() > deadline:
            process.kill()
            raise _failure(argv[0])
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


class _BrowserError(OSError):
    """The browser answered with an error."""


class _Crashed(Exception):
    """The page's process has ended."""


class Browser:
    """Opens pages in Chromium through its DevTools pipe, which is how it can tell when one has loaded."""

    def __init__(self, argv: Sequence[str]) -> None:
        self._argv = argv
        self._process: subprocess.Popen[bytes] | None = None
        self._unread = b""
        self._numbers = itertools.count(1)
        self._deadline = 0.0

    def open(self, url: str, timeout: float) -> str:
        """Says how it went. A page that fails or is slow is still shown, so that is no error."""
        self._deadline = time.monotonic() + _BROWSER_TIMEOUT
        if (tab := self._new_tab()) is None:
            # One that the agent started is running, and only another start of it can pass it a page.
            _start([*self._argv, "--", url]).wait(_BROWSER_TIMEOUT)
            return "The page was passed to the browser that is running. It may still be loading."
        session = self._call("Target.attachToTarget", targetId=tab, flatten=True)["sessionId"]
        self._deadline = time.monotonic() + timeout
        try:
            return self._load(session, url)
        except _Crashed:
            return "The page crashed, perhaps for want of `memory`."
        except TimeoutError:
            return f"The page is still loading after {timeout:g} s."
        finally:
            self._send("Target.detachFromTarget", None, {"sessionId": session})

    def _load(self, session: str, url: str) -> str:
        navigation = self._call("Page.navigate", session, url=url)
        self._retry("Page.bringToFront", session)  # which also takes the focus from the address bar
        if navigation.get("isDownload"):
            return "The browser is downloading it to /workspace."
        loaded = self._retry("Runtime.evaluate", session, expression=_LOADED_AND_DRAWN, awaitPromise=True)
        if problem := navigation.get("errorText"):
            return f"The page did not load: {problem}."
        # A character's escape may be ten long, and the host refuses a remark of over 1,000.
        title = repr(str(loaded["result"].get("value", ""))[:200])
        return f"Opened the page, titled {title[:900]}."

    def _new_tab(self) -> str | None:
        if self._process and self._process.poll() is None:
            try:
                return str(self._call("Target.createTarget", url="about:blank")["targetId"])
            except (ConnectionError, _BrowserError):  # its last window has just been closed
                self._process.wait(_BROWSER_TIMEOUT)
        process = self._launch()
        try:
            while not (tabs := [t for t in self._call("Target.getTargets")["targetInfos"] if t["type"] == "page"]):
                time.sleep(0.02)
        except ConnectionError:
            if process.wait() == 0:
                return None
            raise _failure(self._argv[0]) from None
        return str(tabs[0]["targetId"])

    def _launch(self) -> "subprocess.Popen[bytes]":
        _refuse_netlink()  # each open() has a thread of its own
        self._pipe, theirs = socket.socketpair()
        self._unread = b""
        with theirs:
            high = fcntl.fcntl(theirs, fcntl.F_DUPFD_CLOEXEC, 10)
        try:
            argv = ["bash", "-c", _ON_PIPE, "-", str(high), *self._argv, _AS_USUAL, "about:blank"]
            self._process = _start(argv, [high], self._argv[0])
        finally:
            os.close(high)
        return self._process

    def _send(self, method: str, session: str | None, params: _Json) -> int:
        number = next(self._numbers)
        request = {"id": number, "method": method, "params": params, **({"sessionId": session} if session else {})}
        self._pipe.sendall(json.dumps(request).encode() + b"\0")
        return number

    def _call(self, method: str, session: str | None = None, **params: object) -> _Json:
        number = self._send(method, session, params)
        while (message := self._receive()).get("id") != number:
            if message.get("method") == "Inspector.targetCrashed" and message.get("sessionId") == session:
                raise _Crashed
        if "error" in message:
            raise _BrowserError(f"the browser refused: {message['error'].get('message')}")
        return dict(message["result"])

    def _retry(self, method: str, session: str, **params: object) -> _Json:
        """Calls until it succeeds, since calls fail while one page replaces another."""
        while True:
            try:
                return self._call(method, session, **params)
            except _BrowserError:
                time.sleep(0.05)

    def _receive(self) -> _Json:
        while b"\0" not in self._unread:
            left = self._deadline - time.monotonic()
            if left <= 0 or not select.select([self._pipe], [], [], left)[0]:
                raise TimeoutError("the browser does not answer")
            if not (more := self._pipe.recv(1 << 16)):
                raise ConnectionError("the browser ended; it may need more `memory` or `processes`")
            self._unread += more
        message, _, self._unread = self._unread.partition(b"\0")
        return dict(json.loads(message))


def _refuse_netlink() -> None:
    """Keeps Chromium from telling pages that they are offline. It holds for the calling thread and what that starts.

    Chromium lists the network devices over netlink, finds only loopback, and sets navigator.onLine to false although
    the proxy works. Where it cannot open a netlink socket it assumes that it is online. This filter allows nothing new.
    """
    if (call := _SOCKET_CALL.get(os.uname().machine)) is None:
        return
    program = [
        (_LOAD, 0, 0, _NUMBER),
        (_JUMP_IF_EQUAL, 0, 3, call),
        (_LOAD, 0, 0, _FIRST_ARGUMENT),
        (_JUMP_IF_EQUAL, 0, 1, socket.AF_NETLINK),
        (_RETURN, 0, 0, _FAIL_WITH | errno.EAFNOSUPPORT),
        (_RETURN, 0, 0, _ALLOW),
    ]
    syscalls_unsafe.load_seccomp(b"".join(struct.pack("HBBI", *instruction) for instruction in program))
