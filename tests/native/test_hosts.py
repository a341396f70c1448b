"""Hosts that lack something. Each is imitated inside a child process, so the machine stays as it is."""

import os

import pytest
from support.host import run_client

REFUSE = """
    import errno, pyseccomp
    rules = pyseccomp.SyscallFilter(pyseccomp.ALLOW)
    if sys.argv[2] != "nothing":
        rules.add_rule(pyseccomp.ERRNO(getattr(errno, sys.argv[3])), sys.argv[2])
    rules.load()
    try:
        with Sandbox(backend="native") as box:
            print(box.run_code(f"import os; os.makedirs({sys.argv[1]!r}); 'ran'").text)
    except BackendUnavailable as error:
        print(error)
"""


@pytest.mark.parametrize(
    ("call", "error", "cures"),
    [
        ("unshare", "EPERM", ["--security-opt"]),
        ("unshare", "ENOSPC", ["user.max_user_namespaces"]),
        ("mount", "EACCES", ["--security-opt"]),
        ("pivot_root", "EPERM", ["--security-opt"]),
    ],
)
def test_refused_namespaces_are_an_error_with_a_cure_and_nothing_runs(tmp_path, call, error, cures):
    said = run_client(REFUSE, tmp_path / "ran", call, error)
    assert "cannot isolate" in said
    assert any(cure in said for cure in [*cures, "doctor --fix", "unprivileged_userns_clone"])
    assert "--privileged" not in said
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("call", ["nothing", "landlock_create_ruleset"])
def test_an_outer_filter_or_a_kernel_without_landlock_is_no_obstacle(tmp_path, call):
    assert run_client(REFUSE, tmp_path / "ran", call, "ENOSYS") == "'ran'\n"
    assert not (tmp_path / "ran").exists()


def test_another_system_is_named():
    code = """
        sys.platform = "darwin"
        try:
            Sandbox(backend="native")
        except BackendUnavailable as error:
            print(error)
    """
    assert "needs Linux" in run_client(code)


def test_a_caller_with_odd_settings_gets_an_ordinary_sandbox():
    code = """
        import signal
        os.umask(0o077)
        signal.signal(signal.SIGCHLD, signal.SIG_IGN)
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
        os.close(0)
        with Sandbox() as box:
            print(box.run_code("1").text, box.commands.run("umask; kill -TERM $$; echo survived").stdout, end="")
    """
    assert run_client(code) == "1 0022\n"


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can mask /proc")
def test_a_masked_proc_is_named_with_its_cure():
    """As Docker masks it, in namespaces of this child's own."""
    code = """
        from stockade.linux import syscalls_unsafe as calls
        calls.unshare(calls.CLONE_NEWNS)
        calls.mount("none", "/", flags=calls.MS_REC | calls.MS_PRIVATE)
        calls.mount("/dev/null", "/proc/loadavg", flags=calls.MS_BIND)
        try:
            Sandbox(backend="native")
        except BackendUnavailable as error:
            print(error)
    """
    said = run_client(code)
    assert "Parts of /proc are masked" in said
    assert "systempaths=unconfined" in said
