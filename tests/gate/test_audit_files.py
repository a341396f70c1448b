"""The log loses nothing when its file is moved, rotated, damaged, read-only or full."""

import contextlib
import os
import shutil
import signal
import sqlite3
from datetime import UTC, datetime
from pathlib import Path

import pytest
from support.host import OWN_MOUNTS, run_client, running_client

from gate.logs import run_sql
from gate.test_audit_log import ECHO_BOX, codes
from stockade import AuditError, AuditLog
from stockade.gate.audit import writer

WRITER = f"""{ECHO_BOX}
with echo_box() as box:
    for number in range(int(sys.argv[2])):
        box.run_code(f"'{{sys.argv[1]}} {{number}}'")
        print(flush=True)
    sys.stdin.readline()
"""


def written(names, count):
    return sorted(f"'{name} {number}'" for name in names for number in range(count))


@pytest.mark.parametrize("way", ["move", "rotate"])
def test_no_record_is_lost_or_doubled_while_two_processes_write(log, tmp_path, way):
    older = []
    with running_client(WRITER, "a", 300) as first, running_client(WRITER, "b", 300) as second:
        for turn in range(5):
            for _ in range(40):
                first.stdout.readline(), second.stdout.readline()
            if way == "rotate":
                older.append(log.rotate())
            elif os.path.exists(log.path):  # not if both had finished before the last move
                os.rename(log.path, moved := tmp_path / f"moved-{turn}.db")
                older.append(moved)
        assert [client.communicate("\n") and client.returncode for client in (first, second)] == [0, 0]
    files = [*map(AuditLog, older), log]
    assert sorted(code for each in files for code in codes(each)) == written("ab", 300)
    assert [record.seq for each in files for record in each.records()] == list(range(1, 1205 + 2 * len(older)))
    assert all(each.verify().ok for each in files)


@pytest.mark.parametrize("ending", ["exits", "is killed"])
def test_a_file_that_is_moved_after_the_last_record_gets_them_all(log, tmp_path, make_echo_box, ending):
    with running_client(WRITER.replace("    sys.stdin", "sys.stdin"), "a", 3) as client:
        for _ in range(3):
            client.stdout.readline()
        os.rename(log.path, tmp_path / "moved.db")
        client.communicate("\n") if ending == "exits" else client.send_signal(signal.SIGKILL)
        client.wait()
    if ending == "is killed":
        make_echo_box()
    # A copy of the one file, as it would be taken to another machine.
    assert codes(AuditLog(shutil.copy(tmp_path / "moved.db", tmp_path / "copy.db"))) == written("a", 3)


def test_a_file_that_is_moved_to_another_disk_is_kept_whole_and_named(log, make_echo_box, caplog):
    box = make_echo_box()
    box.run_code("before")
    os.unlink(log.path)
    box.run_code("after")
    (kept,) = Path(log.path).parent.glob("audit-*.db")
    assert (codes(AuditLog(kept)), codes(log)) == (["before"], ["after"])
    assert str(kept) in caplog.text


def test_a_copy_of_the_folder_is_a_log_of_its_own(log, make_echo_box, tmp_path, monkeypatch):
    make_echo_box().run_code("before")
    run_client("import shutil; shutil.copytree(*sys.argv[1:])", Path(log.path).parent, tmp_path / "copy")
    monkeypatch.setenv("STOCKADE_HOME", str(tmp_path / "copy"))
    make_echo_box().run_code("after")
    assert codes(AuditLog(tmp_path / "copy/audit.db")) == ["before", "after"]
    assert list(tmp_path.glob("copy/audit-*")) == []


@pytest.fixture
def rotated(log, make_echo_box):
    """Two older files, and the head from before either was rotated."""
    box = make_echo_box()
    box.run_code("first")
    head, older = log.verify().head, [log.rotate()]
    box.run_code("second")
    older.append(log.rotate())
    box.run_code("third")
    return older, head


def test_the_chain_is_verified_through_rotated_files(log, rotated):
    older, head = rotated
    found = log.verify(head)
    assert (found.ok, found.pruned, found.records) == (True, 0, 11)
    os.unlink(older[0])
    assert (log.verify().ok, log.verify().pruned) == (True, 4)
    assert "moved away" in log.verify(head).problem


@pytest.mark.parametrize(
    "tampering", ["UPDATE records SET body = '{}' WHERE kind = 'code'", "DELETE FROM records WHERE seq > 2"]
)
def test_tampering_with_a_rotated_file_is_found(log, rotated, tampering):
    run_sql(oldest := rotated[0][0], tampering)
    assert log.verify().problem.startswith(oldest)


def test_a_rotated_file_that_is_put_back_is_not_written_to(log, make_echo_box):
    with make_echo_box() as box:
        box.run_code("first")
    kept = log.rotate()
    os.replace(kept, log.path)
    make_echo_box().run_code("second")
    assert (codes(log), log.verify().ok, log.verify().pruned) == (["second"], True, 0)


