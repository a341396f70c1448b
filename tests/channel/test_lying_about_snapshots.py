"""A guest that stalls, floods or lies as it is saved, restored or paused."""

import pytest
from scripted_guest import floods, replies, sends, silent

from stockade import SandboxClosed, SnapshotError
from stockade.protocol import wire
from stockade.sandbox import lifecycle

CARRIES = sends((wire.DATA, b"bytes"), (wire.END, b'{"lost": []}'))
HONEST = {
    "survey": replies({"kernels": [[0, 0]], "others": []}),
    "freeze": replies({}),
    **dict.fromkeys(("savekernel", "packfiles"), CARRIES),
    **dict.fromkeys(("loadkernel", "unpackfiles"), replies({"lost": []})),
}


@pytest.fixture(autouse=True)
def short_wait(monkeypatch):
    monkeypatch.setattr(lifecycle, "_LEAST_TIME_TO_CARRY", 0)


@pytest.mark.parametrize("step", ["survey", "savekernel", "packfiles"])
def test_silence_in_a_snapshot(scripted, impatient, step):
    with pytest.raises((SnapshotError, SandboxClosed), match=r"stopped answering|Raise `timeout`"):
        scripted(HONEST | {step: silent}, timeout=0.5).snapshot()


@pytest.mark.parametrize("step", ["loadkernel", "unpackfiles"])
def test_silence_in_a_rollback_leaves_the_old_instance(scripted, step):
    snapshot = scripted(HONEST).snapshot()
    box = scripted(HONEST | {step: silent}, timeout=0.5)
    with pytest.raises(SnapshotError, match="Raise `timeout`"):
        box.rollback(snapshot)
    assert box.status == "running"


def test_silence_in_a_pause(scripted, impatient):
    with pytest.raises(SandboxClosed, match="stopped answering"):
        scripted(HONEST | {"freeze": silent}).pause()


@pytest.mark.parametrize("step", ["savekernel", "packfiles"])
def test_a_flood_ends_at_the_quota(scripted, monkeypatch, step):
    monkeypatch.setenv("STOCKADE_SNAPSHOT_MEMORY", "5m")
    box = scripted(HONEST | {step: floods(wire.DATA, bytes(60_000))})
    with pytest.raises(SnapshotError, match="STOCKADE_SNAPSHOT_MEMORY"):
        box.snapshot()


@pytest.mark.parametrize(
    "lie",
    [
        {"survey": replies({"kernels": [[0, 0]] * 257, "others": []})},
        {"survey": replies({"kernels": [[256, 0]], "others": []})},
        {"packfiles": replies({"lost": [""] * 301})},
        {"savekernel": replies({"lost": ["x" * 5001]})},
    ],
)
def test_too_much_is_a_violation(scripted, lie):
    with pytest.raises(SandboxClosed, match="protocol"):
        scripted(HONEST | lie).snapshot()


def test_what_it_says_is_lost_stays_text(scripted):
    assert scripted(HONEST | {"packfiles": replies({"lost": ["\x1b[2J"]})}).snapshot().lost == ["\\x1b[2J"]
