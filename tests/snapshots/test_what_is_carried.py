"""What comes through a snapshot, and that whatever does not is named and fails clearly."""

import ast
import os
import subprocess
import sys

import pytest
from support.cells import value
from support.docs import ROOT

from stockade.guest.python.snapshots import variables

# Each starts its library's threads, and then uses them again.
LIBRARIES = {
    "numpy": ("import numpy as np; m = np.ones((400, 400)); m @ m", "int((m @ m)[0, 0])", "400"),
    "pandas": (
        "import pandas as pd; t = pd.DataFrame({'k': [1, 2] * 50_000, 'v': 1}); t.groupby('k').sum()",
        "int(pd.concat([t] * 9).groupby('k').v.sum()[1])",
        "450000",
    ),
    "pyarrow": (
        "import pyarrow as pa, pyarrow.parquet as pq; t = pa.table({'k': [1, 2] * 200_000})\n"
        "pq.write_table(t, 'a.pq', row_group_size=9999); pq.read_table('a.pq').group_by('k').aggregate([])",
        "pq.read_table('a.pq').group_by('k').aggregate([('k', 'sum')]).num_rows + len(t)",
        "400002",
    ),
    "polars": (
        "import polars as pl; t = pl.DataFrame({'k': [1, 2] * 200_000}); t.write_parquet('a.pq')\n"
        "pl.scan_parquet('a.pq').group_by('k').len().collect()",
        "pl.concat([t.lazy(), pl.scan_parquet('a.pq')]).sort('k').group_by('k').len().collect()['len'].sum()",
        "800000",
    ),
    "duckdb": (
        "import duckdb; db = duckdb.connect(config={'threads': 3}); db.sql('create table t as from range(2000000)')",
        "db.sql('select count(distinct range) from t').fetchall()[0][0]",
        "2000000",
    ),
    "sklearn": (
        "import numpy as np; from sklearn.cluster import KMeans; from sklearn.ensemble import RandomForestClassifier\n"
        "x = np.arange(2000.0).reshape(-1, 2); KMeans(2).fit(x)\n"
        "forest = RandomForestClassifier(8, n_jobs=2).fit(x, x[:, 0] > 999)",
        "int(forest.predict([[1900, 1900]])[0]) + len(KMeans(3).fit(x).cluster_centers_)",
        "4",
    ),
    "matplotlib": (
        "import io, matplotlib.pyplot as plt; figure = plt.figure(); plt.plot([1, 2]); plt.title('a')",
        "out = io.BytesIO(); figure.savefig(out); out.getvalue()[1:4]",
        "b'PNG'",
    ),
    "sqlite3": (
        "import sqlite3; db = sqlite3.connect('a.db'); db.execute('pragma journal_mode=wal')\n"
        "db.execute('create table t as select 7 x'); db.execute(\"attach ':memory:' as m\")\n"
        "db.execute('create table m.u as select 1 y')",
        "db.execute('insert into t values (0)'); db.commit()\n"
        "db.execute('select sum(x) + max(y) from t, u').fetchone()[0]",
        "8",
    ),
}


@pytest.mark.parametrize("name", LIBRARIES)
def test_a_library_works_on_with_its_threads(make_box, take, name):
    before, after, expected = LIBRARIES[name]
    box = make_box(cpus=2, timeout=100)
    value(box, before)
    snapshot = take(box)
    child = make_box(snapshot=snapshot)
    if not snapshot.exact and name in ("duckdb", "sqlite3"):
        assert any(line.startswith("the variable db: ") for line in snapshot.lost)
        assert "A snapshot did not carry this variable" in str(child.run_code(after))
        return
    assert (snapshot.lost, value(child, after), value(box, after)) == ([], expected, expected)
    assert value(make_box(snapshot=take(child)), after) == expected


def test_an_image_has_threads_generators_a_loop_and_open_files(make_box):
    box = make_box()
    value(
        box,
        """
import asyncio, concurrent.futures, mmap, os, queue, signal, threading
pool = concurrent.futures.ThreadPoolExecutor(2); pool.submit(int).result()
inbox, outbox = queue.Queue(), queue.Queue()
threading.Thread(target=lambda: [outbox.put(each * 2) for each in iter(inbox.get, None)], daemon=True).start()
squares = (n * n for n in range(9)); next(squares); next(squares)
gate = asyncio.Event(); task = asyncio.ensure_future(gate.wait()); await asyncio.sleep(0)
log = open('log', 'w+'); log.write('one '); log.flush()
pipe = os.pipe(); os.write(pipe[1], b'waiting')
shared = mmap.mmap(-1, 8192); shared.write(b'shared')
caught = []; signal.signal(signal.SIGUSR1, lambda *_: caught.append(1)); os.umask(0o27); os.chdir('/tmp')
""",
    )
    check = """
inbox.put(21); gate.set(); log.write('two'); log.seek(0); signal.raise_signal(signal.SIGUSR1)
print(pool.submit(int, '1').result(), outbox.get(), next(squares), await task, await asyncio.to_thread(log.read),
      os.read(pipe[0], 9), shared[:6], caught, oct(os.umask(0)), os.getcwd(), end='')
"""
    snapshot = box.snapshot()
    for each in (make_box(snapshot=snapshot), box):
        assert value(each, check) == "1 42 4 True one two b'waiting' b'shared' [1] 0o27 /tmp"
    assert snapshot.lost == []


