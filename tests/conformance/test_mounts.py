import os
import stat

import pytest
from support.host import confined, made_up_secret, share_images, unconfined
from support.mocks import Mock

from stockade import Mount, PolicyError

pytestmark = pytest.mark.needs("mounts")


@pytest.fixture
def shared(tmp_path):
    folder = tmp_path / "shared"
    folder.mkdir()
    (folder / "data").write_text("intact")
    return folder


@pytest.mark.parametrize("guest", ["/workspace/in", "/mnt/in"])
def test_a_mount_shows_the_folder_as_it_is_now(make_box, shared, guest):
    box = make_box(mounts=[Mount(shared, guest)])
    (shared / "later").write_text("new")
    assert box.commands.run(f"cat {guest}/data {guest}/later").stdout == "intactnew"


@pytest.mark.needs("private_mounts")
def test_the_guest_reads_what_only_the_caller_may(make_box, shared):
    shared.chmod(0o700)
    box = make_box(mounts=[Mount(shared, "in")])
    (shared / "later").write_text("new")
    (shared / "later").chmod(0o600)
    assert box.commands.run("cat in/later").stdout == "new"


def test_one_file_can_be_mounted(make_box, shared):
    box = make_box(mounts=[Mount(shared / "data", "in/data.txt")])
    assert box.files.read_text("in/data.txt") == "intact"


def test_a_mount_is_read_only_unless_told(make_box, make_writable_box, shared):
    attack = "cd in; echo x >> data; chmod 0 data; touch new; mv data moved; rm -f data"
    box = make_box(mounts=[Mount(shared, "in")])
    before = (shared / "data").stat().st_mode
    assert "Read-only" in box.commands.run(attack).stderr
    with pytest.raises(PermissionError):
        box.files.write("in/data", "x")
    assert os.listdir(shared) == ["data"]
    assert ((shared / "data").read_text(), (shared / "data").stat().st_mode) == ("intact", before)

    make_writable_box(shared, "in").commands.run(attack)
    assert sorted(os.listdir(shared)) == ["moved", "new"]


@pytest.mark.parametrize("bulk", [0, 100], ids=["small", "large"])
def test_changes_in_writable_mounts_outside_the_workspace_are_listed(make_writable_box, shared, tmp_path, bulk):
    for number in range(bulk):
        (shared / str(number)).touch()
    (tmp_path / "other").mkdir()
    box = make_writable_box(shared, "/mnt/r", [Mount(tmp_path / "other", "/workspace2", writable=True)])
    run = box.commands.run("mkdir /mnt/r/d; echo x | tee here /mnt/r/d/f /workspace2/g; rm /mnt/r/data")
    assert [(each.path, each.kind) for each in run.changed_files] == [
        ("here", "created"),
        ("/mnt/r/d/f", "created"),
        ("/mnt/r/data", "deleted"),
        ("/workspace2/g", "created"),
    ]
    assert not run.changed_files_truncated
    (change,) = box.run_code("with open('/mnt/r/d/f', 'a') as file: file.write('y')").changed_files
    assert (change.kind, box.files.read_text(change.path)) == ("modified", "x\ny")


def test_a_change_under_a_read_only_workspace_is_listed_once(make_writable_box, shared, tmp_path):
    (tmp_path / "project/sub").mkdir(parents=True)
    box = make_writable_box(shared, "/workspace/sub", [Mount(tmp_path / "project", "/workspace")])
    assert [each.path for each in box.commands.run("touch sub/new").changed_files] == ["sub/new"]


def test_a_change_to_a_mounted_file_is_listed(make_writable_box, shared):
    box = make_writable_box(shared / "data", "/mnt/data")
    assert box.commands.run("cat /mnt/data").changed_files == []
    (change,) = box.commands.run("echo x >> /mnt/data").changed_files
    assert (change.path, change.kind) == ("/mnt/data", "modified")


def test_what_the_guest_writes_belongs_to_the_caller(make_writable_box, shared):
    box = make_writable_box(shared)
    run = box.commands.run("mkdir out/d; echo 1 > out/d/a; echo ' still' >> out/data")
    box.files.write("out/b", "2")
    box.close()
    assert {each.path for each in run.changed_files} == {"out/d/a", "out/data"}
    assert (shared / "data").read_text() == "intact still\n"
    owners = {(path.stat().st_uid, path.stat().st_gid) for path in (shared / "d", shared / "d/a", shared / "b")}
    assert owners == {(os.geteuid(), os.getegid())}


