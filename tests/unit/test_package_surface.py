"""What the package exports, and what importing it costs and needs."""

import subprocess
import sys

import pytest

import stockade

EXPORTS = """
    ActionResult ApprovalDenied ApprovalRequest AsyncDesktop AsyncPort AsyncProcess AsyncSandbox AuditError AuditLog
    AuditRecord BackendUnavailable BaseSandbox Change ChangedFile Changes CloseReason Conflict Context Decision Denial
    Desktop DesktopError DockerBackend E2BBackend EnvironmentType Execution ExecutionError FileError FileInfo Finding
    FirecrackerBackend GvisorBackend InvalidArgument Job JobResult KubernetesBackend KubernetesSandbox LandlockBackend
    LocalSandbox McpServers MissingExtra MissingKernel
    Mount NativeBackend Observation Outcome PbsBackend PodmanBackend Policy
    PolicyError PolicyViolation Port Process QemuBackend Restored Result Sandbox SandboxClosed SandboxInfo
    SandboxStatus Secret Severity SlurmBackend Snapshot SnapshotError StockadeError SuperSandbox ToolImage Transfer
    Usage Verification analyze run_many run_many_async
"""

WITHOUT_LINUX = """
import asyncio, os, select, signal, socket, sys

# The standard library picks its own implementations by these, so it has to see the real ones.
import msgspec, platformdirs, selectors, subprocess, uuid
loop = asyncio.new_event_loop()
asyncio.new_event_loop = lambda: loop

for module in "fcntl resource termios tty pty pwd grp pyseccomp".split():
    sys.modules[module] = None
for module, names in {
    os: "pidfd_open memfd_create fork register_at_fork geteuid getuid sched_getaffinity uname O_NOFOLLOW O_PATH",
    socket: "AF_UNIX SCM_RIGHTS SOCK_CLOEXEC send_fds recv_fds",
    signal: "SIGKILL SIGCHLD SIGHUP SIGWINCH pidfd_send_signal",
    select: "epoll poll",
}.items():
    for name in names.split():
        vars(module).pop(name, None)
sys.platform = sys.argv[1]

from stockade import *

try:
    Sandbox(Policy(memory="512m"), backend="native")
except BackendUnavailable as error:
    print(error)
"""


def python(code, *arguments):
    done = subprocess.run([sys.executable, "-c", code, *arguments], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout


def loaded_by(statement):
    return set(python(f"import sys; before = set(sys.modules); {statement}; print(*set(sys.modules) - before)").split())


def test_the_export_list():
    assert stockade.__all__ == EXPORTS.split()
    assert set(dir(stockade)) == {*stockade.__all__, "__version__"}
    assert [getattr(stockade, name).__name__ for name in stockade.__all__] == stockade.__all__


@pytest.mark.parametrize("name", ["Sandbx", "nothing"])
def test_an_unknown_name_is_an_attribute_error(name):
    with pytest.raises(AttributeError, match=name):
        getattr(stockade, name)


def test_the_sync_and_async_classes_have_the_same_names():
    def public(cls):
        return {name for name in dir(cls) if not name.startswith("_")}

    assert public(stockade.Sandbox) == public(stockade.AsyncSandbox) - {"start"}
    assert public(stockade.Process) == public(stockade.AsyncProcess)


def test_importing_the_package_loads_nothing_else():
    assert loaded_by("import stockade") == {"stockade"}


def test_the_public_api_loads_nothing_heavy_and_starts_no_thread():
    loaded = loaded_by("from stockade import *; import threading; assert threading.active_count() == 1")
    assert "stockade.sandbox.facades" in loaded
    assert not loaded & {"IPython", "numpy", "pandas", "matplotlib", "rich", "typer", "pyseccomp", "h11"}
    assert [name for name in loaded if name.startswith("stockade.guest")] == []


@pytest.mark.parametrize("platform", ["darwin", "win32"])
def test_without_linux_the_api_imports_and_says_what_it_needs(platform):
    assert "needs Linux" in python(WITHOUT_LINUX, platform)
