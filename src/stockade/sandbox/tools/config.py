"""Reads the `mcpServers` config that MCP hosts share, and keeps its tokens out of what goes to a model."""

import base64
import json
import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import parse_qsl, quote, quote_plus, unquote, urlsplit

from stockade.errors import InvalidArgument
from stockade.gate.audit.masking import MASK
from stockade.policy import values
from stockade.sandbox import arguments

Config = Mapping[str, Any] | str | os.PathLike[str]

_LARGEST_FILE = 1 << 20
_MOST_SERVERS = 100
_HTTP = ("http", "streamable-http", "streamable_http", "streamableHttp")
_KEYS = {
    "stdio": ("command", "args", "env", "cwd", "upload"),
    "http": ("url", "headers"),
    "sse": ("url", "headers"),
    "api": ("url", "headers"),
    "function_tool": ("tools",),
}
_SHARED_KEYS = ("type", "transport", "timeout", "disabled")
# Other hosts' settings, which would only ever loosen ours.
_IGNORED_KEYS = ("description", "autoApprove", "alwaysAllow")
_VARIABLE = re.compile(r"\$\{(?:env:)?(\w+)(?::-([^}]*))?\}")
# Anything shorter is a setting, such as `format=json`, and masking it would blot out ordinary words.
_SHORTEST_SECRET = 8


@dataclass(frozen=True, kw_only=True)
class ServerConfig:
    kind: str
    timeout: float | None = None
    command: list[str] = field(default_factory=list)
    env: dict[str, str] = field(default_factory=dict, repr=False)
    cwd: str | None = None
    upload: list[str] = field(default_factory=list)
    url: str = field(default="", repr=False)
    headers: dict[str, str] = field(default_factory=dict, repr=False)
    functions: list[Callable[..., Any]] = field(default_factory=list)
    secrets: list[str] = field(default_factory=list, repr=False)  # kept out of errors, results and the log


def read(config: Config | None) -> dict[str, ServerConfig]:
    if config is None:
        return {}
    if isinstance(config, str | os.PathLike):
        origin = os.fspath(config)
        return _servers(_load(origin), origin, os.path.dirname(os.path.abspath(origin)))
    if not isinstance(config, Mapping):
        arguments.refuse("mcp_config", "a dict or a JSON file's path", type(config))
    return _servers(config, "mcp_config", None)


def _load(path: str) -> object:
    try:
        with open(path, "rb") as file:
            content = file.read(_LARGEST_FILE + 1)
        if len(content) > _LARGEST_FILE:
            raise ValueError(f"it is over {values.format_size(_LARGEST_FILE)}")
        return json.loads(content, object_pairs_hook=values.without_repeats)
    except InvalidArgument as error:
        raise InvalidArgument(f"{path[:300]}: {error}") from None
    except OSError as error:
        raise InvalidArgument(f"mcp_config: cannot read {path[:300]!r}: {error.strerror}.") from None
    except (ValueError, RecursionError) as error:
        raise InvalidArgument(f"{path[:300]} is not a JSON config in UTF-8: {error}.") from None


def _servers(config: object, origin: str, folder: str | None) -> dict[str, ServerConfig]:
    entries = config.get("mcpServers", config.get("servers")) if isinstance(config, Mapping) else None
    if not isinstance(entries, Mapping) or len(entries) > _MOST_SERVERS:
        raise InvalidArgument(f'{origin} must be {{"mcpServers": {{NAME: ...}}}}, with at most {_MOST_SERVERS} names.')
    servers = {}
    for name, entry in entries.items():
        try:
            if "__" in arguments.label("the name", name):
                raise InvalidArgument("the name must not hold '__', which parts it from a tool's. Rename the server.")
            if not isinstance(entry, Mapping):
                arguments.refuse("its settings", "an object", type(entry))
            if not arguments.flag("disabled", entry.get("disabled", False)):
                servers[name] = _server(entry, folder)
        except InvalidArgument as error:
            raise InvalidArgument(f"{origin}, server {values.shown(name)}: {error}") from None
    return servers


