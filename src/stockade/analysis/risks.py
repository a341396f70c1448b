"""The rules' names and severities."""

from typing import NamedTuple

from stockade.results import Severity


class Risk(NamedTuple):
    rule: str
    severity: Severity
    effect: str  # completes a sentence about the subject

    def as_note(self) -> "Risk":
        return self._replace(severity=Severity.LOW)


DELETES = Risk("delete", Severity.HIGH, "deletes files")
DESTROYS = Risk("delete", Severity.HIGH, "destroys data")
DISCARDS_WORK = Risk("delete", Severity.HIGH, "discards work that may exist nowhere else")
SPAWNS = Risk("spawn", Severity.MEDIUM, "starts a process")
SPAWNS_SHELL = Risk("spawn", Severity.HIGH, "runs a shell command")
FORK_BOMB = Risk("spawn", Severity.HIGH, "starts copies of itself without end")
SIGNALS = Risk("signal", Severity.MEDIUM, "stops other processes")
EVALUATES = Risk("dynamic-code", Severity.HIGH, "runs code that is built at run time")
IMPORTS = Risk("dynamic-code", Severity.MEDIUM, "imports a module at run time")
UNPICKLES = Risk("dynamic-code", Severity.MEDIUM, "loads data that can run code")
REFLECTS = Risk("dynamic-code", Severity.MEDIUM, "reaches functions by a name that is only known at run time")
RUNS_INPUT = Risk("dynamic-code", Severity.HIGH, "runs whatever is sent to its input")
CONNECTS = Risk("network", Severity.MEDIUM, "uses the network")
INSTALLS = Risk("network", Severity.MEDIUM, "downloads packages")
ESCALATES = Risk("privilege", Severity.HIGH, "changes privileges")
CHANGES_SYSTEM = Risk("privilege", Severity.HIGH, "changes the system's configuration")
CHANGES_ACCESS = Risk("privilege", Severity.MEDIUM, "changes who may use a file")
SENSITIVE = Risk("sensitive-path", Severity.HIGH, "may hold secrets or control the system")
NATIVE_ACCESS = Risk("risky-import", Severity.MEDIUM, "gives raw access to memory, terminals or system calls")
RISKY_MODULE = Risk("risky-import", Severity.LOW, "can start processes, open connections or run code")
SCRIPT_FILE = Risk("script-file", Severity.MEDIUM, "is run from a file that analysis cannot see")
UNKNOWN_PROGRAM = Risk("unreadable", Severity.MEDIUM, "is only known at run time; write the command out in full")
OTHER_LANGUAGE = Risk("unreadable", Severity.MEDIUM, "runs a language that analysis cannot read; use Python or bash")
HIDDEN_CODE = Risk("unreadable", Severity.MEDIUM, "runs code that is not written out here")


def by_name(groups: dict[Risk, str]) -> dict[str, Risk]:
    return {name: risk for risk, names in groups.items() for name in names.split()}


def names(text: str) -> frozenset[str]:
    return frozenset(text.split())
