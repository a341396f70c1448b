"""The interpreter's standard streams."""

import contextlib
import sys

from stockade.linux import syscalls_unsafe

_NAMES = ("stdin", "stdout", "stderr")


def open_standard(number: int) -> None:
    name = _NAMES[number]
    errors = "backslashreplace" if name == "stderr" else "surrogateescape"
    # Buffered by line, so that output streams and a killed process loses little.
    stream = open(number, "w" if number else "r", 1, "utf-8", errors, "\n", closefd=False)  # noqa: SIM115
    stream.buffer.raw.name = f"<{name}>"  # type: ignore[attr-defined]
    setattr(sys, name, stream)
    setattr(sys, f"__{name}__", stream)


def reopen_closed() -> None:
    """A wrapper around sys.stdout.buffer closes that buffer when it is dropped."""
    for number, name in enumerate(_NAMES):
        with contextlib.suppress(Exception):
            if getattr(sys, name).closed:
                open_standard(number)


def flush() -> bool:
    """False if output was lost. The agent may have closed or replaced any of the streams."""
    all_written = True
    for stream in (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__):
        try:
            if stream is not None:
                stream.flush()
        except Exception as error:
            all_written &= not isinstance(error, OSError)
    syscalls_unsafe.flush_c_streams()
    return all_written
