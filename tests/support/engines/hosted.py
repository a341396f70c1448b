"""The e2b backend is tested against our own server on loopback, and never against anyone's cloud."""

import atexit
import contextlib
import functools
import tempfile
from pathlib import Path

from stockade import BackendUnavailable
from stockade.backends.e2b.backend import E2BBackend
from support.engines import PROJECTS, Refusal, Variant, in_the_short_run

CONFIG = """
[templates.code-interpreter-v1]
strict_limits = false
memory = "2g"
cpus = 2
processes = 1024
[templates.dev]
strict_limits = false
[templates.small]
strict_limits = false
memory = "256m"
disk = "64m"
[templates.networked]
strict_limits = false
allowed_domains = ["example.invalid"]
[templates.locked]
strict_limits = false
commands = ["true"]
[templates.unavailable]
backend = "docker"
[backends.docker]
host = "unix:///nonexistent/docker.sock"
"""


@functools.cache
def server():
    """One for each test process, from its first use to its exit."""
    from support.served import serving

    stack = contextlib.ExitStack()
    atexit.register(stack.close)
    folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="stockade-hosted-"))
    return stack.enter_context(serving(Path(folder), CONFIG, "--backend=native"))


def on_our_server(**options):
    return E2BBackend(**server().sdk | options)


def _refusal(key):
    return Refusal(BackendUnavailable, f"cannot give `{key}`")


_CANNOT = {
    **dict.fromkeys(("mounts", "writable_mounts", "private_mounts"), _refusal("mounts")),
    "packages": _refusal("packages"),
    "paths": _refusal("paths"),
    "fractional_cpus": _refusal("cpus"),
    "project_anywhere": Refusal(BackendUnavailable, "cannot give a writable folder at"),  # it allows no namespaces
    "small_disk": _refusal("disk"),
    "forked_callers": Refusal(AssertionError, "SDK cannot be used after a fork"),  # as its client reports it
}
_PART = (
    *("test_paths.py", "test_mounts.py", "test_cpu[", "test_disk[", "test_a_forked_caller"),  # the refusals
    *("test_a_timeout_kills", "survive_a_timeout", "test_output_is_not_altered", "test_characters_stay_whole"),
    *("test_a_hog_does_not", "test_a_vanished_sandbox", "test_multiprocessing_works", "test_changed_files_are_listed"),
    *("over_http_and_https[e2b-urllib", "the_refusal_is_named[e2b-http-urllib", "test_only_ordinary_sockets"),
    *("test_processes[", "test_close_ends_every_process", "test_a_cell_holds_no_capability"),
    "test_ports",
    "test_direct_clients",
    "test_snapshots",
    *PROJECTS,
)

VARIANTS = {
    "e2b": Variant(lambda: on_our_server(lease=12), _CANNOT, only=in_the_short_run(*_PART), resolves_names=False)
}