def test_busy_threads_come_through_again_and_again(make_box):
    box = make_box(cpus=2)
    value(
        box,
        """
import hashlib, threading, time, zlib
data, wrong, rounds = bytes(range(256)) * 4000, [], [0]
def work(right=hashlib.sha256(data).digest()):
    while True:
        if hashlib.sha256(zlib.decompress(zlib.compress(data, 1))).digest() != right: wrong.append(1)
        rounds[0] += 1; each = threading.Thread(target=int); each.start(); each.join()
for _ in range(3): threading.Thread(target=work, daemon=True).start()
""",
    )
    for _ in range(15):
        assert box.rollback(box.snapshot()).exact
    assert value(box, "n = rounds[0]\nwhile rounds[0] < n + 6: time.sleep(0.01)\nwrong") == "[]"


def test_allocators_get_zeros_and_can_grow_a_restored_block(make_box):
    box = make_box()
    value(
        box,
        """
import ctypes, mmap, subprocess
block, pages = bytearray(b'x' * 5_000_000), mmap.mmap(-1, 1 << 20, mmap.MAP_PRIVATE); pages.write(b'x' * (1 << 20))
def emptied(pages):
    try: pages.madvise(mmap.MADV_DONTNEED)
    except OSError: return 'refused'
    return 'zeros' if not any(pages[:]) else 'old data'
""",
    )
    child = make_box(snapshot=box.snapshot())
    program = "import mmap; m = mmap.mmap(-1, 9999, mmap.MAP_PRIVATE); m.madvise(mmap.MADV_DONTNEED); m.resize(1 << 24)"
    for each in (box, child):
        assert value(each, "block += bytes(50_000_000); block.count(b'x'), emptied(pages)") == "(5000000, 'refused')"
        assert value(each, "len([bytes(1000) for _ in range(100_000)])") == "100000"
        assert value(each, f"subprocess.call(['python', '-c', {program!r}])") == "0"


def test_what_is_lost_is_named_and_fails_at_once(make_box):
    box = make_box(timeout=60)
    box.commands.start("sleep 500")
    value(
        box,
        """
import concurrent.futures, multiprocessing, socket, subprocess, tempfile, threading
pool = multiprocessing.Pool(1); executor = concurrent.futures.ProcessPoolExecutor(1); executor.submit(int).result()
server = socket.create_server(('127.0.0.1', 4711)); client = socket.create_connection(('127.0.0.1', 4711))
process = subprocess.Popen(['sleep', '600'], stdout=subprocess.PIPE); nameless = tempfile.TemporaryFile(buffering=0)
reader = threading.Thread(target=client.recv, args=[1], daemon=True); reader.start()
""",
    )
    snapshot = box.snapshot()
    for words in (
        "sleep 500",
        "sleep 600",
        "a fork of Python",
        "a socket at",
        "a socket connected",
        "a pipe",
        "(deleted)",
    ):
        assert any(words in line for line in snapshot.lost), words
    child = make_box(snapshot=snapshot)
    assert child.info().restored.lost == snapshot.lost
    assert value(child, "reader.join(); print('\\n', process.poll())").endswith("-9\n")
    for use in (
        "server.accept()",
        "client.recv(1)",
        "process.stdout.read()",
        "nameless.read()",
        "pool.apply(int)",
        "executor.submit(int).result()",
    ):
        assert child.run_code(use).outcome == "error", use
    assert value(box, "pool.apply(int), process.poll()") == "(0, None)"


def test_siblings_draw_different_numbers(make_box, take):
    box = make_box()
    value(box, "import random, ssl, numpy as np\nfrom cryptography.hazmat.primitives.asymmetric import ec")
    draw = "random.random(), np.random.rand(), ssl.RAND_bytes(8), "
    draw += "ec.generate_private_key(ec.SECP256R1()).private_numbers().private_value"
    value(box, f"random.seed(1); own = random.Random(1); {draw}")
    snapshot = take(box)
    family = [box, *(make_box(snapshot=snapshot) for _ in range(2))]
    drawn = [ast.literal_eval(value(each, draw)) for each in family]
    assert [len(set(column)) for column in zip(*drawn, strict=True)] == [3] * 4
    assert len({value(each, "own.random()") for each in family}) == 1


