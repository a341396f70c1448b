"""Runs cells in one Jupyter kernel, which is our child. When it ends, so do we, and in the same way."""

import contextlib
import hmac
import json
import os
import re
import select
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Mapping
from typing import Any

from stockade.guest import children, files
from stockade.guest.interpreters import Jupyter, Summary
from stockade.guest.python import streams
from stockade.guest.python.jupyter import specs
from stockade.guest.python.jupyter.zmtp import Peer
from stockade.guest.python.kernel import encoded_forms
from stockade.guest.python.reporter import Reporter, raised
from stockade.protocol import wire
from stockade.protocol.messages import Raised, Started

_CHANNELS = ("shell", "iopub", "control", "stdin", "hb")
_DELIMITER = b"<IDS|MSG>"
_COLOURS = re.compile(r"\x1b\[[0-9;]*m")
_GLANCE = 0.02  # seconds
_LAST_WORDS = 1000
_NODE = "void (process.env[{0}] = {1})", "void delete process.env[{0}]"
# How to set a variable in a running kernel, and to unset it. Java cannot, so it gets properties.
_SETTERS = {
    "javascript": _NODE,
    "typescript": _NODE,
    "r": ("do.call(Sys.setenv, `names<-`(list({1}), {0}))", "Sys.unsetenv({0})"),
    "python": ("__import__('os').environ[{0}] = {1}", "__import__('os').environ.pop({0}, None)"),
    "java": ("System.setProperty({0}, {1})", "System.clearProperty({0})"),
}
# Deno may say that it is idle while a cell's output and value are still queued. This joins the same queue.
_DENO_MARK = "void Deno.jupyter.broadcast('comm_close', {{comm_id: '{0}', data: {{}}}})"
_INTERRUPTED = Raised("KeyboardInterrupt", "", "")


class _Refusal(Exception):
    """The cell did not run, and the kernel is as it was."""


