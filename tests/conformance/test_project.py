"""A project on every backend, through an overlay or as a copy. tests/project goes deeper on the native one."""

import shutil
import tempfile
from pathlib import Path

import pytest
from support.guests import placed
from support.projects import SECRET, git, kinds, picture, repository, sh, write

from stockade import BackendUnavailable, Conflict, Mount

pytestmark = pytest.mark.needs("project")


@pytest.fixture
def project(tmp_path):
    folder = repository(tmp_path / "my shop")
    git(folder, "remote", "add", "origin", f"https://me:{SECRET}@example.invalid/shop.git")
    return write(folder, {".env": SECRET, "out/built": "old"})


def test_a_project_is_edited_reviewed_applied_and_undone(make_box, project, tmp_path):
    before = picture(project, with_git=True)
    box = make_box(project=project)
    assert box.run_code("import os; os.getcwd()").text == repr(placed(box, project))
    assert sh(box, f"cat out/built; ! grep -rl {SECRET} .; test ! -e .env") == "old"
    box.files.write("app.py", "print(2)\n")
    run = box.commands.run(
        "rm -r lib/deep out; printf '\\0\\1' > new.bin; chmod +x lib/util.py; ln -s app.py l; :>a.log"
    )
    assert {("new.bin", "created"), ("lib/deep/data.txt", "deleted")} <= {(c.path, c.kind) for c in run.changed_files}
    changes = box.changes()
    sh(box, "echo later > app.py")
    box.close()
    assert picture(project, with_git=True) == before
    assert kinds(changes) == {
        "app.py": "modified",
        "l": "created",
        "lib/deep/data.txt": "deleted",
        "lib/util.py": "modified",
        "new.bin": "created",
    }
    patched = shutil.copytree(project, tmp_path / "patched")
    git(patched, "apply", stdin=changes.patch.encode())
    changes.apply()
    assert (project / "app.py").read_text() == "print(2)\n"
    assert picture(project) == picture(patched)
    changes.undo()
    assert picture(project, with_git=True) == before


def test_a_path_that_the_host_changed_is_a_conflict(make_box, project):
    box = make_box(project=project)
    (project / "app.py").write_text("print(3)\n")
    sh(box, "echo mine > app.py; echo new > new.txt")
    with pytest.raises(Conflict, match=r"app\.py"):
        box.changes().apply()
    assert not (project / "new.txt").exists()


def test_commits_arrive_on_a_branch_of_their_own(make_box, project):
    box = make_box(project=project)
    if box.commands.run("git --version").exit_code:  # an image need not have git
        sh(box, "echo 2 > app.py")
        assert (kinds(changes := box.changes()), changes.left_out) == ({"app.py": "modified"}, {})
        return
    tip = sh(box, "echo 2 > app.py; git commit -qam 'Fix rounding'; git rev-parse HEAD")
    changes = box.changes()
    changes.apply()
    assert git(project, "rev-parse", f"stockade/{changes.id}") == tip != git(project, "rev-parse", "main")


ODD = "a b,ro 'q\" $(HOME) `id`;\\é\n-x"


@pytest.mark.needs("project_anywhere")
def test_a_project_outside_tmp(make_box, tmp_path):
    with tempfile.TemporaryDirectory(dir="/var/tmp") as outside:
        project = write(Path(outside, "shop"), {"app.py": "print(1)\n"})
        box = make_box(project=project, mounts=[Mount(tmp_path, "/srv/empty", copy_on_write=True)])
        said = sh(box, f"pwd; python3 app.py; echo 2 | tee {placed(box, '/srv/empty/new')} > app.py")
        assert said == f"{placed(box, project)}\n1"
        box.changes().apply()
        assert (project / "app.py").read_text() == "2\n"


@pytest.mark.needs("paths")
def test_a_copy_can_lie_anywhere_within_disk_and_opens_nothing_else(make_box, tmp_path):
    places = [f"/Users/me/{ODD}", "/root/shop", "/home/alice/shop", "/workspace/sub"]
    folders = [write(tmp_path / name, {"run": "#!/bin/sh\necho ran"}) for name in "abcd"]
    mounts = [Mount(folder, place, copy_on_write=True) for folder, place in zip(folders, places, strict=True)]
    box = make_box(mounts=mounts, paths=["out"], disk="16m", max_file_size="64m")
    script = 'for each; do cd "$each"; ls -A; chmod +x run; ./run; echo x > new; done'
    assert (
        box.commands.run(["sh", "-ec", script, "sh", *(placed(box, each) for each in places)]).stdout
        == "run\nran\n" * 4
    )
    assert [kinds(box.changes(place)) for place in places] == [{"new": "created", "run": "modified"}] * 4

    around = ["/", "/Users", "/Users/me", "/root", "/home", "/home/alice", "/workspace", "/usr"]
    script = 'for each; do chmod u+w "$each"; mkdir "$each/made" && echo "$each"; done'
    assert box.commands.run(["sh", "-c", script, "sh", *(placed(box, each) for each in around)]).stdout == ""
    run = box.commands.run("trap 'rm big' EXIT; head -c 40M /dev/zero > big && sleep 20", cwd="/root/shop")
    assert "No space left" in run.stderr or [each.rule for each in run.denials] == ["disk"]


@pytest.mark.needs("mounts")
def test_a_mount_in_a_copy_gets_none_of_its_files_and_is_no_change(make_box, project, tmp_path):
    data = write(tmp_path / "data", {"theirs": "1"})
    mounts = [Mount(project, "/srv/shop", copy_on_write=True), Mount(data, "/srv/shop/lib/deep")]
    box = make_box(mounts=mounts)
    (data / "later").write_text("2")
    assert sh(box, "cd /srv/shop; echo > lib/util.py; ls lib/deep") == "later\ntheirs"
    assert kinds(box.changes()) == {"lib/util.py": "modified"}


def test_a_copy_in_a_writable_mount_never_reaches_the_host(make_writable_box, project, tmp_path):
    (outer := tmp_path / "outer").mkdir()
    (outer / "shop").mkdir()
    try:
        box = make_writable_box(outer, "/srv", [Mount(project, "/srv/shop", copy_on_write=True)])
        sh(box, "echo > /srv/shop/app.py")
    except BackendUnavailable as error:
        if "cannot lie in the mount" not in str(error):
            raise
    assert picture(outer) == {}


def test_a_workdir_is_made_and_is_where_everything_starts(make_box):
    box = make_box(workdir="a/b")
    box.files.write("f", "x")
    assert sh(box, "pwd; cat f") == placed(box, "/workspace/a/b\nx")
    run = box.run_script("import os; print(os.getcwd()); open('g', 'w')")
    assert (run.stdout, [each.path for each in run.changed_files]) == (placed(box, "/workspace/a/b\n"), ["g"])
