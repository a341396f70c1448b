"""Other ways to run a program, which are timed beside ours."""

import contextlib
import subprocess
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from stockade.backends import images
from stockade.backends.shared import engine
from stockade.bench.work import Program


@dataclass(frozen=True)
class Peer:
    name: str
    run: Callable[[Program], None]  # from start to teardown; raises WrongOutput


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
            check(program, "the container", client.logs(container))

    return Peer("docker run", run)


@contextlib.contextmanager
def docker_exec() -> Iterator[Peer]:
    """Through the API, which spares the peer the start of the `docker` command."""
    client, image = _docker()
    with _container(client, image, ["sleep", "600"]) as container:

        def run(program: Program) -> None:
            call = client.exec_create(container, ["python", "-c", program.code])
            check(program, "docker exec", client.exec_start(call))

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


def check(program: Program, runner: str, printed: bytes) -> None:
    if printed.decode(errors="replace") != program.prints:
        raise program.wrong(runner, printed.decode(errors="replace"))
