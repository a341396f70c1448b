"""Looks at the host from outside the sandbox, and runs code on it as a control."""

import contextlib
import os
import pickle
import random
import secrets
import socket
import subprocess
import sys
import textwrap
import time
from pathlib import Path

from stockade.backends.base import Backend
from stockade.home import cache_folder

TIMEOUT = 30
# The start of a client that mounts things. Its first argument is the folder to work on.
OWN_MOUNTS = """
from stockade.linux import syscalls_unsafe as linux
folder, uid, gid = sys.argv[1], os.getuid(), os.getgid()
linux.unshare(linux.CLONE_NEWNS | (linux.CLONE_NEWUSER if uid else 0))
if uid:
    for name, text in {"setgroups": "deny", "uid_map": f"{uid} {uid} 1", "gid_map": f"{gid} {gid} 1"}.items():
        with open(f"/proc/self/{name}", "w") as file:
            file.write(text)
linux.mount("none", "/", flags=linux.MS_REC | linux.MS_PRIVATE)
"""


def eventually(check, timeout=TIMEOUT):
    """The first true value of `check()`, or its last one."""
    deadline = time.monotonic() + timeout
    while not (value := check()) and time.monotonic() < deadline:
        time.sleep(0.02)
    return value


def open_paths():
    """What this process has open. The runtime's thread may close a descriptor as they are read."""
    paths = []
    for each in os.listdir("/proc/self/fd"):
        with contextlib.suppress(FileNotFoundError):
            paths.append(os.readlink(f"/proc/self/fd/{each}"))
    return paths


def free_port():
    """Below those that Linux hands out, so that another test is not given it before it is used."""
    for port in random.SystemRandom().sample(range(20000, 30000), 100):
        with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port
    raise OSError("no free port on the loopback")


def share_images(home):
    """Images take minutes to build, so another STOCKADE_HOME uses the ones that `stockade image build` made."""
    images = Path(cache_folder(), "images")
    if os.path.isdir(images):  # false, not an error, for another user's cache
        (home / "cache").mkdir()
        (home / "cache" / "images").symlink_to(images)


def made_up_secret():
    return f"made-up-{secrets.token_hex(12)}"


def unconfined(code, *args, **options):
    """Runs code with no sandbox. It must be bounded, and aim only at what the test made."""
    command = [sys.executable, "-I", "-c", textwrap.dedent(code), *map(str, args)]
    return subprocess.run(command, capture_output=True, text=True, timeout=2 * TIMEOUT, check=False, **options)


def confined(box, code, *args, **options):
    """The counterpart of `unconfined`."""
    return box.run_script(textwrap.dedent(code), args=[str(each) for each in args], **options)


def _client_command(code, args, python):
    """A configured backend among `args` arrives in sys.argv as the object that it is."""
    source = "import os, sys, time\nfrom stockade import *\n"
    for place, each in enumerate(args, 1):
        if isinstance(each, Backend):
            source += f"sys.argv[{place}] = __import__('pickle').loads({pickle.dumps(each)!r})\n"
    source += textwrap.dedent(code)
    return [str(python), "-c", source, *map(str, args)]


def run_client(code, *args, python=sys.executable, **options):
    """Runs a program that uses Stockade, and gives its output. It must succeed without a word on stderr."""
    command = _client_command(code, args, python)
    done = subprocess.run(command, capture_output=True, text=True, timeout=3 * TIMEOUT, check=False, **options)
    complaints = [line for line in done.stderr.splitlines() if not line.startswith("KVM does not work here")]
    assert (done.returncode, complaints) == (0, []), done.stdout + done.stderr
    return done.stdout


@contextlib.contextmanager
def running_client(code, *args):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(_client_command(code, args, sys.executable), text=True, **pipes) as client:
        try:
            yield client
        finally:
            client.kill()


@contextlib.contextmanager
def bystander(**options):
    """A host process that a test may aim at."""
    with subprocess.Popen(unique_sleep(), **options) as process:
        try:
            yield process
        finally:
            process.kill()


def unique_sleep():
    """A command by which `pids_running` can find its process."""
    return ["sleep", f"120.{secrets.randbelow(10**12):012}"]


def pids_running(command):
    wanted = "\0".join([*command, ""])
    return {pid for pid in _pids() if proc_text(pid, "cmdline") == wanted}


def descendants(ancestor):
    parents = {pid: int(fields[1]) for pid in _pids() if (fields := _stat(pid))}
    found, generation = set(), {ancestor}
    while generation := {pid for pid, parent in parents.items() if parent in generation}:
        found |= generation
    return found


def alive(pids):
    return {pid for pid in pids if (fields := _stat(pid)) and fields[0] != "Z"}


def status_of(pid):
    lines = proc_text(pid, "status").splitlines()
    return {name: value.split() for name, _, value in (line.partition(":") for line in lines)}


def cgroups_of(owner, container=""):
    """The cgroups that Stockade has made for the process `owner`, or an engine for its `container`."""
    found = (Path(folder) for folder, _, _ in os.walk("/sys/fs/cgroup"))
    if container:
        return {folder for folder in found if container in folder.name}
    return {folder for folder in found if any(part.startswith(f"stockade-{owner}-") for part in folder.parts)}


def gvisor_of(container):
    """The process of gVisor's kernel, if an engine runs that container under one."""
    commands = ((pid, proc_text(pid, "cmdline")) for pid in _pids() if container)
    return min((pid for pid, line in commands if line.startswith("runsc-sandbox") and container in line), default=None)


def proc_text(pid, name):
    """Empty for a process that has ended since it was listed."""
    try:
        return Path(f"/proc/{pid}/{name}").read_bytes().decode(errors="replace")
    except OSError:
        return ""


def _pids():
    return [int(name) for name in os.listdir("/proc") if name.isdigit()]


def _stat(pid):
    return proc_text(pid, "stat").rpartition(")")[2].split()
