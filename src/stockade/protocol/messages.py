"""Every request, reply and notice that host and guest exchange.

On the wire each is a JSON object of its fields, with its class's name in lower case as `op`. The host holds whatever a
guest sends to the types and bounds that are given here.
"""

import stat
from collections.abc import Mapping, Sequence
from typing import Annotated, Literal, NamedTuple


class Bounds(NamedTuple):
    ge: float | None = None
    le: float | None = None
    max_length: int | None = None


Amount = Annotated[int, Bounds(ge=0, le=1 << 62)]
Seconds = Annotated[float, Bounds(ge=0, le=1e12)]
Path = Annotated[str, Bounds(max_length=20_000)]
Name = Annotated[str, Bounds(max_length=256)]
Sentence = Annotated[str, Bounds(max_length=5000)]


# Requests that run something. The reply to each is an Ending.


class Cell(NamedTuple):
    code: str
    kernel: int
    env: Mapping[str, str]
    timeout: float
    served_from: str | None = None  # where the server's kernel starts; it also makes results come as data
    language: str = "python"  # any other is that of a Jupyter kernel, or its name


class BashCell(NamedTuple):
    """A shell that starts with the variables, functions and folder that the last one of its `kernel` saved."""

    code: str
    kernel: int
    cwd: str | None
    env: Mapping[str, str]
    timeout: float


class Script(NamedTuple):
    source: str  # its bytes, as Latin-1
    args: Sequence[str]
    path: str | None  # None for a temporary file
    env: Mapping[str, str]
    timeout: float
    stdin: bool


class Command(NamedTuple):
    command: str | Sequence[str]
    cwd: str | None
    env: Mapping[str, str]
    timeout: float | None
    stdin: bool
    terminal: Sequence[int] | None = None  # columns and rows


class Bundle(NamedTuple):
    """A git bundle of the commits that `known` do not lead to comes as data. The reply is an Ending."""

    path: str
    known: Sequence[str]
    timeout: float = 120


class Helper(NamedTuple):
    """Starts an isolated Python that reads a bundle of Stockade's own code from its input."""


# Requests about files. Unless one says otherwise, its reply is Done.


class Read(NamedTuple):
    path: str
    limit: int


class Write(NamedTuple):
    path: str
    executable: bool | None = None  # None keeps the old file's mode
    attributes: Mapping[str, str] | None = None


class ReadMany(NamedTuple):
    """The data is frames of its own: for each name in turn, its content as DATA and then END, or else a FAIL."""

    path: str
    names: Sequence[str]  # below `path`


class WriteMany(NamedTuple):
    """Folders, files and links below `path`. The files' content follows, framed as for ReadMany."""

    path: str
    items: Sequence[tuple[str, int, str | None, int | None]]  # name, st_mode, a link's target, and mtime in ns to keep


class Stat(NamedTuple):
    """The reply is an Entry."""

    path: str
    detailed: bool = False


class List(NamedTuple):
    """Lists of Entry come as data, each folder right before its content."""

    path: str
    depth: int | None  # None for no limit
    detailed: bool = False
    closed: Sequence[str] = ()  # folders that are listed but not entered: a name anywhere, or "/" and a path


class Locate(NamedTuple):
    """The reply is a Location: where a write, move or removal would really land."""

    path: str
    follow: bool
    content: str | None = None  # as Latin-1, to compare with the file's


class Mkdir(NamedTuple):
    path: str


class Move(NamedTuple):
    path: str
    to: str


class Remove(NamedTuple):
    path: str


class Watch(NamedTuple):
    """Lists of Change come as data, until it is cancelled."""

    path: str
    recursive: bool
    entries: bool


# Requests about the sandbox itself.

Place = tuple[str, int, str]  # an address and port of the guest's loopback, and the host that they stand for


