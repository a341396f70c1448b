"""What the host asks of the driver, and what the driver answers. The host holds each answer to the types given here.

A request is a DATA frame on the driver's stdin. Its answer is a DATA frame on stdout, or a FAIL frame of text.
"""

from collections.abc import Sequence
from typing import Annotated, NamedTuple

from stockade.protocol.messages import Bounds


class Settings(NamedTuple):
    size: Sequence[int]
    browser: Sequence[str]  # its command line
    has_terminal: bool
    programs: Sequence[str]  # that must be installed


class Step(NamedTuple):
    """Exactly one of the first four is set."""

    move: Sequence[int] | None = None
    button: int | None = None
    keys: Sequence[int] | None = None  # keysyms
    pause: float | None = None  # seconds, counted once the program has read the input so far
    down: bool = False


class Prepare(NamedTuple):
    """Starts the X server and the window manager if need be, as every request does first."""


class Input(NamedTuple):
    steps: list[Step]


class Type(NamedTuple):
    keysyms: Sequence[int]
    for_person: bool = False  # then it waits for the input that they sent through VNC


class Release(NamedTuple):
    """Lifts every key and button."""


class Share(NamedTuple):
    vnc_port: int


class Capture(NamedTuple):
    """The answer is not JSON, but the content of a PNG's IDAT chunk."""

    region: Sequence[int]
    size: Sequence[int]


class Open(NamedTuple):
    url: str
    timeout: float


class PollPage(NamedTuple):
    """The answer is a Page, about the last Open."""


class Page(NamedTuple):
    remark: Annotated[str, Bounds(max_length=1000)] | None  # None while it loads


class FindPointer(NamedTuple):
    """The answer is a Pointer."""


class Pointer(NamedTuple):
    x: int
    y: int


class ListWindows(NamedTuple):
    """The answer is Windows."""


class Windows(NamedTuple):
    ids: list[int]


Request = Prepare | Input | Type | Release | Share | Capture | Open | PollPage | FindPointer | ListWindows
