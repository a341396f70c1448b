"""Programs see the sandbox's memory and cores, and cannot change them."""

import os
import re

import pytest

from stockade.backends.shared import size

from .conftest import require

GIB = 1 << 30
CHURN = """class A { public static void main(String[] a) {
    byte[][] live = new byte[3200][];
    for (int i = 0; i < 20000; i++) live[i % live.length] = new byte[1 << 16];
    System.out.println(Runtime.getRuntime().availableProcessors() + " " + Runtime.getRuntime().maxMemory());
} }"""
DUCKDB = """import duckdb
print(*duckdb.sql("select current_setting('threads'), current_setting('memory_limit')").fetchall()[0])"""


def test_java_fits_in_and_says_nothing_of_it(make_held_box):
    require("java")
    box = make_held_box(memory=GIB, cpus=1)
    box.files.write("A.java", CHURN)
    run = box.commands.run("java A.java")
    assert (run.outcome, run.stderr) == ("ok", "")
    cores, heap = map(int, run.stdout.split())
    assert (cores, heap <= GIB // 4) == (1, True)


def test_duckdb_takes_four_fifths_of_the_memory(make_held_box):
    assert re.fullmatch(r"1 819\.\d MiB\n", make_held_box(memory=GIB, cpus=1).run_code(DUCKDB).stdout)


def test_node_sees_the_memory(make_held_box):
    require("node")
    assert make_held_box(memory=GIB).commands.run("node -p 'process.constrainedMemory()'").stdout == f"{GIB}\n"


@pytest.mark.parametrize(("cpus", "cores"), [(0.5, 1), (2, min(2, len(os.sched_getaffinity(0))))])
def test_cells_and_commands_count_the_same_cores(make_held_box, cpus, cores):
    box = make_held_box(cpus=cpus)
    assert box.run_code("import os; os.cpu_count()").text == str(cores)
    assert box.commands.run("getconf _NPROCESSORS_ONLN").stdout == f"{cores}\n"


def test_nothing_in_sys_can_be_changed(make_held_box):
    code = """
        import os
        found = [f"{folder}/{name}" for folder, folders, files in os.walk("/sys") for name in (*folders, *files)]
        any("memory." in path for path in found), {bool(os.statvfs(path).f_flag & os.ST_RDONLY) for path in found}
    """
    assert make_held_box().run_code(code).text == "(True, {True})"


def test_the_layout_of_cgroup_v2(make_box, monkeypatch):
    monkeypatch.setenv("STOCKADE_CGROUP", "none")
    monkeypatch.setattr(size, "_v1_hierarchies", dict)
    run = make_box(memory=GIB + 4096, cpus=1.5).commands.run("cat /sys/fs/cgroup/{memory,cpu}.max")
    assert run.stdout == f"{GIB + 4096}\n150000 100000\n"
    assert size.describe(GIB, 1, None, ["memory", "cpu"])[1:] == ({}, {"/sys/fs/cgroup": ""})
