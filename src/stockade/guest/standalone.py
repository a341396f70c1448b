"""The guest where a container or a VM supplies the walls: the supervisor, with a template of its own.

It starts as the first process of its PID namespace, already as the guest's user, with the channel on stdin and
stdout. Once the template has loaded it says so in one line and waits for one byte; a VM's snapshot is taken there.
"""

import os
import resource
import signal
import site
import socket
import sys
from collections.abc import Callable, Sequence
from typing import NoReturn

from stockade import wire
from stockade.guest import descriptors, linux_unsafe, rlimits, tags
from stockade.guest.children import Exit
from stockade.guest.forker import Forker, Tenant
from stockade.guest.forking import fork
from stockade.guest.interpreters import ORPHANED, Forks
from stockade.guest.link import Message
from stockade.guest.reactor import Reactor
from stockade.guest.supervisor import Supervisor

_OOM_SCORE = "/proc/self/oom_score_adj"


def main(settings: Message) -> NoReturn:
    channel = os.dup(0), os.dup(1)
    try:
        oom_score = _settle_in(settings)
        template = _start_template(settings)
        verdict = template.recv(65536) or wire.dumps({"problem": "it died as it loaded, perhaps for want of `memory`"})
    except OSError as error:
        verdict = wire.dumps({"problem": str(error)})
    os.write(channel[1], verdict + b"\n")
    if "ready" not in wire.loads(verdict) or not os.read(channel[0], 1):
        os._exit(1)
    Supervisor(channel, _OwnForks(template, settings), oom_score, settings).run()


def _settle_in(settings: Message) -> int:
    """Returns our oom_score_adj, which can be opened only while we are dumpable."""
    is_nested = settings.get("is_nested", False)  # in a hosted sandbox, which has a first process of its own
    if not (os.getpid() == 1 or is_nested) or 0 in (os.getuid(), os.getgid()):
        raise OSError("the guest must start as process 1, and not as root")
    nothing = os.open(os.devnull, os.O_RDWR)
    for number in range(3):
        os.dup2(nothing, number)
    os.close(nothing)
    is_fixed = is_nested and not _may_write(_OOM_SCORE)
    oom_score = os.open(os.devnull if is_fixed else _OOM_SCORE, os.O_RDWR)
    linux_unsafe.set_dumpable(False)
    linux_unsafe.forbid_new_privileges()
    for program in settings["filters"]:
        linux_unsafe.load_seccomp(program)
    for name, value in settings["rlimits"].items():
        rlimits.lower(getattr(resource, name), value)
    tags.set_tag(tags.UNTAGGED)
    os.umask(0o022)
    os.chdir("/")
    # The image and the engine have their own ideas of an environment. Only the image knows where its programs are.
    settings["env"]["PATH"] += ":" + os.environ.get("PATH", os.defpath)
    os.environ.clear()
    os.environ.update(settings["env"], **settings["template_env"])
    return oom_score


def _may_write(path: str) -> bool:
    """By trying, since `access` does not ask Landlock."""
    try:
        os.close(os.open(path, os.O_WRONLY))
    except PermissionError:
        return False
    return True


def _start_template(settings: Message) -> socket.socket:
    ours, theirs = descriptors.message_pair()

    def become_template() -> None:
        signal.set_wakeup_fd(-1)
        os.setsid()
        site.main()
        sys.path[0] = ""  # the working folder, whichever it comes to be; site has just fixed it at /
        forker = Forker.load(settings["preload"], theirs, shared=False)
        forker.add(Tenant(theirs))
        forker.run()

    with theirs:
        fork(become_template, keep=[theirs.fileno()])
    return ours


class _OwnForks(Forks):
    """Here the agent, or a memory kill, can end the template. The next request then loads another."""

    def __init__(self, template: socket.socket, settings: Message) -> None:
        super().__init__(Reactor(), template, namespaces=())
        self._settings = settings

    def request(self, given: Sequence[int], on_exit: Callable[[Exit, str], None]) -> None:
        if self._template.fileno() < 0:
            # The request waits in the socket, so a template that never loads holds up nothing else.
            self._template = _start_template(self._settings)
            self._template.setblocking(False)
            self.reactor.on_readable(self._template.fileno(), self._read_verdict)
        super().request(given, on_exit)

    def _read_verdict(self) -> None:
        """A template that failed hangs up next, so the verdict itself does not matter."""
        descriptors.receive(self._template)
        self.reactor.on_readable(self._template.fileno(), self._read)

    def _template_died(self) -> None:
        self.reactor.on_readable(self._template.fileno(), None)
        self._template.close()
        orphans, self._waiting = self._waiting, {}
        for on_exit in orphans.values():
            on_exit(Exit(ORPHANED, 0.0, 0), "")
