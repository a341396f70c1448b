"""Builds the root filesystem with mmdebstrap, which needs Debian's packages but no engine and no registry."""

import collections
import os
import shutil
import signal
import subprocess
from collections.abc import Callable
from pathlib import Path

from stockade.backends.images import definition, package_sets, trees
from stockade.errors import BackendUnavailable

_SETUP = f'PATH=$PATH:/usr/sbin chroot "$1" /usr/bin/env -i PATH={definition.PATH} sh -ec "$STOCKADE_SETUP"'


def build(recipe: definition.Recipe, root: Path, scratch: Path, report: Callable[[str], None]) -> None:
    with (scratch / "system.tar").open("w+b") as archive:
        _run(recipe, archive.fileno(), report)
        report("Unpacking the system")
        archive.seek(0)
        trees.unpack(archive, root)
    trees.furnish(root)
    report("Installing and compiling the Python packages")
    package_sets.put_into(root, recipe.python_packages, scratch, from_debian=True)


def _run(recipe: definition.Recipe, output: int, report: Callable[[str], None]) -> None:
    if not (program := shutil.which("mmdebstrap")):
        raise BackendUnavailable("mmdebstrap is not installed. Install it with: apt-get install mmdebstrap")
    options = ["--variant=essential", "--format=tar", f"--include={','.join(recipe.system_packages)}"]
    mirror = [chosen] if (chosen := os.environ.get("STOCKADE_DEBIAN_MIRROR")) else []
    last_lines: collections.deque[str] = collections.deque(maxlen=8)
    with subprocess.Popen(
        [program, *options, f"--customize-hook={_SETUP}", "--", definition.DEBIAN_RELEASE, "-", *mirror],
        env={**os.environ, "STOCKADE_SETUP": recipe.setup_script()},
        stdin=subprocess.DEVNULL,
        stdout=output,
        stderr=subprocess.PIPE,
        text=True,
        errors="replace",
        umask=0o022,
        process_group=0,
    ) as process:
        try:
            for line in process.stderr or ():
                last_lines.append(line.strip())
                if line.startswith("I: ") and _SETUP not in line:
                    report(f"mmdebstrap: {line[3:].strip()}")
        except BaseException:
            os.killpg(process.pid, signal.SIGINT)  # not SIGKILL: it has mounts to undo
            process.communicate()
            raise
    if process.returncode:
        raise BackendUnavailable(
            "mmdebstrap failed. It needs a Debian mirror (STOCKADE_DEBIAN_MIRROR names another), and either root or "
            "the uidmap package and a line in /etc/subuid. It said:\n" + "\n".join(last_lines)
        )
