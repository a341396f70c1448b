"""Looks at an action before it runs: what the policy forbids outright, and what a person may want to see."""

import posixpath
import shlex
from collections.abc import Awaitable, Mapping
from dataclasses import dataclass, field
from importlib.util import decode_source
from typing import Protocol

from stockade import analysis, rules, runtime
from stockade.gate.actions import Action, Effect, Language
from stockade.policy import Mount, Policy
from stockade.protocol.messages import Location, Mkdir, Write, WriteMany
from stockade.results import Denial, Finding, Severity

_MOST_FILE_FINDINGS = 50
_ENV_AS_CODE = ("BASH_ENV", "LD_AUDIT", "LD_PRELOAD", "PROMPT_COMMAND", "PS0", "PS4", "PYTHONSTARTUP")


class Locate(Protocol):
    def __call__(self, path: str, follow: bool, content: str | None = None) -> Awaitable[Location]: ...


@dataclass
class Screened:
    text: str  # what a person is shown and the log keeps
    findings: list[Finding] = field(default_factory=list)
    violation: Denial | None = None
    input_language: Language | None = None  # set for an interpreter that takes its program from stdin
    aliases: Mapping[str, str] | None = None
    env_as_code: dict[str, str] = field(default_factory=dict)  # shown and recorded, where other values are masked


async def screen(action: Action, policy: Policy, aliases: Mapping[str, str], locate: Locate) -> Screened:
    if action.is_own:
        return Screened(_as_text(action.code))
    try:
        screened = _screen_code(action, policy, aliases, brief=True)
    except analysis.TooMuchWork:  # for the thread that all sandboxes share
        screened = await runtime.in_thread(lambda: _screen_code(action, policy, aliases, brief=False))
    for name, value in action.env.items():
        if runs_code(name):
            screened.env_as_code[name] = value
            screened.findings.append(Finding(1, "dynamic-code", Severity.HIGH, f"sets {name[:60]!a}, which runs code"))
    writable = [mount for mount in policy.mounts if mount.writable]
    for effect in action.effects() if writable else ():
        if len(screened.findings) < _MOST_FILE_FINDINGS and (finding := await _harm_to_host(effect, writable, locate)):
            screened.findings.append(finding)
    return screened


async def only_puts_files_inside(action: Action, policy: Policy, locate: Locate) -> bool:
    """Whether it reads nothing, and the path that it writes to is clear of the host's folders."""
    if action.reads_under is not None or not (paths := action.named_paths()):
        return False
    if not all(isinstance(request, Write | WriteMany | Mkdir) for request in action.requests):
        return False
    path = (await locate(paths[0], True)).path
    return not any(_is_within(path, mount.guest) or _is_within(mount.guest, path) for mount in policy.mounts)


def runs_code(variable: str) -> bool:
    return variable in _ENV_AS_CODE or variable.startswith("BASH_FUNC_")


def _screen_code(action: Action, policy: Policy, aliases: Mapping[str, str], brief: bool) -> Screened:
    if action.unread_language:
        return _screen_unread(action, action.unread_language, policy)
    if not action.language:
        findings = analysis.inspect_paths(action.named_paths(), policy.project)
        return Screened(_as_text(action.code), findings, action.violation)
    is_cell = action.language == "cell"
    report = analysis.inspect(action.code, action.language, aliases if is_cell else {}, brief, policy.project)
    violation = action.violation or _violation(action, report, policy)
    screened = Screened(_as_text(action.code), list(report.findings), violation, report.stdin_language)
    screened.aliases = report.aliases if is_cell else None
    if report.stdin_language and action.stdin is not None:
        _screen_input(action, report.stdin_language, policy, screened, brief)
    return screened


def _screen_unread(action: Action, language: str, policy: Policy) -> Screened:
    """Such a kernel can start any program, as `node -e` could, so a list of commands has to name it."""
    violation = action.violation
    if policy.commands is not None and language not in policy.commands:
        message = f"The policy's `commands` rule does not list {language!r}, so no cell may be in that language."
        violation = violation or Denial("commands", language, message)
    finding = Finding(1, "other-language", Severity.MEDIUM, f"is in {language}, which analysis does not read")
    return Screened(_as_text(action.code), [finding], violation)


def _screen_input(action: Action, language: Language, policy: Policy, screened: Screened, brief: bool) -> None:
    if not isinstance(action.stdin, memoryview):
        screened.findings.append(Finding(1, "unreadable", Severity.MEDIUM, "runs whatever is sent to its input"))
        return
    program = bytes(action.stdin).decode(errors="replace")
    report = analysis.inspect(program, language, {}, brief, policy.project)
    offset = screened.text.count("\n") + 1
    screened.text += f"\n{program}"
    screened.findings += [Finding(f.line + offset, f.rule, f.severity, f.message) for f in report.findings]
    screened.violation = screened.violation or _violation(action, report, policy)


def _violation(action: Action, report: analysis.Report, policy: Policy) -> Denial | None:
    if policy.modules is not None:
        for line, name in report.imports:
            if refusal := rules.module_refusal(name, policy.modules):
                return Denial("modules", refusal[0], f"Line {line}: {refusal[1]}")
    if policy.commands is None:
        return None
    if action.kind == "command":
        # Judged whole, whatever analysis made of it, so that what cannot be read is refused.
        assert not isinstance(action.code, bytes)
        refusal = rules.command_refusal(action.code, policy.commands)
        if refusal := refusal or rules.variable_refusal(list(action.env), policy.commands):
            return Denial("commands", *refusal)
    for line, command in report.commands:
        if refusal := rules.command_refusal(command, policy.commands):
            return Denial("commands", refusal[0], f"Line {line}: {refusal[1]}")
    return None


async def _harm_to_host(effect: Effect, writable: list[Mount], locate: Locate) -> Finding | None:
    place = await locate(effect.path, effect.kind == "overwrite", effect.unless_holding)
    if not place.exists or place.holds_content:
        return None
    for mount in writable:
        holds_the_mount = effect.kind == "delete" and _is_within(mount.guest, place.path)
        if not (holds_the_mount or _is_within(place.path, mount.guest)):
            continue
        if effect.moved_to and _is_within((await locate(effect.moved_to, False)).path, mount.guest):
            continue  # renamed, not lost
        rule, verb = ("delete", "deletes") if effect.kind == "delete" else ("overwrite", "overwrites")
        return Finding(1, rule, Severity.HIGH, f"{verb} {place.path[:300]!r}, in the host's {mount.host!r}")
    return None


def _is_within(path: str, folder: str) -> bool:
    return (path + "/").startswith(posixpath.join(folder, ""))


def _as_text(code: object) -> str:
    if isinstance(code, bytes):
        try:
            return decode_source(code)
        except (SyntaxError, ValueError, LookupError):
            return code.decode(errors="backslashreplace")
    return shlex.join(code) if isinstance(code, list) else str(code)
