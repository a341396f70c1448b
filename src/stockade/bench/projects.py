"""The rows for work on a project: opening it, its review, its tests, moving folders, and a port."""

import contextlib
import dataclasses
import importlib.util
import os
import re
import shlex
import shutil
import socket
import statistics
import subprocess
import sys
import sysconfig
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from stockade import BackendUnavailable, Policy, Sandbox
from stockade.bench import speed
from stockade.bench.report import MEGABYTE, Measurement, PeerFigure, Scale
from stockade.bench.work import PRINT_ONE, WrongOutput, settle

EDITS = 100
_FILES_IN_A_FOLDER = 10
_LINES_IN_A_FILE = 50
# Parts of CPython, each with its own tests. Between them they compute, use files and start programs.
_TESTED = ("json", "pathlib", "shutil", "glob", "textwrap", "csv")
_PORT = 8000
# For each connection it reads to the end, and then sends as much back.
_SERVER = """
import socket, sys
listener, piece = socket.create_server(("127.0.0.1", int(sys.argv[1]))), memoryview(bytearray(1 << 20))
print(listener.getsockname()[1], flush=True)
while True:
    with listener.accept()[0] as connection:
        size = sum(iter(lambda: connection.recv_into(piece), 0))
        for at in range(0, size, len(piece)):
            connection.sendall(piece[: size - at])
"""


def require(*programs: str) -> None:
    if missing := [name for name in programs if not shutil.which(name)]:
        raise BackendUnavailable(f"It needs {' and '.join(missing)} on the host.")


def require_test_suite() -> None:
    require("git")
    if not (importlib.util.find_spec("test") and importlib.util.find_spec("test.test_json")):
        raise BackendUnavailable("It needs Python's own `test` package, which some systems install apart.")


def opening(policy: Policy, scale: Scale) -> Measurement:
    with _scratch() as project:
        names = _fill(project, scale.project_files)
        _commit(project)

        def ours() -> float:
            began = time.perf_counter()
            with Sandbox(policy, project=project) as box:
                elapsed = time.perf_counter() - began
                PRINT_ONE.run_in(box)
                _expect("the last file", box.files.read(names[-1]), (project / names[-1]).read_bytes())
            settle()
            return elapsed * 1000

        def find() -> None:
            _expect("find's count", _on_host(["find", "."], project).count(b".py\n"), len(names))

        measured = speed.alternate(ours, "find", lambda: speed.timed(find), scale)
    return dataclasses.replace(measured, note="the constructor, with the fork server running. Closing is not timed.")


