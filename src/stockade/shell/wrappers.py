"""Lists every command in a text, through any number of wrappers: programs that run other programs."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from stockade.shell.grammar import simple_commands
from stockade.shell.words import MAX_DEPTH, Invocation, ShellSyntaxError, Word, joined, unknown_word

Options = dict[str, Word | None]

# Wrapped text is read again at each level, so the total is capped to keep the work linear.
_REREADINGS = 4
_FREE_CHARACTERS = 10_000

SHELLS = frozenset({"sh", "bash", "dash", "ash", "ksh", "mksh", "zsh", "rbash"})
STDIN_NAMES = ("-", "/dev/stdin", "/dev/fd/0", "/proc/self/fd/0")


@dataclass(frozen=True)
class _Wrapper:
    valued: str = ""  # options that take a value
    operands: int = 0  # how many come before the command
    script: str = ""  # options whose value is shell text
    inert: str = ""  # options with which it runs nothing
    assigns: bool = False  # takes NAME=value before the command
    joins: bool = False  # hands its operands to a shell as one text


_WRAPPERS = {
    "builtin": _Wrapper(),
    "busybox": _Wrapper(),
    "chroot": _Wrapper("--userspec --groups", operands=1),
    "chrt": _Wrapper(operands=1, inert="-p"),
    "command": _Wrapper(inert="-v -V"),
    "doas": _Wrapper("-u -C"),
    "env": _Wrapper("-u -C -a --unset --chdir --argv0", script="-S --split-string", assigns=True),
    "eval": _Wrapper(joins=True),
    "exec": _Wrapper("-a"),
    "fakeroot": _Wrapper("-l -s -i -b"),
    "flock": _Wrapper("-w -E --timeout --wait --conflict-exit-code", operands=1, script="-c --command"),
    "ionice": _Wrapper("-c -n --class --classdata", inert="-p -P -u"),
    "ltrace": _Wrapper("-e -o -p -s -u"),
    "nice": _Wrapper("-n --adjustment"),
    "nohup": _Wrapper(),
    "nsenter": _Wrapper("-t -S -G --target"),
    "parallel": _Wrapper("-j -n -N -a -I -S --jobs", joins=True),
    "pkexec": _Wrapper("--user"),
    "prlimit": _Wrapper("-p -o --pid"),
    "runuser": _Wrapper("-u -g -G -s --user", script="-c --command"),
    "script": _Wrapper(operands=1, script="-c --command"),
    "setpriv": _Wrapper("--reuid --regid --groups --inh-caps"),
    "setsid": _Wrapper(),
    "stdbuf": _Wrapper("-i -o -e --input --output --error"),
    "strace": _Wrapper("-a -b -e -E -I -o -O -p -P -s -S -u -X"),
    "su": _Wrapper("-s -g -G --shell", operands=1, script="-c --command"),
    "sudo": _Wrapper("-u -g -h -p -C -D -R -T -U -r -t --user --group --host --prompt --chdir", assigns=True),
    "taskset": _Wrapper(operands=1, inert="-p"),
    "time": _Wrapper("-f -o --format --output"),
    "timeout": _Wrapper("-k -s --kill-after --signal", operands=1),
    "toybox": _Wrapper(),
    "unshare": _Wrapper("-R -w -S -G --root --wd --setuid --setgid --propagation"),
    "watch": _Wrapper("-n --interval", joins=True),
    "xargs": _Wrapper("-a -d -E -I -L -n -P -s --arg-file --delimiter --max-args --max-procs --max-chars"),
    "xvfb-run": _Wrapper("-e -f -n -p -s -w --server-args"),
}
# Project tools, with the subcommand `run`.
_RUNNERS = {
    **dict.fromkeys(("conda", "mamba", "micromamba"), _Wrapper("-n -p --name --prefix --cwd")),
    **dict.fromkeys(("hatch", "pdm", "pipenv", "poetry"), _Wrapper()),
    "uv": _Wrapper("-p -w --python --with --extra --group --package --project --directory --env-file"),
}
_FIND_ACTIONS = ("-exec", "-execdir", "-ok", "-okdir")
_ASSIGNMENT = re.compile(r"([^=$`]+)=")


def invocations(command: str | Sequence[str]) -> list[Invocation]:
    """Every simple command that a shell string or an argument list could run, with wrappers before what they wrap."""
    if isinstance(command, str):
        return _flattened(simple_commands(command, 1, 0), len(command))
    words, line = [], 1
    for argument in command:
        words.append(Word(argument, line))
        line += argument.count("\n")
    return _flattened([Invocation(1, tuple(words))] if words else [], _size(words))


def _flattened(outermost: list[Invocation], size: int) -> list[Invocation]:
    allowance = _REREADINGS * size + _FREE_CHARACTERS

    def walk(commands: list[Invocation], depth: int) -> Iterator[Invocation]:
        nonlocal allowance
        for command in commands:
            yield command
            for inner in _wrapped_by(command):
                allowance -= _size([inner] if isinstance(inner, Word) else inner.words)
                if depth >= MAX_DEPTH or allowance < 0:
                    raise ShellSyntaxError("it is nested too deeply", command.line)
                yield from walk(_read(inner, command, depth) if isinstance(inner, Word) else [inner], depth + 1)

    return list(walk(outermost, 0))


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


@dataclass(frozen=True)
class ShellProgram:
    """Where a shell gets its program. With neither field, it reads stdin."""

    text: Word | None = None
    file: Word | None = None


def shell_program(command: Invocation) -> ShellProgram | None:
    """None when the shell runs nothing."""
    words, index, letters = command.words, 1, ""
    while index < len(words) and words[index].is_literal and words[index].text.startswith(("-", "+")):
        option = words[index].text
        index += 1
        if option in ("-", "--"):
            break
        if option in ("--version", "--help"):
            return None
        if option.startswith("--"):
            index += option in ("--rcfile", "--init-file")
        else:
            letters += option if option[0] == "-" or "c" in option else ""
            index += option.lower().count("o")
    operand = words[index] if index < len(words) else None
    if "c" in letters:
        return ShellProgram(text=operand) if operand else None
    if operand and "s" not in letters and operand.text not in STDIN_NAMES:
        return None if letters == "-n" else ShellProgram(file=operand)
    return ShellProgram(text=command.input_text)


def _wrapped_by(command: Invocation) -> Iterator[Invocation | Word]:
    """Gives the commands that this one starts. A word is shell text, still to be read."""
    name, arguments = command.name, command.words[1:]
    if name in SHELLS:
        if (program := shell_program(command)) and program.text:
            yield program.text
    elif name in _WRAPPERS:
        yield from _unwrapped(command, _WRAPPERS[name], arguments)
    elif name in _RUNNERS and command.arguments[:1] == ("run",):
        yield from _unwrapped(command, _RUNNERS[name], arguments[1:])
    elif name == "find":
        yield from _find_actions(command)
    elif name == "trap":
        operands = split_options(arguments, "")[1]
        if operands[1:] and operands[0].text != "-":
            yield operands[0]
    elif name == "alias":
        yield from (replace(word, text=word.text.partition("=")[2]) for word in arguments if "=" in word.text)


def _unwrapped(command: Invocation, wrapper: _Wrapper, words: tuple[Word, ...]) -> Iterator[Invocation | Word]:
    valued = f"{wrapper.valued} {wrapper.script}"
    options, rest = split_options(words, valued)
    if any(option in options for option in wrapper.inert.split()):
        return
    if rest and rest[0].text == "-":
        rest = rest[1:]
    rest = rest[wrapper.operands :]
    if wrapper.script:  # as in `flock FILE -c TEXT`
        later_options, rest = split_options(rest, valued)
        options |= later_options
    if any(word.may_split for word in words[: len(words) - len(rest)]):
        yield Invocation(command.line, (unknown_word(command.line),))
    if scripts := [script for option in wrapper.script.split() if (script := options.get(option))]:
        yield from (joined((script, *rest)) for script in scripts)
        return
    names = []
    for word in rest if wrapper.assigns else ():
        if not (assignment := _ASSIGNMENT.match(word.text)):
            break
        names.append(assignment[1])
    rest = rest[len(names) :]
    if rest and command.name == "xargs":
        rest = _with_input_as_arguments(rest, options)
    if rest:
        yield joined(rest) if wrapper.joins else Invocation(rest[0].line, rest, tuple(names), (), command.stdin)


def _with_input_as_arguments(words: tuple[Word, ...], options: Options) -> tuple[Word, ...]:
    if marker := options.get("-I") or options.get("--replace"):
        return _filled_in(words, marker.text)
    if "-i" in options or "--replace" in options:
        return _filled_in(words, "{}")
    return (*words, unknown_word(words[-1].line))


def _find_actions(command: Invocation) -> Iterator[Invocation]:
    action: list[Word] | None = None
    for word in (*command.words[1:], Word(";", command.line)):
        if action is None:
            action = [] if word.text in _FIND_ACTIONS else None
        elif word.text == ";" or (word.text == "+" and action and action[-1].text == "{}"):
            if action:
                yield Invocation(action[0].line, _filled_in(tuple(action), "{}"), stdin=command.stdin)
            action = None
        else:
            action.append(word)


def _filled_in(words: tuple[Word, ...], marker: str) -> tuple[Word, ...]:
    return tuple(replace(word, is_literal=False) if marker in word.text else word for word in words)


def split_options(words: tuple[Word, ...], valued: str, final: str = "") -> tuple[Options, tuple[Word, ...]]:
    """`valued` lists the options that take a value, as in "-u --user"; those in `final` also end the options."""
    takes_value, ends_options = valued.split(), final.split()
    options: Options = {}
    index = 0
    while index < len(words) and words[index].text.startswith("-") and words[index].text != "-":
        word = words[index]
        index += 1
        if word.text == "--":
            break
        if word.text.startswith("--"):
            name, has_value, value = word.text.partition("=")
            name = name if name in takes_value else next((o for o in takes_value if o.startswith(name)), name)
        else:
            value = ""
            for end, letter in enumerate(word.text[1:], 2):
                name = f"-{letter}"
                options[name] = None
                if name in takes_value:
                    value = word.text[end:]
                    break
            has_value = value
        options[name] = Word(value, word.line, word.is_literal) if has_value else None
        if name in takes_value and not has_value and index < len(words):
            options[name] = words[index]
            index += 1
        if name in ends_options:
            break
    return options, words[index:]
