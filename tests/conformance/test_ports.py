"""A port on every backend. tests/ports goes deeper on the native one."""

import os

import pytest
from support.host import TIMEOUT
from support.ports import PORT, connect, finish, start

pytestmark = pytest.mark.needs("ports")


def test_a_port_carries_tcp_both_ways_until_the_sandbox_closes(box, slowness):
    exposed = box.expose(PORT)
    start(box)
    data = os.urandom(1_500_000)
    clients = [connect(exposed, timeout=TIMEOUT * slowness) for _ in range(3)]
    assert finish(clients[1], data) == data
    assert finish(clients[0], b"first") == b"first"
    box.close()
    with clients[2], pytest.raises(ConnectionResetError):
        clients[2].recv(1)
    with pytest.raises(ConnectionRefusedError):
        connect(exposed)
