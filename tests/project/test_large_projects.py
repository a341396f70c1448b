"""The short cuts that keep a large project quick give the same answers. Nothing here is timed."""

import os
import threading

from support.projects import repository, write

from stockade.guest import files
from stockade.protocol import wire
from stockade.protocol.messages import Entry
from stockade.sandbox.project import baseline, copies, layers


def test_a_name_is_tracked_only_as_a_whole_file_or_folder(tmp_path):
    tracked = ["a-b", "a.b/c", "a/b/c", "a0", "é", "z/z"]
    project = write(repository(tmp_path / "p", dict.fromkeys(tracked, "text")), {"a/b/d": "", "b": ""})
    start = baseline.survey(str(project), ())
    asked = [*tracked, "a", "a.b", "a/b", "z", "a.", "a-", "a/b/d", "a/b/c/d", "b", "0", "zz", "ü"]
    assert list(filter(start.is_tracked, asked)) == [*tracked, "a", "a.b", "a/b", "z"]


def test_a_command_does_not_wait_while_the_disk_is_measured(make_box, project, monkeypatch):
    has_begun, may_end, room_used = threading.Event(), threading.Event(), layers.room_used
    waits = []

    def slowly(upper):
        has_begun.set()
        waits.append(may_end.wait(60))
        return room_used(upper)

    monkeypatch.setattr(copies, "_SECONDS_BETWEEN_LOOKS", 0)
    monkeypatch.setattr(layers, "room_used", slowly)
    box = make_box(project=project)
    try:
        assert has_begun.wait(60)
        assert [each.path for each in box.commands.run("touch new").changed_files] == ["new"]
        assert waits == []
    finally:
        may_end.set()


def test_every_page_of_a_listing_fits_in_a_frame():
    odd = os.fsdecode(b"\xff") * 4095
    largest = Entry(odd, 0o120777, 0, 0, odd, odd, attributes={"user.a": "\x01" * 8186})
    entries = [*[Entry("😀" * 1000, 0o100644, 0, 0)] * 7, largest, *[Entry("a", 0o100644, 0, 0)] * 5000] * 3
    pages = list(files._batches(iter(entries)))
    assert max(map(len, pages)) <= wire.CHUNK
    assert [each["name"] for page in pages for each in wire.loads(page)] == [each.name for each in entries]
