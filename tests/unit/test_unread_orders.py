import errno
import os
import signal

import pytest

from stockade.guest.interpreters import CellOrder, Forks, Interpreter
from stockade.linux.processes import Exit
from stockade.linux.reactor import Reactor

ORDER = CellOrder("1", {}, 1)
KILLED = Exit(-signal.SIGKILL, 0.0, 0)


class HeldForks(Forks):
    """Starts nothing. The test holds the interpreter's end of the line."""

    def request(self, given, on_exit):
        self.line, self.on_exit = os.dup(given[0]), on_exit


@pytest.mark.parametrize("is_read", [True, False])
def test_a_passing_write_error_says_nothing_of_a_later_order(monkeypatch, is_read):
    def short_of_memory(*_):
        raise OSError(errno.ENOBUFS, os.strerror(errno.ENOBUFS))

    forks = HeldForks(Reactor())
    process = Interpreter(forks.reactor, forks, [])
    with monkeypatch.context() as patch:
        patch.setattr(os, "write", short_of_memory)
        process.send(ORDER)
    process.send(ORDER)
    if is_read:
        assert os.read(forks.line, 65536)
    os.close(forks.line)
    forks.on_exit(KILLED, "")
    assert process.missed_its_order(KILLED) is not is_read