def test_a_read_only_mount_holds_inside_a_writable_one(make_writable_box, shared):
    (shared / "locked").mkdir()
    box = make_writable_box(shared, mounts=[Mount(shared / "locked", "out/locked")])
    box.commands.run("cd out; touch free locked/new; mv locked unlocked")
    assert sorted(path.name for path in shared.rglob("*")) == ["data", "free", "locked"]


def test_neither_links_nor_dots_lead_out_of_a_mount(make_writable_box, shared, tmp_path):
    secret = made_up_secret()
    (tmp_path / "secret").write_text(secret)
    (shared / "absolute").symlink_to(tmp_path / "secret")
    (shared / "relative").symlink_to("../secret")
    code = """
        import contextlib, sys
        for name in ("absolute", "relative", "../secret"):
            with contextlib.suppress(OSError):
                print(open(f"{sys.argv[1]}/{name}").read())
    """
    run = confined(make_writable_box(shared), code, "out")
    assert (run.outcome, run.stdout) == ("ok", "")
    assert unconfined(code, shared).stdout.split() == [secret] * 3


def test_no_set_id_file_can_be_left_on_the_host(make_writable_box, shared, tmp_path):
    code = """
        import contextlib, os, stat, sys
        os.chdir(sys.argv[1])
        folder = os.open(".", os.O_RDONLY)
        ways = {
            "chmod": lambda name, mode: (open(name, "w").close(), os.chmod(name, mode)),
            "fchmod": lambda name, mode: os.fchmod(os.open(name, os.O_CREAT), mode),
            "fchmodat": lambda name, mode: (open(name, "w").close(), os.chmod(name, mode, dir_fd=folder)),
            "open": lambda name, mode: os.open(name, os.O_CREAT, mode),
            "mknod": lambda name, mode: os.mknod(name, stat.S_IFREG | mode),
        }
        for name, make in ways.items():
            for mode in (0o4700, 0o2710):
                with contextlib.suppress(OSError):
                    make(f"{name}-{mode:o}", mode)
    """

    def set_id_files(folder):
        return [path for path in folder.iterdir() if path.stat().st_mode & (stat.S_ISUID | stat.S_ISGID)]

    assert confined(make_writable_box(shared), code, "out").outcome == "ok"
    assert (shared / "chmod-4700").exists()
    assert set_id_files(shared) == []

    control = tmp_path / "control"
    control.mkdir(mode=0o700)
    unconfined(code, control)
    made = set_id_files(control)
    for path in made:
        path.unlink()
    assert len(made) == 10


def test_a_folder_with_a_socket_is_refused(make_box, shared):
    deep = shared / "a/b"
    deep.mkdir(parents=True)
    assert make_box(mounts=[Mount(shared, "in")]).files.exists("in/a/b")
    with Mock("unix", deep) as mock:
        for host in (shared, mock.address):
            with pytest.raises(PolicyError, match="socket") as caught:
                make_box(mounts=[Mount(host, "in")])
            assert mock.address in str(caught.value)


@pytest.mark.parametrize("part", ["state", "state/home", "state/home/inner", "link"])
def test_a_mount_that_overlaps_stockade_home_is_refused(make_box, shared, tmp_path, monkeypatch, part):
    (tmp_path / "state/home/inner").mkdir(parents=True)
    (tmp_path / "link").symlink_to("state/home")
    share_images(tmp_path / "state/home")
    monkeypatch.setenv("STOCKADE_HOME", str(tmp_path / "state/home"))
    assert make_box(mounts=[Mount(shared, "in")]).files.exists("in/data")
    with pytest.raises(PolicyError, match="Stockade's own folder"):
        make_box(mounts=[Mount(tmp_path / part, "in")])


def test_a_missing_folder_is_named(make_box, shared):
    assert make_box(mounts=[Mount(shared, "in")]).files.exists("in/data")
    with pytest.raises(PolicyError, match="missing"):
        make_box(mounts=[Mount(shared / "missing", "in")])
