"""Everything in a change came from the guest."""

import os
import random
import shutil
import signal
import stat
import subprocess
import sys

import pytest
from gate.logs import unwritable
from support.projects import FILES, git, kinds, picture, repository, sh, write

from stockade import AuditError, AuditLog, Conflict, FileError, InvalidArgument
from stockade.sandbox import kept
from stockade.sandbox.project import changes as project_changes

AWKWARD = r"""
import os
for name in ["a b", 'q"uote', "back\\slash", "tab\t", "new\nline", "é☃", "-a", "[b]*", os.fsdecode(b"\xff\xfe"), "x "]:
    open(name, "w").write("text\n")
    open(f"latin {name}", "wb").write(b"caf\xe9\n")
open("empty", "w").close()
open("crlf", "wb").write(b"a\r\nb\rc\x0cd")
open("app.py", "w").write("no newline")
open("big.bin", "wb").write(os.urandom(3_000_000))
os.chmod("crlf", 0o755)
os.remove("lib/util.py"); os.symlink("../app.py", "lib/util.py")
os.remove("lib/deep/data.txt"); os.rmdir("lib/deep"); open("lib/deep", "w").write("now a file")
os.remove(".gitignore"); os.mkdir(".gitignore"); open(".gitignore/in", "w").write("now a folder")
"""


def check_round_trip(changes, project, expected, copy):
    before = picture(project)
    shutil.copytree(project, copy, symlinks=True)
    subprocess.run(
        ["find", copy, "-mindepth", "1", "-name", "[abc]", "-type", "d", "-empty", "-delete"]
    )  # git knows none
    if changes.patch:
        git(copy, "apply", stdin=changes.patch.encode())
    assert picture(copy) == expected
    applied = changes.apply(marked=True)
    assert picture(project) == expected
    if applied:
        changes.undo()
    assert picture(project) == before
    assert not list(project.glob(".stockade-*"))


@pytest.mark.parametrize("object_format", ["sha1", "sha256"])
def test_the_patch_and_apply_both_give_what_the_guest_has(open_project, tmp_path, object_format):
    project = repository(tmp_path / "p", FILES, f"--object-format={object_format}")
    box = open_project(project)
    assert not box.run_code(AWKWARD).error
    box.files.download(".", tmp_path / "guest")
    check_round_trip(box.changes(), project, picture(tmp_path / "guest"), tmp_path / "patched")


@pytest.mark.parametrize("steps", [1, 3])
def test_a_patch_that_is_made_in_parts_applies_as_one(make_box, tmp_path, monkeypatch, steps):
    monkeypatch.setattr(project_changes, "_STEPS_IN_A_DIFF", steps)
    project = repository(tmp_path / "p", FILES)
    box = make_box(project=project)
    assert not box.run_code(AWKWARD).error
    box.files.download(".", tmp_path / "guest")
    check_round_trip(box.changes(), project, picture(tmp_path / "guest"), tmp_path / "patched")


@pytest.mark.parametrize("seed", range(6))
def test_random_work_comes_through_whole(open_project, tmp_path, seed):
    dice = random.Random(seed)

    def path():
        return "/".join(dice.choices("abc", k=dice.randint(1, 3)))

    def steps(count):
        verbs = ["mkdir -p {0}", "echo {2} > {0}", "echo {2} >> {0}", "rm -rf {0}", "mv -T {0} {1}", "chmod u+x {0}"]
        verbs += ["rm -rf {0}; mkdir -p {0}; echo {2} > {0}/a", "touch {0}", "cp -rT {0} {1}"]
        return "; ".join(dice.choice(verbs).format(path(), path(), dice.random()) for _ in range(count))

    (project := tmp_path / "p").mkdir()
    subprocess.run(steps(60), shell=True, cwd=project, capture_output=True)
    box = open_project(project)
    for turn in range(3):
        box.commands.run(steps(25))
        box.files.download(".", guest := tmp_path / f"guest{turn}")
        check_round_trip(box.changes(), project, picture(guest), tmp_path / f"patched{turn}")


