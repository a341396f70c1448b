"""What a tool call gives back to a model: text, and images that its API will take."""

import base64
import math
import struct
from dataclasses import dataclass, field

from stockade import runtime
from stockade.agents.scaling import scaled
from stockade.errors import ApprovalDenied, FileError, InvalidArgument, PolicyViolation, in_words
from stockade.results import Execution, Outcome
from stockade.sandbox.facades import AsyncSandbox
from stockade.sandbox.tools.model import ToolImage

LARGEST = 3 << 20  # 4 MiB in base64
LONGEST_SIDE = 2000  # Anthropic's API refuses more once a request has over 20 images
LIMITS = f"a whole PNG or JPEG of at most {LARGEST >> 20} MiB and {LONGEST_SIDE} pixels a side"

_PNG_START = b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR"
_PNG_END = b"IEND\xaeB`\x82"
_JPEG_START = b"\xff\xd8\xff"
_JPEG_END = b"\xff\xd9"
_JPEG_FRAMES = frozenset(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC}
_MOST_JPEG_SEGMENTS = 1000

# What a model can put right by calling differently. Any other error is for whoever runs the agent.
MISTAKES = (ApprovalDenied, FileError, InvalidArgument, PolicyViolation)
REFUSED = 126  # the exit code of what was not allowed to run
_TIMED_OUT = 124
_MOST_FIGURES = 8
_LONG = 10_000


class Figure(ToolImage):
    """An image within LIMITS. One that a model's API rejects would fail every later turn of the conversation."""

    @property
    def base64(self) -> str:
        return base64.b64encode(self.data).decode()

    @property
    def url(self) -> str:
        return f"data:{self.mime_type};base64,{self.base64}"


def looks_like_image(data: bytes) -> bool:
    return data.startswith((_PNG_START, _JPEG_START))


def as_figure(data: bytes, largest: float = LARGEST, longest_side: float = LONGEST_SIDE) -> Figure | None:
    """None if it is outside LIMITS. The type comes from the bytes, whatever the guest calls them; none is decoded."""
    if len(data) > largest:
        return None
    try:
        if data.startswith(_PNG_START) and data.endswith(_PNG_END):
            mime, sides = "image/png", struct.unpack_from(">II", data, len(_PNG_START))
        elif data.startswith(_JPEG_START) and _JPEG_END in data:
            mime, sides = "image/jpeg", _jpeg_sides(data)
        else:
            return None
    except struct.error:
        return None
    return Figure(data, mime) if all(0 < side <= longest_side for side in sides) else None


async def fitted(box: AsyncSandbox, data: bytes, largest: int = LARGEST) -> Figure | None:
    """as_figure(), of a smaller copy if need be."""
    if as_figure(data, math.inf, math.inf) and not as_figure(data, largest):
        data = await scaled(box, data, LONGEST_SIDE, largest)
    return as_figure(data, largest)


def _jpeg_sides(data: bytes) -> tuple[int, ...]:
    position = 2
    for _ in range(_MOST_JPEG_SEGMENTS):
        marker, length = struct.unpack_from(">xBH", data, position)
        if marker in _JPEG_FRAMES:
            return struct.unpack_from(">HH", data, position + 5)
        position += 2 + length
    return 0, 0


@dataclass(frozen=True)
class SharedFile:
    """A file for the user. Its content is the guest's, and is not to be trusted."""

    name: str  # letters, digits, "_", "." and "-", and neither of the last two first
    data: bytes = field(repr=False)
    mime_type: str


@dataclass(frozen=True)
class Reply:
    text: str
    figures: tuple[Figure, ...] = ()
    is_error: bool = False
    execution: Execution | None = field(default=None, repr=False)  # all of it, where `text` is an excerpt
    files: tuple[SharedFile, ...] = ()  # for the user, not the model

    def __post_init__(self) -> None:
        # Anthropic's API refuses a text block that is blank.
        object.__setattr__(self, "text", encodable(self.text) if self.text.strip() else "[only white space]")

    @property
    def is_plain_error(self) -> bool:
        """Anthropic's API refuses images in a result that is marked as an error. The text still tells of it."""
        return self.is_error and not self.figures


def encodable(text: str) -> str:
    """A file name that is not UTF-8 holds lone surrogates, which no API takes."""
    return text.encode(errors="backslashreplace").decode()


async def of_execution(box: AsyncSandbox, execution: Execution) -> Reply:
    images = [image for result in execution.results if (image := result.png or result.jpeg)]
    shown = tuple([figure for image in images[:_MOST_FIGURES] if (figure := await fitted(box, image))])
    is_long = len(execution.stdout) + len(execution.stderr) > _LONG  # redrawing it would hold up other sandboxes
    text = await runtime.in_thread(execution.__str__) if is_long else str(execution)
    if left_out := len(images) - len(shown):
        text += f"\n[{left_out} of the images left out: a call shows {_MOST_FIGURES}, each {LIMITS}.]"
    return Reply(text, shown, execution.outcome != Outcome.OK, execution)


def of_error(error: Exception) -> Reply:
    if isinstance(error, PolicyViolation | ApprovalDenied):
        return Reply(f"[refused] It did not run. {error}", is_error=True)
    return Reply(f"[error] {in_words(error)}", is_error=True)


def exit_code(execution: Execution) -> int:
    """For frameworks that want one even of a cell."""
    if execution.outcome == Outcome.TIMEOUT:
        return _TIMED_OUT
    return execution.exit_code or int(execution.outcome != Outcome.OK)