def review(policy: Policy, scale: Scale) -> Measurement:
    with _scratch() as project:
        names = _fill(project, scale.project_files)
        _commit(project)
        edited = sorted(names[:: len(names) // EDITS][:EDITS])
        edit = ["sed", "-i", "1i # edited", *edited]
        with _scratch() as twin, Sandbox(policy, project=project) as box:
            _on_host(["git", "clone", "--quiet", str(project), "."], twin)
            _on_host(edit, twin)
            box.commands.run(edit)

            def ours() -> None:
                _expect("the changes", [each.path for each in box.changes()], edited)

            def status() -> None:
                _expect("git's count", _on_host(["git", "status", "--porcelain"], twin).count(b"\n"), EDITS)

            measured = speed.alternate(lambda: speed.timed(ours), "git status", lambda: speed.timed(status), scale)
    return dataclasses.replace(measured, note="the peer only names the same edits, in a clone on the host.")


def upload(policy: Policy, scale: Scale) -> Measurement:
    with _scratch() as source, Sandbox(policy) as box:
        names = _fill(source, scale.folder_files)

        def ours() -> float:
            elapsed = speed.timed(lambda: box.files.upload(source, "in"))
            _expect("the count", box.commands.run("find in -type f | wc -l; rm -r in").stdout, f"{len(names)}\n")
            return elapsed

        def theirs() -> float:
            with _scratch("/dev/shm") as target:  # the workspace is in memory too
                return _timed_copy(lambda target: _tar(source, target), target, len(names))

        measured = speed.alternate(ours, "tar | tar", theirs, scale)
    return dataclasses.replace(measured, note="both read from the disk and write to memory.")


def download(policy: Policy, scale: Scale) -> Measurement:
    with _scratch("/dev/shm") as source, _scratch() as targets, Sandbox(policy) as box:
        count = len(_fill(source, scale.folder_files))
        box.files.upload(source, "out")

        def timed(copy: Callable[[Path], object]) -> float:
            """Nothing is removed between rounds, since ext4 is slow to reuse the inodes that were just freed."""
            return _timed_copy(copy, Path(tempfile.mkdtemp(dir=targets)), count)

        measured = speed.alternate(
            lambda: timed(lambda target: box.files.download("out", target)),
            "tar | tar",
            lambda: timed(lambda target: _tar(source, target)),
            scale,
        )
    return dataclasses.replace(measured, note="both read from memory and write to the disk.")


def its_tests(policy: Policy, scale: Scale) -> Measurement:
    arguments = ["-m", "unittest", *(f"test.test_{name}" for name in _TESTED[: scale.tested_modules])]
    with _scratch() as project, _scratch("/dev/shm") as temporary:  # a sandbox's /tmp is in memory too
        _copy_cpython(project)
        counts = set()

        def check(runner: str, status: int | None, said: str) -> None:
            if status != 0 or not (count := re.search(r"^Ran (\d+) tests", said, re.MULTILINE)):
                raise WrongOutput(f"The tests failed {runner}: {said[-500:]!r}")
            counts.add(int(count[1]))

        def theirs() -> None:
            env = {"PATH": os.defpath, "HOME": str(temporary), "TMPDIR": str(temporary), "LANG": "C.UTF-8"}
            done = subprocess.run([sys.executable, *arguments], cwd=project, env=env, capture_output=True, text=True)
            check("on the host", done.returncode, done.stderr)

        def ours() -> None:
            with Sandbox(policy, project=project) as box:
                run = box.commands.run(["python", *arguments], timeout=600)
            settle()
            check("in the sandbox", run.exit_code, run.stderr)

        theirs()  # a project that is worked on has its bytecode
        measured = speed.alternate(lambda: speed.timed(ours), "on the host", lambda: speed.timed(theirs), scale)
    _expect("the different counts of tests", len(counts), 1)
    note = f"{counts.pop():,} of CPython's own tests. Ours takes in opening and closing the sandbox."
    return dataclasses.replace(measured, note=note)


def through_a_port(policy: Policy, scale: Scale) -> Measurement:
    with (
        Sandbox(policy) as box,
        box.expose(_PORT) as exposed,
        subprocess.Popen([sys.executable, "-I", "-c", _SERVER, "0"], stdout=subprocess.PIPE) as server,
    ):
        try:
            assert server.stdout
            ports = exposed.port, int(server.stdout.readline())
            box.commands.start(["python", "-c", _SERVER, str(_PORT)], timeout=3600)
            pairs = [[_slower_way(port, scale.file_mebibytes) for port in ports] for _ in range(scale.rounds + 1)][1:]
        finally:
            server.kill()
    ours, theirs = (list(column) for column in zip(*pairs, strict=True))
    figure, direct = statistics.median(ours), statistics.median(theirs)
    peer = PeerFigure(name="on the host", figure=direct, ratio=figure / direct, rounds=theirs)
    note = "the slower of the two ways, on one connection. The peer is the same server on the host's loopback."
    return Measurement(figure=figure, unit="MB/s", rounds=ours, peers=[peer], note=note)


def _slower_way(port: int, mebibytes: int) -> float:
    """In MB/s. The way in ends with the first byte of the answer, so what buffers hold is not taken as sent."""
    piece, size = bytearray(1 << 20), mebibytes << 20
    with socket.create_connection(("127.0.0.1", port), timeout=60) as connection:
        began = time.perf_counter()
        for _ in range(mebibytes):
            connection.sendall(piece)
        connection.shutdown(socket.SHUT_WR)
        received = len(connection.recv(1))
        turned = time.perf_counter()
        received += sum(iter(lambda: connection.recv_into(piece), 0))
        seconds = max(turned - began, time.perf_counter() - turned)
    _expect("the bytes that came back", received, size)
    return size / MEGABYTE / seconds


@contextlib.contextmanager
def _scratch(within: str = ".") -> Iterator[Path]:
    """A row's process starts in a folder on the disk of the state folder."""
    with tempfile.TemporaryDirectory(prefix="stockade-bench-", dir=within) as folder:
        yield Path(folder).resolve()


def _fill(top: Path, count: int) -> list[str]:
    """Source files of about 1 KB, three folders deep."""
    names = []
    for number in range(count):
        folder, place = divmod(number, _FILES_IN_A_FOLDER)
        names.append(f"src/package_{folder // 40}/part_{folder % 40}/module_{place}.py")
        if not place:
            (top / names[-1]).parent.mkdir(parents=True)
        (top / names[-1]).write_text("".join(f"value_{line} = {number:>10}\n" for line in range(_LINES_IN_A_FILE)))
    return names


def _commit(project: Path) -> None:
    """Into one pack, as after a clone. Loose objects would be more files for the peer to list."""
    (project / ".gitignore").write_text("__pycache__/\n.env\n")
    (project / ".env").write_text("TOKEN=made-up\n")
    git = ["git", "-c", "core.bigFileThreshold=1", "-c", "user.name=Bench", "-c", "user.email=bench@stockade.invalid"]
    for words in (["init"], ["add", "."], ["commit", "--message", "Start"], ["repack", "-d"]):
        _on_host([*git, *words], project)


def _copy_cpython(project: Path) -> None:
    """The modules under test come along, and Python finds them in the project first."""
    stdlib = Path(sysconfig.get_path("stdlib"))
    for name in ("test/__init__", "test/support", *_TESTED, *(f"test/test_{each}" for each in _TESTED)):
        (project / name).parent.mkdir(exist_ok=True)
        if (stdlib / name).is_dir():
            shutil.copytree(stdlib / name, project / name, ignore=shutil.ignore_patterns("__pycache__"))
        else:
            shutil.copy(stdlib / f"{name}.py", project / f"{name}.py")
    _commit(project)


def _tar(source: Path, target: Path) -> None:
    _on_host(["sh", "-c", 'tar -cf - . | tar -xf - -C "$0"', str(target)], source)


def _timed_copy(copy: Callable[[Path], object], target: Path, count: int) -> float:
    elapsed = speed.timed(lambda: copy(target))
    _expect("the count of files", sum(len(files) for _, _, files in os.walk(target)), count)
    return elapsed


def _on_host(command: list[str], folder: Path) -> bytes:
    """With none of the caller's settings for git."""
    env = {"PATH": os.environ.get("PATH", os.defpath), "GIT_CONFIG_NOSYSTEM": "1"}
    done = subprocess.run(command, cwd=folder, env=env, stdin=subprocess.DEVNULL, capture_output=True)
    if done.returncode:
        raise WrongOutput(f"`{shlex.join(command)[:100]}` failed: {done.stderr[-500:]!r}")
    return done.stdout


def _expect(what: str, got: object, wanted: object) -> None:
    if got != wanted:
        raise WrongOutput(f"Expected {str(wanted)[:200]!r} as {what}, but got {str(got)[:200]!r}.")
