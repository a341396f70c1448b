"""The keys' secrets, encrypted at rest, and the rules that put them into a sandbox's requests."""

import functools
import hashlib
import json
import os
import re
from collections.abc import Mapping
from datetime import datetime

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from stockade.errors import InvalidArgument, PolicyError
from stockade.policy.secrets import CREDENTIAL_HEADERS, Filled, HeaderRule
from stockade.server.problems import Problem, not_offered
from stockade.server.shelves import Owned, Shelf, replace_file

VARIABLE = "STOCKADE_STORE_KEY"
_SHORTEST_KEY = 32
_NONCE = 12
_REFERENCE = re.compile(r"\$\{e2b\.secrets\.([^{}]+)\}")
_HEADER_VALUE = re.compile(r"[ -~\t]{1,8192}")
_MOST_HEADERS, _MOST_REFERENCES = 50, 4
_SHORTEST_SCRUBBED = 8

Rules = Mapping[str, Mapping[str, str]]  # by host, then by header


class SecretRecord(Owned, kw_only=True):
    name: str
    reference: str  # its name, or else "v2." and a random word
    sealed: bytes = b""
    edition: int = 1
    metadata: dict[str, str]
    created_at: datetime
    updated_at: datetime

    @property
    def placeholder(self) -> str:
        return f"${{e2b.secrets.{self.reference}}}"


class Vault:
    def __init__(self, folder: str) -> None:
        self.shelf = Shelf(os.path.join(folder, "secrets"), SecretRecord)
        self._cipher = AESGCM(hashlib.sha256(_key_in(folder).encode(errors="surrogateescape")).digest())

    def seal(self, text: str, owner: Owned) -> bytes:
        """It opens only in that very record, so it cannot be copied into another key's."""
        nonce = os.urandom(_NONCE)
        return nonce + self._cipher.encrypt(nonce, text.encode(), f"{owner.key_id} {owner.id}".encode())

    def _open(self, sealed: bytes, owner: Owned) -> str:
        try:
            return self._cipher.decrypt(
                sealed[:_NONCE], sealed[_NONCE:], f"{owner.key_id} {owner.id}".encode()
            ).decode()
        except (InvalidTag, ValueError):
            cure = f"The operator has to put back the earlier {VARIABLE}."
            raise Problem(
                500, f"A stored secret does not open with the server's key. {cure}", reason="unavailable"
            ) from None

    def seal_rules(self, rules: Rules, owner: Owned) -> bytes:
        """A header's value may be a token itself."""
        return self.seal(json.dumps(rules), owner) if rules else b""

    def open_rules(self, sealed: bytes, owner: Owned) -> Rules:
        return dict(json.loads(self._open(sealed, owner))) if sealed else {}

    def check(self, rules: Rules, key_id: str) -> None:
        """For rules that a client has just sent. No message quotes a value."""
        if sum(map(len, rules.values())) > _MOST_HEADERS:
            raise Problem(400, f"network.rules can set at most {_MOST_HEADERS} headers.")
        known = {each.reference for each in self.shelf.of(key_id)}
        for header, text in (each for headers in rules.values() for each in headers.items()):
            place, references = f"network.rules: the header {header[:60]!r}", _REFERENCE.findall(text)
            if not _HEADER_VALUE.fullmatch(text) or len(references) > _MOST_REFERENCES:
                raise Problem(400, f"{place} must be one line of ASCII, with at most {_MOST_REFERENCES} secrets.")
            if "${e2b." in _REFERENCE.sub("", text):
                raise not_offered("IAM tokens")
            if not known >= set(map(str.lower, references)):
                raise Problem(400, f"{place} names a secret that this key does not have. Secret.create() makes one.")

    def header_rules(self, rules: Rules, key_id: str) -> list[HeaderRule]:
        try:
            return [
                HeaderRule(host, header, self._filler(key_id, header, text), text if ".secrets.v2." in text else None)
                for host, headers in rules.items()
                for header, text in headers.items()
            ]
        except PolicyError as error:
            raise Problem(400, f"network.rules: {str(error).removeprefix('Secret: ')}") from None

    def _filler(self, key_id: str, header: str, text: str) -> "functools.partial[Filled | None]":
        references = set(map(str.lower, _REFERENCE.findall(text)))
        found = {each.reference: each.id for each in self.shelf.of(key_id) if each.reference in references}
        for each in found.values():  # so that a wrong key of the store's shows now
            self._value_of(each)
        return functools.partial(self._fill, header, text, {each: found.get(each, "") for each in references})

    def _fill(self, header: str, text: str, ids: Mapping[str, str]) -> Filled | None:
        """Runs on the sandboxes' thread, for each request, so that a new value counts at once."""
        values = {reference: found for reference, each in ids.items() if (found := self._value_of(each))}
        if len(values) < len(ids):
            return None
        secrets = dict(values.values())
        token = text.split()[-1]
        if not ids and header.lower() in CREDENTIAL_HEADERS and len(token) >= _SHORTEST_SCRUBBED:
            secrets = {header: token}
        return Filled(_REFERENCE.sub(lambda found: values[found[1].lower()][1], text), secrets)

    def _value_of(self, secret_id: str) -> tuple[str, str] | None:
        """With its name."""
        secret = self.shelf.get(secret_id)
        return (secret.name, self._open(secret.sealed, secret)) if secret else None


def _key_in(folder: str) -> str:
    if given := os.environ.get(VARIABLE, "").strip():
        if len(given) < _SHORTEST_KEY:
            raise InvalidArgument(
                f"{VARIABLE} needs {_SHORTEST_KEY} random characters, as from `openssl rand -hex 32`."
            )
        return given
    if not os.path.exists(path := os.path.join(folder, "store.key")):
        replace_file(path, os.urandom(32).hex().encode())
    with open(path, encoding="latin-1") as file:
        return file.read().strip()
