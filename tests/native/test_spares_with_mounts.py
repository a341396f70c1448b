"""A spare with mounts is used only while a new sandbox would get the same."""

import pytest
from support.host import OWN_MOUNTS, run_client

CLIENT = (
    OWN_MOUNTS
    + """
from pathlib import Path
from stockade import runtime
from stockade.bench.work import settle
from stockade.sandbox.pool import Pool

os.chdir(folder)
os.makedirs("data/inner")
os.mkdir("empty")
Path("data/inner/first").touch()

def look(*mounts):
    \"""What a new sandbox sees, and whether it was a spare.\"""
    settle()
    ready = set(runtime.current().local(Pool)._live)
    with Sandbox(mounts=mounts or [Mount("data", "/data")], backend="native") as box:
        print(box.commands.run("ls /data/inner").stdout.split(), box._core.guest in ready)
"""
)


@pytest.mark.parametrize(
    ("change", "seen"),
    [
        ("Path('data/inner/later').touch()", "['first', 'later'] True"),
        ("os.rename('data', 'old'); os.makedirs('data/inner/new')", "['new'] False"),
        ("linux.mount('tmpfs', 'data/inner', 'tmpfs')", "[] False"),
    ],
)
def test_from_the_third_sandbox_on_a_spare_is_used_unless_the_host_has_changed(tmp_path, change, seen):
    said = run_client(f"{CLIENT}\nlook(); look(); look(); settle()\n{change}\nlook()", tmp_path)
    assert said.splitlines() == ["['first'] False", "['first'] False", "['first'] True", seen]


def test_a_mount_that_covers_part_of_another_is_never_made_ahead(tmp_path):
    steps = "for _ in range(3): look(Mount('data', '/data'), Mount('empty', '/data/inner'))"
    assert run_client(f"{CLIENT}\n{steps}", tmp_path).splitlines() == ["[] False"] * 3
