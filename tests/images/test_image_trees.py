"""An image's archive is untrusted: nothing in it may reach outside the folder that it is unpacked into."""

import io
import os
import stat
import tarfile

import pytest

from stockade.backends.images import trees


def member(name, kind=tarfile.REGTYPE, *, to="", mode=0o644):
    info = tarfile.TarInfo(name)
    info.type, info.linkname, info.mode, info.mtime, info.uid = kind, str(to), mode, 1234, 4321
    info.size = 5 if kind == tarfile.REGTYPE else 0
    return info


def unpack(root, *members):
    archive = io.BytesIO()
    with tarfile.open(fileobj=archive, mode="w") as writer:
        for each in members:
            writer.addfile(each, io.BytesIO(b"image"))
    archive.seek(0)
    trees.unpack(archive, root)


@pytest.fixture
def root(tmp_path):
    return tmp_path / "root"


@pytest.fixture
def outside(tmp_path):
    (folder := tmp_path / "outside").mkdir()
    (folder / "canary").write_text("host")
    yield folder
    assert os.listdir(folder) == ["canary"]
    assert (folder / "canary").read_text() == "host"
    assert (folder / "canary").stat().st_nlink == 1


def test_names_cannot_climb_out(root, outside):
    unpack(root, member("../outside/canary"), member(f"{outside}/canary"))
    assert (root / "outside/canary").read_text() == "image"
    assert (root / outside.relative_to("/") / "canary").read_text() == "image"


@pytest.mark.parametrize("absolute", [True, False])
def test_a_link_to_a_folder_leads_inside(root, outside, absolute):
    unpack(root, member("door", tarfile.SYMTYPE, to=outside if absolute else "../outside"), member("door/canary"))
    assert trees.inside(root, "/door/canary").read_text() == "image"


def test_a_file_replaces_a_link_instead_of_writing_through_it(root, outside):
    unpack(root, member("file", tarfile.SYMTYPE, to=outside / "canary"), member("file"))
    assert not (root / "file").is_symlink()


def test_a_hard_link_cannot_take_a_file_of_the_hosts(root, outside):
    with pytest.raises(FileNotFoundError):
        unpack(root, member("file", tarfile.LNKTYPE, to=outside / "canary"))
    unpack(root, member("link", tarfile.SYMTYPE, to=outside / "canary"), member("file", tarfile.LNKTYPE, to="link"))
    assert (root / "file").is_symlink()


def test_links_in_a_circle_are_an_error(root):
    with pytest.raises(OSError, match="symbolic links"):
        unpack(root, member("a", tarfile.SYMTYPE, to="b"), member("b", tarfile.SYMTYPE, to="a"), member("a/file"))


def test_privileges_are_dropped_and_times_kept(root):
    before = os.umask(0o077)
    try:
        unpack(
            root,
            member("closed", tarfile.DIRTYPE, mode=0),
            member("closed/su", mode=0o6777),
            member("implied/secret", mode=0o600),
            member("null", tarfile.CHRTYPE),
            member("pipe", tarfile.FIFOTYPE),
        )
    finally:
        os.umask(before)
    modes = {str(path.relative_to(root)): stat.S_IMODE(path.stat().st_mode) for path in root.rglob("*")}
    assert modes == {"closed": 0o755, "closed/su": 0o755, "implied": 0o755, "implied/secret": 0o644}
    status = (root / "closed/su").stat()
    assert (status.st_uid, status.st_mtime) == (os.getuid(), 1234)


def test_adding_the_standard_files_follows_no_link_out(root, outside):
    unpack(root, *(member(name, tarfile.SYMTYPE, to=outside) for name in ("etc", "home", "workspace")))
    trees.add_standard_files(root)
    assert "stockade" in trees.inside(root, "/etc/hosts").read_text()
    assert not (root / "workspace").is_symlink()


def test_packing_gives_the_guest_only_its_own_folders(root):
    unpack(root, member("usr/bin/program"))
    trees.add_standard_files(root)
    trees.pack(root, archive := io.BytesIO())
    archive.seek(0)
    with tarfile.open(fileobj=archive) as members:
        assert {each.name: each.uid for each in members if each.uid} == {"home/user": 1000, "workspace": 1000}
