"""Ctrl-C may fall between any two steps of a blocking call. None may hang it, or leave its work running."""

import os

PRELUDE = """
import itertools, queue, random, signal, warnings
# An interrupt that comes before a call is handed over drops its coroutine, and Python remarks on that.
warnings.filterwarnings("ignore", "coroutine .* was never awaited")
# Python drops an interrupt that falls inside a finalizer.
swallowed = []
sys.unraisablehook = lambda it: swallowed.append(1) if it.exc_type is KeyboardInterrupt else sys.__unraisablehook__(it)
"""


EVERY_STEP = """
def interrupted_at(step, call):
    "Raises as a signal handler would: on entering a function, or as a built-in returns, whose result is then lost."
    steps = itertools.count()

    def hook(frame, event, argument):
        if event in ("call", "c_return") and frame.f_code.co_name != "interrupted_at" and next(steps) == step:
            raise KeyboardInterrupt

    sys.setprofile(hook)
    try:
        call()
    except KeyboardInterrupt:
        return True
    finally:
        sys.setprofile(None)
    return False

with Sandbox(backend="native") as box:
    box.run_code("kept = 1")
    for step in itertools.count():
        if not interrupted_at(step, lambda: box.run_code("print(1)", on_stdout=len)):
            break
        assert box.run_code("print(kept + 1)").stdout == "2\\n"
print(step > 10, soak_checks.audit()[1])
"""


def test_an_interrupt_at_each_step_of_a_call(client):
    assert client(PRELUDE + EVERY_STEP) == "True []\n"


def test_a_signal_that_does_not_wake_the_waiting_thread_is_still_heard(client):
    """As when it comes just before the wait begins."""
    code = """
signal.signal(signal.SIGINT, signal.default_int_handler)
with Sandbox(backend="native") as box:
    press = threading.Timer(0.2, signal.raise_signal, [signal.SIGINT])
    cell = "import time; print(end='.', flush=True); time.sleep(20); finished = True"
    try:
        box.run_code(cell, timeout=60, on_stdout=lambda _: press.start())
    except KeyboardInterrupt:
        print(box.run_code("'finished' in dir()").text)
"""
    assert client(PRELUDE + code) == "False\n"


AT_RANDOM = """
chance = random.Random(int(sys.argv[1]))
content = chance.randbytes(600_000)
(folder / "source").mkdir()
(folder / "source/data").write_bytes(content)
(folder / "copy").mkdir()
boxes = []
PHASES = {
    "start": lambda: boxes.append(Sandbox(backend="native")),
    "cell": lambda: boxes[0].run_code("for n in range(20): print(n, flush=True)", on_stdout=len),
    "command": lambda: boxes[0].commands.run("cat", stdin=content, on_stdout=len),
    "upload": lambda: boxes[0].files.upload(folder / "source", "in"),
    "download": lambda: boxes[0].files.download("in", folder / "copy", overwrite=True),
    "close": lambda: boxes[0].close(),
}

def timed(call):
    began = time.monotonic()
    call()
    return time.monotonic() - began

def interrupt(call, delay):
    "Gives whether the signal came before the call had returned."
    returned = False
    swallowed.clear()
    try:
        delays.put(delay)
        call()
        returned = True
        while not swallowed:
            time.sleep(0.001)
    except KeyboardInterrupt:
        pass
    return not returned

def press_keys():
    while True:
        time.sleep(delays.get())
        os.kill(os.getpid(), signal.SIGINT)

delays = queue.SimpleQueue()
threading.Thread(target=press_keys, daemon=True).start()
signal.signal(signal.SIGINT, signal.default_int_handler)
soak_checks.adopt_orphans()
for _ in range(2):
    lengths = {name: timed(call) for name, call in PHASES.items()}
    boxes.clear()
soak_checks.audit()  # SQLite keeps a reader's descriptor for the next one
before, hit = soak_checks.after_shutdown(folder), set()
Sandbox(backend="native").close()

for lap in itertools.count():
    if lap >= int(sys.argv[2]) and len(hit) == len(PHASES):
        break
    for name, call in PHASES.items():
        if interrupt(call, chance.uniform(0, lengths[name]) * chance.choice([0.1, 1])):
            hit.add(name)
            if name != "start" or not boxes:
                call()
        if name == "cell":
            assert boxes[0].run_code(f"print({lap})").stdout == f"{lap}\\n"
    assert (folder / "copy/data").read_bytes() == content
    assert boxes.pop().status == "closed"

# An interrupted start must not have left its sandbox open.
assert soak_checks.eventually(lambda: soak_checks.audit()[1] == []), soak_checks.audit()
print(soak_checks.leftovers(before, folder))
"""


def test_real_signals_at_random_moments_of_start_run_files_and_close(client):
    seed, laps = os.environ.get("STOCKADE_TEST_SEED", 1), os.environ.get("STOCKADE_TEST_LAPS", 20)
    assert client(PRELUDE + AT_RANDOM, seed, laps) == "[]\n"
