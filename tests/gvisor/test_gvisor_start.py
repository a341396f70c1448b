"""What goes wrong as a sandbox starts. A host that lacks something is imitated inside a child process."""

import pytest
from support.host import run_client

from stockade import BackendUnavailable, InvalidArgument, Sandbox
from stockade.backends.gvisor.backend import GvisorBackend

needs_gvisor = pytest.mark.usefixtures("backend")
TRY = """
    try:
        Sandbox(backend="gvisor")
    except BackendUnavailable as error:
        print(error)
"""


@pytest.mark.parametrize("keys", [{"runsc": 7}, {"runsc": ""}, {"runsc": "a\0"}, {"platform": "x"}, {"spares": -1}])
def test_a_bad_argument_is_named(keys):
    with pytest.raises(InvalidArgument, match=next(iter(keys))):
        GvisorBackend(**keys)


def test_another_system_is_told_what_to_use():
    assert "gVisor needs Linux" in run_client("\n    sys.platform = 'darwin'" + TRY)


@needs_gvisor
def test_a_missing_runsc_is_an_error_with_the_install_command(tmp_path):
    with pytest.raises(BackendUnavailable, match=r"missing' was not found.*apt install runsc"):
        Sandbox(backend=GvisorBackend(tmp_path / "missing"))


@needs_gvisor
@pytest.mark.parametrize(
    ("version", "said"), [("release-20210315.0", "is release 20210315"), ("VERSION_MISSING", "does not say")]
)
def test_an_old_or_unknown_runsc_is_refused(tmp_path, version, said):
    (tmp_path / "runsc").write_text(f"#!/bin/sh\necho runsc version {version}\n")
    (tmp_path / "runsc").chmod(0o755)
    with pytest.raises(BackendUnavailable, match=rf"or later.*{said}.*apt install runsc"):
        Sandbox(backend=GvisorBackend(tmp_path / "runsc"))


@needs_gvisor
def test_runscs_own_complaint_is_passed_on(tmp_path):
    script = '#!/bin/sh\n[ "$1" = --version ] && echo runsc version release-20250101.0 || echo "no $*" >&2\n'
    (tmp_path / "runsc").write_text(script)
    (tmp_path / "runsc").chmod(0o755)
    with pytest.raises(BackendUnavailable, match=r"runsc did not start.*no --rootless.*--platform=ptrace"):
        Sandbox(backend=GvisorBackend(tmp_path / "runsc", "ptrace"))


@needs_gvisor
def test_refused_namespaces_are_an_error_with_a_cure():
    refuse = """
    import errno, pyseccomp
    rules = pyseccomp.SyscallFilter(pyseccomp.ALLOW)
    rules.add_rule(pyseccomp.ERRNO(errno.EPERM), "unshare")
    rules.load()"""
    said = run_client(refuse + TRY)
    assert "gVisor cannot be confined here" in said
    assert any(cure in said for cure in ("--security-opt", "doctor --fix", "unprivileged_userns_clone"))


@needs_gvisor
def test_a_caller_with_odd_settings_gets_an_ordinary_sandbox():
    code = """
        import signal
        os.umask(0o077)
        signal.signal(signal.SIGCHLD, signal.SIG_IGN)
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
        os.close(0)
        with Sandbox(backend="gvisor") as box:
            print(box.run_code("1").text, box.commands.run("umask; kill -TERM $$; echo survived").stdout, end="")
    """
    assert run_client(code) == "1 0022\n"


@needs_gvisor
def test_a_start_that_is_cancelled_at_any_moment_leaves_nothing():
    code = """
        import asyncio, glob, threading
        from stockade import backends, runtime
        from stockade.sandbox.record import Record
        from stockade.sandbox.lifecycle import spec_for

        def has_children():
            try:
                os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
            except ChildProcessError:
                return False
            return True

        def left():
            for thread in threading.enumerate():
                if thread.name == "stockade-worker":  # it may still be looking the image up, with a file open
                    thread.join()
            cgroups = glob.glob(f"/sys/fs/cgroup/memory/**/stockade-{os.getpid()}-*", recursive=True)
            return has_children(), cgroups, len(os.listdir("/proc/self/fd"))

        async def main():
            backend, spec = backends.choose("gvisor"), spec_for(Record(sandbox_id="a", policy=Policy(), backend="any"))
            for step in range(12):
                start = asyncio.ensure_future(backend.start(spec))
                await asyncio.wait([start], timeout=0.004 * 1.5**step if step else None)
                start.cancel()
                await asyncio.wait([start])
                if not start.cancelled():
                    start.result().stream.close()
                    await start.result().destroy()
                print(left())

        runtime.run_blocking(main())
    """
    (state,) = set(run_client(code).splitlines())
    assert state.startswith("(False, [], ")
