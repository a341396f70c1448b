"""Ways to test time and effort that hold on a busy machine."""

import contextlib
import sys


def allowances(seconds):
    """Ever longer time limits, for a test whose guest has to get somewhere before one runs out.

    Try the next only if the guest did not get there. A fault in the product must show under each of them."""
    return seconds, 4 * seconds, 16 * seconds


@contextlib.contextmanager
def at_most_lines(most):
    """Fails once this thread has run more than `most` lines of Python. Work inside a C function is not counted."""
    count, outer = 0, sys.gettrace()

    def trace(frame, event, argument):
        nonlocal count
        count += event == "line"
        return trace if count <= most else None

    sys.settrace(trace)
    try:
        yield
    finally:
        sys.settrace(outer)
    assert count <= most, f"it ran over {most} lines"
