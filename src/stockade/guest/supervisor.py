"""The sandbox's first process. It serves the channel, runs none of the agent's code itself, and outlives it."""

import errno
import os
import signal
from collections.abc import Callable
from typing import NoReturn

from stockade import wire
from stockade.guest import files, usage
from stockade.guest.cells import Kernel
from stockade.guest.children import Children
from stockade.guest.commands import Command, Script
from stockade.guest.context import Context
from stockade.guest.interpreters import Forks
from stockade.guest.link import Link, Message, Stream
from stockade.guest.relay import Relay

Serve = Callable[[Stream, Message], object]


def _in_details(name: str) -> Serve:
    """Only the server asks for these, so their module is not part of every start."""

    def serve(stream: Stream, request: Message) -> None:
        from stockade.guest import details

        getattr(details, name)(stream, request)

    return serve


_FILE_REQUESTS: dict[str, Serve] = {
    "read": files.read,
    "write": files.Write,
    "list": files.list_entries,
    "stat": files.describe,
    "locate": files.locate,
    "mkdir": files.make_folder,
    "link": files.link,
    "move": files.move,
    "remove": files.remove,
    "inspect": _in_details("inspect"),
    "survey": _in_details("survey"),
}
# The host ends the lifetime. Our own timer is for a host that is suspended or cut off.
_LIFETIME_MARGIN = 2.0


class Supervisor:
    def __init__(self, channel: tuple[int, int], forks: Forks, oom_score: int, settings: Message) -> None:
        # A first process gets only the signals that it handles, so the agent cannot interrupt it.
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        reactor = forks.reactor
        self._context = Context(reactor, Children(reactor, oom_score), forks, settings)
        self._link = Link(reactor, channel, self._serve)
        self._relay = Relay(reactor, self._link, settings.get("proxy_address", "127.0.0.1"))
        self._kernels: dict[int, Kernel] = {}
        self._watch: Serve | None = None

    def run(self) -> NoReturn:
        self._kernel(0).start(self._link.greeting)
        try:
            while True:
                self._context.reactor.turn()
                self._link.flush()
        except Exception as error:
            self._link.write(wire.frame(wire.FAIL, 0, wire.dumps({"errno": "EIO", "message": repr(error)[:500]})))
            self._link.flush()
            os._exit(1)

    def _serve(self, stream: Stream, request: Message) -> None:
        operation = request["op"]
        if operation == "cell":
            self._kernel(request["kernel"]).run(stream, request)
        elif operation == "command":
            Command(self._context, stream, request).run()
        elif operation == "script":
            Script(self._context, stream, request, self._kernel(0)).run()
        elif operation == "restart":
            self._kernel(request["kernel"]).restart(stream)
        elif operation == "stop":
            self._kernel(request["kernel"]).stop(stream)
        elif operation == "usage":
            stream.end(usage.measure())
        elif operation == "watch":
            from stockade.guest.watching import Watches

            self._watch = self._watch or Watches(self._context.reactor).serve
            self._watch(stream, request)
        elif operation == "dial":
            self._relay.dial(stream, request)
        elif operation == "configure":
            self._configure(request)
            stream.end()
        else:
            try:
                _FILE_REQUESTS[operation](stream, request)
            except RecursionError:
                raise OSError(errno.ELOOP, "The folders are nested too deeply") from None

    def _configure(self, request: Message) -> None:
        context = self._context
        context.env = request.get("env", context.env)
        context.max_output = request.get("max_output", context.max_output)
        context.guard = request.get("guard", context.guard)
        context.reactor.after(request["lifetime"] + _LIFETIME_MARGIN, _expire)

    def _kernel(self, kernel_id: int) -> Kernel:
        if kernel_id not in self._kernels:
            self._kernels[kernel_id] = Kernel(self._context, kernel_id)
        return self._kernels[kernel_id]


def _expire() -> None:
    os._exit(0)
