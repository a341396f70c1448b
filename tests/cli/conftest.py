"""Drives the real command, in a folder of the test's own."""

import contextlib
import os
import select
import subprocess
import sys
import time

import pytest

PATIENCE = 60
# Makes stdin the controlling terminal, so that a typed Ctrl-C becomes a signal.
ON_TERMINAL = "import fcntl, termios, stockade.cli; fcntl.ioctl(0, termios.TIOCSCTTY, 0); stockade.cli.main()"


class Terminal:
    def __init__(self, process, descriptor):
        self.process = process
        self.descriptor = descriptor
        self.screen = b""
        self._seen = 0

    def type(self, keys):
        os.write(self.descriptor, keys.encode())

    def expect(self, text):
        deadline = time.monotonic() + PATIENCE
        while (found := self.screen.find(text.encode(), self._seen)) < 0:
            assert select.select([self.descriptor], [], [], max(0, deadline - time.monotonic()))[0], self.screen
            self.screen += os.read(self.descriptor, 65536)
        self._seen = found + len(text)


class Cli:
    def __init__(self, folder, cleanup):
        self._folder = folder
        self._cleanup = cleanup

    def __call__(self, *args, stdin=b"", env=None, prelude=None):
        entry = ["-c", f"{prelude}\nimport stockade.cli; stockade.cli.main()"] if prelude else ["-m", "stockade"]
        return subprocess.run(
            [sys.executable, *entry, *args],
            input=stdin,
            capture_output=True,
            cwd=self._folder,
            env={**os.environ, **(env or {})},
            timeout=PATIENCE,
        )

    def start(self, *args):
        return self._spawn(["-m", "stockade", *args], subprocess.PIPE)

    def on_terminal(self, *args):
        ours, theirs = os.openpty()
        self._cleanup.callback(os.close, ours)
        process = self._spawn(["-c", ON_TERMINAL, *args], theirs)
        self._cleanup.callback(os.close, theirs)
        return Terminal(process, ours)

    def _spawn(self, args, stream):
        process = subprocess.Popen(
            [sys.executable, *args],
            stdin=stream,
            stdout=stream,
            stderr=stream,
            cwd=self._folder,
            env={**os.environ, "TERM": "xterm", "PROMPT_TOOLKIT_NO_CPR": "1"},
            start_new_session=True,
        )
        self._cleanup.enter_context(process)
        self._cleanup.callback(process.kill)
        return process


@pytest.fixture
def cli(tmp_path, backend):
    with contextlib.ExitStack() as cleanup:
        yield Cli(tmp_path, cleanup)
