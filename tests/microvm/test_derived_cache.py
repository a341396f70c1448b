import asyncio
import os

import pytest

from stockade.backends.microvm import cache


@pytest.fixture(autouse=True)
def own_home(tmp_path, monkeypatch):
    monkeypatch.setenv("STOCKADE_HOME", str(tmp_path))


async def fill(folder):
    (folder / "file").write_text("whole")


async def test_callers_at_the_same_time_share_one_build_and_never_see_half_of_it():
    builds = []

    async def slowly(folder):
        builds.append(folder)
        (folder / "file").write_text("half")
        await asyncio.sleep(0.2)
        await fill(folder)

    async def read():
        return (await cache.entry("disk", "key", slowly) / "file").read_text()

    assert await asyncio.gather(*(read() for _ in range(5))) == ["whole"] * 5
    assert len(builds) == 1


async def test_a_failed_build_leaves_nothing_and_is_tried_again():
    async def fail(folder):
        await fill(folder)
        raise OSError("made up")

    with pytest.raises(OSError, match="made up"):
        await cache.entry("disk", "key", fail)
    assert [each.suffix for each in cache.folder().iterdir()] == [".lock"]
    assert (await cache.entry("disk", "key", fill) / "file").exists()


async def test_the_entries_used_longest_ago_are_removed():
    entries = [await cache.entry("disk", key, fill) for key in range(cache.MOST_KEPT["disk"])]
    for age, each in enumerate(entries):
        os.utime(each, (age, age))
    await cache.entry("disk", 0, fill)
    newest = await cache.entry("disk", "one more", fill)
    assert set(cache.folder().glob("disk-*")) == {newest, *entries} - {entries[1]}


def test_the_folder_is_made_private():
    cache.folder().chmod(0o755)
    assert cache.folder().stat().st_mode & 0o777 == 0o700


def test_so_is_the_whole_cache_if_a_vm_is_the_first_to_need_it(tmp_path):
    cache.folder()
    assert (tmp_path / "cache").stat().st_mode & 0o777 == 0o700
