import pytest


def changes(run):
    assert run.error is None
    return {each.path: each.kind for each in run.changed_files}


@pytest.fixture(params=[0, 3000], ids=["small", "large"])
def workspace(box, request):
    box.run_code(
        f"import os\nfor n in range({request.param}):\n"
        "    os.makedirs(f'bulk/{n % 30}', exist_ok=True); open(f'bulk/{n % 30}/{n}', 'w').close()"
    )
    box.commands.run("mkdir -p d/e; echo 1 | tee a b d/e/f")
    return box


def test_created_modified_and_deleted(workspace):
    run = workspace.commands.run("echo 2 > a; rm b; mkdir -p n/m empty; echo 1 > n/m/c; echo 1 >> d/e/f")
    assert changes(run) == {
        "a": "modified",
        "b": "deleted",
        "n/m/c": "created",
        "empty": "created",
        "d/e/f": "modified",
    }
    assert not run.changed_files_truncated


def test_reading_scratch_files_and_the_callers_writes_are_not_changes(workspace):
    workspace.files.write("uploaded", "1")
    assert changes(workspace.commands.run("cat a; ls -R; touch ${TMPDIR:-/tmp}/x ~/y gone; rm gone")) == {}


def test_a_moved_folder_is_still_followed(workspace):
    assert changes(workspace.commands.run("mv d moved")) == {"d/e/f": "deleted", "moved/e/f": "created"}
    assert changes(workspace.commands.run("echo 2 > moved/e/f")) == {"moved/e/f": "modified"}
    assert changes(workspace.commands.run("rm -r moved")) == {"moved/e/f": "deleted"}


def test_quick_rewrites_of_the_same_size_are_all_seen(workspace):
    for digit in range(10):
        assert changes(workspace.run_code(f"with open('a', 'w') as f: f.write('{digit}')")) == {"a": "modified"}


def test_a_write_through_a_hard_link_changes_both_names(workspace):
    workspace.commands.run("ln a twin")
    assert changes(workspace.commands.run("echo more >> twin")) == {"a": "modified", "twin": "modified"}


def test_changes_are_reported_after_a_failure(box):
    run = box.run_code("open('made', 'w').close(); import os; os._exit(1)")
    assert [each.path for each in run.changed_files] == ["made"]


def test_the_list_is_bounded_and_says_so(box):
    run = box.run_code("for n in range(5000): open(str(n), 'w').close()")
    assert run.changed_files_truncated
    assert 0 < len(run.changed_files) < 5000
    assert len(str(run)) < 2000
