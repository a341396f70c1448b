import copy
import json
import pickle
from pathlib import Path

import pytest

from stockade import Mount, Policy, PolicyError


def test_defaults():
    expected = {
        "memory": 1 << 30,
        "cpus": 1,
        "processes": 256,
        "disk": 512 << 20,
        "max_file_size": 512 << 20,
        "max_output": 10 << 20,
        "timeout": 30,
        "lifetime": 3600,
        "max_lifetime": 86400,
        "strict_limits": False,
        "mounts": (),
        "paths": None,
        "preload": (),
        "packages": None,
        "extra_packages": (),
        "modules": None,
        "commands": None,
        "allowed_domains": (),
        "max_calls": 100_000,
        "max_connections": 10_000,
        "max_transfer": 1 << 30,
        "review": "auto",
        "approval_timeout": 300,
    }
    assert {key: getattr(Policy(), key) for key in expected} == expected
    assert Policy(**dict.fromkeys(expected)) == Policy()


@pytest.mark.parametrize("size", ["512m", "512M", "512 MB", "512MiB", " 0.5g ", ".5G", "524288k", 512 << 20, 2.0**29])
def test_sizes_are_read_as_people_write_them(size):
    assert Policy(memory=size).memory == 512 << 20


BAD = {
    "memory": ["lots", "", "-1g", "1e9", "1 g b", "1k", 0, True, float("inf"), float("nan"), 1 << 60, ["1g"]],
    "cpus": [0, -1, "1", True, float("nan"), 10**400],
    "processes": [0, 1.5, "10", True, 10**6],
    "disk": [0, "1k"],
    "max_file_size": [0, "big"],
    "max_output": [0, 99],
    "timeout": [0, -1, "30", True, float("inf"), float("nan"), 10**5000],
    "lifetime": [0, 86401],
    "max_lifetime": [0, "1d"],
    "strict_limits": ["false", 1],
    "mounts": ["/data", [("/a", "/b")], Mount("a", "a"), [Mount("a", "x"), Mount("b", "/workspace/x")]],
    "paths": ["data", ["../etc"], ["/etc"], ["/workspace2"], ["a/*/b"], [3], ["a\0"], ["a"] * 1001],
    "preload": ["pandas", ["scikit-learn"], ["os; x"], [""], [".a"], [3], "x" * 1_000_000],
    "packages": ["six", ["-e ."], [3], ["a" * 1000]],
    "extra_packages": ["six", ["-e ."], [3], ["./six.whl"]],
    "modules": ["pandas", ["a b"], ["a.*"], [None]],
    "commands": ["ls", ["ls -l"], ["a;b"], [""], [3]],
    "allowed_domains": ["site.test", ["http://site.test"], [None], ["a" * 100_000], True],
    "max_calls": [0, 1.5, "10", True],
    "max_connections": [0, 1.5, "10", True],
    "max_transfer": [0, "lots"],
    "review": ["never", "", True, ["ask"]],
    "approval_timeout": [0, "5m", float("inf")],
}


@pytest.mark.parametrize("key", BAD)
def test_a_bad_value_is_refused_briefly_by_its_key(key):
    for value in BAD[key]:
        with pytest.raises(PolicyError, match=f"^{key}: ") as caught:
            Policy(**{key: value})
        assert len(str(caught.value)) < 700


def test_a_size_without_a_unit_is_explained():
    with pytest.raises(PolicyError, match="no unit is bytes"):
        Policy(memory=512)


def test_an_unknown_key_gets_a_suggestion():
    with pytest.raises(PolicyError, match="Did you mean `memory`"):
        Policy(memroy="1g")
    with pytest.raises(PolicyError, match="Choose from"):
        Policy().replace(zzz=None)


def test_a_policy_is_frozen_and_does_not_share_its_lists():
    preload = ["json"]
    policy = Policy(preload=preload)
    preload.append("os")
    with pytest.raises(AttributeError):
        policy.memory = 1
    assert policy.preload == policy.replace(cpus=2).preload == ("json",)


def test_equal_policies_hash_alike():
    assert len({Policy(), Policy(memory="1g"), Policy(memory=1 << 30), Policy(memory="2g")}) == 2


def test_replace_keeps_the_rest_and_validates():
    policy = Policy(memory="2g", timeout=5)
    assert policy.replace(timeout=9) == Policy(memory="2g", timeout=9)
    assert policy.replace(timeout=None).timeout == 30
    with pytest.raises(PolicyError, match="cpus"):
        policy.replace(cpus=0)


def test_unset_keys_follow_the_ones_they_depend_on():
    assert Policy().replace(disk="1g").max_file_size == 1 << 30
    assert Policy(max_file_size="1m").replace(disk="1g").max_file_size == 1 << 20
    assert Policy(max_lifetime=60).lifetime == 60


def test_paths_are_normalised_and_an_empty_list_means_none():
    assert Policy(paths=["data", "/workspace/data/*", "./out/", "a/../b"]).paths == ("data", "out", "b")
    assert Policy(paths=[]).paths == ()


def test_a_mount_over_the_workspace_cannot_undo_paths():
    with pytest.raises(PolicyError, match="paths"):
        Policy(paths=["data"], mounts=[Mount("a", "/workspace")])


def test_a_policy_can_be_copied_pickled_and_shown_as_json():
    policy = Policy(memory="2g", mounts=[Mount("a", "in")], preload=["json"])
    assert pickle.loads(pickle.dumps(policy)) == copy.deepcopy(policy) == policy
    assert json.loads(json.dumps(policy.to_dict())) == policy.to_dict()


def test_a_mount_is_read_only_and_fixed_when_it_is_made(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "link").symlink_to("real")
    mount = Mount(Path("link"), "in/")
    assert (mount.host, mount.guest, mount.writable) == (str(tmp_path / "real"), "/workspace/in", False)


def test_a_mount_expands_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    assert Mount("~/data", "/mnt/data").host == str(tmp_path / "data")


@pytest.mark.parametrize("guest", ["/", "..", "/etc", "//etc", "/usr/lib", "../proc/1", "/mnt/../dev", "/tmp"])
def test_a_mount_cannot_cover_the_system(guest):
    with pytest.raises(PolicyError, match="part of the system"):
        Mount("a", guest)


@pytest.mark.parametrize("value", [None, "", 3, b"a", "a\0", "\ud800"], ids=ascii)
@pytest.mark.parametrize("argument", ["host", "guest"])
def test_a_bad_path_in_a_mount_is_named(argument, value):
    with pytest.raises(PolicyError, match=argument):
        Mount(**{"host": "a", "guest": "b", argument: value})


def test_only_true_makes_a_mount_writable():
    with pytest.raises(PolicyError, match="writable"):
        Mount("a", "b", "false")
