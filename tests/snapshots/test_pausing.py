import contextlib
import os
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from support.cells import value
from support.host import eventually
from support.projects import sh, write

from stockade import AuditLog, Mount, SandboxClosed, SnapshotError


def processes_in(namespace):
    """Their states, by the host's own view."""
    found = []
    for pid in filter(str.isdigit, os.listdir("/proc")):
        try:
            if os.readlink(f"/proc/{pid}/ns/pid") == namespace:
                with open(f"/proc/{pid}/stat") as file:
                    found.append(file.read().rpartition(") ")[2][0])
        except OSError:
            continue
    return found


def test_with_nothing_to_lose_it_goes_to_disk_and_comes_back_as_it_was(box, saved):
    namespace = sh(box, "echo 1 > f; readlink /proc/self/ns/pid")
    value(box, "import random; random.seed(1); numbers = (n for n in range(9))")
    assert processes_in(namespace)
    for step in range(3):
        box.pause()
        assert (box.status, box._core.guest.destroyed.done(), list(saved.iterdir())) == ("paused", True, [])
        assert not any(part.holder.in_memory for part in box._core._on_disk.parts())
        assert value(box, "next(numbers), open('f').read()") == f"({step}, '1\\n')"
    assert value(box, "random.random() == random.Random(1).random()") == "True"
    said = [each.body["code"] for each in AuditLog().records(sandbox=box.sandbox_id, kinds=["control"])]
    assert said == ["pause", "resume"] * 3


def test_with_a_process_it_freezes_in_place(box):
    namespace = sh(box, "readlink /proc/self/ns/pid")
    busy = box.commands.start("sleep 500 & kill -STOP $!; (while :; do :; done) & while :; do :; done")
    assert eventually(lambda: processes_in(namespace).count("T") == 1 and processes_in(namespace).count("R") == 2)
    box.pause()
    assert eventually(lambda: [each for each in processes_in(namespace) if each != "T"] in ([], ["S"]))
    box.resume()
    assert eventually(lambda: processes_in(namespace).count("T") == 1)
    assert busy.running


def test_a_pause_waits_for_the_call_under_way_and_many_calls_resume_it_once(box):
    with ThreadPoolExecutor(8) as pool:
        cell = pool.submit(box.run_code, "import time; open('began', 'w'); time.sleep(0.5); x = 1")
        assert eventually(lambda: box.files.exists("began"))
        box.pause()
        assert cell.result().outcome == "ok"
        assert list(pool.map(lambda _: value(box, "x"), range(8))) == ["1"] * 8


@pytest.mark.parametrize("end", ["close", "lifetime"])
def test_it_ends_while_on_disk(box, end):
    value(box, "x = 1")
    box.set_lifetime(3 if end == "lifetime" else 100)
    box.pause()
    if end == "close":
        box.close()
    assert eventually(lambda: box.status == "closed")
    with pytest.raises(SandboxClosed, match="closed" if end == "close" else "lifetime"):
        box.run_code("x")
    box.close()
    assert len(list(AuditLog().records(sandbox=box.sandbox_id, kinds=["closed"]))) == 1


def test_idleness_pauses_and_then_closes_but_a_long_call_is_not_idleness(make_box):
    box = make_box(idle_pause=0.2)
    value(box, "import time; time.sleep(0.6); x = 1")
    assert box.commands.start("sleep 0.6").wait().exit_code == 0
    assert eventually(lambda: box.status == "paused")
    assert value(box, "x") == "1"
    began, short = time.monotonic(), make_box(idle_pause=0.1, idle_timeout=1)
    assert eventually(lambda: short.status == "closed")
    assert (short.info().close_reason, time.monotonic() - began >= 1) == ("idle", True)


def test_a_connection_resumes_it(box):
    import urllib.request

    box.files.write("index.html", "hello")
    box.commands.start("python -m http.server 8000")
    port, opener = box.expose(8000), urllib.request.build_opener(urllib.request.ProxyHandler({}))
    assert eventually(lambda: box.commands.run("curl -sf localhost:8000").exit_code == 0)
    box.pause()
    assert opener.open(port.url).read() == b"hello"


def test_a_library_that_changed_meanwhile_is_an_error_and_the_files_stay(make_box, tmp_path):
    box = make_box(mounts=[Mount(write(tmp_path / "lib", {"it": "1" * 5000}), "/mnt/lib")])
    value(
        box,
        "import mmap; f = open('/mnt/lib/it'); it = mmap.mmap(f.fileno(), 0, access=mmap.ACCESS_COPY)",
    )
    box.files.write("kept", "")
    box.pause()
    write(tmp_path / "lib", {"it": "2"})
    with pytest.raises(SnapshotError, match=r"without its variables.*/mnt/lib/it has changed"):
        box.resume()
    assert box.files.exists("kept")


def test_a_kernel_that_died_between_cells_is_not_forgotten(box):
    pid = value(box, "import os; os.getpid()")
    sh(box, f"kill -9 {pid}")

    def lost():
        with contextlib.suppress(SnapshotError):  # until the supervisor has heard of the death
            return box.snapshot().lost

    assert eventually(lost) == ["the variables of kernel 0, which has ended since its last cell"]
    box.pause()
    assert not box.run_code("1").state_kept
    box.restart()
    box.stop_kernel(0)
    assert box.snapshot().lost == []