class Configure(NamedTuple):
    """The guest's side of the policy. It is the first request, since a spare is made before it has an owner."""

    env: Mapping[str, str]
    max_output: int
    modules: Sequence[str] | None
    commands: Sequence[str] | None
    lifetime: float
    watched: Sequence[str] = ()  # folders outside the workspace whose changed files are reported
    workdir: str = "/workspace"
    first_on_path: Sequence[str] = ()
    functions: str = ""  # the host's functions and tool servers that it may call, as JSON
    places: Sequence[Place] | None = None  # None where it has no network


class Reconfigure(NamedTuple):
    """Replaces the network's part of the environment, for later cells and programs."""

    env: Mapping[str, str]
    places: Sequence[Place] | None = None


class Expire(NamedTuple):
    lifetime: float  # from now


class Restart(NamedTuple):
    """It and Stop end the kernels of that number in every language."""

    kernel: int


class Stop(NamedTuple):
    kernel: int


class Measure(NamedTuple):
    """The reply is a Measurement."""


class Dial(NamedTuple):
    """Joins the stream to a server inside the sandbox. An empty piece of data says that it has connected."""

    host: str
    port: int


# The steps of snapshots and pauses. Unless one says otherwise, its reply is Carried.


class Survey(NamedTuple):
    """The reply is Surveyed."""


class PackFiles(NamedTuple):
    """The scratch space comes as data, less `mounts`, and of the `copies` only the entries that are named."""

    mounts: Sequence[str] = ()
    copies: Sequence[str] = ()
    changed: Sequence[str] = ()
    removed: Sequence[str] = ()


class UnpackFiles(NamedTuple):
    skipped: Sequence[str]
    boot_id: str = ""


class SaveKernel(NamedTuple):
    """Into the file that was handed over under the name `layer`, or else as data, pickled with `library`."""

    kernel: int
    layer: str | None = None
    known: Sequence[str] = ()  # the earlier layers that the host still has
    library: str = ""


class LoadKernel(NamedTuple):
    """From the files that were handed over under `token`, or else from the data that follows."""

    kernel: int
    layers: Sequence[tuple[str, int, int]] = ()  # each one's name, and its start and size in its file
    token: str = ""
    earlier_pids: Sequence[int] = ()
    reseeds: bool = True
    library: str = ""


class Freeze(NamedTuple):
    """The reply is Done."""

    is_frozen: bool


SnapshotRequest = Survey | PackFiles | UnpackFiles | SaveKernel | LoadKernel | Freeze
Runnable = Cell | BashCell | Script | Command
FileRequest = Read | Write | ReadMany | WriteMany | Stat | List | Locate | Mkdir | Move | Remove | Watch
Request = (
    Runnable
    | Bundle
    | Helper
    | FileRequest
    | Configure
    | Reconfigure
    | Expire
    | Restart
    | Stop
    | Measure
    | Dial
    | SnapshotRequest
)


# What the host may send on a stream that is open.


class Cancel(NamedTuple):
    pass


class Finish(NamedTuple):
    """Ends a connection, once what was sent before has been delivered."""


class Signal(NamedTuple):
    number: int


class Resize(NamedTuple):
    columns: int
    rows: int


class Mark(NamedTuple):
    """A watch echoes it as a Change, after all that has happened so far."""

    name: str


Control = Cancel | Finish | Signal | Resize | Mark


# What a guest may send.


class Connect(NamedTuple):
    """Opens a stream to one of the host's services."""

    service: Literal["proxy", "functions"]
    host: Name | None = None  # where the client knows of no proxy, and so will not say
    port: Annotated[int, Bounds(ge=0, le=65535)] = 0  # 0 asks only for the host's Places, which come as JSON


class Started(NamedTuple):
    pid: Amount


class Denied(NamedTuple):
    rule: Literal["modules", "commands"]
    target: Annotated[str, Bounds(max_length=200)]
    message: Annotated[str, Bounds(max_length=2000)]


Event = Started | Denied


class Done(NamedTuple):
    pass


