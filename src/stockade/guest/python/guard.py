"""Applies `modules` and `commands` to the agent's code as it runs. Libraries' own imports and programs pass.

This is a guardrail: it lives in the agent's own process, and code that sets out to get around it can.
"""

import builtins
import importlib
import os
import sys
from collections.abc import Mapping, Sequence
from types import FrameType, ModuleType
from typing import Any, Literal

from stockade import rules
from stockade.guest.python.reporter import Reporter, is_installed, is_the_agents
from stockade.protocol import wire
from stockade.protocol.bundle import FILENAME_PREFIX
from stockade.protocol.messages import Denied

_SHELLS = ("/bin/sh", "/bin/bash")
# Where each event holds the program and its argument list.
_SPAWNING = {"subprocess.Popen": (0, 1), "os.exec": (0, 1), "os.posix_spawn": (0, 1), "os.spawn": (1, 2)}
# These standard modules run fixed programs of their own choosing, such as uname.
_ASKING_FOR_THEMSELVES = ("platform", "uuid")
_OTHER_SPAWNING = ("os.system", "pty.spawn")


_rules: dict[str, Sequence[str] | None] = {}  # a restored kernel has its hooks already, and gets other rules


def install(reporter: Reporter, modules: Sequence[str] | None, commands: Sequence[str] | None) -> None:
    for name, allowed, guard in (("modules", modules, _guard_imports), ("commands", commands, _guard_commands)):
        if allowed is not None and name not in _rules:
            guard(reporter)
        if allowed is not None or name in _rules:
            _rules[name] = allowed


def _guard_imports(reporter: Reporter) -> None:
    real_import, real_import_module = builtins.__import__, importlib.import_module

    def check(name: str) -> None:
        if (allowed := _rules.get("modules")) is not None and (refusal := rules.module_refusal(name, allowed)):
            _report(reporter, "modules", refusal)
            raise ImportError(refusal[1], name=name)

    def guarded_import(
        name: str,
        globals: Mapping[str, object] | None = None,
        locals: Mapping[str, object] | None = None,
        fromlist: Sequence[str] | None = (),
        level: int = 0,
    ) -> ModuleType:
        # C code imports with an empty list, on top of whichever frame happened to call it.
        from_c = fromlist == [] and globals is locals and globals is not None
        if not level and not from_c and _runs_agent_code(sys._getframe().f_back):
            for member in fromlist or ("*",):
                check(name if member == "*" else f"{name}.{member}")
        return real_import(name, globals, locals, fromlist or (), level)

    def guarded_import_module(name: str, package: str | None = None) -> ModuleType:
        if not name.startswith(".") and _runs_agent_code(sys._getframe().f_back):
            check(name)
        return real_import_module(name, package)

    builtins.__import__ = guarded_import
    importlib.__import__ = guarded_import
    importlib.import_module = guarded_import_module


def _guard_commands(reporter: Reporter) -> None:
    def hook(event: str, arguments: tuple[Any, ...]) -> None:
        if event not in _SPAWNING and event not in _OTHER_SPAWNING:
            return
        if (allowed := _rules.get("commands")) is None or _is_a_librarys_doing(sys._getframe().f_back):
            return
        if refusal := rules.command_refusal(_command_of(event, arguments), allowed):
            _report(reporter, "commands", refusal)
            raise PermissionError(refusal[1])

    sys.addaudithook(hook)


def _command_of(event: str, arguments: tuple[Any, ...]) -> str | list[str]:
    if event == "os.system":
        return os.fsdecode(arguments[0])
    program, listed = (None, arguments[0]) if event == "pty.spawn" else (arguments[at] for at in _SPAWNING[event])
    argv = [os.fsdecode(each) for each in ([listed] if isinstance(listed, str | bytes | os.PathLike) else listed)]
    if program is not None:
        argv[:1] = [os.fsdecode(program)]
    # That is how shell=True and `!` arrive, and it is their text that the rule is about.
    return argv[2] if len(argv) == 3 and argv[0] in _SHELLS and argv[1] == "-c" else argv


def _runs_agent_code(frame: FrameType | None) -> bool:
    """Code made by exec() belongs to whoever made it, unless it runs in the agent's own namespace."""
    while frame and frame.f_code.co_filename.startswith("<"):
        if frame.f_globals.get("__name__") == "__main__":
            return True
        if frame.f_code.co_filename.startswith((FILENAME_PREFIX, "<frozen ")):
            return False
        frame = frame.f_back
    return frame is not None and is_the_agents(frame.f_code.co_filename)


def _is_a_librarys_doing(frame: FrameType | None) -> bool:
    """The standard library and IPython only pass on what they are asked, so we look at who asked them."""
    while frame:
        filename = frame.f_code.co_filename
        if is_installed(filename) and not any(part in filename for part in ("/IPython/", "/pexpect/", "/ptyprocess/")):
            return True
        if frame.f_globals.get("__name__") in _ASKING_FOR_THEMSELVES:
            return True
        if _runs_agent_code(frame):
            return False
        frame = frame.f_back
    return False


def _report(reporter: Reporter, rule: Literal["modules", "commands"], refusal: rules.Refusal) -> None:
    reporter.send(wire.EVENT, wire.encode(Denied(rule, refusal[0][:200], refusal[1][:2000])))
