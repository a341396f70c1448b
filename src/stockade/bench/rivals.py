"""Other sandboxes and kernels. Each is timed if it is installed here, and is given its quickest settings."""

import contextlib
import importlib
import shutil
import subprocess
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from stockade.backends import images
from stockade.backends.shared import engine
from stockade.bench import peers
from stockade.bench.peers import Peer, check
from stockade.bench.work import Program

JUPYTER = "Jupyter kernel"

Maker = Callable[[contextlib.ExitStack], Peer]


@contextlib.contextmanager
def installed(makers: dict[str, Maker], program: Program) -> Iterator[tuple[Sequence[Peer], str]]:
    """Those that work here, and a note that names the others."""
    found, absent = [], []
    with contextlib.ExitStack() as stack:
        for name, make in makers.items():
            try:
                peer = make(stack)
                peer.run(program)
            except Exception:  # each fails in its own way
                absent.append(name)
            else:
                found.append(peer)
        yield found, f"not installed, or not working here: {', '.join(absent)}." if absent else ""


def _bubblewrap(_: contextlib.ExitStack) -> Peer:
    walls = "--unshare-all --die-with-parent --ro-bind / / --proc /proc --dev /dev --tmpfs /dev/shm"
    start = [shutil.which("bwrap") or "bwrap", *walls.split(), sys.executable, "-I", "-c"]

    def run(program: Program) -> None:
        done = subprocess.run([*start, program.code], stdin=subprocess.DEVNULL, capture_output=True)
        check(program, "bubblewrap", done.stdout)

    return Peer("bubblewrap", run)


def _sandlock(_: contextlib.ExitStack) -> Peer:
    sandlock = importlib.import_module("sandlock")

    def run(program: Program) -> None:
        with sandlock.Sandbox(fs_readable=["/"], fs_writable=["/dev/null"]) as box:
            check(program, "sandlock", box.run([sys.executable, "-I", "-c", program.code]).stdout)

    return Peer("sandlock", run)


def _llm_sandbox_session() -> Callable[[], Any]:
    library, api = importlib.import_module("llm_sandbox"), engine.connect("docker")
    client = object.__new__(importlib.import_module("docker").DockerClient)
    client.api = api  # the engine that we found, and no second search for one
    settings = {"network_mode": "none", "stop_signal": "SIGKILL", "user": "root", "command": ["sleep", "600"]}
    image = images.in_engine(api, None, None)
    return lambda: library.SandboxSession(
        client=client, image=image, keep_template=True, skip_environment_setup=True, runtime_configs=settings
    )


def _llm_sandbox(_: contextlib.ExitStack) -> Peer:
    make = _llm_sandbox_session()

    def run(program: Program) -> None:
        with make() as session:
            check(program, "llm-sandbox", session.run(program.code).stdout.encode())

    return Peer("llm-sandbox", run)


def _open_llm_sandbox(stack: contextlib.ExitStack) -> Peer:
    session = stack.enter_context(_llm_sandbox_session()())
    return Peer("llm-sandbox", lambda program: check(program, "llm-sandbox", session.run(program.code).stdout.encode()))


def _open_kernel(stack: contextlib.ExitStack) -> Peer:
    manager, client = importlib.import_module("jupyter_client.manager").start_new_kernel(stderr=subprocess.DEVNULL)
    stack.callback(manager.shutdown_kernel, now=True)
    stack.callback(client.stop_channels)

    def run(program: Program) -> None:
        printed: list[str] = []
        client.execute_interactive(
            program.code, store_history=False, output_hook=lambda sent: printed.append(sent["content"].get("text", ""))
        )
        check(program, JUPYTER, "".join(printed).encode())

    return Peer(JUPYTER, run)


def _new_kernel(_: contextlib.ExitStack) -> Peer:
    def run(program: Program) -> None:
        with contextlib.ExitStack() as stack:
            _open_kernel(stack).run(program)

    return Peer(JUPYTER, run)


NEW_EACH_TIME: dict[str, Maker] = {
    "bubblewrap": _bubblewrap,
    "sandlock": _sandlock,
    "Docker": lambda _: peers.docker_run(),
    "llm-sandbox": _llm_sandbox,
    JUPYTER: _new_kernel,
}
KEPT_OPEN: dict[str, Maker] = {
    JUPYTER: _open_kernel,
    "Docker": lambda stack: stack.enter_context(peers.docker_exec()),
    "llm-sandbox": _open_llm_sandbox,
}
