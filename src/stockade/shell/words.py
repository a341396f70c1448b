"""What the reader finds, and how it reads one word: quotes, escapes and expansions."""

import abc
import bisect
import contextlib
import functools
import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

MAX_DEPTH = 40

_PLAIN = re.compile(r"[^ \t\n;&|()<>'\"\\$`]+")
_PLAIN_IN_QUOTES = re.compile(r'[^"\\$`]+')
_PARAMETER = re.compile(r"\$(?:[A-Za-z_][A-Za-z0-9_]*|[0-9@*#?$!-])")
_BACKTICKS = re.compile(r"`((?:[^`\\]|\\.)*+)`", re.DOTALL)
_ANSI_STRING = re.compile(r"\$'((?:[^'\\]|\\.)*+)'", re.DOTALL)
_ANSI_ESCAPE = re.compile(r"\\([0-7]{1,3}|x[0-9a-fA-F]{1,2}|u[0-9a-fA-F]{1,4}|U[0-9a-fA-F]{1,8}|c.|.)", re.DOTALL)
_ANSI_LETTERS = dict(zip("abeEfnrtv\\'\"?", "\a\b\x1b\x1b\f\n\r\t\v\\'\"?", strict=True))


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


@dataclass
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
        text = self.stdin.writer._output
        return replace(text, is_literal=False) if text and self.stdin.has_other_writers else text

    @functools.cached_property  # any number of commands may read from one pipe
    def _output(self) -> Word | None:
        said = self.words[1:]
        if self.name == "echo" and said and not any(word.text.startswith("-") or "\\" in word.text for word in said):
            return joined(said)
        return _text_of(self.stdin) if self.name == "cat" and not said else None


def _text_of(source: Redirection | None) -> Word | None:
    return source.target if source and source.is_text else None


def joined(words: tuple[Word, ...]) -> Word:
    return Word(" ".join(word.text for word in words), words[0].line, all(word.is_literal for word in words))


