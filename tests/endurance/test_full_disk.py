"""The audit log on a small tmpfs, which a client mounts in a mount namespace of its own and then fills."""

import os

import pytest
from support.host import OWN_MOUNTS, run_client

SMALL_DISK = (
    OWN_MOUNTS
    + """
import contextlib, logging

MS_REMOUNT = 32
home = folder
linux.mount("tmpfs", home, "tmpfs", options="size=1m,mode=700")
os.environ["STOCKADE_HOME"] = home
logging.basicConfig(stream=sys.stdout, format="%(message).50s")

def fill(*_):
    with contextlib.suppress(OSError), open(f"{home}/ballast", "ab", buffering=0) as file:
        for _ in range(512):
            file.write(bytes(4096))
    assert os.statvfs(home).f_bfree == 0

def free():
    os.remove(f"{home}/ballast")

def refused(call, *args, **keys):
    try:
        call(*args, **keys)
    except AuditError as error:
        assert home in str(error) and "space" in str(error), error
    else:
        raise AssertionError(f"{call.__name__} ran unrecorded")
"""
)


@pytest.fixture
def on_a_small_disk(backend, tmp_path):
    return lambda code: run_client(SMALL_DISK + code, tmp_path, env={**os.environ, "STOCKADE_HOME": str(tmp_path)})


def test_nothing_runs_unrecorded_and_all_goes_on_once_there_is_room(on_a_small_disk):
    code = """
fill()
refused(Sandbox, backend="native")
free()
box, other = Sandbox(backend="native"), Sandbox(backend="native")
process = other.commands.start("sleep 60")
print(box.run_code("kept = 1; print('its result is not lost', end='')", on_stdout=fill).stdout)
refused(box.run_code, "kept = 2")
refused(box.run_script, "open('ran', 'w')")
refused(box.commands.run, "touch ran")
refused(box.files.write, "ran", "")
refused(Sandbox, backend="native")
logging.disable()
process.kill()
other.close()
print(process.running, other.status)
free()
print(box.run_code("kept").text, box.files.list(), AuditLog().verify().ok)
print([record.body["code"][:8] for record in AuditLog().records(kinds=["code"])])
"""
    assert on_a_small_disk(code).splitlines() == [
        "A record of kind 'outcome' is missing from the aud",
        "its result is not lost",
        "False closed",
        "1 [] True",
        "['kept = 1', 'kept']",
    ]


def test_a_log_that_fills_the_disk_itself_holds_every_cell_that_ran(on_a_small_disk):
    code = """
logging.disable()
box, ran = Sandbox(backend="native"), []
for number in range(300):
    with contextlib.suppress(AuditError):
        ran.append(box.run_code(f"count = globals().get('count', 0) + 1  # {'.' * 5000}").id)
linux.mount("tmpfs", home, flags=MS_REMOUNT, options="size=8m")
recorded = [record.id for record in AuditLog().records(kinds=["code"])]
print(0 < len(ran) < 300, recorded == ran, box.run_code("count").text == str(len(ran)), AuditLog().verify().ok)
"""
    assert on_a_small_disk(code) == "True True True True\n"
