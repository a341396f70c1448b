"""What the reader finds."""

from dataclasses import dataclass, field, replace

MAX_DEPTH = 40


class ShellSyntaxError(ValueError):
    def __init__(self, message: str, line: int) -> None:
        super().__init__(message, line)
        self.line = line

    def __str__(self) -> str:
        return str(self.args[0])


@dataclass(frozen=True, slots=True)
class Word:
    text: str  # quotes removed, expansions as written
    line: int
    is_literal: bool = True  # no expansion, glob or brace
    is_quoted: bool = False
    may_split: bool = False  # could become several words, or none


def unknown_word(line: int) -> Word:
    return Word("$@", line, is_literal=False, may_split=True)


@dataclass(slots=True)
class Redirection:
    operator: str  # as written, or "|" for the reading end of a pipe
    target: Word  # a file, or the text of a here-document or here-string
    descriptor: str = ""
    writer: "Invocation | None" = field(default=None, repr=False, compare=False)  # the command before a pipe
    has_other_writers: bool = False  # as in `(a; b) | c`, where `b` is the writer

    @property
    def is_text(self) -> bool:
        return self.operator.startswith("<<")

    @property
    def is_stdin(self) -> bool:
        return self.descriptor == "0" or (not self.descriptor and self.operator.startswith("<"))


@dataclass(slots=True)
class Invocation:
    line: int
    words: tuple[Word, ...] = ()
    assignments: tuple[str, ...] = ()
    redirections: tuple[Redirection, ...] = ()  # those of a compound command go to its last simple one
    stdin: Redirection | None = None  # None when it is the caller's
    values: tuple[Word, ...] = ()  # what is assigned, or looped over

    @property
    def program(self) -> str | None:
        """Empty for a bare assignment or redirection; None when only known at run time."""
        if not self.words:
            return ""
        return self.words[0].text if self.words[0].is_literal else None

    @property
    def name(self) -> str:
        """The program without its folder."""
        return (self.program or "").rpartition("/")[2]

    @property
    def arguments(self) -> tuple[str, ...]:
        return tuple(word.text for word in self.words[1:])

    @property
    def input_text(self) -> Word | None:
        """What arrives on stdin, if the command line spells it out. It is not literal if more may come with it."""
        if self.stdin is None or self.stdin.writer is None:
            return _text_of(self.stdin)
        text = _output_of(self.stdin.writer)
        return replace(text, is_literal=False) if text and self.stdin.has_other_writers else text


def _text_of(source: Redirection | None) -> Word | None:
    return source.target if source and source.is_text else None


def _output_of(writer: Invocation) -> Word | None:
    said = writer.words[1:]
    if writer.name == "echo" and said and not any(word.text.startswith("-") or "\\" in word.text for word in said):
        return joined(said)
    return _text_of(writer.stdin) if writer.name == "cat" and not said else None


def joined(words: tuple[Word, ...]) -> Word:
    return Word(" ".join(word.text for word in words), words[0].line, all(word.is_literal for word in words))
