"""Other ways to run a program, which are timed beside ours."""

import subprocess
import sys
from collections.abc import Callable
from dataclasses import dataclass

from stockade.cli.bench.work import Program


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
# The bars are set against the first.
PEERS = (BARE,)