class WordReader(abc.ABC):
    """Commands inside a word are left to the grammar, which is a subclass."""

    def __init__(self, text: str, first_line: int, depth: int, found: list[Invocation]) -> None:
        self.text = text
        self.position = 0
        self.depth = depth
        self.found = found
        self._first_line = first_line
        self._newlines = [match.start() for match in re.finditer("\n", text)]

    @abc.abstractmethod
    def read_script(self) -> None:
        """Reads commands to the end of the text."""

    @abc.abstractmethod
    def read_substitution(self) -> None:
        """Reads commands up to and including the closing parenthesis."""

    @property
    def line(self) -> int:
        return self._first_line + bisect.bisect_left(self._newlines, self.position)

    def error(self, message: str) -> ShellSyntaxError:
        return ShellSyntaxError(message, self.line)

    def at(self, prefix: str | tuple[str, ...]) -> bool:
        return self.text.startswith(prefix, self.position)

    def take(self, prefix: str) -> bool:
        if is_there := self.at(prefix):
            self.position += len(prefix)
        return is_there

    def take_match(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        if match := pattern.match(self.text, self.position):
            self.position = match.end()
        return match

    @contextlib.contextmanager
    def nested(self) -> Iterator[None]:
        if self.depth >= MAX_DEPTH:
            raise self.error("it is nested too deeply")
        self.depth += 1
        yield
        self.depth -= 1

    def reader_of(self, text: str, line: int) -> "WordReader":
        return type(self)(text, line, self.depth + 1, self.found)

    def add_unknown_command(self) -> None:
        self.found.append(Invocation(self.line, (unknown_word(self.line),)))

    def read_word(self) -> Word | None:
        line, start = self.line, self.position
        parts: list[str] = []
        unquoted: list[str] = []
        is_literal, is_quoted, may_split = True, False, False
        while True:
            before = self.position
            if plain := self.take_match(_PLAIN):
                parts.append(plain[0])
                unquoted.append(plain[0])
            elif self.take("\\\n"):
                continue
            elif self.take('"') or self.take('$"'):
                text, has_no_expansion = self.read_expanding_text(closer='"')
                parts.append(text)
                is_quoted, is_literal = True, is_literal and has_no_expansion
                may_split = may_split or (not has_no_expansion and "@" in text)
            elif (quoted := self._read_quoted_literal()) is not None:
                parts.append(quoted)
                is_quoted = True
            elif self._read_process_substitution() or self._read_expansion(in_quotes=False):
                parts.append(self.text[before : self.position])
                is_literal, may_split = False, True
            elif self.take("$"):
                parts.append("$")
            else:
                break
        if self.position == start:
            return None
        if _is_pattern("".join(unquoted)):
            is_literal, may_split = False, True
        return Word("".join(parts), line, is_literal, is_quoted, may_split)

    def read_expanding_text(self, closer: str = "") -> tuple[str, bool]:
        """Reads the inside of double quotes, or a here-document. Also says whether it is literal."""
        parts: list[str] = []
        is_literal = True
        while self.position < len(self.text):
            before = self.position
            if closer and self.take(closer):
                return "".join(parts), is_literal
            if self.take("\\\n"):
                continue
            if self.at(("\\$", "\\`", "\\\\")) or (closer and self.at('\\"')):
                before += 1
                self.position += 2
            elif self._read_expansion(in_quotes=True, in_document=not closer):
                is_literal = False
            elif not self.take_match(_PLAIN_IN_QUOTES):
                self.position += 1
            parts.append(self.text[before : self.position])
        if closer:
            raise self.error("a double quote is never closed")
        return "".join(parts), is_literal

    def read_arithmetic(self, opener: str = "(", closer: str = "))") -> None:
        """Single quotes protect nothing here."""
        unclosed = 0
        with self.nested():
            while unclosed or not self.take(closer):
                if self._read_expansion(in_quotes=True):
                    continue
                character = self.text[self.position : self.position + 1]
                unclosed += (character == opener) - (character == closer[0])
                if not character or unclosed < 0:
                    raise self.error("arithmetic is never closed; write nested subshells as `( (`")
                self.position += 2 if character == "\\" else 1

    def _read_quoted_literal(self) -> str | None:
        if self.take("\\"):
            escaped = self.text[self.position : self.position + 1]
            self.position += len(escaped)
            return escaped or "\\"
        if match := self.take_match(_ANSI_STRING):
            return _ANSI_ESCAPE.sub(_unescaped, match[1]).partition("\0")[0]
        if not self.at(("'", "$'")):
            return None
        end = self.text.find("'", self.position + 1)
        if end < 0 or self.at("$"):
            raise self.error("a single quote is never closed")
        start, self.position = self.position + 1, end + 1
        return self.text[start:end]

    def _read_process_substitution(self) -> bool:
        if is_there := self.take("<(") or self.take(">("):
            self.read_substitution()
        return is_there

    def _read_expansion(self, in_quotes: bool, in_document: bool = False) -> bool:
        if not self.at(("$", "`")):
            return False
        if self.at(("$\\\n", "$(\\\n(")):
            raise self.error("an expansion is split across lines")
        if self.at("`"):
            self._read_backticks(in_quotes and not in_document)
        elif self.take("$(("):
            self.read_arithmetic()
        elif self.take("$["):
            self.read_arithmetic("[", "]")
        elif self.take("$("):
            self.read_substitution()
        elif self.take("${"):
            with self.nested():
                self._read_braced_parameter(in_quotes)
        else:
            return bool(self.take_match(_PARAMETER))
        return True

    def _read_backticks(self, in_quotes: bool) -> None:
        line = self.line
        if not (match := self.take_match(_BACKTICKS)):
            raise self.error("a backtick is never closed")
        self.reader_of(re.sub(r'\\([$`\\"])' if in_quotes else r"\\([$`\\])", r"\1", match[1]), line).read_script()

    def _read_braced_parameter(self, in_quotes: bool) -> None:
        if self.at((" ", "\t", "\n", "|")):
            raise self.error("`${ command; }` is not supported")
        while not self.take("}"):
            if self.position >= len(self.text):
                raise self.error("a `${` is never closed")
            if self.take("@P"):  # expands the value as a prompt, which runs its substitutions
                self.add_unknown_command()
            elif self.take('"'):
                self.read_expanding_text(closer='"')
            elif (quoted := self._read_quoted_literal()) is not None:
                # Whether these quotes count depends on the operator and the shell, so assume that they don't.
                if in_quotes and len(quoted) > 1 and "}" in quoted:
                    raise self.error("a quoted `}` inside `${...}` is ambiguous")
                if "$(" in quoted or (len(quoted) > 1 and "`" in quoted):
                    self.reader_of(quoted, self.line).read_expanding_text()
            elif not (self._read_process_substitution() or self._read_expansion(in_quotes)):
                self.position += 1


def _is_pattern(unquoted: str) -> bool:
    in_braces = unquoted.partition("{")[2].rpartition("}")[0]
    has_glob = "*" in unquoted or "?" in unquoted or "]" in unquoted.partition("[")[2]
    return has_glob or "," in in_braces or ".." in in_braces


def _unescaped(match: re.Match[str]) -> str:
    escape = match[1]
    if escape[0] in "01234567":
        return chr(int(escape, 8) & 0xFF)
    if len(escape) == 1:
        return _ANSI_LETTERS.get(escape, match[0])
    return chr(ord(escape[1]) & 0x1F if escape[0] == "c" else min(int(escape[1:], 16), 0x10FFFF))
