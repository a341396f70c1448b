"""Spares the template's forks the hooks that only mend what other threads left behind. The template has no other.

They would touch a third of the pages that a new kernel has to copy. The agent's own forks run them as usual.
"""

import contextlib
import os
from collections.abc import Callable, Iterator

_ONLY_FOR_THREADS = ("threading", "logging", "concurrent.futures.thread", "IPython.core.history")

is_template = False


@contextlib.contextmanager
def intercepting() -> Iterator[None]:
    global is_template
    register = os.register_at_fork

    def register_unless_template(**hooks: Callable[[], object]) -> None:
        # All of one call's hooks or none: one may release what another takes.
        if any(getattr(hook, "__module__", None) in _ONLY_FOR_THREADS for hook in hooks.values()):
            hooks = {moment: _skipped_in_template(hook) for moment, hook in hooks.items()}
        register(**hooks)

    os.register_at_fork = register_unless_template  # type: ignore[assignment]
    try:
        yield
    finally:
        os.register_at_fork = register
    is_template = True


def _skipped_in_template(hook: Callable[[], object]) -> Callable[[], object]:
    return lambda: is_template or hook()
