"""What a tool call gives back to a model."""

from dataclasses import dataclass, field

from stockade.agents import figures
from stockade.agents.figures import Figure
from stockade.errors import ApprovalDenied, FileError, InvalidArgument, PolicyViolation, in_words
from stockade.results import Execution, Outcome

# What a model can put right by calling differently. Any other error is for whoever runs the agent.
MISTAKES = (ApprovalDenied, FileError, InvalidArgument, PolicyViolation)
REFUSED = 126  # the exit code of what was not allowed to run
_TIMED_OUT = 124
_MOST_FIGURES = 8


@dataclass(frozen=True)
class Reply:
    text: str
    figures: tuple[Figure, ...] = ()
    is_error: bool = False
    execution: Execution | None = field(default=None, repr=False)  # all of it, where `text` is an excerpt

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


def of_execution(execution: Execution) -> Reply:
    images = [image for result in execution.results if (image := result.png or result.jpeg)]
    shown = tuple(figure for image in images[:_MOST_FIGURES] if (figure := figures.as_figure(image)))
    text = str(execution)
    if left_out := len(images) - len(shown):
        text += f"\n[{left_out} of the images left out: a call shows {_MOST_FIGURES}, each {figures.LIMITS}.]"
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