def test_the_ignore_rules_are_those_of_the_start(open_project, tmp_path):
    project = repository(tmp_path / "p", FILES | {"out/tracked": "1", "lib/.gitignore": "*.tmp\r\n!keep.log\r\n"})
    write(project, {".git/info/exclude": "scratch"})
    box = open_project(project)
    sh(box, "echo sneaky.py > .gitignore; mkdir node_modules; echo 2 | tee out/tracked node_modules/a")
    sh(box, "touch sneaky.py a.log lib/a.tmp a.tmp lib/keep.log out/new scratch")
    changes = box.changes()
    assert sorted(kinds(changes)) == [".gitignore", "a.tmp", "lib/keep.log", "out/tracked", "sneaky.py"]
    assert changes.ignored == ["a.log", "lib/a.tmp", "node_modules", "out/new", "scratch"]


def swap_folder(project):
    (project / "lib").rename(project / "old")
    (project.parent / "older").rename(project / "lib")


def edit_unseen(project):
    info = (project / "lib/util.py").stat()
    (project / "lib/util.py").write_text("x = 9\n")
    os.utime(project / "lib/util.py", ns=(info.st_atime_ns, info.st_mtime_ns))


def link_out(project):
    shutil.rmtree(project / "lib")
    (project / "lib").symlink_to(project.parent / "outside")


@pytest.mark.parametrize("when", ["before the review", "after the review"])
@pytest.mark.parametrize(
    "meddle",
    [
        edit_unseen,
        swap_folder,
        link_out,
        pytest.param(lambda project: (project / "lib/util.py").unlink(), id="deleted"),
        pytest.param(lambda project: (project / "lib/util.py").chmod(0o755), id="mode"),
        pytest.param(lambda project: write(project, {"lib/canary": "mine"}), id="created"),
        pytest.param(lambda project: write(project, {"lib/deep/data.txt": "mine"}), id="edited what it deleted"),
        pytest.param(lambda project: write(project, {"fresh": "mine"}), id="a file where it made a folder"),
    ],
)
def test_a_conflict_writes_nothing(open_project, project, outside, tmp_path, meddle, when):
    write(tmp_path / "older", {"util.py": "older", "deep/data.txt": "data\n"})
    box = open_project(project)
    sh(
        box,
        "mkdir fresh; echo 2 | tee app.py lib/util.py lib/canary fresh/a; git commit -qam Two; rm lib/deep/data.txt",
    )
    changes = box.changes() if when == "after the review" else None
    meddle(project)
    before = picture(project, with_git=True)
    with pytest.raises(Conflict):
        (changes or box.changes()).apply()
    assert picture(project, with_git=True) == before


def test_the_host_may_change_other_paths(open_project, project):
    box = open_project(project)
    sh(box, "echo 2 > app.py; rm -r lib/deep; echo same > lib/util.py")
    write(project, {"lib/util.py": "same\n", "lib/deep/new": "mine", "notes": "mine"})
    assert [each.path for each in box.changes().apply()] == ["app.py", "lib/deep/data.txt"]
    assert (project / "lib/deep/new").read_text() == "mine"


def test_work_goes_on_after_an_apply(open_project, project):
    box = open_project(project)
    sh(box, "echo 2 > app.py; mkdir new; echo 1 > new/a; git add -A; git commit -qm Second")
    box.changes().apply()
    assert not box.changes()
    tip = sh(box, "echo 3 > app.py; rm new/a; git commit -qam Third; git rev-parse HEAD")
    changes = box.changes()
    assert (kinds(changes), [each.subject for each in changes.commits]) == (
        {"app.py": "modified", "new/a": "deleted"},
        ["Third"],
    )
    changes.apply()
    assert ((project / "app.py").read_text(), git(project, "rev-parse", f"stockade/{changes.id}")) == ("3\n", tip)


