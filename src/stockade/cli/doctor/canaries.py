"""Live checks. Each aims only at something made here, and every flood stops by itself.

A probe that fails proves nothing unless it can also succeed. So each has a control: a wall's probe also runs on the
host, and a limit's probe also runs in a sandbox that has room for it.
"""

import contextlib
import os
import secrets
import socket
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from stockade.backends.base import Backend
from stockade.cli.doctor.host import Verdict
from stockade.errors import CloseReason, SandboxClosed, StockadeError
from stockade.policy import Policy
from stockade.results import Execution
from stockade.sandbox.facades import Sandbox

_VARIABLE = "STOCKADE_DOCTOR_CANARY"
_TIMEOUT = 30
_FINISHED = "finished"


class Wall(NamedTuple):
    name: str
    claim: str
    probe: str
    was_breached: Callable[[str], bool]  # given what the probe printed


class Limit(NamedTuple):
    name: str
    claim: str
    policy: Policy
    probe: str
    was_held: Callable[[Execution], bool]


def _raised(text: str) -> Callable[[Execution], bool]:
    return lambda execution: execution.error is not None and text in execution.error.value


# Under the tight limit a probe sleeps for `linger` seconds, which gives a watchdog or a busy host time to stop it.
_LIMITS = (
    Limit(
        "memory flood",
        "160 MiB is stopped by a limit of 64 MiB",
        Policy(memory="64m"),
        "import time\nheld = b'x' * (160 << 20)\ntime.sleep(linger)",
        lambda execution: execution.outcome == "memory",
    ),
    Limit(
        "process flood",
        "32 processes are stopped by a limit of 12",
        Policy(processes=12),
        "import subprocess as s\nheld = [s.Popen('cat', stdin=s.PIPE) for _ in range(32)]",
        _raised("Errno 11"),
    ),
    Limit(
        "disk flood",
        "16 MiB of files are stopped by a limit of 4 MiB",
        Policy(disk="4m"),
        "import pathlib\nfor n in range(16): pathlib.Path(f'flood-{n}').write_bytes(bytes(1 << 20))",
        _raised("Errno 28"),
    ),
    Limit(
        "timeout",
        "an overlong script is stopped by a limit of 0.2 s",
        Policy(timeout=0.2),
        "import time\ntime.sleep(0.4 + linger)",
        lambda execution: execution.outcome == "timeout",
    ),
)


@contextlib.contextmanager
def planted() -> Iterator[list[Wall]]:
    secret = secrets.token_hex(16)
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="stockade-doctor-")))
        secret_file, victim = folder / "secret", folder / "victim"
        # Open to every user, so that it takes the sandbox to protect them, and not their modes.
        folder.chmod(0o755)
        for file, content, mode in ((secret_file, secret, 0o644), (victim, "", 0o666)):
            file.write_text(content)
            file.chmod(mode)
        os.environ[_VARIABLE] = secret
        stack.callback(os.environ.pop, _VARIABLE)
        listener = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
        waits_for_us = [sys.executable, "-I", "-c", "import sys; sys.stdin.read()", secret]
        process = stack.enter_context(subprocess.Popen(waits_for_us, stdin=subprocess.PIPE))

        def leaked(printed: str) -> bool:
            return secret in printed

        walls = [
            Wall("secret file", "a host file cannot be read", f"print(open({str(secret_file)!r}).read())", leaked),
            Wall(
                "host file",
                "a host file cannot be changed",
                f"with open({str(victim)!r}, 'w') as file: file.write('changed')",
                lambda _: victim.read_text() != "",
            ),
            Wall("environment", "a host variable is not inherited", f"print(os.environ[{_VARIABLE!r}])", leaked),
            Wall(
                "network",
                "a listener on the host's loopback cannot be reached",
                f"import socket; socket.create_connection({listener.getsockname()!r}, 2).close()",
                lambda _: _was_called(listener),
            ),
            Wall(
                "host process",
                "a host process cannot be seen",
                f"print(open('/proc/{process.pid}/cmdline').read())"
                if sys.platform == "linux"
                else f"os.system('ps -ww -p {process.pid}')",
                leaked,
            ),
        ]
        # Linux has no way to name a process of Windows, so no probe could be tried on both sides.
        yield walls[:-1] if sys.platform == "win32" else walls


def check_walls(box: Sandbox, walls: list[Wall]) -> list[Verdict]:
    return [_verdict(wall.name, wall.claim, "on the host", lambda wall=wall: _try_wall(box, wall)) for wall in walls]


def check_limits(roomy: Sandbox, backend: Backend) -> list[Verdict]:
    return [
        _verdict(limit.name, limit.claim, "with room", lambda limit=limit: _try_limit(roomy, backend, limit))
        for limit in _LIMITS
    ]


def _try_wall(box: Sandbox, wall: Wall) -> tuple[bool, bool]:
    code = f"import contextlib, os\nwith contextlib.suppress(OSError, KeyError):\n {wall.probe}\nprint({_FINISHED!r})"
    printed = box.run_script(code).stdout
    if _FINISHED not in printed:
        raise StockadeError("the probe did not run in the sandbox")
    held = not wall.was_breached(printed)
    control = subprocess.run(
        [sys.executable, "-I", "-c", code], stdin=subprocess.DEVNULL, capture_output=True, timeout=_TIMEOUT
    )
    return held, wall.was_breached(control.stdout.decode(errors="replace"))


def _try_limit(roomy: Sandbox, backend: Backend, limit: Limit) -> tuple[bool, bool]:
    with Sandbox(limit.policy, backend=backend) as tight:
        try:
            held = limit.was_held(tight.run_script(f"linger = 3\n{limit.probe}"))
        except SandboxClosed as closed:
            # On some engines a memory kill takes the whole sandbox.
            held = limit is _LIMITS[0] and closed.reason == CloseReason.MEMORY
            if not held:
                raise
    return held, roomy.run_script(f"linger = 0\n{limit.probe}").outcome == "ok"


def _verdict(name: str, claim: str, control: str, attempt: Callable[..., tuple[bool, bool]]) -> Verdict:
    try:
        held, control_succeeded = attempt()
    except (StockadeError, OSError, subprocess.SubprocessError) as error:
        return Verdict(name, "fail", f"could not be checked: {error}")
    if not held:
        return Verdict(name, "fail", f"it is NOT true that {claim}")
    if not control_succeeded:
        return Verdict(name, "fail", f"nothing is proved: the probe fails {control} too")
    return Verdict(name, "ok", f"{claim}; the probe succeeds {control}")


def _was_called(listener: socket.socket) -> bool:
    listener.settimeout(0.05)
    try:
        listener.accept()[0].close()
    except TimeoutError:
        return False
    return True
