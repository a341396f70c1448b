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


def image(name):
    """Writes an archive to stdout. "pause" holds a pod's namespaces open, and is made of this machine's `sleep`."""
    import re
    import shutil
    import subprocess
    from pathlib import Path

    from stockade.backends.images import archives, engines, rootfs

    if name != "pause":
        archives.write(rootfs(name, None), engines.reference(name), sys.stdout.buffer)
        return
    os.umask(0o022)
    root, sleep = Path("pause"), shutil.which("sleep")
    for path in [sleep, *re.findall(r"/\S+", subprocess.check_output(["ldd", sleep], text=True))]:
        (root / path[1:]).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(path, root / path[1:])
    archives.write(root, "localhost/pause:1", sys.stdout.buffer, [sleep, "infinity"])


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


{"listen": listen, "forward": forward, "image": image, "whole-proc": whole_proc}[sys.argv[1]](*sys.argv[2:])