def test_some_paths_can_be_applied_and_the_rest_later(open_project, project):
    box = open_project(project)
    sh(box, "echo 2 | tee app.py lib/util.py lib/new; git commit -qam Second")
    changes = box.changes()
    with pytest.raises(InvalidArgument, match="among the changes"):
        changes.apply(["app.py", "typo"])
    assert [each.path for each in changes.apply(["./lib/"])] == ["lib/new", "lib/util.py"]
    assert git(project, "branch", "--list", "stockade/*") == ""
    assert [each.path for each in changes.apply()] == ["app.py"]
    assert git(project, "branch", "--list", "stockade/*") == f"stockade/{changes.id}"


@pytest.mark.parametrize("fails_at", range(1, 7))
def test_a_failure_half_way_puts_everything_back(make_box, project, monkeypatch, fails_at):
    box = make_box(project=project)
    sh(box, "mkdir -p new/er; echo 2 | tee app.py new/er/a; rm -r lib/deep; echo file > lib/deep; git commit -qam Two")
    changes, before, calls, real = box.changes(), picture(project), [], os.rename

    def rename(*paths, **keys):
        calls.extend([paths] if keys else [])
        if len(calls) == fails_at:
            raise OSError(28, "No space left on device")
        real(*paths, **keys)

    monkeypatch.setattr(os, "rename", rename)
    if fails_at == 6:  # after the last rename
        write(project, {".git/refs/heads/stockade": git(project, "rev-parse", "HEAD")})
        fails_at = -1
    with pytest.raises((FileError, project_changes.git.GitError)):
        changes.apply()
    assert picture(project) == before
    assert sorted(os.listdir(project)) == [".env", ".git", ".gitignore", "app.py", "lib"]


KILLED_APPLY = """
import os, sys, stockade
with stockade.Sandbox(project=sys.argv[1], backend="native") as box:
    box.commands.run("echo 2 | tee app.py lib/util.py new; rm lib/deep/data.txt")
    changes = box.changes()
print(changes.id, flush=True)
calls, real = [], os.rename
def rename(*paths, **keys):
    real(*paths, **keys)
    calls.append(paths)
    if len(calls) == int(sys.argv[2]):
        os.kill(os.getpid(), 9)
os.rename = rename
changes.apply()
"""


@pytest.mark.parametrize("renames", [1, 3, 4, 7])
def test_an_apply_that_is_killed_can_be_undone(project, backend, renames):
    before = picture(project)
    done = subprocess.run([sys.executable, "-c", KILLED_APPLY, project, str(renames)], capture_output=True, text=True)
    assert done.returncode == -signal.SIGKILL, done.stderr
    project_changes.undo(done.stdout.strip())
    assert picture(project) == before


def test_undo_keeps_a_later_edit(open_project, project):
    (project / "lib/util.py").chmod(0o600)
    box = open_project(project)
    sh(box, "echo 2 > app.py; rm lib/util.py; git commit -qam Second")
    (changes := box.changes()).apply()
    write(project, {"app.py": "mine"})
    with pytest.raises(Conflict, match=r"app\.py"):
        changes.undo()
    write(project, {"app.py": "2\n"})
    changes.undo()
    assert stat.S_IMODE((project / "lib/util.py").stat().st_mode) == 0o600
    assert git(project, "branch", "--list", "stockade/*") == ""


def test_the_guest_sets_no_mode_but_the_one_to_run(open_project, project):
    (project / "app.py").chmod(0o640)
    box = open_project(project)
    sh(box, "echo 2 | tee app.py new; chmod 1777 app.py; chmod 666 new")
    box.changes().apply()
    mask = os.umask(0)
    os.umask(mask)
    assert [stat.S_IMODE((project / name).stat().st_mode) for name in ("app.py", "new")] == [0o750, 0o666 & ~mask]


def test_what_the_guest_locks_is_still_read_and_removed(make_box, project, state):
    box = make_box(project=project)
    sh(box, "mkdir -p a/b; echo 1 > a/b/c; chmod 0 a/b/c a/b a; mkdir -p $(printf 'd/%.0s' {1..300})")
    changes = box.changes()
    assert (kinds(changes), list(changes.left_out.values())) == ({"a/b/c": "created"}, ["its path is too long"])
    box.close()
    assert list(state.glob("changes/*")) == []


