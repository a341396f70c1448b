"""Lists every command in a text, through any number of wrappers."""

from collections.abc import Sequence

from stockade.shell.grammar import simple_commands
from stockade.shell.model import MAX_DEPTH, Invocation, ShellSyntaxError, Word, unknown_word
from stockade.shell.wrappers import wrapped_by

# Wrapped text is read again at each level, so the total is capped to keep the work linear.
_REREADINGS = 4
_FREE_CHARACTERS = 10_000


def invocations(command: str | Sequence[str]) -> list[Invocation]:
    """Every simple command that a shell string or an argument list could run, with wrappers before what they wrap."""
    if isinstance(command, str):
        return _Flattener(len(command)).flatten(simple_commands(command, 1, 0))
    words, line = [], 1
    for argument in command:
        words.append(Word(argument, line))
        line += argument.count("\n")
    return _Flattener(_size(words)).flatten([Invocation(1, tuple(words))] if words else [])


class _Flattener:
    def __init__(self, size: int) -> None:
        self._allowance = _REREADINGS * size + _FREE_CHARACTERS

    def flatten(self, commands: list[Invocation], depth: int = 0) -> list[Invocation]:
        found = []
        for command in commands:
            found.append(command)
            for inner in wrapped_by(command):
                self._allowance -= _size([inner] if isinstance(inner, Word) else inner.words)
                if depth >= MAX_DEPTH or self._allowance < 0:
                    raise ShellSyntaxError("it is nested too deeply", command.line)
                found += self.flatten(_read(inner, command, depth) if isinstance(inner, Word) else [inner], depth + 1)
        return found


def _read(script: Word, wrapper: Invocation, depth: int) -> list[Invocation]:
    commands = simple_commands(script.text, script.line, depth + 1)
    if script != wrapper.input_text:
        for command in commands:
            command.stdin = command.stdin or wrapper.stdin
    if not script.is_literal:  # whatever is expanded into it is read as shell too
        commands.append(Invocation(script.line, (unknown_word(script.line),)))
    return commands


def _size(words: Sequence[Word]) -> int:
    return sum(len(word.text) + 1 for word in words)
