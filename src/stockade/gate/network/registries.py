"""What `@pip` and `@npm` stand for: the registries in the user's own settings for those tools.

A project's settings are the agent's to write, so each tool is asked from the root folder, and only about the user's.
"""

import base64
import contextlib
import json
import logging
import os
import re
import shutil
import ssl
import subprocess
import sys
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

from stockade.errors import PolicyError
from stockade.policy import domains, secrets
from stockade.policy.domains import Target
from stockade.policy.secrets import Secret

_NPMRC = "/tmp/.stockade/npmrc"
_TIMEOUT = 60
_CERTIFICATE = re.compile(r"-----BEGIN CERTIFICATE-----[A-Za-z0-9+/=\s]+-----END CERTIFICATE-----")
# No command of pip's tells its download host, or its settings as they turn out.
_ASK_PIP = """
import contextlib, glob, json, os, sys
with contextlib.suppress(ImportError):
    import ensurepip
    sys.path += glob.glob(os.path.dirname(ensurepip.__file__) + "/_bundled/pip-*.whl")
from pip._internal.commands import create_command
from pip._internal.models.index import PyPI
from pip._vendor.requests.utils import get_netrc_auth
sys.prefix = sys.base_prefix  # a virtual environment, with its pip.conf, may lie in the project
given = create_command("install").parse_args([])[0]
urls = [] if given.no_index else [given.index_url, *given.extra_index_urls]
print(json.dumps(dict(
    urls=urls, logins=[get_netrc_auth(url) for url in urls], trusted=given.trusted_hosts, roots=given.cert,
    downloads={PyPI.netloc: PyPI.file_storage_domain},
)))
"""

_logger = logging.getLogger("stockade")


@dataclass
class Registries:
    """`env`, `files` and `roots` are for the guest, and hold no credential."""

    targets: list[Target] = field(default_factory=list)
    secrets: dict[str, Secret] = field(default_factory=dict)
    env: dict[str, str] = field(default_factory=dict)
    files: dict[str, bytes] = field(default_factory=dict)
    roots: bytes = b""  # as PEM: those that the tools trust on the host


def read(entries: Collection[str]) -> Registries:
    """It blocks."""
    found = Registries()
    if domains.PIP in entries:
        _add_pip(found)
    if domains.NPM in entries:
        _add_npm(found)
    return found


class _Registry:
    def __init__(self, found: Registries, tool: str, url: str) -> None:
        """Adds it to `found`."""
        try:
            parts = urlsplit(url)
            self.place = parts.netloc.rpartition("@")[2]
            self.target = domains.parse_target(self.place, {"http": 80, "https": 443}[parts.scheme])
        except (KeyError, ValueError):  # the URL may hold a password, so the message leaves it out
            raise PolicyError(
                f"allowed_domains: {tool} stands for your own registries, and one of them is not an http:// or "
                f"https:// URL. Change that setting, or list the hosts in place of {tool}."
            ) from None
        self._found, self._tool = found, tool
        self.scheme, self.path = parts.scheme, parts.path
        self.login = (unquote(parts.username or ""), unquote(parts.password or "")) if "@" in parts.netloc else None
        found.targets.append(self.target)

    def url(self, login: str = "") -> str:
        return f"{self.scheme}://{login}{self.place}{self.path}"

    def hold(self, value: str) -> str | None:
        """The placeholder for a credential. It serves only to read, since the same one can often publish."""
        if self.scheme != "https":
            _logger.warning("%s is plain HTTP, so your login for it is not used in the sandbox.", self.target)
            return None
        name = f"{self._tool[1:].upper()}_REGISTRY_{len(self._found.secrets) + 1}"
        try:
            self._found.secrets[name] = Secret(value, hosts=[f"GET {self.target}"])
        except PolicyError as error:
            raise PolicyError(
                f"allowed_domains: {self._tool} cannot use your login for {self.target}. {error}"
            ) from None
        return secrets.placeholder(name)

    def hold_login(self, login: Sequence[str] | None) -> str:
        """What Basic auth carries in its place. The user's name is held too, since it may be a token."""
        if not login or not (placeholder := self.hold(":".join(login))):
            return ""
        for part in login:
            if len(part) >= 16:  # so that it is scrubbed by itself too. A short one could occur in any package
                self.hold(part)
        return f"{placeholder}:"


def _add_pip(found: Registries) -> None:
    pythons = dict.fromkeys((sys.executable, getattr(sys, "_base_executable", sys.executable)))
    if not (said := next(filter(None, (_ask([python, "-I", "-c", _ASK_PIP]) for python in pythons)), None)):
        raise PolicyError("allowed_domains: @pip needs a pip beside Stockade, with settings that it can read.")
    if not said["urls"]:
        raise PolicyError("allowed_domains: @pip stands for no registry, since your pip is set to `no-index`.")
    urls, unverified = [], []
    for url, from_netrc in zip(said["urls"], said["logins"], strict=True):
        registry = _Registry(found, domains.PIP, url)
        login = registry.hold_login(registry.login or from_netrc)
        urls.append(registry.url(login and f"{login}@"))
        if downloads := said["downloads"].get(registry.target.host):
            found.targets.append(Target(downloads, 443))
        if registry.scheme == "http" or not {registry.place, registry.target.host}.isdisjoint(said["trusted"]):
            unverified.append(registry.place)
    for names, value in (
        (("PIP_INDEX_URL", "UV_INDEX_URL"), urls[0]),
        (("PIP_EXTRA_INDEX_URL", "UV_EXTRA_INDEX_URL"), " ".join(urls[1:])),
        (("PIP_TRUSTED_HOST", "UV_INSECURE_HOST"), " ".join(unverified)),
    ):
        found.env |= dict.fromkeys(names, value) if value else {}
    _add_roots(found, said["roots"], os.environ.get("REQUESTS_CA_BUNDLE"), os.environ.get("CURL_CA_BUNDLE"))