@pytest.mark.parametrize(
    "name", [".git", ".GIT", "lib/.gIt", "lib/deep/.git.", "GIT~1", ".g\u200cit", ".git::x", "a\\.git"]
)
def test_nothing_is_written_into_a_git_folder(open_project, project, name):
    before = picture(project, with_git=True)
    box = open_project(project)
    box.files.write(f"{name}/hooks/pre-commit", "#!/bin/sh")
    box.files.write("lib/only/.git", "gitdir: ../..")
    changes = box.changes()
    assert (changes.apply(marked=True), changes.patch) == ([], "")
    assert picture(project, with_git=True) == before


@pytest.mark.parametrize(
    ("command", "path"),
    [
        ("echo x > .envrc", ".envrc"),
        ("mkdir lib/.VSCode; echo x > lib/.VSCode/tasks.json", "lib/.VSCode/tasks.json"),
        ("echo x > .pre-commit-config.yaml", ".pre-commit-config.yaml"),
        ("mkdir -p .github/workflows; echo x > .github/workflows/a.yml", ".github/workflows/a.yml"),
        ("mkdir hooks; echo x > hooks/pre-push", "hooks/pre-push"),
        ("echo x > lib/util.py", "lib/util.py"),
        ("echo x > lib/deep/data.txt", "lib/deep/data.txt"),
        ("""echo '{"scripts": {"postinstall": "x"}}' > package.json""", "package.json"),
        ("echo 'ref: refs/x' > lib/HEAD", "lib/HEAD"),
        ("ln -s lib .idea", ".idea"),
        ("ln -s /etc/passwd l", "l"),
        ("ln -s ../../outside lib/l", "lib/l"),
        ("ln -s lib here; ln -s here/.. l", "l"),
        ("ln -s door/canary l", "l"),
        ("ln -s .env l", "l"),
        ("ln -s .env.local l", "l"),
        ("ln -s .. lib/l", "lib/l"),
        ("ln -s ../.git/hooks lib/l", "lib/l"),
    ],
)
def test_what_would_act_by_itself_is_marked_and_left_out_unless_named(make_box, project, outside, command, path):
    git(project, "config", "core.hooksPath", "hooks")
    (project / ".git/hooks/pre-commit").symlink_to("../../lib/util.py")
    (project / ".exrc").symlink_to("lib/deep/data.txt")
    (project / "door").symlink_to(outside)
    before = picture(project)
    box = make_box(project=project)
    sh(box, f"""ln -s ../app.py lib/fine; echo '{{"scripts": {{"test": "x"}}}}' > lib/package.json; {command}""")
    changes = box.changes()
    assert [each.path for each in changes if each.mark] == [path]
    assert "MARKED" in str(changes).partition("\n")[0]
    changes.apply()
    assert picture(project).get(path) == before.get(path)
    changes.apply([path])
    assert picture(project).get(path) != before.get(path)


def test_the_summary_is_safe_on_a_terminal(make_box, project):
    box = make_box(project=project)
    sh(box, r"touch $'\e]52;c;x\a' $'a\nmodified b' $'\u202e'; git commit -q --allow-empty -m $'\e[2J'")
    lines = str(box.changes()).split("\n")
    assert len(lines) == 5
    assert all(line.isprintable() for line in lines)


def test_every_branch_with_new_commits_arrives(open_project, project):
    box = open_project(project)
    sh(box, "git checkout -qb try/one; git commit -q --allow-empty -m One; git checkout -q main; git branch idle")
    sh(box, "git commit -q --allow-empty -m Two; git tag v1")
    (changes := box.changes()).apply()
    refs = git(project, "for-each-ref", "--format=%(refname:short) %(subject)").split("\n")
    assert refs == ["main First", f"stockade/{changes.id} Two", f"stockade/{changes.id}-try-one One"]


def test_a_first_commit_arrives_too(open_project, tmp_path):
    git(project := write(tmp_path / "p", FILES), "init", "-q")
    box = open_project(project)
    assert not box.changes()
    sh(box, "git add -A; git commit -qm First")
    assert [each.subject for each in box.changes().commits] == ["First"]


