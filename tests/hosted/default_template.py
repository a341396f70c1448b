"""Plays a sandbox of E2B's default template, as e2b-dev/code-interpreter and e2b-dev/infra build it. It needs root.

It has one size. Root listens on loopback with no token, as Jupyter does, and on a socket in /run, as sshd may. Anyone
may write to /usr/local, and root's kernels start in /home/user. It all lies in private namespaces, on a root of its
own, which this file builds when it is run.
"""

import asyncio
import contextlib
import os
import socket
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

JUPYTER, SSH = ("127.0.0.1", 8888), "/run/ssh.socket"
KILLS = "/code/kills"  # stands for the kernel's count of memory kills


class DefaultTemplate:
    """In place of the SDK's AsyncSandbox."""

    sandbox_id = "made-up"

    def __init__(self, folder):
        self._folder = folder
        self.files = self.commands = self
        self.refuses_namespaces = False
        self.process = None

    async def create(self, **terms):
        return self

    async def get_info(self):
        network = {"allow_public_traffic": False}
        return SimpleNamespace(cpu_count=2, memory_mb=2048, allow_internet_access=False, network=network)

    async def run(self, command, on_stdout, on_stderr, **_):
        self._on_stdout, self._on_stderr = on_stdout, on_stderr
        self.process = await asyncio.create_subprocess_exec(
            *("unshare", "--mount", "--net", "--pid", "--kill-child", sys.executable, __file__, self._folder, command),
            "chroot" if self.refuses_namespaces else "pivot",
            **dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE),
        )
        return self

    async def send_stdin(self, data):
        self.process.stdin.write(data)
        await self.process.stdin.drain()

    async def wait(self):
        import e2b

        self._waiting = asyncio.current_task()
        while data := await self.process.stdout.read(65536):
            await self._on_stdout(data.decode())
        self._on_stderr((await self.process.stderr.read()).decode())
        if code := await self.process.wait():
            raise e2b.CommandExitException(stderr="", stdout="", exit_code=code, error=None)

    async def disconnect(self):
        self._waiting.cancel()

    async def kill(self):
        if self.process:
            with contextlib.suppress(ProcessLookupError):
                self.process.kill()
            await self.process.communicate()

    async def make_dir(self, *_, **__):
        pass

    set_timeout = make_dir


def main(root, command, way):
    sys.path.append(str(Path(__file__).parents[1] / "support"))
    from as_plain_user import needed_folders

    from stockade.linux.syscalls_unsafe import MS_BIND, MS_REC, bring_up_loopback, mount, pivot_into

    os.umask(0)
    mount("tmpfs", root, "tmpfs", options="mode=755")
    for name in ("usr", "bin", "lib", "lib64", "etc", "dev"):
        os.mkdir(f"{root}/{name}")
        if os.path.exists(f"/{name}"):
            mount(f"/{name}", f"{root}/{name}", flags=MS_BIND | MS_REC)
    for name in ("/usr/local", "/dev/shm", "/home/user", "/workspace", "/tmp", "/code", "/run", "/proc"):
        os.makedirs(root + name, exist_ok=True)
        mount(name, root + name, "proc" if name == "/proc" else "tmpfs")
    # Our own Python plays the template's. It moves, since the guest covers /tmp and /home/user.
    places = {str(each): each for each in needed_folders() if each.parts[1:] not in (("usr",), ("usr", "bin"))}
    for place, folder in {**places, "/opt/python": sys.prefix}.items():
        os.makedirs(root + place, 0o755, exist_ok=True)
        mount(str(folder), root + place, flags=MS_BIND)
    # Linux gives no user namespace to a process in a chroot.
    os.chroot(root) if way == "chroot" else pivot_into(root)
    os.chdir("/home/user")
    Path(KILLS).write_text("oom_kill 0\n")
    bring_up_loopback()
    with socket.create_server(JUPYTER), socket.create_server(SSH, family=socket.AF_UNIX):
        env = {"PATH": "/opt/python/bin:/usr/bin:/bin"}
        return subprocess.call(
            ["/bin/sh", "-c", command], env=env, user=1001, group=1001, extra_groups=[], process_group=0
        )


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