def test_serialised_variables_keep_what_they_share(make_box):
    box = make_box()
    value(
        box,
        """
import dataclasses, functools, os, sys, threading, xml.dom.minidom, numpy as np
base = np.arange(6); view = base[1::2]; first = second = []; inner = {'list': first}
def pair():
    n = 0
    def add(): nonlocal n; n += 1
    return add, lambda: n
add, read = pair(); factor = 2
@functools.lru_cache
def scaled(x): return x * factor
@dataclasses.dataclass
class Point:
    x: int
    def scaled(self): return scaled(self.x)
point = Point(2); open('f', 'w').write('abcd'); file = open('f'); file.read(2)
lock = threading.Lock(); mixed = [first, lock]; os.environ['MINE'] = '1'; sys.path.append('/tmp/lib')
class Brittle:
    def __reduce__(self): return int, ('no number',)
brittle = Brittle(); threading.Timer(500, int).start()
""",
    )
    snapshot = box.snapshot(portable=True)
    child = make_box(snapshot=snapshot)
    assert [line.split(":")[0].split(" '")[0] for line in child.info().restored.lost] == [
        "the variable lock",
        "the variable mixed",
        "the thread",
        "the variable brittle",
    ]
    check = """
base[1] = 9; first.append(1); add(); factor = 5
print(view[0], second, inner, read(), point.scaled(), isinstance(point, Point), file.read(), os.environ['MINE'],
      '/tmp/lib' in sys.path, xml.dom.minidom.__name__, dataclasses.asdict(point), end='')
"""
    assert value(child, check) == "9 [1] {'list': [1]} 1 10 True cd 1 True xml.dom.minidom {'x': 2}"


def test_another_pythons_function_is_compiled_from_its_cell(monkeypatch):
    source = "def outer():\n    n = 2\n    return lambda x: x * n\n"
    monkeypatch.setitem(variables.linecache.cache, "<cell 9>", (0, None, source.splitlines(True), "<cell 9>"))
    code = variables._code(b"other", b"not bytecode", "<cell 9>", "outer.<locals>.<lambda>", 3, ("n",))
    assert variables._function(code, "f", (variables.types.CellType(2),))(21) == 42
    with pytest.raises(ValueError, match="another Python"):
        variables._code(b"other", b"", "<string>", "f", 1, ())


def test_files_keep_their_kind_mode_time_links_and_holes(make_box):
    box = make_box(disk="8m", max_file_size="1g")
    made = r"""set -e; mkdir -p locked/in empty ~/.cache; echo 1 > locked/in/f; echo 2 > $'odd\n\xff'
    ln locked/in/f hard
    ln -s /nowhere link; mkfifo pipe; truncate -s 100M hole; touch -d 2001-01-01 hard; chmod 751 hard
    echo 3 > /dev/shm/s"""
    look = "find . ~ /dev/shm -mindepth 1 ! -type d -printf '%p %y %m %n %s %l\n' -o -printf '%p %m\n'"
    look += " | sort; date -r hard"
    assert box.commands.run(made).exit_code == 0
    expected = box.commands.run(look).stdout
    box.commands.run("chmod 0 locked/in locked")
    for each in (make_box(snapshot=box.snapshot()), box):
        assert each.commands.run("stat -c %a locked; chmod 755 locked; stat -c %a locked/in").stdout == "0\n0\n"
        assert each.commands.run(f"chmod 755 locked/in; {look}").stdout == expected


def test_later_images_hold_only_what_changed_and_are_flattened_in_time(make_box):
    box = make_box()
    value(box, "big = bytearray(b'x' * 60_000_000)")
    first, sizes = box.snapshot(), []
    for step in range(30):
        value(box, f"big[{step} * 1_000_000 : {step + 1} * 1_000_000] = bytes(1_000_000)")
        sizes.append((last := box.snapshot()).size)
    assert sizes[0] - first.size < 20_000_000 and max(sizes) < 3 * first.size
    assert [value(make_box(snapshot=each), "big.count(0)") for each in (first, last)] == ["0", "30000000"]


@pytest.mark.skipif(os.geteuid() and not os.access(ROOT, os.W_OK), reason="once is enough")
def test_the_machine_code_is_what_its_source_gives():
    built = subprocess.run([sys.executable, ROOT / ".ci/machine_code.py"], capture_output=True, text=True, check=True)
    assert built.stdout == (ROOT / "src/stockade/guest/python/snapshots/machine_code.py").read_text(), (
        "make machine-code"
    )
