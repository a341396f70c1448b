import contextlib
import sys

from stockade import BackendUnavailable, GvisorBackend, SandboxClosed
from support.engines import SLOW, WITHOUT_USER_CASES, Refusal, Variant, in_the_short_run

# The host's memory kill can take only gVisor's kernel, and with it the whole sandbox.
CANNOT = {"memory_recovery": Refusal(SandboxClosed, "ran out of memory")}
if sys.platform == "linux":
    from stockade.backends.gvisor import runsc

    with contextlib.suppress(BackendUnavailable):
        if runsc.find(None).no_ctrl_c:
            CANNOT["ctrl_c"] = Refusal(BackendUnavailable, "Ctrl-C does nothing")

VARIANTS = {
    "gvisor": Variant(
        lambda: GvisorBackend(spares=0),
        CANNOT,
        slowness=3,
        only=in_the_short_run(*WITHOUT_USER_CASES, "terminal", "test_project"),
        without=in_the_short_run(*SLOW, "test_a_timeout_kills_a_child", "test_empty_files", "test_a_fork_flood"),
    )
}
