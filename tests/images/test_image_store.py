"""Building, finding and removing images, with stand-ins for the slow parts."""

import json
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest

from stockade import BackendUnavailable, PolicyError
from stockade.backends import images
from stockade.backends.images import building, store
from stockade.backends.images.definition import Recipe
from stockade.backends.images.package_sets import Python
from stockade.backends.shared import engine

pytestmark = pytest.mark.usefixtures("fake_mmdebstrap", "fake_downloads")
SITE = "opt/stockade/site-packages"


def build(name=None, *, dev=False, force=False, report=print):
    return building.build(Recipe(dev), name, "auto", report, force=force)


def cli(*args):
    return subprocess.run([sys.executable, "-m", "stockade", "image", *args], capture_output=True, text=True)


def calls(program):
    return program.with_name("calls").read_text().splitlines()


@pytest.mark.parametrize(("image", "command"), [(None, "stockade image build$"), ("dev", "image build --dev$")])
def test_a_missing_image_names_the_command_that_builds_it(image, command):
    with pytest.raises(BackendUnavailable, match=command):
        images.rootfs(image, None)
    with pytest.raises(BackendUnavailable, match=command):
        images.in_engine(None, image, None)


@pytest.mark.parametrize("image", ["python:3.12", "../names", ""])
def test_what_is_no_name_is_refused(image):
    build()
    with pytest.raises(BackendUnavailable, match="neither a name"):
        images.rootfs(image, None)


def test_an_engines_own_image_is_used_as_it_is_but_takes_no_packages():
    assert images.in_engine(None, "mine:1", None) == "mine:1"
    with pytest.raises(PolicyError, match="--from"):
        images.in_engine(None, "mine:1", ["six"])


def test_a_build_is_cached_and_a_forced_one_leaves_the_old_folder(fake_mmdebstrap):
    first, is_new = build(report=(steps := []).append)
    old = images.rootfs(None, None)
    assert is_new and "mmdebstrap: working" in steps
    assert (old / "etc/resolv.conf").read_text() == ""
    assert build() == (first, False)
    assert len(calls(fake_mmdebstrap)) == 1
    build(force=True)
    assert images.rootfs(None, None).name != old.name
    assert old.is_dir()


def test_only_the_dev_variant_has_the_tools(fake_mmdebstrap):
    build()
    build(dev=True)
    plain, dev = calls(fake_mmdebstrap)
    assert all(tool in dev and tool not in plain for tool in ("curl", "git", "gcc"))
    assert images.rootfs("dev", None) != images.rootfs(None, None)


def test_an_engine_that_cannot_pull_gives_way_to_mmdebstrap(monkeypatch):
    errors = pytest.importorskip("docker.errors")
    client = mock.Mock()
    client.inspect_image.side_effect = errors.ImageNotFound("absent")
    client.pull.return_value = [{"error": "no route to the registry"}]
    monkeypatch.setattr(engine, "connect", lambda kind: client)
    with pytest.raises(BackendUnavailable, match="no route to the registry"):
        building.build(Recipe(), None, "docker", print)
    image, _ = build(report=(steps := []).append)
    assert image.built_with == "mmdebstrap"
    assert any("no route to the registry" in step for step in steps)


def test_a_failed_build_says_why_and_keeps_the_image_there_was(fake_mmdebstrap):
    image, _ = build()
    fake_mmdebstrap.write_text("#!/bin/sh\necho 'E: the mirror is down' >&2\nexit 1\n")
    with pytest.raises(BackendUnavailable, match="the mirror is down"):
        build(force=True)
    assert store.roots() == [image.id] == [images.rootfs(None, None).name]
    assert not any(path.is_dir() for path in (store.folder() / "building").iterdir())


def test_a_package_set_replaces_the_default_one_and_shares_the_rest():
    build()
    base, derived = images.rootfs(None, None), images.rootfs(None, ["six"])
    assert {path.name for path in (derived / SITE).glob("*.py")} == {"six.py"}
    assert {path.name for path in (derived / "usr/local/bin").iterdir()} == {"python", "six"}
    assert list((derived / SITE).glob("__pycache__/six.*.pyc"))
    assert (derived / "usr/local/bin/python").samefile(base / "usr/local/bin/python")
    assert (derived / "tmp").stat().st_mode == (base / "tmp").stat().st_mode
    assert (base / SITE / "pandas.py").exists() and not (base / SITE / "six.py").exists()
    assert not list((images.rootfs(None, []) / SITE).glob("*.py"))


