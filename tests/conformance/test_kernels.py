"""Several kernels in one sandbox, and what it reports of itself."""

import threading

from support.host import eventually


def test_kernels_share_files_and_nothing_else(box):
    box.run_code("x = 'first'; open('shared', 'w').write('text')")
    assert box.run_code("x", kernel=1).error.name == "NameError"
    assert box.run_code("x = open('shared').read(); x", kernel=1).text == "'text'"
    box.restart(kernel=1)
    assert (box.run_code("x", kernel=1).error.name, box.run_code("x").text) == ("NameError", "'first'")

    waiting = "import os, time\nwhile not os.path.exists('go'): time.sleep(0.01)"
    ended = []
    thread = threading.Thread(target=lambda: ended.append(box.run_code(waiting).outcome))
    thread.start()
    box.run_code("open('go', 'w').close()", kernel=1)
    thread.join()
    assert ended == ["ok"]


def test_stopping_a_kernel_frees_its_memory(box, weaker):
    box.run_code("block = b'x' * (100 << 20)", kernel=7)
    box.files.write("file", bytes(1 << 20))
    before = box.usage()
    box.stop_kernel(7)
    assert before.memory - box.usage().memory > 90 << 20
    assert eventually(lambda: box.usage().disk >= 1 << 20) if "files_on_disk" in weaker else before.disk >= 1 << 20
    after = box.run_code("block", kernel=7)
    assert (after.error.name, after.state_kept) == ("NameError", True)


def test_results_stream_as_they_are_displayed(box):
    shown = []

    def on_result(result):
        shown.append(result)
        box.files.write("seen", "")

    code = "import os, time\ndisplay('first')\nwhile not os.path.exists('seen'): time.sleep(0.01)\n'last'"
    run = box.run_code(code, on_result=on_result)
    assert [result.text for result in shown] == ["'first'", "'last'"]
    assert shown == run.results
