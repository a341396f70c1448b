"""What a backend is. It starts the guest somewhere confined and destroys it; all else is written once."""

import socket
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar, Literal, NamedTuple

from stockade.errors import InvalidArgument, SandboxClosed
from stockade.policy import Mount, Policy
from stockade.policy.values import writable_workspace

_KEPT_FOR_PROCESSES = 20 << 20


class Copy(NamedTuple):
    """A host folder that the guest gets through an overlay. A backend with none gives an empty, writable folder."""

    host: str
    guest: str
    folder: str  # on the host, for the overlay's layers
    hidden: tuple[str, ...]  # paths in it
    replaced: tuple[tuple[str, str], ...]  # files in it, and the text that the guest gets instead
    writable: bool


# What a sandbox is made ready for. One for scripts can run cells too; one for commands may have no Python kernel.
Use = Literal["cells", "scripts", "commands"]


@dataclass(frozen=True)
class Spec:
    """The part of a policy that is built into the walls. Sandboxes with equal specs can use the same spares."""

    memory: int
    cpus: float
    processes: int
    disk: int
    max_file_size: int
    strict_limits: bool
    mounts: tuple[Mount, ...]  # outer ones first
    paths: tuple[str, ...] | None  # relative to /workspace
    preload: tuple[str, ...]
    packages: tuple[str, ...] | None
    image: str | None
    private_folders: tuple[str, ...]  # the caller's, which the guest must not see wherever they are
    cgroup: str | None  # STOCKADE_CGROUP, so that a spare made under another setting is not used
    max_lifetime: float  # for a backend whose engine must end the guest even if we cannot
    uses_network: bool  # whether the policy allows any domain
    desktop: bool  # whether the guest needs what an X server and a browser need
    copies: tuple[Copy, ...] = ()  # outer ones first
    shown: tuple[str, ...] = ()  # programs of the host's, for a backend that shows the host's system
    unshown: tuple[str, ...] = ()  # folders inside those
    learned: tuple[str, ...] = ()  # well-known libraries to load ahead, unseen
    use: Use = "cells"

    @property
    def listed_folders(self) -> list[str] | None:
        """`paths`, as the guest sees them, and the copies beside them."""
        if self.paths is None:
            return None
        copied = [each.guest for each in self.copies if each.writable and each.guest.startswith("/workspace/")]
        return list(dict.fromkeys([*writable_workspace(self.paths), *copied]))

    @property
    def room_for_files(self) -> int:
        """Files may not take all of the memory, or a full disk would kill the supervisor and every new kernel."""
        return min(self.disk, (self.memory - _KEPT_FOR_PROCESSES) * 4 // 5)

    @property
    def most_files(self) -> int:
        """Each file also costs memory that its size does not show: its inode, and its place in our index."""
        spare = self.memory - _KEPT_FOR_PROCESSES - self.room_for_files
        return min(self.room_for_files // 4096 + 64, spare // 2048)


class Instance(ABC):
    """A running guest."""

    backend: str  # the name of the one that runs it, which "auto" leaves open until now
    stream: socket.socket  # the channel, which takes it over
    limits: Mapping[str, str]  # what holds each limit
    host_pid: int | None = None  # where the guest has a kernel of its own: the process in or below which that runs
    shows_host: bool = False  # whether the guest's programs are this host's own
    overlaid: Collection[str] = ()  # the guest paths of the copies that it gave as overlays
    notices_changed_mounts: bool = False  # in is_stale(), so that one with mounts can be a spare
    no_overlay: str | None = None  # why it gave one as an empty folder, where it has overlays
    handover: socket.socket | None = None  # where the guest can be sent open files, as exact snapshots need
    no_ctrl_c: str | None = None  # the cause and the cure, where a terminal would not turn Ctrl-C into a signal
    no_ports: str | None = None  # the cause and the cure, where the guest has no IP sockets
    root: str = ""  # the host folder under which its own folders lie, where it has no root of its own
    weaknesses: Sequence[str] = ()  # beside the native backend's walls
    ending: SandboxClosed | None = None  # why it ended, where the engine says; set before the stream is closed

    @abstractmethod
    async def destroy(self) -> None:
        """Ends every process of the guest, whatever state it is in. Called once."""

    def placed(self, path: str) -> str:
        """Where the guest's programs find what a request would call `path`."""
        return path

    def memory_kills(self) -> int:
        """How many processes the memory limit has killed so far, by the host's own count."""
        return 0

    def is_over_disk(self) -> bool:
        """Where a watchdog holds `disk`, and so may have killed a process for it."""
        return False

    async def open_read_only(self, path: str) -> int:
        """Where there is a `handover`: a host's file, on a mount through which it cannot be changed."""
        raise NotImplementedError

    def is_stale(self) -> bool:
        """Whether a spare was made from something that has since been replaced."""
        return False

    def expect_work(self) -> None:  # noqa: B027
        """A hint that an execution is about to start."""

    def expect_stillness(self, is_frozen: bool) -> None:  # noqa: B027
        """Before the guest stops its processes for a pause, and after it has let them go on."""


@dataclass(frozen=True)
class Backend(ABC):
    name: ClassVar[str]
    takes_image: ClassVar[bool] = True
    spares: int = 2

    def __post_init__(self) -> None:
        if type(self.spares) is not int or not 0 <= self.spares <= 1000:
            raise InvalidArgument(f"spares must be a whole number from 0 to 1000, not {self.spares!r}.")

    @abstractmethod
    async def start(self, spec: Spec) -> Instance:
        """Raises BackendUnavailable if any protection in `spec` cannot be had."""

    @property
    def needs_host_packages(self) -> bool:
        """Whether a guest that names no image or packages has those of the caller's Python."""
        return not self.takes_image

    def require_tools(self, policy: Policy) -> None:
        """For a guest that names no image. Raises PolicyError if it would get a Python that lacks its profile's."""
        if self.needs_host_packages:
            policy.require_tools()

    def for_many(self, concurrency: int) -> "Backend":
        """The backend for a long run of short sandboxes. If it is another object, the caller shuts that down."""
        return self

    async def shut_down(self) -> None:  # noqa: B027
        """Releases what outlasts single sandboxes. Called as the process exits."""
