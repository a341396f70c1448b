"""Ubuntu's restriction on user namespaces, and the launcher to which `stockade doctor --fix` has it allow them.

A profile on the interpreter would allow them to every Python program of every user. The launcher is a script that only
one user can run. Linux attaches the profile as the script starts, and keeps it across the exec.
"""

import contextlib
import os

FOLDER = "/usr/local/lib/stockade"
SCRIPT = """\
#!/bin/sh
# Stockade starts its sandboxes through this, and AppArmor lets them make user namespaces.
unset PWD
exec "$@"
"""


def restricts_us() -> bool:
    """A container sees its host's setting too, but there a confining profile decides, which ours would not replace."""
    is_confined = _read("/proc/self/attr/apparmor/current").endswith("(enforce)\n")
    return _read("/proc/sys/kernel/apparmor_restrict_unprivileged_userns") == "1\n" and not is_confined


def launcher_path(user: int) -> str:
    return f"{FOLDER}/launch-{user}"


def launcher() -> list[str]:
    """A prefix for a command that makes user namespaces. Empty unless it has been installed for this user."""
    path = launcher_path(os.geteuid())
    return [path] if os.access(path, os.X_OK) and _read(path) == SCRIPT else []


def _read(path: str) -> str:
    with contextlib.suppress(OSError), open(path, errors="replace") as file:
        return file.read(4096)
    return ""
