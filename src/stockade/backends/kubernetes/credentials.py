"""The cluster's address and who we are to it, kept fresh."""

import contextlib
import ssl
import time
import urllib.request
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from kubernetes_asyncio.client import Configuration
from kubernetes_asyncio.config import incluster_config, kube_config

from stockade.backends.kubernetes.reasons import plain
from stockade.errors import BackendUnavailable

_FRESH_FOR = 60
_LOOPBACK = ("localhost", "127.0.0.1", "::1")
_OWN_NAMESPACE = Path(incluster_config.SERVICE_TOKEN_FILENAME).with_name("namespace")


class Credentials:
    """Nothing is ever written back to a kubeconfig."""

    def __init__(self, paths: str | None, context: str | None) -> None:
        self._paths = paths
        self._context = context
        self._loader: kube_config.KubeConfigLoader | None = None
        self._loaded_at: float | None = None
        self._tls_files: tuple[object, ...] = ()
        self.host = self.namespace = ""
        self.request_options: dict[str, Any] = {}

    def doubt(self) -> None:
        """Has the next refresh read everything again."""
        self._loader = self._loaded_at = None

    async def refresh(self) -> None:
        if self._loaded_at is not None and time.monotonic() < self._loaded_at + _FRESH_FOR:
            return
        with self._reading():
            settings = await self._load()
            files = settings.ssl_ca_cert, settings.cert_file, settings.key_file, settings.verify_ssl
            token = settings.api_key.get("BearerToken")
            self.request_options = {
                "headers": {"Authorization": token.strip()} if token else {},
                "ssl": self.request_options["ssl"] if files == self._tls_files else _tls(settings),
                "server_hostname": settings.tls_server_name,
                "proxy": settings.proxy or (_usual_proxy(settings.host) if self._paths else None),
            }
        self.host, self._tls_files, self._loaded_at = settings.host, files, time.monotonic()

    async def _load(self) -> Any:
        settings = Configuration(host="")
        if self._paths is None:
            incluster_config.load_incluster_config(settings, try_refresh_token=False)
            self.namespace = _OWN_NAMESPACE.read_text().strip()
            return settings
        if self._loader is None:
            self._tls_files = ()
            merger = kube_config.KubeConfigMerger(self._paths)
            # The library would take the last file's, and so perhaps another cluster than kubectl does. Once it is
            # chosen it stays, since our pods are there.
            current = (each.get("current-context") for each in merger.config_files.values())
            self._context = self._context or next(filter(None, current), None)
            self._loader = kube_config.KubeConfigLoader(merger.config, self._context, config_base_path=None)
        loader = self._loader
        await loader.load_and_set(settings)
        self.namespace = (loader.current_context or {})["context"].get("namespace") or "default"
        server = urlsplit(settings.host)
        if server.scheme not in ("http", "https"):
            raise ValueError("its cluster has no `server` address")
        if server.scheme == "http":  # for `kubectl proxy`, which needs no token
            if server.hostname not in _LOOPBACK or settings.proxy:
                raise ValueError("its `server` must be https://, or code and secrets would cross the network in clear")
            settings.api_key = {}
        return settings

    @contextlib.contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # the library checks little, so a wrong file fails in every way
            self.doubt()
            source = f"The kubeconfig {self._paths}" if self._paths else "This pod's service account"
            # A YAML error quotes the line, which may hold a token.
            mark = getattr(error, "problem_mark", None)
            problem = f"line {mark.line + 1} is not valid YAML" if mark else plain(error) or type(error).__name__
            raise BackendUnavailable(f"{source} cannot be used: {problem}. Try it with `kubectl get pods`.") from None


def _tls(settings: Any) -> ssl.SSLContext:
    context = ssl.create_default_context(cafile=settings.ssl_ca_cert)
    context.verify_flags &= ~ssl.VERIFY_X509_STRICT  # the certificates of older clusters lack a key identifier
    if settings.cert_file:
        context.load_cert_chain(settings.cert_file, settings.key_file)
    if not settings.verify_ssl:
        context.check_hostname = False
        context.verify_mode = ssl.CERT_NONE
    return context


def _usual_proxy(url: str) -> str | None:
    parts = urlsplit(url)
    if parts.hostname in _LOOPBACK or urllib.request.proxy_bypass(parts.netloc):
        return None
    return urllib.request.getproxies().get(parts.scheme)
