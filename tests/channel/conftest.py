import contextlib
import logging

import pytest
from scripted_guest import ScriptedBackend

from stockade import Sandbox
from stockade.protocol import channel
from stockade.protocol.channel import Channel
from stockade.sandbox import commands, run


@pytest.fixture
def neighbour():
    with Sandbox(backend=ScriptedBackend()) as box:
        yield box


@pytest.fixture
def scripted(neighbour, caplog):
    """Opens a sandbox whose guest follows a script. Whatever it does, the rest of the host must be left in order."""
    guests = []
    with contextlib.ExitStack() as stack:

        def open_sandbox(script, **policy):
            box = stack.enter_context(Sandbox(backend=ScriptedBackend(script=script, guests=guests), **policy))
            box._core._guest.channel.timeout = open_sandbox.timeout
            return box

        open_sandbox.guests, open_sandbox.timeout = guests, Channel.timeout
        yield open_sandbox
    assert all(guest.destroyed.is_set() for guest in guests)
    assert neighbour.run_code("still here").stdout == "still here"
    # asyncio logs an exception that escapes a protocol or a callback, and carries on.
    assert [record.getMessage() for record in caplog.get_records("call") if record.levelno >= logging.ERROR] == []


@pytest.fixture
def impatient(scripted, monkeypatch):
    """Shortens the waits after which the host gives up a guest that has started."""
    scripted.timeout = 0.25
    monkeypatch.setattr(run, "_BACKSTOP", 0.1)
    monkeypatch.setattr(channel, "_CANCEL_TIMEOUT", 0.1)
    monkeypatch.setattr(commands, "_TIMEOUT", 0.1)
