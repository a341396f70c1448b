"""The `modules` and `commands` rules. The gate applies them before a run and the guest while it runs."""

import sys
from collections.abc import Sequence

from stockade.shell import Invocation, ShellSyntaxError, invocations

# The part of the standard library that starts programs, opens connections or runs code by name.
_NOT_HARMLESS = frozenset(
    """
    antigravity asyncore asynchat bdb cgi code codeop ctypes ensurepip fcntl ftplib http.client http.server idlelib
    imaplib imp importlib marshal multiprocessing nntplib nt pdb pipes pkgutil poplib posix pty pydoc resource runpy
    smtpd smtplib socket socketserver ssl subprocess telnetlib urllib.request urllib.robotparser venv webbrowser
    winreg wsgiref xmlrpc zipimport
    """.split()  # noqa: SIM905
)
_ALWAYS = (
    "__future__",
    "__main__",
    "importlib.metadata",
    "importlib.resources",
    "IPython.display",
    "IPython.core.display",
)
_PART_OF = {"mpl_toolkits": "matplotlib", "pylab": "matplotlib"}

_SYSTEM_FOLDERS = ("/bin", "/usr/bin", "/usr/local/bin")
# Each of these can make an allowed name run some other program.
_REDIRECTING = ("PATH", "BASH_ENV", "ENV", "SHELLOPTS", "PS4")
_REDIRECTING_PREFIXES = ("LD_", "BASH_FUNC_")

Refusal = tuple[str, str]  # what was refused, and a sentence that says what is allowed instead


def module_refusal(name: str, allowed: Sequence[str]) -> Refusal | None:
    """`name` is dotted; for `from a import b` it is "a.b"."""
    parts = name.split(".")
    parts[0] = _PART_OF.get(parts[0], parts[0]) if parts[0] not in allowed else parts[0]
    lineage = [".".join(parts[: count + 1]) for count in range(len(parts))]
    if any(each in allowed or each in _ALWAYS for each in lineage):
        return None
    risky = next((each for each in lineage if each in _NOT_HARMLESS), None)
    is_standard = parts[0] in sys.stdlib_module_names and not parts[0].startswith("_")
    if is_standard and risky is None:
        return None
    target = risky or (name if any(each.startswith(f"{parts[0]}.") for each in allowed) else parts[0])
    others = f"{', '.join(allowed)} and " if allowed else "only "
    return target, f"The policy's `modules` rule refuses `{target}`. Allowed: {others}the harmless standard library."


def command_refusal(command: str | Sequence[str], allowed: Sequence[str]) -> Refusal | None:
    try:
        found = invocations(command)
    except ShellSyntaxError as error:
        return _refused_command("a command that cannot be read", allowed, f" ({error})")
    for invocation in found:
        if refusal := variable_refusal(invocation.assignments, allowed):
            return refusal
        if not _is_allowed(invocation, allowed):
            unnamed = "a program named only at run time" if invocation.program is None else "a bare redirection"
            return _refused_command(invocation.program or unnamed, allowed)
    return None


def variable_refusal(names: Sequence[str], allowed: Sequence[str]) -> Refusal | None:
    for name in names:
        if name in _REDIRECTING or name.startswith(_REDIRECTING_PREFIXES):
            return _refused_command(f"setting {name}", allowed, ", which could change what a name runs")
    return None


def _is_allowed(invocation: Invocation, allowed: Sequence[str]) -> bool:
    program = invocation.program
    if not program or not allowed:
        return bool(allowed and program == "" and invocation.assignments)
    folder, _, name = program.rpartition("/")
    if folder in _SYSTEM_FOLDERS or program == sys.executable:
        program = name
    if program in allowed or invocation.program in allowed or program == "cd":
        return True
    is_python = program in ("python", "python3")
    return is_python and invocation.arguments[:1] == ("-m",) and "".join(invocation.arguments[1:2]) in allowed


def _refused_command(target: str, allowed: Sequence[str], why: str = "") -> Refusal:
    target = target[:200]
    instead = f"Allowed: {', '.join(allowed)}." if allowed else "No command is allowed."
    return target, f"The policy's `commands` rule refuses {target!r}{why}. {instead}"
