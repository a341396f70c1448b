import pytest

pytestmark = pytest.mark.needs("paths")

ATTEMPTS = ["touch top", "mkdir other", "touch data/beside", "touch out/../up", "ln -s .. out/l && touch out/l/up"]


def test_only_the_listed_folders_exist_and_are_writable(make_box):
    box = make_box(paths=["/workspace/out/*", "data/raw"])
    assert [each.path for each in box.files.list(recursive=True)] == ["data", "data/raw", "out"]
    run = box.commands.run("mkdir out/d && touch out/d/a data/raw/b ${TMPDIR:-/tmp}/c ~/d")
    assert (run.exit_code, [each.path for each in run.changed_files]) == (0, ["data/raw/b", "out/d/a"])


@pytest.mark.parametrize("attempt", [*ATTEMPTS, "mv out renamed", "rmdir out"])
def test_the_rest_of_the_workspace_is_read_only(make_box, attempt):
    assert make_box(paths=["out", "data/raw"]).commands.run(attempt).exit_code == 1
    assert make_box().commands.run(f"mkdir -p out data/raw && {attempt}").exit_code == 0


def test_cells_and_file_calls_are_held_too(make_box, weaker):
    box = make_box(paths=["out"])
    run = box.run_code("open('top', 'w')")
    assert ("Permission denied" if "no_read_only_mounts" in weaker else "Read-only") in run.error.value
    assert [each.rule for each in run.denials] == ["paths"]
    box.files.write("out/a", "")
    with pytest.raises(PermissionError, match="/workspace/out"):
        box.files.write("top", "")
    with pytest.raises(PermissionError):
        box.files.move("out/a", "top")
    assert [each.path for each in box.files.list(recursive=True)] == ["out", "out/a"]


def test_an_empty_list_leaves_nothing_writable(make_box):
    assert make_box(paths=[]).commands.run("touch top").exit_code == 1
