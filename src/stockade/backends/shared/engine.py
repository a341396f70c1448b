"""Finds Docker or Podman by the rules of their own commands, and connects to it. Everything here blocks.

docker-py is optional, so it is imported only where it is used.
"""

import functools
import hashlib
import json
import os
import socket
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal
from urllib.parse import urlsplit

from stockade.errors import BackendUnavailable, MissingExtra, NoEngine, how_to_install

Kind = Literal["docker", "podman"]
Client = Any  # a docker.APIClient, which has no type annotations

SYSTEM_SOCKETS = {"docker": "/var/run/docker.sock", "podman": "/run/podman/podman.sock"}
_PIPES = {"docker": "npipe:////./pipe/docker_engine", "podman": "npipe:////./pipe/podman-machine-default"}
_TIMEOUT = 60
_MOST_IDLE_CONNECTIONS = 4
_OLDEST_API = "1.41"  # Docker 20.10 and Podman 4
_HOW_TO_START = {
    "docker": "Start Docker (`systemctl start docker`, or Docker Desktop), or set DOCKER_HOST to where it listens.",
    "podman": "Start Podman's service (`systemctl --user start podman.socket`, or `podman machine start`), "
    "or set CONTAINER_HOST to where it listens.",
}


@dataclass(frozen=True)
class Tls:
    folder: Path  # may hold ca.pem, cert.pem and key.pem
    verify: bool


@dataclass(frozen=True)
class Endpoint:
    url: str
    origin: str = ""  # what named it, or nothing for a usual place
    tls: Tls | None = None

    @property
    def socket_path(self) -> str | None:
        return self.url.removeprefix("unix://") if self.url.startswith("unix://") else None

    def __str__(self) -> str:
        return f"{self.socket_path or self.url}{f' (from {self.origin})' if self.origin else ''}"


def connect(kind: Kind, host: str | None = None) -> Client:
    """A client for an engine that answers. Raises BackendUnavailable with the cause and the cure."""
    return find(kind, host)[0]


def find(kind: Kind, host: str | None = None) -> tuple[Client, Endpoint]:
    require_library()
    from docker.errors import DockerException

    problems = []
    for endpoint in candidates(kind, host):
        if endpoint.socket_path and not os.path.exists(endpoint.socket_path):
            problems.append(f"there is no socket at {endpoint}")
            continue
        try:
            return _negotiate(kind, endpoint), endpoint
        except (DockerException, OSError, KeyError, TypeError, ValueError) as error:
            problems.append(f"{endpoint} does not answer ({describe(error)})")
    cure = _HOW_TO_START[kind]
    if any("Permission denied" in problem for problem in problems):
        cure = "Use a rootless engine, or join the group that owns the socket and log in again."
    raise NoEngine(f"{kind.title()} cannot be reached: {'; '.join(problems)}. {cure}")


def require_library() -> None:
    try:
        import docker.errors  # noqa: F401
    except ImportError as error:
        raise MissingExtra(f"The Docker and Podman backends need docker-py. {how_to_install('docker')}") from error


def describe(error: BaseException) -> str:
    """The engine's own words, or the system's, without the layers that the HTTP libraries wrap them in."""
    if explanation := getattr(error, "explanation", None):
        return str(explanation).strip().rstrip(".")
    while cause := error.__cause__ or error.__context__:
        error = cause
    return getattr(error, "strerror", None) or str(error) or type(error).__name__


def candidates(kind: Kind, host: str | None = None) -> list[Endpoint]:
    """The one endpoint that was named, or else the usual places in order. It does not connect."""
    if host:
        return [_named(host, "`host`")]
    variable = "DOCKER_HOST" if kind == "docker" else "CONTAINER_HOST"
    if url := os.environ.get(variable):
        return [_named(url, variable)]
    if kind == "podman":
        return usual_places("podman")
    if context := _current_context():
        return [context]
    return usual_places("docker") + usual_places("podman")


def usual_places(kind: Kind) -> list[Endpoint]:
    if sys.platform == "win32":
        return [Endpoint(_PIPES[kind])]
    home = Path(os.path.expanduser("~"))
    session = Path(os.environ.get("XDG_RUNTIME_DIR") or f"/run/user/{os.getuid()}")
    if kind == "docker":
        own = [session / "docker.sock", home / ".docker/run/docker.sock", home / ".docker/desktop/docker.sock"]
    else:
        own = [
            session / "podman/podman.sock",
            Path(tempfile.gettempdir(), "podman/podman-machine-default-api.sock"),
            home / ".local/share/containers/podman/machine/podman.sock",
        ]
        if sys.platform != "darwin":
            del own[1]  # elsewhere that folder is shared, and anyone could pose as the engine
    return [Endpoint(f"unix://{path}") for path in (*own, SYSTEM_SOCKETS[kind])]


def _named(url: str, origin: str) -> Endpoint:
    if url.startswith("/"):
        url = f"unix://{url}"
    verify = bool(os.environ.get("DOCKER_TLS_VERIFY"))
    if not (verify or os.environ.get("DOCKER_TLS")) or not _is_tcp(url):
        return Endpoint(url, origin)
    return Endpoint(url, origin, Tls(Path(os.environ.get("DOCKER_CERT_PATH") or _config_folder()), verify))