def _add_npm(found: Registries) -> None:
    settings, lines = _npm_settings(), []
    if not settings.get("registry"):
        raise PolicyError("allowed_domains: @npm needs npm on this host, or a `registry` in your ~/.npmrc.")
    for key in (key for key in settings if re.fullmatch(r"(@[\w.~-]+:)?registry", key)):
        registry = _Registry(found, domains.NPM, settings[key])
        lines.append(f"{key}={registry.url()}")
        if key == "registry":
            found.env |= dict.fromkeys(("NPM_CONFIG_REGISTRY", "YARN_NPM_REGISTRY_SERVER"), registry.url())
        prefix, token, login = _npm_credentials(settings, registry)
        if token and (placeholder := registry.hold(token)):
            lines.append(f"{prefix}:_authToken={placeholder}")
        elif held := registry.hold_login(login):
            lines.append(f'{prefix}:_auth="{base64.b64encode(held.encode()).decode()}"')
    found.files[_NPMRC] = "".join(f"{line}\n" for line in lines).encode()
    found.env["NPM_CONFIG_GLOBALCONFIG"] = _NPMRC
    _add_roots(found, settings.get("cafile"), os.environ.get("NODE_EXTRA_CA_CERTS"))


def _npm_settings() -> dict[str, str]:
    """npm will not show what holds a credential, so its files and variables are read over what it says."""
    npm = shutil.which("npm")
    said = _ask([npm, "config", "list", "--json", "--global", "--no-update-notifier", "--logs-max=0"]) if npm else None
    settings = {key: value for key, value in (said or {}).items() if isinstance(value, str)}
    from_env = {
        name[11:] if name[11:].startswith("//") else re.sub("(?!^)_", "-", name[11:]).lower(): value
        for name, value in os.environ.items()
        if name.lower().startswith("npm_config_") and value
    }
    places = {"userconfig": "~/.npmrc"} | settings | from_env
    for path in filter(None, map(places.get, ("globalconfig", "userconfig"))):
        for key, value in re.findall(r"(?m)^[ \t]*([^#;=\s]+)[ \t]*=(.*)$", _text_of(path)):
            quoted = re.fullmatch(r"""(["'])(.*)\1""", value.strip())
            settings[_expanded(key)] = _expanded(quoted[2] if quoted else re.split("[#;]", value)[0].strip())
    return settings | from_env


def _expanded(text: str) -> str:
    return re.sub(r"\$\{([^${}?]+)\??\}", lambda match: os.environ.get(match[1], ""), text)


def _npm_credentials(settings: dict[str, str], registry: _Registry) -> tuple[str, str | None, Sequence[str] | None]:
    """As npm finds them: under the longest start of the URL that has any."""
    own = prefix = f"//{registry.place}{registry.path.rstrip('/')}/"
    while len(prefix) > len("//"):
        token, both, user, password = (
            settings.get(f"{prefix}:{key}", "") for key in ("_authToken", "_auth", "username", "_password")
        )
        with contextlib.suppress(ValueError):
            if token:
                return prefix, token, None
            if both:
                return prefix, None, base64.b64decode(both).decode().partition(":")[::2]
            if user and password:
                return prefix, None, (user, base64.b64decode(password).decode())
        prefix = re.sub(r"([^/]+|/)$", "", prefix, count=1)
    return own, None, registry.login


def _add_roots(found: Registries, *paths: str | None) -> None:
    """Only the certificates, since such a file may hold a key as well."""
    of_host = map(ssl.DER_cert_to_PEM_cert, ssl.create_default_context().get_ca_certs(binary_form=True))
    texts = [
        found.roots.decode(),
        *of_host,
        *map(_text_of, filter(None, (*paths, "/etc/ssl/certs/ca-certificates.crt"))),
    ]
    found.roots = "".join(f"{each}\n" for each in dict.fromkeys(_CERTIFICATE.findall("".join(texts)))).encode()


def _text_of(path: str) -> str:
    try:
        return Path(os.sep, os.path.expanduser(path)).read_text(errors="replace")
    except OSError:
        return ""


def _ask(command: list[str]) -> Any:
    """None if it fails. What it said then is dropped, as it may quote a setting."""
    try:
        done = subprocess.run(
            command, cwd=os.sep, stdin=subprocess.DEVNULL, capture_output=True, timeout=_TIMEOUT, check=True
        )
        return json.loads(done.stdout)
    except (OSError, ValueError, subprocess.SubprocessError):
        return None
