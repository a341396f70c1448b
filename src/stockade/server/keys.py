"""The API keys. Only their hashes are stored; 160 random bits need no slow hash."""

import hashlib
import hmac
import os
import secrets
from datetime import datetime

import msgspec

from stockade.errors import InvalidArgument
from stockade.policy import values
from stockade.server.state_file import StateFile, checked_name, now

VARIABLE = "STOCKADE_API_KEY"
ENVIRONMENT = "environment"  # the name and the id of the key in that variable
FIRST = "default"

_MOST_SANDBOXES = 1_000_000
_LEAST_MEMORY = 1 << 20


class Key(msgspec.Struct, frozen=True, kw_only=True):
    id: str  # what owns sandboxes: a name can be used again after a revocation, an id never is
    name: str
    sha256: str
    created: datetime
    max_sandboxes: int | None = None  # None leaves it to the server's quota for each key; 0 suits a scraper
    max_memory: int | None = None  # bytes, over all its sandboxes


class KeyStore:
    """Each call sees the file as it is now, so a change needs no restart."""

    def __init__(self) -> None:
        self._file = StateFile("keys.json", Key)
        self._from_environment = _environment_key()

    def authenticate(self, secret: str | None) -> Key | None:
        digest = _digest(secret or "")
        return next((key for key in self.all() if hmac.compare_digest(key.sha256.encode(), digest.encode())), None)

    def get(self, key_id: str) -> Key | None:
        """None once it is revoked."""
        return next((key for key in self.all() if key.id == key_id), None)

    def all(self) -> tuple[Key, ...]:
        return (*self._file.read(), *self._from_environment)

    def add(
        self, name: str, *, max_sandboxes: int | None = None, max_memory: int | str | None = None
    ) -> tuple[Key, str]:
        """The key and its secret, which cannot be had again."""
        if checked_name(name, "a key").lower() == ENVIRONMENT:
            raise InvalidArgument(f"The name {ENVIRONMENT} stands for {VARIABLE}. Choose another.")
        key, secret = _generate(name)
        key = _with_quota(key, max_sandboxes, max_memory)
        with self._file.editing() as keys:
            if any(each.name.lower() == name.lower() for each in keys):
                raise InvalidArgument(f"There is a key named {name} already. Revoke it, or choose another name.")
            keys.append(key)
        return key, secret

    def ensure_one(self) -> str | None:
        """Makes a key if there is none at all, and then returns its secret."""
        if self.all():
            return None
        with self._file.editing() as keys:
            if keys:  # another server was quicker
                return None
            key, secret = _generate(FIRST)
            keys.append(key)
        return secret

    def set_quota(self, name: str, *, max_sandboxes: int | None = None, max_memory: int | str | None = None) -> Key:
        """Changes only what is given."""
        with self._file.editing() as keys:
            place = _find(keys, name)
            keys[place] = _with_quota(keys[place], max_sandboxes, max_memory)
        return keys[place]

    def revoke(self, name: str) -> Key:
        with self._file.editing() as keys:
            return keys.pop(_find(keys, name))


def _find(keys: list[Key], name: str) -> int:
    """By name, or by the secret itself, which is all that someone who finds a leaked key has."""
    for place, key in enumerate(keys):
        if key.name.lower() == name.lower() or key.sha256 == _digest(name):
            return place
    if name == ENVIRONMENT:
        raise InvalidArgument(f"That key is {VARIABLE}, which is not stored. Unset it and restart the server.")
    which = "with that secret" if name.startswith("e2b_") else f"named {values.shown(name)}"
    raise InvalidArgument(f"There is no key {which}. See `stockade keys list`.")


def _with_quota(key: Key, sandboxes: int | None, memory: int | str | None) -> Key:
    try:
        if sandboxes is not None:
            key = msgspec.structs.replace(key, max_sandboxes=values.whole_number(sandboxes, 0, _MOST_SANDBOXES))
    except ValueError as error:
        raise InvalidArgument(f"A quota of {values.shown(sandboxes)} sandboxes: {error}.") from None
    try:
        return key if memory is None else msgspec.structs.replace(key, max_memory=values.size(memory, _LEAST_MEMORY))
    except ValueError as error:
        raise InvalidArgument(f"A memory quota of {values.shown(memory)}: {error}.") from None


def _generate(name: str) -> tuple[Key, str]:
    secret = f"e2b_{secrets.token_hex(20)}"  # the form that older E2B SDKs insist on
    return Key(id=secrets.token_hex(8), name=name, sha256=_digest(secret), created=now()), secret


def _environment_key() -> tuple[Key, ...]:
    secret = os.environ.get(VARIABLE, "").strip()
    if not secret:
        return ()
    if not (secret.isascii() and secret.isprintable()):
        raise InvalidArgument(f"{VARIABLE} must be printable ASCII, to fit in a header. `stockade keys add` makes one.")
    return (Key(id=ENVIRONMENT, name=ENVIRONMENT, sha256=_digest(secret), created=now()),)


def _digest(secret: str) -> str:
    return hashlib.sha256(secret.encode(errors="backslashreplace")).hexdigest()
