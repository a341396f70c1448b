"""Snapshots on every backend, exact or portable. tests/snapshots goes deeper on the native one."""

from support.host import eventually

TICKING = "while :; do echo >> ticks; sleep 0.01; done"


def test_a_fork_and_a_rollback_have_the_variables_and_files_of_that_moment(make_box):
    box = make_box()
    box.run_code("items = [1]\ndef count(): return len(items)")
    box.run_code("items = 'other'", kernel=1)
    box.commands.run("echo 1 | tee a ${TMPDIR:-/tmp}/b ~/c")
    with box.snapshot() as snapshot:
        box.run_code("items.append(2)")
        box.commands.run("rm a; touch later")
        child = make_box(snapshot=snapshot)
        assert box.rollback(snapshot).lost == snapshot.lost == []
    for each in (child, box):
        assert each.run_code("items.append(3); count()").text == "2"
        assert each.run_code("items", kernel=1).text == "'other'"
        assert each.commands.run("ls; cat ${TMPDIR:-/tmp}/b ~/c").stdout == "a\n1\n1\n"


def test_a_pause_stops_every_process_until_the_next_call(box):
    box.run_code("value = 7")
    ticking = box.commands.start(TICKING)
    assert eventually(lambda: box.files.exists("ticks"))
    box.pause()
    assert box.status == "paused"
    assert box.run_code("value").text == "7"
    before = box.files.stat("ticks").size
    assert eventually(lambda: box.files.stat("ticks").size > before)
    assert (box.status, ticking.running) == ("running", True)
