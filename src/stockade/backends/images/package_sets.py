"""Installs Python packages for an image's interpreter. uv runs on the host, so no index's credentials get inside."""

import contextlib
import os
import platform
import shutil
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import msgspec

from stockade.backends.images import definition, trees
from stockade.backends.images.definition import SCRIPT_LINKS, SITE_PACKAGES
from stockade.backends.shared import interpreter, packages
from stockade.errors import BackendUnavailable
from stockade.protocol.wire import GUEST_ID

_MANYLINUX_MINORS = (17, 28, *range(31, 41))  # those that uv has a name for
_COMPILE_TIMEOUT = 1800


class Python(msgspec.Struct, frozen=True):
    """What an image says of its interpreter, in PYTHON_FACTS."""

    version: Annotated[str, msgspec.Meta(pattern=r"^3\.\d+\.\d+")]
    machine: Annotated[str, msgspec.Meta(pattern=r"^\w+$")]
    glibc: Annotated[str, msgspec.Meta(pattern=r"^2\.\d+$")] | None

    @classmethod
    def parse(cls, facts: bytes) -> "Python":
        try:
            return msgspec.json.decode(facts, type=cls)
        except msgspec.DecodeError as error:
            raise BackendUnavailable(
                f"The image's {definition.PYTHON_FACTS} is damaged ({error}). Build the image again with --force."
            ) from None

    @classmethod
    def of(cls, root: Path) -> "Python":
        return cls.parse(trees.inside(root, definition.PYTHON_FACTS).read_bytes())

    @property
    def release(self) -> str:
        return ".".join(self.version.split(".")[:2])

    @property
    def platform(self) -> str:
        if self.glibc is None:
            return f"{self.machine}-unknown-linux-musl"
        minor = int(self.glibc.removeprefix("2."))
        return f"{self.machine}-manylinux_2_{max((each for each in _MANYLINUX_MINORS if each <= minor), default=17)}"


def download(requirements: Sequence[str], python: Python, target: Path) -> None:
    packages.install(requirements, target, ["--python-version", python.release, "--python-platform", python.platform])
    (target / ".lock").unlink(missing_ok=True)  # uv leaves it writable by all


def put_into(root: Path, requirements: Sequence[str], scratch: Path, *, from_debian: bool = False) -> None:
    """`root` has no package set yet. Only a root that we have just made from Debian's packages may run its Python."""
    python = Python.of(root)
    download(requirements, python, fresh := scratch / "site-packages")
    trees.remove(target := trees.entry(root, SITE_PACKAGES))
    fresh.rename(target)
    _link_scripts(target / "bin", trees.inside(root, SCRIPT_LINKS))
    _compile(root, target, python, from_debian)


def _link_scripts(scripts: Path, links: Path) -> None:
    for link in links.iterdir():
        if link.is_symlink() and os.readlink(link).startswith(f"{SITE_PACKAGES}/"):
            link.unlink()
    for script in scripts.glob("*"):
        with contextlib.suppress(FileExistsError):  # the image's own program wins, as its own packages do
            (links / script.name).symlink_to(f"{SITE_PACKAGES}/bin/{script.name}")


def _compile(root: Path, target: Path, python: Python, may_run: bool) -> None:
    """Bytecode only saves time, so files that do not compile, and hosts that cannot do it, are let pass."""
    if sys.implementation.name == "cpython" and ".".join(platform.python_version_tuple()[:2]) == python.release:
        command = [sys.executable, *definition.COMPILE, "-j0", "-s", str(target), "-p", SITE_PACKAGES, str(target)]
    elif may_run and (unshare := shutil.which("unshare")):
        # The image's own Python, with no capability, network or file of the host's.
        walls = [f"--map-user={GUEST_ID}", f"--map-group={GUEST_ID}", "--net", "--ipc", "--pid", "--kill-child"]
        command = [unshare, *walls, f"--root={root}", packages.GUEST_PYTHON, *definition.COMPILE, SITE_PACKAGES]
    else:
        return
    quiet = subprocess.DEVNULL
    subprocess.run(
        command,
        env=interpreter.environment(),
        stdin=quiet,
        stdout=quiet,
        stderr=quiet,
        timeout=_COMPILE_TIMEOUT,
        umask=0o022,
    )