def test_a_commit_with_a_git_folder_in_it_fails_its_check(open_project, project):
    box = open_project(project)
    tree = "printf '100644 blob %s\\t.GIT\\n' $(echo x | git hash-object -w --stdin) | git mktree"
    sh(box, f"git update-ref HEAD $(git commit-tree -p HEAD -m Bad $({tree})); echo 2 > app.py")
    before = picture(project / ".git", with_git=True)
    changes = box.changes()
    assert "hasDotgit" in changes.left_out["(commits)"]
    assert [each.path for each in changes.apply()] == ["app.py"]
    assert picture(project / ".git", with_git=True) == before


def test_holes_and_hard_links_cannot_blow_up_the_review(make_box, project):
    box = make_box(project=project, disk="4m")
    sh(box, "for n in 1 2 3; do truncate -s 3M hole$n; done")
    changes = box.changes()
    assert (list(kinds(changes)), list(changes.left_out)) == (["hole1"], ["hole2", "hole3"])


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can work in another user's project")
def test_what_root_applies_belongs_to_the_projects_owner(open_project, project):
    subprocess.run(["chown", "-R", "4711:4712", project], check=True)
    box = open_project(project)
    sh(box, "mkdir new; echo 2 | tee app.py new/a; git commit -qam Second")
    box.changes().apply()
    assert {(path.lstat().st_uid, path.lstat().st_gid) for path in project.rglob("*")} == {(4711, 4712)}


def test_apply_undo_and_discard_are_in_the_sandboxs_trail(make_box, project):
    box = make_box(project=project, keep_changes=True)
    sh(box, "echo 2 > app.py")
    box.close()
    (changes := kept.load(box.sandbox_id[:8])).apply()
    changes.undo()
    kept.discard(changes.id)
    said = [each.body["code"].split()[0] for each in AuditLog().records(sandbox=box.sandbox_id, kinds=["control"])]
    assert said == ["apply", "undo", "discard"]


def test_what_cannot_be_recorded_is_not_done(make_box, project):
    box = make_box(project=project)
    sh(box, "echo 2 > app.py")
    changes = box.changes()
    with unwritable(AuditLog().path):
        for call in (box.changes, changes.apply):
            with pytest.raises(AuditError):
                call()
    assert (project / "app.py").read_text() == FILES["app.py"]


def test_the_review_names_what_only_a_commit_has(open_project, project):
    box = open_project(project)
    sh(box, "echo x > .envrc; echo 2 > app.py; git add -A; git commit -qm Second; rm .envrc")
    changes = box.changes()
    assert (kinds(changes), changes.only_in_commits) == ({"app.py": "modified"}, [".envrc"])
    assert "in a commit but not in the patch: .envrc" in str(changes)


def test_a_small_commit_with_a_billion_paths_fails_its_check(make_box, project):
    box = make_box(project=project)
    sh(
        box,
        r"""entry="100644 blob $(echo x | git hash-object -w --stdin)"
        for depth in $(seq 9); do
            tree=$(for n in $(seq 10); do printf '%s\t%0200d\n' "$entry" $n; done | git mktree)
            entry="040000 tree $tree"
        done
        git update-ref HEAD $(git commit-tree -p HEAD -m Large $tree)""",
    )
    changes = box.changes()
    assert (changes.branches, list(changes.left_out)) == ([], ["(commits)"])


def test_deleting_a_huge_file_does_not_copy_it(make_box, project):
    os.truncate(write(project, {"data.bin": ""}) / "data.bin", 64 << 20)
    box = make_box(project=project, disk="4m")
    sh(box, "rm data.bin app.py")
    changes = box.changes()
    assert (kinds(changes), list(changes.left_out)) == ({"app.py": "deleted"}, ["data.bin"])


def test_ignore_rules_past_the_limit_do_not_count(make_box, project, caplog):
    write(project, {"lib/.gitignore": "".join(f"*{number}*\n" for number in range(30_000))})
    box = make_box(project=project)
    sh(box, "touch lib/1.txt lib/a.log")
    assert kinds(box.changes()) == {"lib/1.txt": "created"}
    assert "too many ignore rules" in caplog.text
