"""A guest's signals, by Linux's numbers. macOS numbers several otherwise, and Windows lacks most."""

import signal

_IN_ORDER = """
    HUP INT QUIT ILL TRAP ABRT BUS FPE KILL USR1 SEGV USR2 PIPE ALRM TERM STKFLT CHLD CONT STOP TSTP TTIN TTOU URG
    XCPU XFSZ VTALRM PROF WINCH IO PWR SYS
"""
NAMES = {number: f"SIG{name}" for number, name in enumerate(_IN_ORDER.split(), 1)} | {34: "SIGRTMIN", 64: "SIGRTMAX"}
NUMBERS = {name: number for number, name in NAMES.items()}


def for_guest(number: int) -> int:
    """A member of the host's `signal` module goes by its name, and a plain number as it is."""
    return NUMBERS.get(number.name, int(number)) if isinstance(number, signal.Signals) else int(number)
