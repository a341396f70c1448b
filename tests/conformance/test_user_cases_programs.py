"""What programs are told on every backend. tests/programs runs the real ones, which the default image lacks."""


def test_python_counts_the_sandboxs_cores(make_box):
    box = make_box(cpus=1)
    assert box.run_code("import multiprocessing; multiprocessing.cpu_count()").text == "1"
    assert box.run_script("import os; print(os.cpu_count())").stdout == "1\n"


def test_a_banned_system_call_is_named(make_box):
    run = make_box(review="log").commands.run("unshare -U true")
    assert [(each.rule, each.target) for each in run.denials] == [("system_calls", "unshare")]
