"""What Stockade adds to an interpreter's start."""

import subprocess
import sys
from collections.abc import Sequence

from stockade import Policy
from stockade.bench import speed
from stockade.bench.peers import Peer
from stockade.bench.report import Measurement
from stockade.bench.scale import Scale
from stockade.bench.work import PRINT_ONE, WrongOutput

IMPORT = ("-c", "import stockade; print(stockade.__name__)")
HELP = ("-m", "stockade", "--help")


def against_a_bare_start(arguments: Sequence[str], policy: Policy, scale: Scale) -> Measurement:
    def ours() -> None:
        if b"stockade" not in (printed := _python(arguments)):
            raise WrongOutput(f"`python {' '.join(arguments)}` printed {printed[-500:]!r}.")

    def bare(_: object) -> None:
        _python(["-c", "pass"])

    return speed.compare(ours, PRINT_ONE, [Peer("python -c pass", bare)], scale)


def _python(arguments: Sequence[str]) -> bytes:
    return subprocess.run([sys.executable, *arguments], stdin=subprocess.DEVNULL, capture_output=True).stdout
