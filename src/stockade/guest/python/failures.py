"""Describes an exception in plain text, with the frames of the agent's own code alone."""

import os
import sysconfig
import traceback

from stockade.guest.bundle import FILENAME_PREFIX

_LONGEST_VALUE = 4000
_LONGEST_TRACEBACK = 20_000
_NOT_THE_AGENTS = (FILENAME_PREFIX, "<frozen ", sysconfig.get_path("stdlib") + os.sep)


def describe(error: BaseException) -> dict[str, str]:
    try:
        value = str(error)
    except Exception:
        value = "<the exception could not be printed>"
    name = type(error).__name__
    try:
        text = _traceback(error)
    except Exception:  # an exception's own attributes can raise
        text = f"{name}: {value}\n"
    return {
        "name": _fitted(name, 200),
        "value": _fitted(value, _LONGEST_VALUE),
        "traceback": _fitted(text, _LONGEST_TRACEBACK),
    }


def _traceback(error: BaseException) -> str:
    summary = traceback.TracebackException.from_exception(error)
    pending = [summary]
    while pending:
        each = pending.pop()
        each.stack[:] = [frame for frame in each.stack if is_the_agents(frame.filename)]
        pending += [linked for linked in (each.__cause__, each.__context__, *(each.exceptions or ())) if linked]
    return "".join(summary.format())


def is_installed(filename: str) -> bool:
    return "/site-packages/" in filename or "/dist-packages/" in filename


def is_the_agents(filename: str) -> bool:
    # Cython reports its frames under relative paths, such as pandas/_libs/index.pyx.
    is_cython = filename.endswith((".pyx", ".pxi", ".pxd"))
    return not (is_installed(filename) or is_cython or filename.startswith(_NOT_THE_AGENTS))


def _fitted(text: str, longest: int) -> str:
    if len(text) > longest:
        text = f"{text[: longest // 2]}\n[...]\n{text[-longest // 2 :]}"
    return text.encode("utf-8", "backslashreplace").decode()
