"""The programs that are timed, and the peers that run them. Every run's output is checked.

Rivals are other sandboxes and kernels. Each is timed only if it is installed, and is given its quickest settings.
"""

import contextlib
import importlib
import shutil
import subprocess
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from stockade import Sandbox, runtime
from stockade.backends import images
from stockade.backends.shared import engine
from stockade.sandbox.pool import Pool

JUPYTER = "Jupyter kernel"


class WrongOutput(Exception):
    """The work did not give what it should, so its figure would mean nothing."""


@dataclass(frozen=True)
class Program:
    code: str
    prints: str

    def run_in(self, box: Sandbox) -> None:
        execution = box.run_code(self.code)
        if execution.error or execution.stdout != self.prints:
            raise self.wrong("the sandbox", str(execution))

    def check(self, runner: str, printed: str | bytes) -> None:
        text = printed.decode(errors="replace") if isinstance(printed, bytes) else printed
        if text != self.prints:
            raise self.wrong(runner, text)

    def wrong(self, runner: str, output: str) -> WrongOutput:
        return WrongOutput(f"`{self.code}` should print {self.prints!r}, but {runner} gave {output[-500:]!r}.")


PRINT_ONE = Program("print(1)", "1\n")
PANDAS_SUM = Program("import pandas as pd; print(pd.DataFrame({'a': [1, 2, 3]})['a'].sum())", "6\n")
PANDAS_CHART = Program(
    "import io, pandas as pd; out = io.BytesIO(); pd.Series([3, 1, 2]).plot(title='Units').figure.savefig(out)\n"
    "import matplotlib.pyplot as plt; plt.close(); print(out.getvalue()[1:4])",
    "b'PNG'\n",
)


def settle() -> None:
    """Waits until the spares are refilled and every closed sandbox is gone."""

    async def on_the_runtime() -> None:
        await runtime.current().local(Pool).settle()

    runtime.run_blocking(on_the_runtime())


@dataclass(frozen=True)
class Peer:
    name: str
    run: Callable[[Program], object]  # from start to teardown; raises WrongOutput


def _run_bare(program: Program) -> None:
    # No timeout: with one, subprocess polls for the exit, which would slow the peer.
    done = subprocess.run([sys.executable, "-I", "-c", program.code], stdin=subprocess.DEVNULL, capture_output=True)
    if done.returncode or done.stdout.decode(errors="replace") != program.prints:
        raise program.wrong("the bare subprocess", (done.stdout + done.stderr).decode(errors="replace"))


BARE = Peer("python -I -c", _run_bare)


def docker_run() -> Peer:
    """docker-py's run, wait, logs and remove, on our own image."""
    client, image = _docker()

    def run(program: Program) -> None:
        with _container(client, image, ["python", "-c", program.code]) as container:
            client.wait(container)
            program.check("the container", client.logs(container))

    return Peer("docker run", run)


@contextlib.contextmanager
def docker_exec() -> Iterator[Peer]:
    """Through the API, which spares the peer the start of the `docker` command."""
    client, image = _docker()
    with _container(client, image, ["sleep", "600"]) as container:

        def run(program: Program) -> None:
            call = client.exec_create(container, ["python", "-c", program.code])
            program.check("docker exec", client.exec_start(call))

        yield Peer("docker exec", run)


def _docker() -> tuple[Any, str]:
    client = engine.connect("docker")
    return client, images.in_engine(client, None, None)


@contextlib.contextmanager
def _container(client: Any, image: str, command: list[str]) -> Iterator[Any]:
    container = client.create_container(image, command, host_config=client.create_host_config(network_mode="none"))
    try:
        client.start(container)
        yield container
    finally:
        client.remove_container(container, force=True)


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
        program.check("bubblewrap", done.stdout)

    return Peer("bubblewrap", run)


def _sandlock(_: contextlib.ExitStack) -> Peer:
    sandlock = importlib.import_module("sandlock")

    def run(program: Program) -> None:
        with sandlock.Sandbox(fs_readable=["/"], fs_writable=["/dev/null"]) as box:
            program.check("sandlock", box.run([sys.executable, "-I", "-c", program.code]).stdout)

    return Peer("sandlock", run)


def _llm_sandbox_session() -> Callable[[], Any]:
    library, (api, image) = importlib.import_module("llm_sandbox"), _docker()
    client = object.__new__(importlib.import_module("docker").DockerClient)
    client.api = api  # the engine that we found, and no second search for one
    settings = {"network_mode": "none", "stop_signal": "SIGKILL", "user": "root", "command": ["sleep", "600"]}
    return lambda: library.SandboxSession(
        client=client, image=image, keep_template=True, skip_environment_setup=True, runtime_configs=settings
    )


def _llm_sandbox(_: contextlib.ExitStack) -> Peer:
    make = _llm_sandbox_session()

    def run(program: Program) -> None:
        with make() as session:
            program.check("llm-sandbox", session.run(program.code).stdout)

    return Peer("llm-sandbox", run)


def _open_llm_sandbox(stack: contextlib.ExitStack) -> Peer:
    session = stack.enter_context(_llm_sandbox_session()())
    return Peer("llm-sandbox", lambda program: program.check("llm-sandbox", session.run(program.code).stdout))


def _open_kernel(stack: contextlib.ExitStack) -> Peer:
    manager, client = importlib.import_module("jupyter_client.manager").start_new_kernel(stderr=subprocess.DEVNULL)
    stack.callback(manager.shutdown_kernel, now=True)
    stack.callback(client.stop_channels)

    def run(program: Program) -> None:
        printed: list[str] = []
        client.execute_interactive(
            program.code, store_history=False, output_hook=lambda sent: printed.append(sent["content"].get("text", ""))
        )
        program.check(JUPYTER, "".join(printed))

    return Peer(JUPYTER, run)


def _new_kernel(_: contextlib.ExitStack) -> Peer:
    def run(program: Program) -> None:
        with contextlib.ExitStack() as stack:
            _open_kernel(stack).run(program)

    return Peer(JUPYTER, run)


NEW_EACH_TIME: dict[str, Maker] = {
    "bubblewrap": _bubblewrap,
    "sandlock": _sandlock,
    "Docker": lambda _: docker_run(),
    "llm-sandbox": _llm_sandbox,
    JUPYTER: _new_kernel,
}
KEPT_OPEN: dict[str, Maker] = {
    JUPYTER: _open_kernel,
    "Docker": lambda stack: stack.enter_context(docker_exec()),
    "llm-sandbox": _open_llm_sandbox,
}
