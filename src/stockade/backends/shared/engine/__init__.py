"""Connects to Docker or Podman. Everything here blocks."""

import functools
import os
import sys
from typing import TYPE_CHECKING, Any

from stockade.backends.shared.engine import discovery
from stockade.backends.shared.engine.discovery import Endpoint, Kind, Tls
from stockade.errors import BackendUnavailable

if TYPE_CHECKING:
    import docker

_TIMEOUT = 60
_OLDEST_API = "1.41"  # Docker 20.10 and Podman 4
_HOW_TO_START = {
    "docker": "Start Docker (`systemctl start docker`, or Docker Desktop), or set DOCKER_HOST to where it listens.",
    "podman": "Start Podman's service (`systemctl --user start podman.socket`, or `podman machine start`), "
    "or set CONTAINER_HOST to where it listens.",
}


def connect(kind: Kind, host: str | None = None) -> "docker.APIClient":
    """A client for an engine that answers. Raises BackendUnavailable with the cause and the cure."""
    return find(kind, host)[0]


def find(kind: Kind, host: str | None = None) -> "tuple[docker.APIClient, Endpoint]":
    require_library()
    from docker.errors import DockerException

    problems = []
    for endpoint in discovery.candidates(kind, host):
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
    raise BackendUnavailable(f"{kind.title()} cannot be reached: {'; '.join(problems)}. {cure}")


def require_library() -> None:
    try:
        import docker.errors  # noqa: F401
    except ImportError as error:
        raise BackendUnavailable(
            "The Docker and Podman backends need docker-py. Install it: `pip install 'stockade[docker]'`."
        ) from error


def describe(error: BaseException) -> str:
    """The engine's own words, or the system's, without the layers that the HTTP libraries wrap them in."""
    if explanation := getattr(error, "explanation", None):
        return str(explanation).strip().rstrip(".")
    while cause := error.__cause__ or error.__context__:
        error = cause
    return getattr(error, "strerror", None) or str(error) or type(error).__name__


def _negotiate(kind: Kind, endpoint: Endpoint) -> "docker.APIClient":
    from docker.utils import version_lt

    with _client(kind, endpoint, _OLDEST_API) as probe:
        version = probe.version(api_version=False)["ApiVersion"]
    if version_lt(version, _OLDEST_API):
        raise BackendUnavailable(
            f"The engine at {endpoint} speaks API {version}, and Stockade needs {_OLDEST_API}. "
            "Upgrade to Docker 20.10 or Podman 4, or later."
        )
    return _client(kind, endpoint, version)


def _client(kind: Kind, endpoint: Endpoint, version: str) -> "docker.APIClient":
    import docker

    from stockade.backends.shared.engine import transports

    dial = None
    if endpoint.socket_path:
        dial = functools.partial(transports.dial_unix, endpoint.socket_path)
    elif endpoint.url.startswith("ssh://"):
        if sys.platform == "win32":
            raise BackendUnavailable("On Windows an engine cannot be reached by ssh. Use tcp:// with TLS.")
        dial = functools.partial(transports.dial_command, transports.ssh_command(endpoint.url, kind))
    if dial:
        client = docker.APIClient("unix:///unused", version, _TIMEOUT)
        client.mount("http+docker://", transports.Adapter(dial, _TIMEOUT))
    else:
        client = docker.APIClient(endpoint.url, version, _TIMEOUT, tls=_tls(endpoint.tls) if endpoint.tls else False)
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
