"""Careless code costs at most the kernel, and usually not even that."""

import asyncio
import time

import pytest
from support.effort import allowances
from support.guests import capabilities_admitted_by, kill_unheard

from stockade import AsyncSandbox


@pytest.mark.parametrize(
    "definition",
    [
        "import dataclasses\n@dataclasses.dataclass(frozen=True)\nclass E(Exception): pass",
        "class E(Exception):\n    def __getattr__(self, name): raise KeyError(name)",
    ],
)
def test_an_odd_exception_is_only_an_error(box, definition):
    run = box.run_code(f"{definition}\nraise E()")
    assert (run.outcome, run.error.name, run.state_kept) == ("error", "E", True)


def test_a_closed_stdout_is_opened_again(box):
    box.run_code("import sys; sys.stdout.close()")
    assert box.run_code("print('back')").stdout == "back\n"


def test_a_future_import_lasts(box):
    box.run_code("from __future__ import annotations")
    assert box.run_code("def f(x: Unknown): pass").outcome == "ok"


def test_a_workspace_without_rights_can_be_mended(box):
    workspace = box.info().workspace
    box.commands.run(f"chmod 0 {workspace}")
    box.restart()
    assert box.commands.run(f"chmod 755 {workspace}").outcome == "ok"
    assert box.commands.run("pwd").stdout == f"{workspace}\n"


@pytest.mark.needs("memory_recovery")
def test_many_small_files_fill_the_disk_and_leave_the_sandbox_standing(make_box, slowness):
    box = make_box(memory="128m", timeout=100 * slowness)
    run = box.run_code("for n in range(60_000):\n    with open(f'f{n}', 'w') as file: file.write('x' * 3000)")
    assert run.outcome in ("error", "memory")
    assert box.files.read("f0") == b"x" * 3000


def test_an_unreadable_folder_is_skipped_by_name(box, tmp_path):
    box.commands.run("mkdir -p o/shut; echo 1 > o/a; chmod 0 o/shut")
    assert box.files.download("o", tmp_path / "o").skipped == (() if capabilities_admitted_by(box) else ("shut",))
    assert (tmp_path / "o/a").read_text() == "1\n"


def test_a_timeout_behind_a_slow_callback_keeps_the_variables(box):
    code = "y = 1\nwhile True: print('x' * 30_000)"
    for seconds in allowances(0.5):
        if (run := box.run_code(code, timeout=seconds, on_stdout=lambda _: time.sleep(0.03))).stdout:
            break
    assert (run.outcome, box.run_code("y").text) == ("timeout", "1")


async def test_restarts_and_cells_may_overlap(backend):
    async with AsyncSandbox(backend=backend) as box:
        *_, run = await asyncio.gather(box.restart(), box.restart(), box.run_code("1 + 1"))
        assert run.text == "2"


@pytest.mark.parametrize("padding", [0, 900_000], ids=["short", "longer than a socket holds"])
def test_a_cell_that_a_dying_kernel_never_read_runs_in_the_next(box, padding):
    kill_unheard(box, box.run_code("import os; kept = os.getpid(); kept").text)
    run = box.run_code(f"print('kept' in dir())  #{' ' * padding}")
    assert (run.outcome, run.stdout, run.state_kept) == ("ok", "False\n", False)
    assert box.run_code("1").state_kept


@pytest.mark.parametrize("verb", ["run_script", "run_code"])
def test_code_that_began_is_never_run_again(box, verb):
    code = "import os\nwith open('runs', 'a') as file: file.write('x')\nos.kill(os.getpid(), 9)"
    assert [getattr(box, verb)(code).outcome for _ in range(2)] == ["crashed"] * 2
    assert box.files.read("runs") == b"xx"


def test_a_script_ends_as_python_does(box):
    script = (
        "WORD = 'bye'\n"
        "class Log:\n"
        "    file = open('log.txt', 'w')\n"
        "    def __del__(self): print(WORD)\n"
        "log = Log()\n"
        "log.file.write('kept')\n"
    )
    run = box.run_script(script)
    assert (run.stdout, run.stderr, box.files.read("log.txt")) == ("bye\n", "", b"kept")


def test_a_scripts_sibling_wins_over_a_module_that_the_fork_server_loaded(box):
    box.files.write("p/queue.py", "MINE = True")
    assert box.run_script("import queue; print(queue.MINE)", filename="p/main.py").stdout == "True\n"