def test_prune_removes_the_rotated_files_that_are_old_enough(log, rotated):
    older, _ = rotated
    with pytest.raises(AuditError, match="was rotated"):
        AuditLog(older[0]).prune(datetime.now(UTC))
    (second,) = AuditLog(older[1]).records(kinds=["code"])
    assert log.prune(datetime.fromisoformat(second.time)) == 4
    assert ([os.path.exists(each) for each in older], log.verify().ok) == ([False, True], True)


@pytest.mark.parametrize("is_from_the_first_release", [False, True])
def test_prune_gives_the_space_back(log, make_echo_box, is_from_the_first_release):
    if is_from_the_first_release:
        Path(log.path).parent.mkdir()
        run_sql(log.path, Path(__file__).with_name("audit_v1.sql").read_text(encoding="utf-8"))
    box = make_echo_box()
    for _ in range(20):
        box.run_code("#" * 200_000)
    log.prune(datetime.now(UTC))
    sizes = {each.stat().st_ino: each.stat().st_size for each in Path(log.path).parent.iterdir()}
    assert sum(sizes.values()) < 200_000
    box.run_code("after")
    assert (codes(log), log.verify().ok) == (["after"], True)


def test_a_damaged_log_names_its_cure_and_the_cure_works(log, make_echo_box):
    with make_echo_box() as box:
        box.run_code("before")
    writer.close_all()
    with open(log.path, "r+b") as file:
        file.seek(4096)
        file.write(b"\xff" * 8192)
    for call in (log.verify, make_echo_box):
        with pytest.raises(AuditError, match=r"damaged\. `stockade audit rotate`"):
            call()
    assert os.path.getsize(log.rotate()) > 8192
    make_echo_box().run_code("after")
    assert (codes(log), log.verify().ok) == (["after"], True)


def test_at_its_limit_the_log_refuses_new_actions_and_records_how_old_ones_end(log, make_echo_box, monkeypatch):
    monkeypatch.setenv("STOCKADE_AUDIT_LIMIT", "1m")
    box = make_echo_box()
    last = box.run_code("#" * (1 << 20))
    with pytest.raises(AuditError, match=r"STOCKADE_AUDIT_LIMIT \(1 MiB\).*did not run.*audit rotate"):
        box.run_code("refused")
    assert [record.kind for record in log.records(id=last.id)] == ["code", "outcome"]
    log.rotate()
    assert box.run_code("again").stdout == "again"
    monkeypatch.setenv("STOCKADE_AUDIT_LIMIT", "lots")
    with pytest.raises(AuditError, match="expected a size"):
        box.run_code("refused")


READ_ONLY = (
    OWN_MOUNTS
    + """
linux.restrict_tree(tree := linux.clone_tree(folder), linux.MS_RDONLY)
linux.attach_tree(tree, folder)
found = AuditLog(f"{folder}/audit.db").verify()
print(found.ok, found.records)
"""
)


@pytest.mark.parametrize("writer_is", ["finished", "running", "killed", "killed, and its index not copied"])
def test_verify_works_on_a_read_only_mount(backend, log, writer_is):
    with running_client(WRITER, "a", 3) as client:
        for _ in range(3):
            client.stdout.readline()
        if writer_is != "running":
            client.communicate("\n") if writer_is == "finished" else client.kill()
            client.wait()
        if "index" in writer_is:
            os.unlink(f"{log.path}-shm")
        assert run_client(READ_ONLY, Path(log.path).parent) == f"True {8 if writer_is == 'finished' else 7}\n"


def test_a_reader_that_stays_on_a_rotated_file_holds_up_no_writer(log, make_echo_box):
    box = make_echo_box()
    box.run_code("first")
    with contextlib.closing(sqlite3.connect(log.path)) as reader:
        reader.execute("BEGIN").execute("SELECT * FROM records").fetchone()
        box.run_code("second")
        kept = log.rotate()
        box.run_code("third")
    assert (codes(AuditLog(kept)), codes(log), log.verify().ok) == (["first", "second"], ["third"], True)


ROTATED_ON_A_FULL_DISK = (
    OWN_MOUNTS
    + """
import asyncio, contextlib, shutil
from stockade.gate.audit import store, writer
with open(f"{folder}/audit.db", "rb") as file:
    content = file.read()
linux.mount("tmpfs", folder, "tmpfs", 0, "size=1m")
for pages in range(0, 32, 2):
    os.mkdir(home := f"{folder}/home")
    with open(path := f"{home}/audit.db", "wb") as file:
        file.write(content)
    head = (log := AuditLog(path)).verify().head
    with open(f"{folder}/filler", "wb") as file:
        file.write(bytes(shutil.disk_usage(folder).free - pages * 4096))
    with contextlib.suppress(AuditError):
        log.rotate()
    os.unlink(f"{folder}/filler")
    asyncio.run(writer.commit(path, store.own_entry("lookup", {})))
    writer.close_all()
    print(log.verify(head).problem)
    shutil.rmtree(home)
"""
)


def test_a_rotation_that_runs_out_of_space_at_any_step_keeps_the_chain(backend, log):
    run_client(WRITER.replace("sys.stdin.readline()", ""), "a", 3)
    assert run_client(ROTATED_ON_A_FULL_DISK, Path(log.path).parent) == "None\n" * 16
