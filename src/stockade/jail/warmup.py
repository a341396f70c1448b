"""Runs a supervisor's everyday code in the zygote, on made-up messages, before there is any sandbox.

Until Python has specialised a function, each look-up in it writes to the name's page, which every fork would copy.
"""

import gc
import os
import socket
from collections.abc import Callable, Sequence

from stockade.guest.interpreters import Forks, Summary
from stockade.guest.supervisor import Supervisor
from stockade.jail.orders import Limits, Registration, SandboxOrder, Scratch, Size
from stockade.linux import descriptors, processes
from stockade.linux.reactor import Reactor
from stockade.protocol import messages, wire

_ROUNDS = 12
_SETTINGS = messages.Settings({"PATH": ""}, 1, [], proxy_address="0.0.0.0")  # the zygote's network has no interface


class _NoForks(Forks):
    """Keeps the kernel's ends for us to write to."""

    def request(self, given: Sequence[int], on_exit: Callable[[processes.Exit, str], None]) -> None:
        self.control, self.stdout = os.dup(given[0]), os.dup(given[2])


def warm_up(orders: wire.Reader[SandboxOrder], keep: Sequence[int]) -> None:
    """Closes every descriptor but those in `keep`."""
    gc.freeze()  # so that each round's collection is quick
    for _ in range(_ROUNDS):
        _pass_orders(orders)
        relay_a_cell()
        processes.stop_watching_exits()
        gc.collect()  # first, since a socket in the garbage closes its own
        processes.close_others(keep)


def _pass_orders(orders: wire.Reader[SandboxOrder]) -> None:
    any_file, limits, given = wire.Descriptor(0), Limits(1, 1, None, None), list[int]()
    order = SandboxOrder(any_file, any_file, [any_file], Scratch(1, 1), [], limits, Size({}, {}, {}), _SETTINGS)
    orders.decode(wire.encode(order, given), given)
    ours, theirs = descriptors.message_pair()
    with ours, theirs:
        descriptors.send_message(ours, Registration(any_file, [any_file], [], limits))


def relay_a_cell() -> None:
    host, guest = socket.socketpair()
    with host, guest:
        forks, channel = _NoForks(Reactor()), guest.fileno()
        supervisor = Supervisor((channel, channel), forks, os.open(os.devnull, os.O_RDWR), _SETTINGS)
        supervisor.greet(with_kernel=True)
        for descriptor, data in (
            (forks.control, wire.frame(wire.EVENT, 0, b"1")),
            (host.fileno(), wire.frame(wire.OPEN, 1, wire.encode(messages.Configure({}, 1, None, None, 60)))),
            (host.fileno(), wire.frame(wire.OPEN, 3, wire.encode(messages.Cell("", 0, {}, 60)))),
            (forks.stdout, b"."),
            (forks.control, wire.frame(wire.END, 0, wire.encode(Summary(cpu_time=0.1, peak_memory=1)))),
        ):
            os.write(descriptor, data)
            supervisor.turn()
