"""Applies the shell rules to a command line."""

import sys

from stockade.analysis import rules
from stockade.analysis.report import UNKNOWN, Source, StdinLanguage, quoted
from stockade.shell import Invocation, ShellSyntaxError, Word, invocations
from stockade.shell.wrappers import SHELLS, STDIN_NAMES, shell_program, split_options


def read_shell(source: Source) -> None:
    code = source.code
    commands: list[Invocation] | None = None
    try:
        commands = invocations(code)
    except ShellSyntaxError as error:
        source.flag_unreadable(error.line, f"in the shell command, {quoted(str(error), 100)}")
    if _is_known_now(source, commands):
        source.draft.commands.append((source.outer_line(1), code))
    if isinstance(code, str) and "()" in code and (bomb := rules.FORK_BOMB_TEXT.search(code)):
        source.flag(1 + code.count("\n", 0, bomb.start()), rules.FORK_BOMB, bomb[1])
    for command in commands or ():
        _check_paths(source, command)
        if _is_unknown(command):
            source.flag(command.line, rules.UNKNOWN_PROGRAM, command.words[0].text)
        elif command.program:
            _check_program(source, command)


def _is_known_now(source: Source, commands: list[Invocation] | None) -> bool:
    """Whether the policy can judge it before the run: Python may fill in arguments, but not what is run."""
    has_gaps = any(UNKNOWN in part for part in ([source.code] if isinstance(source.code, str) else source.code))
    if not (source.is_spawned and has_gaps):
        return source.is_certain
    if commands is None or not source.is_certain:
        return False
    return not any(_is_unknown(each) or (_is_python(each) and UNKNOWN in each.arguments[:2]) for each in commands)


def _is_unknown(command: Invocation) -> bool:
    return command.program is None or UNKNOWN in command.program


def _is_python(command: Invocation) -> bool:
    return bool(rules.PYTHON.fullmatch(command.name))


def _check_paths(source: Source, command: Invocation) -> None:
    words = [each.target for each in command.redirections if not each.is_text]
    if command.name not in rules.ONLY_PRINT:
        pairs = zip(command.words, command.words[1:], strict=False)
        words += [
            word
            for before, word in pairs
            if before.text not in rules.EXCLUDING_OPTIONS and not word.text.startswith(rules.EXCLUDING_OPTIONS)
        ]
    for word in (*words, *command.values):
        if word.text.startswith(rules.SOCKET_DEVICES):
            source.flag(word.line, rules.CONNECTS, word.text)
        elif rules.is_sensitive(word.text, source.draft.project):
            source.flag(word.line, rules.SENSITIVE, word.text)


def _check_program(source: Source, command: Invocation) -> None:
    program = command.words[0].text
    folder = program.rpartition("/")[0]
    is_installed = rules.INSTALLED.fullmatch(folder) or folder == sys.executable.rpartition("/")[0]
    if ("/" in program and not is_installed) or ("/" not in program and program.endswith((".py", ".sh"))):
        source.flag(command.line, rules.SCRIPT_FILE, program)
    if command.arguments in rules.ASKS_ONLY:
        return
    if command.name in SHELLS:
        shell = shell_program(command)
        if shell and shell.file:
            _flag_script(source, shell.file)
        elif shell and not shell.text:
            _check_program_on_stdin(source, command, "shell")
        elif shell and shell.text and UNKNOWN in shell.text.text:
            source.flag(command.line, rules.EVALUATES, command.name)
    elif _is_python(command):
        _check_python(source, command)
    elif command.name in ("source", "."):
        if command.arguments and not rules.ACTIVATION_SCRIPT.fullmatch(command.arguments[0]):
            _flag_script(source, command.words[1])
    elif command.name == "eval":
        if not all(word.is_literal for word in command.words):
            source.flag(command.line, rules.EVALUATES, "eval")
    else:
        _check_tables(source, command.line, rules.VERSION_SUFFIX.sub("", command.name), command.words[1:])


def _check_tables(source: Source, line: int, name: str, arguments: tuple[Word, ...]) -> None:
    if name == "uv" and arguments and arguments[0].text in ("pip", "tool"):
        arguments = arguments[1:]
    risk = rules.PROGRAMS.get(name)
    if name in rules.SUBCOMMANDS and (operands := split_options(arguments, rules.LEADING_OPTIONS)[1]):
        risk = rules.SUBCOMMANDS[name].get(operands[0].text)
        name, arguments = f"{name} {operands[0].text}", operands[1:]
    if risk:
        source.flag(line, risk, name)
    for pattern, risk in rules.ARGUMENTS.get(name, ()):
        if pattern.search("".join(f" {word.text}" for word in arguments)):
            source.flag(line, risk, " ".join([name, *(word.text for word in arguments)]))


def _check_python(source: Source, command: Invocation) -> None:
    options, operands = split_options(command.words[1:], "-c -m -W -X --check-hash-based-pycs", final="-c -m")
    if code := options.get("-c"):
        _embed_python(source, command, code)
    elif module := options.get("-m"):
        if not module.is_literal or UNKNOWN in module.text:
            source.flag(command.line, rules.UNKNOWN_PROGRAM, module.text)
        elif risk := rules.RUN_MODULES.get(module.text):
            source.flag(command.line, risk, module.text)
        else:
            _check_tables(source, command.line, module.text, operands)
    elif operands and operands[0].text not in STDIN_NAMES:
        _flag_script(source, operands[0])
    elif code := command.input_text:
        _embed_python(source, command, code)
    elif "-V" not in options and "-h" not in options:
        _check_program_on_stdin(source, command, "script")


def _embed_python(source: Source, command: Invocation, code: Word) -> None:
    if not code.is_literal or UNKNOWN in code.text:
        source.flag(command.line, rules.EVALUATES, command.name)
    source.embed(code.text, "cell" if command.name.startswith("i") else "script", code.line).is_spawned = True


def _check_program_on_stdin(source: Source, command: Invocation, language: StdinLanguage) -> None:
    if command.stdin and command.stdin.operator == "<":
        _flag_script(source, command.stdin.target)
    elif command.stdin:
        source.flag(command.line, rules.RUNS_INPUT, command.name)
    elif source.is_spawned or source.draft.stdin_language not in (None, language):
        source.flag(command.line, rules.HIDDEN_CODE, command.name)
    else:
        source.draft.stdin_language = language


def _flag_script(source: Source, file: Word) -> None:
    source.flag(file.line, rules.EVALUATES if file.text.startswith("<(") else rules.SCRIPT_FILE, file.text)
