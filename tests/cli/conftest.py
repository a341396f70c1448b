"""Drives the real command, in a folder of the test's own."""

import contextlib
import os
import select
import subprocess
import sys
import time

import pytest

from stockade.cli.app import app
from stockade.gate.audit.log import AuditLog

TIMEOUT = 60
# Makes stderr the controlling terminal, so that a typed Ctrl-C becomes a signal and /dev/tty opens.
ON_TERMINAL = "import fcntl, termios, stockade.cli; fcntl.ioctl(2, termios.TIOCSCTTY, 0); stockade.cli.main()"


class Terminal:
    def __init__(self, process, descriptor):
        self.process = process
        self.descriptor = descriptor
        self.screen = b""
        self._seen = 0

    def type(self, keys):
        os.write(self.descriptor, keys.encode())

    def expect(self, text):
        deadline = time.monotonic() + TIMEOUT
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
            timeout=TIMEOUT,
            start_new_session=True,  # or it would ask for approval on the test run's own terminal
        )

    def start(self, *args):
        return self._spawn(["-m", "stockade", *args], subprocess.PIPE, subprocess.PIPE)

    def on_terminal(self, *args, piped=False, prelude=""):
        """With `piped`, only stderr is on the terminal."""
        ours, theirs = os.openpty()
        self._cleanup.callback(os.close, ours)
        process = self._spawn(["-c", f"{prelude}\n{ON_TERMINAL}", *args], subprocess.PIPE if piped else theirs, theirs)
        self._cleanup.callback(os.close, theirs)
        return Terminal(process, ours)

    def _spawn(self, args, stream, stderr):
        process = subprocess.Popen(
            [sys.executable, *args],
            stdin=stream,
            stdout=stream,
            stderr=stderr,
            cwd=self._folder,
            env={**os.environ, "TERM": "xterm", "PROMPT_TOOLKIT_NO_CPR": "1"},
            start_new_session=True,
        )
        self._cleanup.enter_context(process)
        self._cleanup.callback(process.kill)
        return process


@pytest.fixture
def audit_log(tmp_path_factory, monkeypatch):
    """A log that only this test writes to."""
    monkeypatch.setenv("STOCKADE_HOME", str(tmp_path_factory.mktemp("home")))
    return AuditLog()


@pytest.fixture
def call(capfd, tmp_path, monkeypatch):
    """The command within this process, which is much quicker, for what needs no sandbox and no terminal."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "stdin", None)

    def call(*args):
        capfd.readouterr()
        with pytest.raises(SystemExit) as ending:
            app(list(args), prog_name="stockade")
        return subprocess.CompletedProcess(args, ending.value.code, *capfd.readouterr())

    return call


@pytest.fixture
def cli(tmp_path, backend):
    with contextlib.ExitStack() as cleanup:
        yield Cli(tmp_path, cleanup)
