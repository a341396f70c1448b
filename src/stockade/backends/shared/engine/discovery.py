"""Where the engine is, by the rules of the `docker` and `podman` commands. Nothing here connects."""

import hashlib
import json
import os
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from stockade.errors import BackendUnavailable

Kind = Literal["docker", "podman"]

SYSTEM_SOCKETS = {"docker": "/var/run/docker.sock", "podman": "/run/podman/podman.sock"}
_PIPES = {"docker": "npipe:////./pipe/docker_engine", "podman": "npipe:////./pipe/podman-machine-default"}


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


def candidates(kind: Kind, host: str | None = None) -> list[Endpoint]:
    """The one endpoint that was named, or else the usual places in order."""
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
