"""Reaches an engine through the `ssh` command, as `docker` does. docker-py's own way needs paramiko."""

import socket
import subprocess
import threading
from urllib.parse import urlsplit

from docker.transport.unixconn import UnixHTTPAdapter, UnixHTTPConnection, UnixHTTPConnectionPool

from stockade.errors import BackendUnavailable


def command(url: str, program: str) -> list[str]:
    parts = urlsplit(url)
    # The far side's shell reads the socket's path.
    if not parts.hostname or parts.password or not all(each.isalnum() or each in "/._-" for each in parts.path):
        raise BackendUnavailable("An engine's ssh address must look like ssh://[user@]host[:port][/socket].")
    login = ["-l", parts.username] if parts.username else []
    port = ["-p", str(parts.port)] if parts.port else []
    path = [f"--{'host' if program == 'docker' else 'url'}=unix://{parts.path}"] if parts.path.strip("/") else []
    options = ["-T", "-o", "BatchMode=yes", "-o", "ConnectTimeout=30", *login, *port]
    return ["ssh", *options, "--", parts.hostname, program, *path, "system", "dial-stdio"]


class SshAdapter(UnixHTTPAdapter):  # type: ignore[misc]
    """Each connection is one `ssh` on the far end of a socket pair. It exits when our end closes."""

    def __init__(self, arguments: list[str], timeout: float) -> None:
        super().__init__("http+unix:///ssh", timeout)

        class Connection(UnixHTTPConnection):  # type: ignore[misc]
            def connect(self) -> None:
                self.sock = _dial(arguments)
                self.sock.settimeout(timeout)

        class Pool(UnixHTTPConnectionPool):  # type: ignore[misc]
            def _new_conn(self) -> Connection:
                return Connection(self.base_url, self.socket_path, timeout)

        self._pool = self.pools["ssh"] = Pool("http+docker://localhost", self.socket_path, timeout)

    def get_connection(self, url: str, proxies: object = None) -> object:
        return self._pool


def _dial(arguments: list[str]) -> socket.socket:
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
