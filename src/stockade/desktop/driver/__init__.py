"""Runs inside the sandbox, as the agent's own user, with the standard library alone.

driver ── Xvfb, openbox     started if they are not running
       ── chromium          started at the first open(), and steered over a pipe
       ── x11vnc            started for the first person who watches

It stays connected to the X server, so an action starts no process. The agent can kill it or take its place, so the host
checks its answers as it does any guest's. It ends when the X server does, and the next action starts both again.
"""

import shutil
import sys
from typing import Any

from stockade.desktop.driver.messages import Settings
from stockade.protocol import wire


def main(plain: Any) -> None:
    settings = wire.from_plain(Settings, plain)
    if missing := [name for name in settings.programs if not shutil.which(name)]:
        sys.exit(f"{', '.join(missing)} is not installed")
    try:
        from stockade.desktop.driver import serving  # loads libraries that come with those programs

        serving.serve(settings)
    except OSError as error:
        sys.exit(str(error))
