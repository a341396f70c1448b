"""What the caller tells the jail's processes, what they tell each other, and what they answer."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from stockade.protocol.messages import Loaded, NotLoaded, Settings
from stockade.protocol.wire import Descriptor

LONGEST_ORDER = 60_000
# The first byte on a new sandbox's channel. BUILT carries Handles, and FAILED is followed by the cause.
BUILT, FAILED = b"+", b"-"
# To a keeper, for its watchdog.
EXPECT_WORK, FROZEN, THAWED = b"w", b"f", b"t"
ENDED = b"e"  # from a keeper, once no process of the guest's is left
DEVICES = tuple(f"/dev/{name}" for name in ("null", "zero", "full", "random", "urandom", "tty"))
BARE = "STOCKADE_BARE"  # while it is set, a warden's Python leaves out the packages


class View(NamedTuple):
    """The read-only root."""

    python: str
    binds: Mapping[str, str | None]  # a guest path, and the host path shown there or None for an empty folder
    links: Mapping[str, str]
    files: Mapping[str, bytes]
    overlaid: Sequence[str]  # those of `files` that a bind or the scratch space would cover
    covered: Sequence[str]  # binds and files that lie in the scratch space, and so are put back after it
    covered_links: Mapping[str, str]


class Filters(NamedTuple):
    """The seccomp programs of `linux.seccomp`."""

    allowlist: bytes
    refusals: bytes
    fork_server: bytes
    sandbox: bytes
    pinned: bytes
    watched: bytes
    on_disk: bytes
    first_process: bytes


class Loads(NamedTuple):
    """What a fork server imports."""

    preload: Sequence[str]
    learned: Sequence[str] = ()
    use: str = "cells"  # for "scripts" it leaves out IPython, and for "commands" there is no fork server


class JailOrder(NamedTuple):
    """To the anchor, as it starts."""

    guest_id: int | None  # on the host; None where the guest is the caller's own user
    view: View
    filters: Filters
    inotify_limits: Mapping[str, int]
    loads: Loads
    env: Mapping[str, str]  # the fork server's


class ForkServerOrder(NamedTuple):
    """From the zygote to the fork server, as it starts."""

    loads: Loads
    filters: Filters


class Scratch(NamedTuple):
    """The one tmpfs behind all the writable folders."""

    size: int
    files: int
    paths: Sequence[str] | None = None  # if given, the rest of /workspace is read-only
    folders: Sequence[str] = ()  # further ones, at which an image may have nothing to mount on


class MountPoint(NamedTuple):
    path: str
    is_folder: bool
    writable: bool
    tree: Descriptor | None  # from the mount helper; None for an empty folder of the scratch space
    is_shared: bool = True  # with the host. Through an overlay, a socket or a pipe leads nowhere


class Limits(NamedTuple):
    processes: int
    max_file_size: int
    data: int | None  # RLIMIT_DATA, where only the watchdog holds `memory`
    cores: Sequence[int] | None  # where affinity holds `cpus`
    is_on_disk: bool = False  # whether it writes to an overlay, whose size is only watched


class Size(NamedTuple):
    """What the guest's /sys says of its limits. Nothing here holds them."""

    files: Mapping[str, str]
    # The host's cgroup hierarchies: a folder, and the controllers of a v1 hierarchy or "" for v2.
    shared_cgroups: Mapping[str, str]  # the sandbox has no cgroup of its own in these, so `files` cover them
    own_cgroups: Mapping[str, str]


class SandboxOrder(NamedTuple):
    """To the zygote, for each sandbox."""

    channel: Descriptor  # first, since the zygote may have to report on it without reading the order
    handover: Descriptor  # on which the caller sends the files of snapshots' images
    cgroups: list[Descriptor]
    scratch: Scratch
    mounts: list[MountPoint]
    limits: Limits
    size: Size
    settings: Settings


class Handles(NamedTuple):
    """By which the caller ends and watches a sandbox. They are opened before any of the agent's code runs."""

    first_process: int  # a pidfd
    proc: int
    scratch: int


class Registration(NamedTuple):
    """From a new supervisor to the fork server: the walls of every interpreter that it asks for on `line`."""

    line: Descriptor
    cgroups: list[Descriptor]
    rulesets: list[Descriptor]
    limits: Limits


class Standalone(NamedTuple):
    """To the first process of a container or a VM."""

    settings: Settings
    fork_server_env: Mapping[str, str]  # over the guest's, while `preload` loads
    preload: Sequence[str]
    rlimits: Mapping[str, int]  # by their names in `resource`
    filters: Sequence[bytes] = ()
    is_nested: bool = False  # in a hosted sandbox, which has a first process of its own


class BrokerFilters(NamedTuple):
    shared: Sequence[bytes]  # for the warden and all below it
    guest: Sequence[Sequence[bytes]]  # by whether a watchdog holds `memory`, and then whether affinity holds `cpus`
    numbers: Mapping[str, int]  # of the calls that go to the broker


class WardenOrder(NamedTuple):
    """To the warden, as it starts."""

    folder: str
    version: int  # of Landlock
    readable: Sequence[str]
    tops: Sequence[str]  # a few folders that hold all of those, and no sandbox's files
    devices: Sequence[str]
    capabilities: Sequence[int]  # that a guest keeps
    filters: BrokerFilters
    packages: Sequence[str]
    preload: Sequence[str]
    may_load: bool  # whether the packages may run before a guest is confined


class KeeperOrder(NamedTuple):
    """To the warden, for each sandbox."""

    channel: Descriptor
    line: Descriptor  # the sandbox ends with it
    cgroups: list[Descriptor]
    root: str
    user: int | None  # None for the caller's own
    folders: Sequence[str]  # to make
    rooted: Sequence[str]  # the guest's paths that stand for folders under `root`
    writable: Sequence[str]
    scratch: Scratch
    limits: Limits
    watched: tuple[int | None, float | None]  # `memory` and `cpus`, where a watchdog holds them
    own_files: Mapping[str, str]
    settings: Settings


class Fetch(NamedTuple):
    """To the mount helper. It answers on `reply_to`, with Fetched or Refused."""

    reply_to: Descriptor
    path: str
    writable: bool
    guest_id: int | None  # whose the files of the path's owner become
    layers: str | None = None  # if given, the path is an overlay's lowest layer, and these are the others


class RemoveAtExit(NamedTuple):
    """To the mount helper."""

    cgroups: Sequence[str]


class Fetched(NamedTuple):
    tree: Descriptor


class Anchored(NamedTuple):
    """From the anchor, which now waits for its id maps and its cgroup."""

    mount_helper: int  # its pid


class Refused(NamedTuple):
    """The host's kernel refused a step."""

    errno: int | None
    problem: str


Progress = Anchored | Refused | Loaded | NotLoaded
