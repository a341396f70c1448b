import os
import tempfile
from pathlib import Path

import pytest
from support.guests import carriers_of, kill_unheard
from support.host import confined, eventually, pids_running, proc_text, status_of, unconfined, unique_sleep
from support.mocks import SEND, Mock

from stockade import BackendUnavailable, Mount, PolicyError
from stockade.backends import images
from stockade.sandbox import lifecycle


@pytest.fixture
def shared():
    """Its path is short enough for a socket."""
    with tempfile.TemporaryDirectory() as name:
        yield Path(name)


def host_processes(box):
    sleep = unique_sleep()
    box.commands.start(sleep)
    carriers = eventually(lambda: carriers_of(box, sleep))
    assert not pids_running(sleep)
    return {pid: proc_text(pid, "cmdline").partition("\0")[0] for pid in carriers}


def test_the_kernel_is_gvisors(box):
    """gVisor gives a fixed date as its build's, and serves the root over its own file protocol."""
    code = "import os; print(os.uname().version); print(open('/proc/mounts').read().split()[1:3])"
    assert confined(box, code).stdout == "#1 SMP Sun Jan 10 15:06:54 PST 2016\n['/', '9p']\n"
    assert "2016" not in unconfined(code).stdout
    assert box.info().backend == "gvisor"


def test_no_part_of_runsc_is_root_or_shares_a_namespace_with_the_host(box):
    parts = {pid: name for pid, name in host_processes(box).items() if name.startswith("runsc")}
    assert set(parts.values()) >= {"runsc", "runsc-gofer", "runsc-sandbox"}
    for pid, name in parts.items():
        status = status_of(pid)
        assert "0" not in status["Uid"] + status["Gid"]
        assert status["NoNewPrivs"] == ["1"]
        assert name == "runsc" or status["Seccomp"] == ["2"]
        for kind in ("user", "mnt", "pid", "net", "ipc"):
            assert os.readlink(f"/proc/{pid}/ns/{kind}") != os.readlink(f"/proc/self/ns/{kind}")


def test_runscs_control_socket_is_not_on_the_host(box):
    (runsc,) = [pid for pid, name in host_processes(box).items() if name == "runsc"]
    assert "runsc-sandbox.stockade" not in Path("/proc/self/net/unix").read_text()
    assert "stockade" in Path(f"/proc/{runsc}/net/unix").read_text()


def test_nothing_outside_the_scratch_space_is_writable(box):
    code = """
        import contextlib, os
        for folder in ("/", "/etc", "/usr", "/dev", "/dev/net", "/dev/pts", "/sys", "/proc/1/fd", "/home", "/tmp"):
            with contextlib.suppress(OSError):
                os.chmod(folder, 0o777)
            with contextlib.suppress(OSError):
                os.mkdir(f"{folder}/made")
                print(folder)
    """
    assert confined(box, code).stdout == "/tmp\n"


def fork_server_and_kernel(box):
    return sorted(int(each.name) for each in box.files.list("/proc") if each.name.isdigit())[1:]


def test_signalling_everyone_spares_the_supervisor(box):
    box.files.write("kept", "")
    other = box.commands.start("cat")
    box.commands.run("kill -KILL -1")
    assert other.wait().outcome == "crashed"
    assert box.files.exists("kept")
    assert box.run_code("1").text == "1"


@pytest.mark.parametrize(
    "call",
    [
        lambda box: box.run_code("print('ran')"),
        lambda box: box.run_script("print('ran')"),
        lambda box: box.run_script("print(input())", stdin="ran\n"),
    ],
    ids=["cell", "script", "script with input"],
)
def test_code_is_not_lost_with_a_kernel_and_a_fork_server_that_die_first(box, call):
    kill_unheard(box, *fork_server_and_kernel(box))
    run = call(box)
    assert (run.outcome, run.stdout, run.state_kept) == ("ok", "ran\n", True)


def test_a_restart_outlasts_a_fork_server_that_is_killed_as_it_loads(box):
    box.commands.run("kill -KILL -1")
    assert eventually(lambda: not fork_server_and_kernel(box))
    box.stop_kernel(0)
    killer = box.commands.start("sleep 0.2; kill -KILL -1")
    box.restart()
    killer.wait()
    assert box.run_code("1").text == "1"


def test_ls_and_stat_work(box):
    run = box.commands.run("printf abc > a; env -i ls /workspace; stat -c %s a; LC_ALL=C ls missing")
    assert (run.stdout, run.stderr) == ("a\n3\n", "ls: cannot access 'missing': No such file or directory\n")


def test_a_mount_point_is_never_made_in_the_image(make_box, shared):
    (shared / "data").write_text("shown")
    targets = ["/new/deep", "/mnt/in", "/mnt/other", "/var/lib/in"]
    box = make_box(mounts=[*(Mount(shared, each) for each in targets), Mount(shared / "data", "/srv/data")])
    assert box.commands.run(["cat", "/srv/data", *(f"{each}/data" for each in targets)]).stdout == "shown" * 5
    assert box.commands.run("touch /mnt/x || touch /new/x || touch /x").exit_code == 1
    image = images.rootfs(None, None)
    assert [each for each in (*targets, "/srv/data", "/etc/ld.so.preload") if os.path.lexists(f"{image}{each}")] == []


def test_a_mount_point_is_never_made_in_the_callers_folder(make_writable_box, shared, tmp_path):
    (shared / "link").symlink_to("/tmp")
    for name in ("missing", "link"):
        with pytest.raises(BackendUnavailable, match=f"out/{name} is inside another mount"):
            make_writable_box(shared, mounts=[Mount(tmp_path, f"out/{name}")])
    assert os.listdir(shared) == ["link"]


def test_a_mount_can_be_the_workspace(make_writable_box, shared):
    make_writable_box(shared, "/workspace").commands.run("echo 1 > a")
    assert (shared / "a").read_text() == "1\n"


def test_a_socket_or_pipe_that_appears_in_a_mount_stays_out_of_reach(make_writable_box, shared):
    box = make_writable_box(shared)
    os.mkfifo(shared / "pipe")
    with Mock("unix", shared) as service:
        inside = f"out/{os.path.basename(service.address)}"
        assert confined(box, SEND, "unix", inside, "guest").stdout == "failed\n"
        unconfined(SEND, "unix", service.address, "control")
        assert service.heard(10) == "control"
    opening = "import os, sys; os.open(sys.argv[1], os.O_RDWR)"
    assert confined(box, opening, "out/pipe").outcome == "error"
    assert unconfined(opening, shared / "pipe").returncode == 0


@pytest.mark.parametrize(("checked", "error"), [(True, PolicyError), (False, BackendUnavailable)])
def test_a_mount_that_has_become_a_link_is_refused(make_box, shared, monkeypatch, checked, error):
    """Unchecked, it is as if the link had appeared just after the session's own check."""
    (shared / "secret").mkdir()
    mount = Mount(shared / "data", "in")
    (shared / "data").symlink_to("secret")
    if not checked:
        monkeypatch.setattr(lifecycle, "check_mounts", lambda *_: None)
    with pytest.raises(error, match="become a link"):
        make_box(mounts=[mount])