def test_callers_that_come_together_share_one_build(fake_mmdebstrap, fake_downloads):
    with ThreadPoolExecutor(4) as pool:
        assert len(set(pool.map(lambda _: build()[0], range(4)))) == 1
        assert len(set(pool.map(lambda names: images.rootfs(None, names), [["a", "b"], ["b", "a"]] * 2))) == 1
    assert (len(calls(fake_mmdebstrap)), len(fake_downloads)) == (1, 2)


def test_a_folder_of_the_users_is_copied_again_when_it_changes(tmp_path):
    (python := tmp_path / "mine/usr/bin/python").parent.mkdir(parents=True)
    folder = str(tmp_path / "mine")
    with pytest.raises(BackendUnavailable, match="not a root filesystem"):
        images.rootfs(folder, None)
    python.write_text("one")
    first = images.rootfs(folder, None)
    assert images.rootfs(folder, None) == first
    assert (first / "workspace").is_dir() and not (tmp_path / "mine/workspace").exists()
    python.write_text("another")
    assert images.rootfs(folder, None).name != first.name
    assert (first / "usr/bin/python").read_text() == "one"
    with pytest.raises(PolicyError, match="packages"):
        images.rootfs(folder, ["six"])


def test_a_folder_that_holds_the_cache_is_refused(tmp_path):
    with pytest.raises(BackendUnavailable, match="own cache"):
        images.rootfs(str(tmp_path), None)


def test_a_lost_folder_is_built_again():
    build("mine", dev=True)
    shutil.rmtree(images.rootfs("mine", None))
    with pytest.raises(BackendUnavailable, match=r"stockade image build --dev --tag mine$"):
        images.rootfs("mine", None)
    assert build("mine", dev=True)[1]


def test_removing_takes_what_was_derived_and_nothing_else():
    build()
    kept, _ = build("kept")
    images.rootfs(None, ["six"])
    derived = store.folder() / "derived"
    for name in ("disk-1", "snapshot-1", "kernel-1"):
        (derived / name).mkdir(parents=True)
    building.remove("default", print)
    assert (store.listing(), store.roots(), store.retired()) == ([kept], [kept.id], [])
    assert [path.name for path in derived.iterdir()] == ["kernel-1"]


def test_removing_the_unused_keeps_what_has_a_name():
    build()
    current, _ = build(force=True)
    images.rootfs(None, ["six"])
    building.remove_unused(print)
    assert (store.roots(), store.retired()) == ([current.id], [])


@pytest.mark.parametrize(
    ("machine", "glibc", "platform"),
    [
        ("x86_64", "2.36", "x86_64-manylinux_2_36"),
        ("aarch64", "2.30", "aarch64-manylinux_2_28"),
        ("x86_64", "2.99", "x86_64-manylinux_2_40"),
        ("x86_64", None, "x86_64-unknown-linux-musl"),
    ],
)
def test_wheels_are_chosen_for_the_images_platform(machine, glibc, platform):
    assert Python("3.12.1", machine, glibc).platform == platform


def test_an_image_cannot_pass_options_to_uv():
    with pytest.raises(BackendUnavailable, match="damaged"):
        Python.parse(b'{"version": "3.12.1", "machine": "--no-binary", "glibc": null}')


def test_the_commands():
    assert "stockade image build" in cli("list").stderr
    image, _ = build()
    again = cli("build")
    assert (again.returncode, again.stdout) == (0, "default\n") and "up to date" in again.stderr
    assert cli("list").stdout.splitlines()[1].split()[:2] == ["default", image.id]
    assert [each["built_with"] for each in json.loads(cli("list", "--json").stdout)] == ["mmdebstrap"]
    assert cli("remove", "default").returncode == 0
    assert store.listing() == []


@pytest.mark.parametrize(
    ("args", "status", "words"),
    [
        (["build", "--tag", "../up"], 2, "--tag takes"),
        (["build", "--from", "base\nRUN more"], 2, "--from takes"),
        (["build", "--from", ""], 2, "--from takes"),
        (["build", "--from", "base", "--with", "mmdebstrap"], 2, "--from needs"),
        (["build", "--from", "base"], 125, "ocker"),
        (["remove"], 2, "--unused"),
        (["remove", "absent"], 2, "no image named"),
    ],
)
def test_a_bad_command_gets_one_line(args, status, words):
    done = cli(*args)
    assert done.returncode == status
    assert words in done.stderr and len(done.stderr.splitlines()) == 1