def _current_context() -> Endpoint | None:
    folder = _config_folder()
    name = os.environ.get("DOCKER_CONTEXT") or _read(folder / "config.json").get("currentContext")
    if not name or name == "default":
        return None
    digest = hashlib.sha256(str(name).encode()).hexdigest()
    meta = folder / "contexts/meta" / digest / "meta.json"
    try:
        settings = _read(meta)["Endpoints"]["docker"]
        url, verify = str(settings["Host"]), not settings.get("SkipTLSVerify")
    except (KeyError, TypeError):
        raise BackendUnavailable(
            f"The Docker context {name!r} has no endpoint in {meta}. Pick another with `docker context use`."
        ) from None
    keys = folder / "contexts/tls" / digest / "docker"
    has_tls = _is_tcp(url) and (keys.is_dir() or not verify)
    return Endpoint(url, f"the Docker context {name!r}", Tls(keys, verify) if has_tls else None)


def _is_tcp(url: str) -> bool:
    return not url.startswith(("unix://", "ssh://", "npipe://"))


def _config_folder() -> Path:
    return Path(os.environ.get("DOCKER_CONFIG") or os.path.expanduser("~/.docker"))


def _read(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes().strip() or b"{}"))
    except (FileNotFoundError, NotADirectoryError):
        return {}
    except (OSError, TypeError, ValueError) as error:
        raise BackendUnavailable(f"{path} cannot be read ({error}). Repair it, or set DOCKER_HOST.") from error


def _negotiate(kind: Kind, endpoint: Endpoint) -> Client:
    from docker.utils import version_lt

    with _client(kind, endpoint, _OLDEST_API) as probe:
        version = probe.version(api_version=False)["ApiVersion"]
    if version_lt(version, _OLDEST_API):
        raise BackendUnavailable(
            f"The engine at {endpoint} speaks API {version}, and Stockade needs {_OLDEST_API}. "
            "Upgrade to Docker 20.10 or Podman 4, or later."
        )
    return _client(kind, endpoint, version)


def _client(kind: Kind, endpoint: Endpoint, version: str) -> Client:
    import docker

    dial = None
    if endpoint.socket_path:
        dial = functools.partial(_dial_unix, endpoint.socket_path)
    elif endpoint.url.startswith("ssh://"):
        if sys.platform == "win32":
            raise BackendUnavailable("On Windows an engine cannot be reached by ssh. Use tcp:// with TLS.")
        dial = functools.partial(_dial_command, _ssh_command(endpoint.url, kind))
    if dial:
        client = docker.APIClient("unix:///unused", version, _TIMEOUT)
        client.mount("http+docker://", _adapter(dial))
    else:
        client = docker.APIClient(endpoint.url, version, _TIMEOUT, tls=_tls(endpoint.tls) if endpoint.tls else False)
    if endpoint.url.startswith("npipe://"):  # off Windows, docker-py has refused it
        from stockade.backends.shared import named_pipes

        client.mount("http+docker://", named_pipes.adapter(endpoint.url, _TIMEOUT, _MOST_IDLE_CONNECTIONS))
    # Otherwise REQUESTS_CA_BUNDLE would replace the engine's CA, and a proxy or .netrc would come into it.
    client.trust_env = False
    return client


def _tls(tls: Tls) -> Any:
    from docker.tls import TLSConfig

    authority, certificate, key = (str(tls.folder / f"{name}.pem") for name in ("ca", "cert", "key"))
    return TLSConfig(
        client_cert=(certificate, key) if os.path.exists(certificate) else None,
        ca_cert=authority if os.path.exists(authority) else None,
        verify=tls.verify,
    )


def _adapter(dial: Callable[[], socket.socket]) -> object:
    """Sends every request through one pool of the sockets that `dial` makes.

    docker-py keeps a pool for each URL, and so leaves connections open for every container. Its own ssh needs paramiko.
    """
    from docker.transport.unixconn import UnixHTTPAdapter, UnixHTTPConnection, UnixHTTPConnectionPool

    class DialledConnection(UnixHTTPConnection):  # type: ignore[misc]
        def connect(self) -> None:
            self.sock = dial()
            self.sock.settimeout(_TIMEOUT)

    adapter = UnixHTTPAdapter("http+unix:///unused", _TIMEOUT)
    pool = adapter.pools["all"] = UnixHTTPConnectionPool(
        "http+docker://localhost", "", _TIMEOUT, _MOST_IDLE_CONNECTIONS
    )
    pool._new_conn = lambda: DialledConnection("http+docker://localhost", "", _TIMEOUT)
    adapter.get_connection = lambda url, proxies=None: pool
    return adapter


def _dial_unix(path: str) -> socket.socket:
    if not hasattr(socket, "AF_UNIX"):
        raise OSError("Python on Windows has no Unix sockets; use npipe:// or tcp://")
    connection = socket.socket(socket.AF_UNIX)
    try:
        connection.connect(path)
    except OSError:
        connection.close()
        raise
    return connection


def _ssh_command(url: str, program: str) -> list[str]:
    parts = urlsplit(url)
    # The far side's shell reads the socket's path.
    if not parts.hostname or parts.password or not all(each.isalnum() or each in "/._-" for each in parts.path):
        raise BackendUnavailable("An engine's ssh address must look like ssh://[user@]host[:port][/socket].")
    login = ["-l", parts.username] if parts.username else []
    port = ["-p", str(parts.port)] if parts.port else []
    path = [f"--{'host' if program == 'docker' else 'url'}=unix://{parts.path}"] if parts.path.strip("/") else []
    options = ["-T", "-o", "BatchMode=yes", "-o", "ConnectTimeout=30", *login, *port]
    return ["ssh", *options, "--", parts.hostname, program, *path, "system", "dial-stdio"]


def _dial_command(arguments: list[str]) -> socket.socket:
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