class JupyterClient:
    def __init__(self, reporter: Reporter, place: Jupyter) -> None:
        self._reporter = reporter
        self._place = place
        self._key = os.urandom(16).hex()
        self._process: subprocess.Popen[bytes] | None = None
        self._peers: dict[str, Peer] = {}
        self._is_ready = self._is_interrupted = False
        self._env: dict[str, str] = {}  # as the kernel has it
        self._noise = b""  # what it printed before it was ready
        self._held_back: dict[str, bytes] | None = None
        signal.signal(signal.SIGINT, self._interrupt)

    def run(self, code: str, env: Mapping[str, str]) -> Summary:
        self._reporter.begin()
        self._is_interrupted, error = False, None
        try:
            process = self._process or self._start()
            self._reporter.send(wire.EVENT, wire.encode(Started(process.pid)))
            self._wait_until_ready()
            self._set_env({**os.environ, **env})
            error = _INTERRUPTED if self._is_interrupted else self._execute(code, is_own=False)
        except (specs.MissingKernel, _Refusal) as refusal:
            error = raised("MissingKernel" if isinstance(refusal, specs.MissingKernel) else "Refused", str(refusal), "")
        except ConnectionError:
            self._end(is_certain=True)
        streams.flush()
        return Summary(error, truncated=self._reporter.truncated)

    def _start(self) -> "subprocess.Popen[bytes]":
        self._spec = spec = specs.find(self._place.language)
        self._file = files.placed(f"{files.OWN_FOLDER}/kernel-{self._place.first_port}.json")
        ports = {f"{name}_port": self._place.first_port + index for index, name in enumerate(_CHANNELS)}
        try:
            socket.socket().close()
            self._transport, address = "tcp", self._place.address
        except OSError:  # a guest with no network of its own is denied IP sockets
            self._transport, address = "ipc", self._file
        settings = {"transport": self._transport, "ip": address, "key": self._key, "signature_scheme": "hmac-sha256"}
        files.ensure_content(self._file, json.dumps(settings | ports | {"kernel_name": spec.language}).encode())
        self._env = {} if spec.language == "java" else dict(os.environ)
        self._output, writer = os.pipe()
        os.set_blocking(self._output, False)
        children.set_tag(self._place.tag)  # so that it outlives a cell that is stopped
        try:
            self._process = subprocess.Popen(
                [word.replace("{connection_file}", self._file) for word in spec.argv],
                env={**os.environ, **spec.env},
                stdout=writer,
                stderr=writer,
                process_group=0,
            )
        except OSError as error:
            os.close(self._output)
            raise _Refusal(f"The kernel {spec.argv[0]} could not be started: {error.strerror}.") from None
        finally:
            os.close(writer)
        signal.signal(signal.SIGCHLD, lambda *_: self._end())
        self._end()
        return self._process

    def _wait_until_ready(self) -> None:
        """A subscriber misses what is published before it is known, so we ask until an answer shows there."""
        while not (self._is_ready or self._is_interrupted):
            if missing := [name for name in _CHANNELS[:3] if name not in self._peers]:
                self._connect(missing[0])
            else:
                self._send("shell", "kernel_info_request", {})
                self._is_ready = bool(select.select([self._peers["iopub"]], [], [], 10 * _GLANCE)[0])
            self._pass_output_on(is_shown=False)

    def _connect(self, name: str) -> None:
        port, is_tcp = self._place.first_port + _CHANNELS.index(name), self._transport == "tcp"
        connection = socket.socket(socket.AF_INET if is_tcp else socket.AF_UNIX)
        try:
            connection.connect((self._place.address, port) if is_tcp else f"{self._file}-{port}")
        except OSError:
            connection.close()
            time.sleep(_GLANCE)
            return
        if is_tcp:
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._peers[name] = Peer(connection, b"SUB" if name == "iopub" else b"DEALER")

    def _set_env(self, wanted: dict[str, str]) -> None:
        changed = {name: wanted.get(name) for name in {*wanted, *self._env} if wanted.get(name) != self._env.get(name)}
        if not changed or self._is_interrupted:
            return
        if (setters := _SETTERS.get(self._spec.language)) is None:
            if any(os.environ.get(name) != value for name, value in changed.items()):
                raise _Refusal(f"A call's `env` cannot reach a {self._spec.language} kernel. Give it to the sandbox.")
            return
        lines = (
            setters[value is None].format(*(json.dumps(each, ensure_ascii=False) for each in (name, value)))
            for name, value in changed.items()
        )
        code = "".join(f"{line};\n" for line in lines)
        # Java would compile each statement by itself.
        if error := self._execute(f"{{{code}}}" if self._spec.language == "java" else code, is_own=True):
            raise _Refusal(f"The call's `env` could not be set: {error.name}.")
        self._env = wanted

    def _execute(self, code: str, is_own: bool) -> Raised | None:
        asked = self._ask(code, is_own)
        needs_mark = os.path.basename(self._spec.argv[0]) == "deno" and not is_own
        peers, error = [self._peers["shell"], self._peers["iopub"]], None
        last, awaited = asked, {"execute_reply", "idle"}
        while awaited:
            watched: list[Peer | int] = [*peers, self._output]
            ready = select.select(watched, [], [], _GLANCE if self._held_back else None)[0]
            if not ready or self._output in ready:
                self._show_held_back()
                self._pass_output_on()
            for parts in (each.receive() for each in peers if each in ready):
                if _DELIMITER not in parts:
                    continue
                header, parent, _, content = map(json.loads, parts[parts.index(_DELIMITER) + 2 :][:4])
                kind, parent_id = header["msg_type"], (parent or {}).get("msg_id")
                is_ours, has_failed = (
                    parent_id in (asked, last),
                    kind == "execute_reply" and content.get("status") != "ok",
                )
                if parent_id == last:
                    awaited.discard(content.get("execution_state") if kind == "status" else kind)
                if content.get("comm_id") == asked or (has_failed and parent_id == last):
                    awaited.discard("mark")
                if parent_id == asked and (kind == "error" or has_failed):
                    error = error or _error(content)
                elif not (is_ours and is_own):
                    self._show(kind, content, is_ours)
            if needs_mark and not (awaited or self._is_interrupted) and last == asked:
                last, awaited = self._ask(_DENO_MARK.format(asked), is_own=True), {"execute_reply", "idle", "mark"}
        self._show_held_back(is_last=not error)
        self._pass_output_on()
        return error

    def _ask(self, code: str, is_own: bool) -> str:
        options = {"silent": is_own, "store_history": not is_own, "allow_stdin": False, "stop_on_error": False}
        return self._send("shell", "execute_request", {"code": code, "user_expressions": {}, **options})

    def _show(self, kind: str, content: dict[str, Any], is_ours: bool) -> None:
        if kind == "stream":
            self._show_held_back()
            stream = sys.stderr if content.get("name") == "stderr" else sys.stdout
            stream.write(content.get("text", ""))
            stream.flush()
        elif kind in ("display_data", "update_display_data", "execute_result") and content.get("data"):
            self._show_held_back()
            forms = encoded_forms(content["data"])
            # R displays a cell's value like anything else, so only what follows can tell them apart.
            if self._spec.language == "r" and not any(mime.startswith("image/") for mime in forms):
                self._held_back = forms
            else:
                self._reporter.show(forms, last_expression=is_ours and kind == "execute_result")

    def _show_held_back(self, is_last: bool = False) -> None:
        forms, self._held_back = self._held_back, None
        if forms:
            self._reporter.show(forms, last_expression=is_last)

    def _pass_output_on(self, is_shown: bool = True) -> None:
        """What the kernel's own children print, which bypasses the protocol."""
        with contextlib.suppress(BlockingIOError):
            data = os.read(self._output, wire.CHUNK)
            if is_shown:
                sys.stdout.buffer.write(data)
                sys.stdout.flush()
            else:
                self._noise = (self._noise + data)[-_LAST_WORDS:]

    def _send(self, channel: str, kind: str, content: Mapping[str, object]) -> str:
        message_id, date = os.urandom(16).hex(), time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime())
        header = {"msg_id": message_id, "session": "stockade", "username": "user", "date": date, "version": "5.3"}
        parts = [json.dumps(each).encode() for each in (header | {"msg_type": kind}, {}, {}, content)]
        signature = hmac.new(self._key.encode(), b"".join(parts), "sha256").hexdigest()
        self._peers[channel].send([_DELIMITER, signature.encode(), *parts])
        return message_id

    def _interrupt(self, *_: object) -> None:
        """Once for each cell: a second interrupt can land in a kernel's own loop, and end it."""
        was_interrupted, self._is_interrupted = self._is_interrupted, True
        if was_interrupted or not (self._is_ready and self._process):
            return
        if self._spec.interrupts_by_message:
            self._send("control", "interrupt_request", {})
        else:
            os.killpg(self._process.pid, signal.SIGINT)

    def _end(self, is_certain: bool = False) -> None:
        """Does nothing while the kernel lives."""
        assert self._process
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGCHLD] * is_certain)
        if (status := self._process.wait() if is_certain else self._process.poll()) is None:
            return
        with contextlib.suppress(BlockingIOError):
            self._noise = self._noise * (not self._is_ready) + os.read(self._output, wire.CHUNK)
        os.write(2, self._noise + (b"" if self._is_ready else specs.how_to_install(self._spec.language).encode()))
        if status < 0:
            with contextlib.suppress(OSError):  # SIGKILL has no handler
                signal.signal(-status, signal.SIG_DFL)
            signal.raise_signal(-status)
        os._exit(status)


def _error(content: Mapping[str, Any]) -> Raised:
    if "ename" not in content:  # it was aborted
        return _INTERRUPTED
    traceback = "\n".join(map(str, content.get("traceback") or ()))
    return raised(*(_COLOURS.sub("", str(each)) for each in (content["ename"], content.get("evalue", ""), traceback)))