def _server(entry: Mapping[str, Any], folder: str | None) -> ServerConfig:
    kind = _kind(entry)
    for key in entry:
        if key not in (*_KEYS[kind], *_SHARED_KEYS, *_IGNORED_KEYS):
            advice = values.suggestion(str(key), [*_KEYS[kind], *_SHARED_KEYS])
            raise InvalidArgument(f"{values.shown(key)} is not a key of a {kind} server. {advice}")
    timeout = None if entry.get("timeout") is None else arguments.seconds("timeout", entry["timeout"])
    if kind == "function_tool":
        if folder is not None:
            raise InvalidArgument("a function_tool runs on the host, so it can be given only from Python.")
        return ServerConfig(kind=kind, timeout=timeout, functions=_functions(entry.get("tools")))
    secrets: list[str] = []
    if kind == "stdio":
        command = [arguments.path("command", entry.get("command")), *arguments.words("args", entry.get("args") or ())]
        uploads = map(os.path.expanduser, arguments.words("upload", entry.get("upload") or ()))
        return ServerConfig(
            kind=kind,
            timeout=timeout,
            command=command,
            env={name: _expanded(text, secrets) for name, text in arguments.env(entry.get("env")).items()},
            cwd=None if entry.get("cwd") is None else arguments.path("cwd", entry["cwd"]),
            upload=[os.path.abspath(os.path.join(folder or "", each)) for each in uploads],
            secrets=secrets,
        )
    url, headers = _url(entry.get("url"), secrets), _headers(entry.get("headers") or {}, secrets)
    return ServerConfig(kind=kind, timeout=timeout, url=url, headers=headers, secrets=secrets)


def _kind(entry: Mapping[str, Any]) -> str:
    kind = entry.get("type", entry.get("transport"))
    if kind is None and "url" in entry:
        return "sse" if str(entry["url"]).partition("?")[0].rstrip("/").endswith("/sse") else "http"
    if kind is None:
        return "stdio"
    if kind not in (*_KEYS, *_HTTP):
        arguments.refuse("type", f"one of {', '.join(_KEYS)}", kind)
    return "http" if kind in _HTTP else str(kind)


def _functions(tools: object) -> list[Callable[..., Any]]:
    if not isinstance(tools, Sequence) or not all(callable(each) for each in tools):
        arguments.refuse("tools", "a list of functions", tools)
    names = [function_name(each) for each in tools]
    if len(set(names)) < len(names) or "<lambda>" in names:
        arguments.refuse("tools", "functions that each have a name of their own", names)
    return list(tools)


def function_name(function: object) -> str:
    named = getattr(function, "func", function)  # through functools.partial
    return str(getattr(function, "__name__", None) or getattr(named, "__name__", type(named).__name__))


def _url(given: object, secrets: list[str]) -> str:
    url = _expanded(given, secrets) if isinstance(given, str) else ""
    try:
        parts = urlsplit(url)
        is_valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0 and url.isprintable()
    except ValueError:
        is_valid = False
    if not is_valid:
        raise InvalidArgument("url must be an address that starts with http:// or https://.")
    user, password = unquote(parts.username or ""), unquote(parts.password or "")
    basic = base64.b64encode(f"{user}:{password}".encode()).decode()  # as the header that is made of them has it
    secrets += [password or user, basic, *(value for _, value in parse_qsl(parts.query))]
    secrets += [pair.partition("=")[2] for pair in parts.query.split("&")]  # as written
    return url


def _headers(given: object, secrets: list[str]) -> dict[str, str]:
    if not isinstance(given, Mapping):
        arguments.refuse("headers", "an object of strings", type(given))
    headers = {}
    for name, text in given.items():
        if not isinstance(name, str) or not re.fullmatch(r"[\w-]+", name, re.ASCII):
            arguments.refuse("a name in headers", "letters, digits and dashes", name)
        value = _expanded(text, secrets).strip() if isinstance(text, str) else None
        if value is None or not (value.isascii() and value.isprintable()):
            raise InvalidArgument(f"headers[{name!r}] must be one line of ASCII text.")
        headers[name] = value
        if name.lower() not in ("accept", "content-type", "user-agent"):
            secrets += [value, value.rpartition(" ")[2]]  # with and without "Bearer"
    return headers


def _expanded(text: str, secrets: list[str]) -> str:
    def value_of(found: re.Match[str]) -> str:
        if value := os.environ.get(found[1]):
            secrets.append(value)
        elif found[2] is None:
            raise InvalidArgument(f"the environment variable {found[1]} is not set. Set it, or give a default.")
        return value or found[2]

    return _VARIABLE.sub(value_of, text)


class Secrets:
    """Masks tokens, since a server or an HTTP library may quote what it was given."""

    def __init__(self, given: Iterable[str]) -> None:
        forms = {form for each in given if len(each) >= _SHORTEST_SECRET for form in _forms(each)}
        self.forms = sorted(forms, key=len, reverse=True)

    def masked(self, text: str) -> str:
        for form in self.forms:
            text = text.replace(form, MASK)
        return text

    def masked_json(self, value: Any) -> Any:
        if isinstance(value, str):
            return self.masked(value)
        if isinstance(value, list):
            return [self.masked_json(each) for each in value]
        if isinstance(value, dict):
            return {self.masked_json(key): self.masked_json(each) for key, each in value.items()}
        return value


def _forms(secret: str) -> tuple[str, ...]:
    """As it is, and as JSON or a URL would spell it."""
    in_json, raw = json.dumps(secret)[1:-1], secret.encode(errors="replace")
    return secret, in_json, in_json.replace("/", "\\/"), quote(raw, safe=""), quote_plus(raw)
