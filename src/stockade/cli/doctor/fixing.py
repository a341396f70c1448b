"""`stockade doctor --fix`: shows the AppArmor profile that the native backend needs, and installs it if allowed."""

import contextlib
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from stockade.cli.doctor import host
from stockade.cli.printing import Printer
from stockade.errors import StockadeError
from stockade.linux import apparmor

PROFILES = "/etc/apparmor.d"
# Never the caller's PATH, which a project's virtual environment may head: these programs run as root.
SYSTEM_PATH = "/usr/sbin:/usr/bin:/sbin:/bin"

_PROFILE = """\
# Written by `stockade doctor --fix`. It lets what this launcher starts make user namespaces, and changes nothing else.
abi <abi/4.0>,

profile stockade-{user} "{launcher}" flags=(unconfined) {{
  userns,
}}
"""
_MEANING = """\
AppArmor refuses user namespaces here, and the native backend needs them. These two files allow them to the user with
id {user} alone, and only in programs started through the launcher. Python itself gets no new right.
Any program of that user's could run the launcher too, and so reach parts of the kernel that Ubuntu keeps closed."""


def fix(printer: Printer, *, has_consent: bool) -> bool:
    """False if a fix is needed and was not allowed."""
    if sys.platform != "linux" or not apparmor.restricts_us():
        printer.notice("Nothing to install: --fix is for hosts where AppArmor restricts user namespaces.")
        return True
    user = _user()
    if user == os.geteuid() and host.user_namespaces().status == "ok":
        printer.notice("Nothing to install: this user can make user namespaces already.")
        return True
    parser, install = _program("apparmor_parser"), _program("install")
    as_root = [_program("sudo")] if os.geteuid() else []
    launcher, profile = apparmor.launcher_path(user), f"{PROFILES}/stockade-{user}"
    files = {launcher: apparmor.SCRIPT, profile: _PROFILE.format(user=user, launcher=launcher)}
    unload, remove = [*as_root, parser, "--remove", profile], [*as_root, _program("rm"), "-f", *files]
    with tempfile.TemporaryDirectory(prefix="stockade-fix-") as folder:
        (draft := Path(folder, "profile")).write_text(files[profile])
        _run([parser, "--skip-kernel-load", "--skip-cache", "--quiet", str(draft)], "Nothing was changed.")
    # Root reads them from a pipe. Any program of the user's could replace a file after it was shown.
    steps = [
        [*as_root, install, "-D", "-m", "0500", "-o", str(user), "/dev/stdin", launcher],
        [*as_root, install, "-m", "0644", "/dev/stdin", profile],
        [*as_root, parser, "--replace", profile],
    ]
    sections = {
        **{f"{path}:": text.splitlines() for path, text in files.items()},
        "To install them, this runs:": [shlex.join(step) for step in steps],
        "To undo it:": [shlex.join(unload), shlex.join(remove)],
    }
    shown = ("\n  ".join([title, *lines]) for title, lines in sections.items())
    printer.stderr.write_line("\n\n".join([_MEANING.format(user=user), *shown, ""]))
    if not (has_consent or _agrees(printer)):
        printer.notice("Nothing was changed. To install it, answer yes on a terminal, or add --yes.")
        return False
    cure = f"Have an administrator run `stockade doctor --fix` as root, with SUDO_UID={user}."
    _run(steps[0], f"Nothing was changed. {cure}", files[launcher])
    try:
        _run(steps[1], "The files were removed again.", files[profile])
        _run(steps[2], "The files were removed again. In a container, the host has to allow it.")
    except BaseException:
        subprocess.run(remove)
        raise
    printer.notice(f"Installed and loaded {profile}.")
    return True


def _user() -> int:
    """Under sudo, it is meant for whoever typed the command."""
    typed_by = os.environ.get("SUDO_UID", "")
    return int(typed_by) if os.geteuid() == 0 and typed_by.isdecimal() else os.geteuid()


def _program(name: str) -> str:
    if path := shutil.which(name, path=SYSTEM_PATH):
        return path
    cure = "Run this as root, with SUDO_UID set to your id." if name == "sudo" else "Run: sudo apt install apparmor"
    raise StockadeError(f"--fix needs {name}, which this host lacks. {cure}")


def _agrees(printer: Printer) -> bool:
    if not (sys.stdin and sys.stdin.isatty() and printer.stderr.is_terminal):
        return False
    printer.stderr.write(b"Install it? [y/N] ")
    with contextlib.suppress(OSError, UnicodeError):
        return sys.stdin.readline().strip().lower() in ("y", "yes")
    return False


def _run(command: list[str], outcome: str, given: str = "") -> None:
    done = subprocess.run(command, input=given, capture_output=True, text=True, errors="replace")
    if done.returncode:
        raise StockadeError(f"`{shlex.join(command)}` failed: {done.stderr.strip()[-1000:]} {outcome}")
