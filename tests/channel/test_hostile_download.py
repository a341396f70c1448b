"""The guest names the files of a download, yet cannot touch anything outside the folder that the caller named."""

import os
import stat
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from scripted_guest import entry, lists, reads_each, sends
from support.host import eventually

from stockade import FileError, SandboxClosed, StockadeError
from stockade.protocol import wire


@pytest.fixture
def outside(tmp_path):
    folder = tmp_path / "outside"
    folder.mkdir()
    (folder / "canary").write_text("alive")
    return folder


@pytest.fixture
def target(tmp_path, outside):
    folder = tmp_path / "target"
    folder.mkdir()
    yield folder
    assert sorted(tmp_path.iterdir()) == [outside, folder]
    assert {path.name: path.read_text() for path in outside.iterdir()} == {"canary": "alive"}


@pytest.fixture
def download(scripted, target):
    return lambda *entries: scripted({"list": lists(entries)}).files.download("out", target, overwrite=True)


def link(name, leads_to):
    return entry(name, "link", target=leads_to, leads_to=leads_to)


def test_an_honest_listing_is_written(download, target):
    assert download(entry("d", "dir"), entry("d/a"), link("l", "d/a")).files == 2
    assert (target / "d/a").read_text() == (target / "l").read_text() == "content"


@pytest.mark.parametrize("kind", ["file", "dir", "link"])
@pytest.mark.parametrize(
    "name",
    [
        "../outside/canary",
        "../new",
        "{outside}/canary",
        "{outside}/new",
        "a/../../new",
        "..",
        ".",
        "",
        "a\0b",
        "\ud800",
    ],
    ids=ascii,
)
def test_an_unsafe_name_is_refused_before_anything_is_written(download, target, outside, name, kind):
    with pytest.raises(FileError, match="not safe"):
        download(entry("first"), entry(name.format(outside=outside), kind, leads_to="first"))
    assert list(target.iterdir()) == []


@pytest.mark.parametrize("leads_to", ["../outside", "{outside}/canary", "a/../../outside", ".."])
def test_a_link_that_claims_to_stay_inside_is_checked(download, target, outside, leads_to):
    with pytest.raises(FileError, match="not safe"):
        download(link("l", leads_to.format(outside=outside)))
    assert list(target.iterdir()) == []


def test_links_that_lead_out_and_devices_are_skipped(download, target, outside):
    transfer = download(entry("l", "link", target=str(outside)), entry("device", "other"))
    assert sorted(transfer.skipped) == ["device", "l"]
    assert list(target.iterdir()) == []


def test_the_text_of_a_link_is_not_taken_from_the_guest(download, target, outside):
    download(entry("a"), entry("l", "link", target=str(outside / "canary"), leads_to="a"))
    assert os.readlink(target / "l") == "a"


@pytest.mark.parametrize("planted", [entry("door/canary"), entry("door/new", "dir"), link("door/canary", "a")], ids=str)
def test_nothing_is_written_through_a_link_on_the_host(download, target, outside, planted):
    (target / "door").symlink_to(outside)
    with pytest.raises(FileError, match="in the way"):
        download(planted)


def test_a_link_on_the_host_is_replaced_not_followed(download, target, outside):
    (target / "a").symlink_to(outside / "canary")
    download(entry("a"))
    assert not (target / "a").is_symlink()


def test_no_link_is_made_that_leads_out_through_one_on_the_host(download, target, outside):
    (target / "door").symlink_to(outside)
    assert download(link("l", "door/canary")).skipped == ("l",)


@pytest.mark.parametrize(
    "entries",
    [
        pytest.param([entry("a"), entry("a/b")], id="file as a folder"),
        pytest.param([entry("a", "dir"), entry("a")], id="one name twice"),
        pytest.param([entry("d", "dir"), link("l", "d"), entry("l/a")], id="file beneath a link"),
        pytest.param([link("a", "a"), link("a/b", "c")], id="link beneath a loop"),
        pytest.param([entry("x" * 10_000)], id="name too long"),
    ],
)
def test_an_impossible_tree_is_a_file_error(download, entries):
    with pytest.raises(FileError):
        download(*entries)


def test_a_long_chain_of_links_is_made_or_refused(download, target):
    chain = [link(f"l{number}", f"l{number + 1}") for number in range(1100)]
    try:
        transfer = download(*chain, link("head", "l0"))
    except StockadeError as error:
        assert isinstance(error, FileError)
    else:
        assert transfer.files + len(transfer.skipped) == len(chain) + 1


def test_special_mode_bits_are_dropped(download, target):
    download(entry("a", mode=0o7777), entry("d", "dir", mode=0o7777))
    for path in target.iterdir():
        assert not path.stat().st_mode & (stat.S_ISUID | stat.S_ISGID | stat.S_ISVTX)


def test_files_larger_than_listed_stop_at_the_limit(scripted, target):
    files = [entry(f"f{number}", size=1) for number in range(20)]
    box = scripted({"list": lists(files), "readmany": reads_each(bytes(100_000), 3)})
    with pytest.raises(FileError, match="max_size"):
        box.files.download("out", target, max_size=1_000_000)
    assert [path.stat().st_size for path in target.iterdir()] == [300_000] * 3


@pytest.mark.parametrize(
    "frames",
    [
        pytest.param(b"", id="too few files"),
        pytest.param(wire.frame(wire.DATA, 0, b"half"), id="no end"),
        pytest.param(wire.frame(wire.END, 0) * 3, id="too many files"),
        pytest.param(wire.frame(wire.OPEN, 0), id="another kind"),
        pytest.param(wire.HEADER.pack(wire.DATA, 0, 1 << 30), id="a huge piece"),
    ],
)
def test_anything_but_the_files_asked_for_ends_the_sandbox(scripted, target, frames):
    answer = sends((wire.DATA, frames), (wire.END, b"{}"))
    box = scripted({"list": lists([entry("a"), entry("b")]), "readmany": answer})
    with pytest.raises(SandboxClosed, match="broke the protocol"):
        box.files.download("out", target)
    assert list(target.iterdir()) == []


def test_others_work_while_a_large_tree_is_made(scripted, neighbour, target, monkeypatch):
    served, made_before, real_mkdir = threading.Event(), [], Path.mkdir

    def mkdir(path, **keys):
        if path.parent == target and not served.wait(0.01):  # slow, until the neighbour has been served
            made_before.append(path.name)
        real_mkdir(path, **keys)

    monkeypatch.setattr(Path, "mkdir", mkdir)
    box = scripted({"list": lists([entry(f"d{number}", "dir") for number in range(5000)])})
    with ThreadPoolExecutor(1) as pool:
        pool.submit(box.files.download, "out", target)
        assert eventually(lambda: made_before)
        assert neighbour.run_code("hello").stdout == "hello"
        served.set()
        assert len(made_before) < 5000
        box.close()
