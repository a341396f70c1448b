"""Lets root run a command as a user with no account, no privilege and no cgroup.

    python tests/support/as_plain_user.py COMMAND [ARGUMENT...]

The interpreter or the checkout may lie in a folder that only root can enter. In a private mount namespace each such
folder is covered with a tmpfs and the needed parts are bound back, so no permission on the machine changes.
"""

import ctypes
import os
import pwd
import secrets
import subprocess
import sys
import tempfile
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parents[2]
CLONE_NEWNS, MS_BIND, MS_REC, MS_PRIVATE = 0x20000, 0x1000, 0x4000, 0x40000

libc = ctypes.CDLL(None, use_errno=True)


def main(command):
    os.umask(0o022)
    try:
        uid = unused_id()
        open_the_way_to(needed_folders())
    except OSError as error:
        print(f"Cannot run as a plain user here: {error}", file=sys.stderr)
        return 1 if os.environ.get("STOCKADE_MUST_WORK") else 0
    with tempfile.TemporaryDirectory(prefix="plain-", dir="/tmp") as home:
        os.chown(home, uid, uid)
        env = {name: value for name, value in os.environ.items() if not name.startswith(("XDG_", "DBUS_"))}
        env.pop("STOCKADE_CGROUP", None)
        env |= {
            "HOME": home,
            "TMPDIR": home,
            "USER": "plain",
            "LOGNAME": "plain",
            "HYPOTHESIS_STORAGE_DIRECTORY": f"{home}/hypothesis",
            "PYTEST_ADDOPTS": f"{env.get('PYTEST_ADDOPTS', '')} -o cache_dir={home}/pytest-cache",
        }
        return subprocess.call(command, env=env, cwd=CHECKOUT, user=uid, group=uid, extra_groups=[])


def unused_id():
    taken = {account.pw_uid for account in pwd.getpwall()}
    # Random, because runs that shared an id would share its quotas.
    uid = secrets.choice([each for each in range(60600, 61100) if each not in taken])
    rows = map(str.split, Path("/proc/self/uid_map").read_text().splitlines())
    if not any(int(first) <= uid < int(first) + int(count) for first, _, count in rows):
        raise OSError("this user namespace has no other user")
    return uid


def needed_folders():
    folders = {CHECKOUT, Path(sys.prefix), Path(sys.base_prefix)}
    program = Path(sys.executable)
    while program.is_symlink():
        program = Path(os.path.normpath(program.parent / program.readlink()))
        folders.add(program.parent)
    return sorted(folders | {folder.resolve() for folder in folders})


def open_the_way_to(folders):
    has_namespace = False
    while closed := next((step for folder in folders for step in way_to(folder) if is_closed(step)), None):
        if not has_namespace:
            check(libc.unshare(CLONE_NEWNS), "unshare")
            mount("none", "/", None, MS_REC | MS_PRIVATE)
            has_namespace = True
        if any(closed.is_relative_to(folder) for folder in folders):
            cover(closed, keep=list(closed.iterdir()))
        else:
            inside = [folder for folder in folders if folder.is_relative_to(closed)]
            cover(closed, keep=[each for each in inside if not any(other in each.parents for other in inside)])


def way_to(folder):
    return [*reversed(folder.parents), folder]


def is_closed(folder):
    return folder.stat().st_mode & 0o005 != 0o005


def cover(folder, keep):
    sources = {path: os.open(path, os.O_PATH) for path in keep if path.exists()}
    mount("tmpfs", folder, "tmpfs", 0, b"mode=755")
    for path, descriptor in sources.items():
        source = f"/proc/self/fd/{descriptor}"
        if os.path.isdir(source):
            path.mkdir(parents=True)
        else:
            path.touch()
        mount(source, path, None, MS_BIND | MS_REC)
        os.close(descriptor)


def mount(source, target, kind, flags, options=None):
    result = libc.mount(
        os.fsencode(source), os.fsencode(target), kind and kind.encode(), ctypes.c_ulong(flags), options
    )
    check(result, f"mount on {target}")


def check(result, action):
    if result:
        raise OSError(ctypes.get_errno(), f"{action}: {os.strerror(ctypes.get_errno())}")


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
