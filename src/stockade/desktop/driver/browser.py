"""Opens pages in Chromium through its DevTools pipe, which is how it can tell when one has loaded."""

import errno
import fcntl
import itertools
import json
import os
import select
import socket
import struct
import subprocess
import time
from collections.abc import Sequence
from typing import Any

from stockade.desktop.driver import programs
from stockade.linux import syscalls_unsafe

Message = dict[str, Any]

_START_TIMEOUT = 60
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


class _Refused(OSError):
    """The browser answered with an error."""


class _Crashed(Exception):
    """The page's process has ended."""


class Browser:
    def __init__(self, argv: Sequence[str]) -> None:
        self._argv = argv
        self._process: subprocess.Popen[bytes] | None = None
        self._unread = b""
        self._numbers = itertools.count(1)
        self._deadline = 0.0

    def open(self, url: str, timeout: float) -> str:
        """Says how it went. A page that fails or is slow is still shown, so that is no error."""
        self._deadline = time.monotonic() + _START_TIMEOUT
        if (tab := self._new_tab()) is None:
            # One that the agent started is running, and only another start of it can pass it a page.
            programs.start([*self._argv, "--", url]).wait(_START_TIMEOUT)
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
            except (ConnectionError, _Refused):  # its last window has just been closed
                self._process.wait(_START_TIMEOUT)
        process = self._start()
        try:
            while not (tabs := [t for t in self._call("Target.getTargets")["targetInfos"] if t["type"] == "page"]):
                time.sleep(0.02)
        except ConnectionError:
            if process.wait() == 0:
                return None
            raise programs.failure(self._argv[0]) from None
        return str(tabs[0]["targetId"])

    def _start(self) -> "subprocess.Popen[bytes]":
        _refuse_netlink()  # each open() has a thread of its own
        self._pipe, theirs = socket.socketpair()
        self._unread = b""
        with theirs:
            high = fcntl.fcntl(theirs, fcntl.F_DUPFD_CLOEXEC, 10)
        try:
            argv = ["bash", "-c", _ON_PIPE, "-", str(high), *self._argv, _AS_USUAL, "about:blank"]
            self._process = programs.start(argv, [high], self._argv[0])
        finally:
            os.close(high)
        return self._process

    def _send(self, method: str, session: str | None, params: Message) -> int:
        number = next(self._numbers)
        request = {"id": number, "method": method, "params": params, **({"sessionId": session} if session else {})}
        self._pipe.sendall(json.dumps(request).encode() + b"\0")
        return number

    def _call(self, method: str, session: str | None = None, **params: object) -> Message:
        number = self._send(method, session, params)
        while (message := self._receive()).get("id") != number:
            if message.get("method") == "Inspector.targetCrashed" and message.get("sessionId") == session:
                raise _Crashed
        if "error" in message:
            raise _Refused(f"the browser refused: {message['error'].get('message')}")
        return dict(message["result"])

    def _retry(self, method: str, session: str, **params: object) -> Message:
        """Calls until it succeeds, since calls fail while one page replaces another."""
        while True:
            try:
                return self._call(method, session, **params)
            except _Refused:
                time.sleep(0.05)

    def _receive(self) -> Message:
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
