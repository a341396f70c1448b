"""The parts of kubernetes.sh that a shell cannot do."""

import contextlib
import json
import os
import sys

LISTENER = 9


def listen(*command):
    """Opens a port on the machine's loopback, which the cluster inherits into its own network namespace."""
    import socket

    with socket.create_server(("127.0.0.1", 0), backlog=512) as listener:
        os.dup2(listener.fileno(), LISTENER)
        os.execvpe(command[0], command, {**os.environ, "STOCKADE_RIG_PORT": str(listener.getsockname()[1])})


def forward():
    """Joins each connection on that port to the API server."""
    import socket
    import threading

    def carry(source, sink):
        source.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        with contextlib.suppress(OSError):
            while data := source.recv(1 << 16):
                sink.sendall(data)
        with contextlib.suppress(OSError):
            sink.shutdown(socket.SHUT_RDWR)

    def join(client):
        with contextlib.suppress(OSError), client, socket.create_connection(("127.0.0.1", 443)) as server:
            answers = threading.Thread(target=carry, args=(server, client))
            answers.start()
            carry(client, server)
            answers.join()

    listener = socket.socket(fileno=LISTENER)
    while True:
        threading.Thread(target=join, args=[listener.accept()[0]]).start()


def images(*names):
    """Packing and unpacking a real image takes most of a minute. So each is imported with one entry in it, and its
    root filesystem is then mounted over that layer. "pause", made of this machine's `sleep`, is imported whole.
    """
    import io
    import re
    import shutil
    import subprocess
    from pathlib import Path

    from stockade.backends.images import engines, rootfs

    def load(root, reference, *command):
        engines.write_archive(Path(root), reference, archive := io.BytesIO(), command)
        subprocess.run(["ctr", "--namespace=k8s.io", "images", "import", "-"], input=archive.getvalue(), check=True)

    os.umask(0o022)
    sleep = shutil.which("sleep")
    for path in [sleep, *re.findall(r"/\S+", subprocess.check_output(["ldd", sleep], text=True))]:
        os.makedirs(os.path.dirname(f"images/pause{path}"), exist_ok=True)
        shutil.copy(path, f"images/pause{path}")
    load("images/pause", "localhost/pause:1", sleep, "infinity")
    for name in names:
        os.makedirs(f"images/{name}/stands-for-{name}")
        load(f"images/{name}", engines.reference(name), "python")
        (marker,) = Path("/var/lib/containerd").glob(f"*.overlayfs/snapshots/*/fs/stands-for-{name}")
        subprocess.run(["mount", "--bind", "--read-only", rootfs(name, None), marker.parent], check=True)


def whole_proc(*arguments):
    """runc, but with nothing laid over /proc. It stands in for a runtime under which a pod can mount another."""
    if "create" in arguments:
        path = os.path.join(arguments[arguments.index("--bundle") + 1], "config.json")
        with open(path) as file:
            config = json.load(file)
        for key in ("maskedPaths", "readonlyPaths"):
            config["linux"][key] = [each for each in config["linux"].get(key, ()) if not each.startswith("/proc/")]
        with open(path, "w") as file:
            json.dump(config, file)
    os.execvp("runc", ["runc", *arguments])


{"listen": listen, "forward": forward, "images": images, "whole-proc": whole_proc}[sys.argv[1]](*sys.argv[2:])
