"""A project on every backend, through an overlay or as a copy. tests/project goes deeper on the native one."""

import shutil

import pytest
from support.projects import SECRET, git, kinds, picture, repository, sh, write

from stockade import Conflict

pytestmark = pytest.mark.needs("project")


@pytest.fixture
def project(tmp_path):
    folder = repository(tmp_path / "my shop")
    git(folder, "remote", "add", "origin", f"https://me:{SECRET}@example.invalid/shop.git")
    return write(folder, {".env": SECRET, "out/built": "old"})


def test_a_project_is_edited_reviewed_applied_and_undone(make_box, project, tmp_path):
    before = picture(project, with_git=True)
    box = make_box(project=project)
    assert box.run_code("import os; os.getcwd()").text == repr(str(project))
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


def test_a_workdir_is_made_and_is_where_everything_starts(make_box):
    box = make_box(workdir="a/b")
    box.files.write("f", "x")
    assert sh(box, "pwd; cat f") == "/workspace/a/b\nx"
    run = box.run_script("import os; print(os.getcwd()); open('g', 'w')")
    assert (run.stdout, [each.path for each in run.changed_files]) == ("/workspace/a/b\n", ["g"])
