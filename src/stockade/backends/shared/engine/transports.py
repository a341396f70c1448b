"""How requests reach an engine over a Unix socket or `ssh`.

docker-py keeps a pool of connections for each URL, and so leaves some open for every container; its own ssh needs
paramiko.
"""

import socket
import subprocess
import threading
from collections.abc import Callable
from urllib.parse import urlsplit

from docker.transport.unixconn import UnixHTTPAdapter, UnixHTTPConnection, UnixHTTPConnectionPool

from stockade.errors import BackendUnavailable

_MOST_IDLE_CONNECTIONS = 4


class Adapter(UnixHTTPAdapter):  # type: ignore[misc]
    """One pool of the sockets that `dial` makes."""

    def __init__(self, dial: Callable[[], socket.socket], timeout: float) -> None:
        super().__init__("http+unix:///unused", timeout)

        class Connection(UnixHTTPConnection):  # type: ignore[misc]
            def connect(self) -> None:
                self.sock = dial()
                self.sock.settimeout(timeout)

        class Pool(UnixHTTPConnectionPool):  # type: ignore[misc]
            def _new_conn(self) -> Connection:
                return Connection(self.base_url, self.socket_path, timeout)

        self._pool = self.pools["all"] = Pool("http+docker://localhost", "", timeout, _MOST_IDLE_CONNECTIONS)

    def get_connection(self, url: str, proxies: object = None) -> object:
        return self._pool


def dial_unix(path: str) -> socket.socket:
    connection = socket.socket(socket.AF_UNIX)
    try:
        connection.connect(path)
    except OSError:
        connection.close()
        raise
    return connection


def ssh_command(url: str, program: str) -> list[str]:
    parts = urlsplit(url)
    # The far side's shell reads the socket's path.
    if not parts.hostname or parts.password or not all(each.isalnum() or each in "/._-" for each in parts.path):
        raise BackendUnavailable("An engine's ssh address must look like ssh://[user@]host[:port][/socket].")
    login = ["-l", parts.username] if parts.username else []
    port = ["-p", str(parts.port)] if parts.port else []
    path = [f"--{'host' if program == 'docker' else 'url'}=unix://{parts.path}"] if parts.path.strip("/") else []
    options = ["-T", "-o", "BatchMode=yes", "-o", "ConnectTimeout=30", *login, *port]
    return ["ssh", *options, "--", parts.hostname, program, *path, "system", "dial-stdio"]


def dial_command(arguments: list[str]) -> socket.socket:
    """The command sits on the far end of a socket pair, and exits when our end closes."""
    ours, theirs = socket.socketpair()
    with theirs:
        try:
            # In a session of its own, since Ctrl-C should interrupt a cell and not cut the channel.
            ssh = subprocess.Popen(arguments, stdin=theirs.fileno(), stdout=theirs.fileno(), start_new_session=True)
        except OSError:
            ours.close()
            raise
    threading.Thread(target=ssh.wait, name="stockade-ssh", daemon=True).start()
    return ours