class Failure(NamedTuple):
    errno: Annotated[str, Bounds(max_length=30)]
    message: Sentence


class Raised(NamedTuple):
    name: Annotated[str, Bounds(max_length=2000)]
    value: Annotated[str, Bounds(max_length=30_000)]
    traceback: Annotated[str, Bounds(max_length=130_000)]


ChangeKind = Literal["created", "modified", "deleted"]


class Ending(NamedTuple):
    duration: Seconds
    stopped_by: Literal["timeout", "cancel"] | None
    changes: Annotated[list[tuple[Path, ChangeKind, bool]], Bounds(max_length=1000)]  # the flag marks a folder
    changes_cut: bool
    status: Annotated[int, Bounds(ge=-128, le=255)] | None = None  # None for a cell whose kernel lives on
    cpu_time: Seconds = 0.0
    peak_memory: Amount = 0
    error: Raised | None = None
    out_of_memory: bool = False
    saw_memory_kill: bool = False
    truncated: bool = False
    state_kept: bool = True
    problem: Sentence = ""


EntryKind = Literal["file", "dir", "link", "other"]
_KINDS: dict[int, EntryKind] = {stat.S_IFREG: "file", stat.S_IFDIR: "dir", stat.S_IFLNK: "link"}


class Entry(NamedTuple):
    """In a detailed one, a link's `target` is its real path, and the rest describes that target if it exists."""

    name: Path
    mode: Annotated[int, Bounds(ge=0, le=0o177777)]  # with the bits for the type
    size: Amount
    modified: float
    target: Path | None = None
    leads_to: Path | None = None  # where a link ends up, if that is inside the listed folder
    unreadable: bool = False
    owner: Name = ""  # these three only in a detailed one
    group: Name = ""
    attributes: dict[str, str] | None = None
    changed: float = 0.0  # its ctime, which no program can set

    @property
    def kind(self) -> EntryKind:
        return _KINDS.get(stat.S_IFMT(self.mode), "other")


WatchedKind = Literal["create", "write", "remove", "rename", "chmod", "mark"]


class Change(NamedTuple):
    kind: WatchedKind
    name: Path
    entry: Entry | None = None


class Location(NamedTuple):
    path: Path
    exists: bool
    is_folder: bool
    holds_content: bool


class Measurement(NamedTuple):
    memory: Amount
    cpu_time: Seconds
    disk: Amount


Lost = Annotated[list[Sentence], Bounds(max_length=300)]
_MOST_LOST = 100


def as_lost(lines: Sequence[str]) -> list[str]:
    """Within the bounds of a message, also where a name is not UTF-8."""
    more = [f"and {len(lines) - _MOST_LOST:,} more"] * (len(lines) > _MOST_LOST)
    return [line.encode(errors="backslashreplace").decode()[:300] for line in lines[:_MOST_LOST]] + more


class Surveyed(NamedTuple):
    # Those that have run a cell, and how much memory only that process has.
    kernels: Annotated[list[tuple[Annotated[int, Bounds(ge=0, le=255)], Amount]], Bounds(max_length=256)]
    others: Lost  # processes
    boot_id: Name = ""


class Carried(NamedTuple):
    lost: Lost
    size: Amount = 0  # of an image
    needs: Amount = 0  # where its file was too small
    layers: Annotated[list[Name], Bounds(max_length=100)] = []  # noqa: RUF012  # that it refers to
    pid: Amount = 0
    problem: Sentence = ""


# Before the first frame.


class Settings(NamedTuple):
    """What a supervisor starts with."""

    env: dict[str, str]
    cpus: float
    unchanging: Sequence[str]  # paths that need no watching for changes
    # Where the host cannot count memory kills: the first of these files that exists has an `oom_kill` line.
    kill_counters: Sequence[str] = ()
    proxy_address: str = "127.0.0.1"


class Loaded(NamedTuple):
    """The fork server is ready."""


class NotLoaded(NamedTuple):
    problem: str
    blames_preload: bool = False
