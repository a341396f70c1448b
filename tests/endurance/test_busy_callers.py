"""Callers that use many threads, or fork while those threads are at work."""

USE = """
import warnings
warnings.simplefilter("ignore", DeprecationWarning)

def use(token):
    with Sandbox(backend="native") as box:
        box.files.write("mine", token)
        heard = []
        box.commands.run("cat mine", on_stdout=lambda text: heard.append((text, threading.get_ident())))
        assert heard == [(token, threading.get_ident())], heard
        assert box.run_code("print(open('mine').read(), end='')").stdout == token
"""

THREADS = """
from concurrent.futures import ThreadPoolExecutor

def close_under_a_call(box, pool):
    call = pool.submit(box.run_code, "import time; time.sleep(60)")
    list(pool.map(Sandbox.close, [box] * 4))
    return call.exception().reason

soak_checks.adopt_orphans()
together = threading.Barrier(32)
with ThreadPoolExecutor(32) as pool:
    # All of them make the process's first sandbox at once.
    list(pool.map(lambda number: (together.wait(), use(f"first {number}")), range(32)))
before = soak_checks.after_shutdown(folder)
with ThreadPoolExecutor(32) as pool:
    shared = Sandbox(backend="native")
    said = pool.map(lambda number: shared.commands.run(f"echo {number}").stdout, range(32))
    assert list(map(int, said)) == list(range(32))
    print(close_under_a_call(shared, pool))
print(soak_checks.leftovers(before, folder), soak_checks.audit()[1])
"""


def test_many_threads_share_one_runtime_and_one_sandbox(client):
    assert client(USE + THREADS) == "closed\n[] []\n"


FORKS = """
import multiprocessing

def keep_busy(name):
    while not done.is_set():
        use(name)
        working.set()

done, working = threading.Event(), threading.Event()
threads = [threading.Thread(target=keep_busy, args=[f"thread {number}"]) for number in range(3)]
for thread in threads:
    thread.start()
children = []
# The first forks fall while the threads are still importing, and starting the fork server.
for number, wait in enumerate([0.005, 0.03, 0.1, None]):
    working.wait(wait)
    children.append(multiprocessing.get_context("fork").Process(target=use, args=[f"child {number}"], daemon=True))
    children[-1].start()
done.set()
for each in [*children, *threads]:
    each.join()
print([child.exitcode for child in children], soak_checks.audit()[1])
"""


def test_children_forked_among_working_threads_have_sandboxes_of_their_own(client):
    assert client(USE + FORKS) == "[0, 0, 0, 0] []\n"


IDLE_CHILD = """
box = Sandbox(backend="native")
box.run_code("1")
child = os.fork()
if not child:
    time.sleep(300)  # past the client's timeout, so nothing can pass by waiting for it
    os._exit(0)
try:
    box.close()
    use("parent")
    left = soak_checks.after_shutdown(folder)
    print([int(each.split()[0]) for each in left["processes"]] == [child], left["cgroups"])
finally:
    os.kill(child, 9)
"""


def test_a_child_that_holds_every_descriptor_keeps_nothing_alive(client):
    assert client(USE + IDLE_CHILD) == "True set()\n"


def test_a_fork_waits_for_an_import_that_the_runtime_is_making(client):
    code = """
        import signal, warnings
        from stockade import runtime
        from stockade.analysis import notebook

        warnings.simplefilter("ignore", DeprecationWarning)
        (folder / "slow.py").write_text("import __main__, time; __main__.inside.set(); time.sleep(0.3)")
        inside = threading.Event()

        async def load():
            import slow

        def analyse_slowly():
            with notebook._PARSER_LOCK:
                runtime.run_blocking(load())

        threading.Thread(target=analyse_slowly).start()
        inside.wait()
        if not os.fork():
            signal.alarm(20)
            runtime.run_blocking(load())
            os._exit(len(analyze("1")))
        print(os.wait()[1])
    """
    assert client(code) == "0\n"
