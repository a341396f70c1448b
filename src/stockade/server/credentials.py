"""The API keys, and the operators who may sign in to the console.

Each kind is in a small private file, which commands change while a server reads it.
"""

import contextlib
import hashlib
import hmac
import os
import re
import secrets
import stat
import sys
import unicodedata
from collections.abc import Iterator
from datetime import UTC, datetime
from typing import Generic, TypeVar

import msgspec

from stockade import home
from stockade.errors import InvalidArgument, StockadeError
from stockade.policy import values
from stockade.server.shelves import lock, replace_file

T = TypeVar("T")

VARIABLE = "STOCKADE_API_KEY"
ENVIRONMENT = "environment"  # the name and the id of the key in that variable
SHORTEST_PASSWORD, LONGEST_PASSWORD = 12, 1024

_VERSION = 1  # of the files' format
GENERATED = re.compile("e2b_[0-9a-f]{40}")
_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9._@-]{0,63}")
_MOST_SANDBOXES = 1_000_000
_LEAST_MEMORY = 1 << 20
SERVER = "server"  # who did something, where no person or key did
_RESERVED = ("policy", "approver", SERVER)  # in the audit log, these stand for no person


class StateFileError(StockadeError):
    """A file of credentials cannot be trusted or read, so nobody is let in by it."""


class _Header(msgspec.Struct):
    version: int


class _Content(_Header, Generic[T]):
    entries: list[T]


class _StateFile(Generic[T]):
    """Writers queue on a lock and replace the file whole, so readers need no lock and never see half of it."""

    def __init__(self, name: str, entry: type[T]) -> None:
        self.path = os.path.join(home.state_folder(), name)
        self._content = _Content[entry]  # type: ignore[valid-type]
        self._decoded: tuple[bytes, tuple[T, ...]] | None = None

    def read(self) -> tuple[T, ...]:
        """Reads the bytes each time: a time stamp can miss a change, and a missed revocation is a hole."""
        try:
            with open(self.path, "rb") as file:
                self._require_private(os.fstat(file.fileno()))
                data = file.read()
        except FileNotFoundError:
            return ()
        except OSError as error:
            raise StateFileError(f"Cannot read {self.path}: {error.strerror}.") from error
        decoded = self._decoded
        if decoded is None or decoded[0] != data:
            decoded = self._decoded = data, self._decode(data)
        return decoded[1]

    @contextlib.contextmanager
    def editing(self) -> Iterator[list[T]]:
        """The entries, to change in place. They are saved unless the block raises."""
        os.makedirs(os.path.dirname(self.path), mode=0o700, exist_ok=True)
        descriptor = lock(f"{self.path}.lock", waits=True)
        try:
            entries = list(before := self.read())
            yield entries
            if tuple(entries) != before:
                replace_file(self.path, msgspec.json.format(msgspec.json.encode(_Content(_VERSION, entries))) + b"\n")
        finally:
            os.close(descriptor)

    def _decode(self, data: bytes) -> tuple[T, ...]:
        try:
            version = msgspec.json.decode(data, type=_Header).version
            if version != _VERSION:
                raise StateFileError(f"{self.path} has format {version}, not {_VERSION}. Upgrade Stockade.")
            return tuple(msgspec.json.decode(data, type=self._content).entries)
        except (msgspec.DecodeError, UnicodeError) as error:
            raise StateFileError(f"{self.path} is damaged: {error}. Restore it, or move it away.") from None

    def _require_private(self, info: os.stat_result) -> None:
        if sys.platform == "win32":
            return
        if info.st_uid != os.geteuid():
            raise StateFileError(f"{self.path} belongs to another user. Run as that user, or set STOCKADE_HOME.")
        if stat.S_IMODE(info.st_mode) & 0o077:
            raise StateFileError(f"{self.path} is open to other users. Check it, then run: chmod 600 {self.path}")


class Key(msgspec.Struct, frozen=True, kw_only=True):
    id: str  # what owns sandboxes: a name can be used again after a revocation, an id never is
    name: str
    sha256: str
    created: datetime
    max_sandboxes: int | None = None  # None leaves it to the server's quota for each key; 0 suits a scraper
    max_memory: int | None = None  # bytes, over all its sandboxes


class KeyStore:
    """Holds only hashes: 160 random bits need no slow one. Each call reads the file, so changes need no restart."""

    def __init__(self) -> None:
        self._file = _StateFile("keys.json", Key)
        self.from_environment = os.environ.get(VARIABLE, "").strip()
        self._environment_key = _environment_key(self.from_environment)

    def authenticate(self, secret: str | None) -> Key | None:
        digest = _digest(secret or "")
        return next((key for key in self.all() if hmac.compare_digest(key.sha256.encode(), digest.encode())), None)

    def get(self, key_id: str) -> Key | None:
        """None once it is revoked."""
        return next((key for key in self.all() if key.id == key_id), None)

    def all(self) -> tuple[Key, ...]:
        return (*self._file.read(), *self._environment_key)

    def add(
        self, name: str, *, max_sandboxes: int | None = None, max_memory: int | str | None = None
    ) -> tuple[Key, str]:
        """The key and its secret, which cannot be had again."""
        if _checked_name(name, "a key").lower() == ENVIRONMENT:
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
            key, secret = _generate("default")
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


class Scrypt(msgspec.Struct, frozen=True, kw_only=True):
    """The cost is stored beside the hash, so that it can be raised. This one takes 32 MiB."""

    salt: bytes
    n: int = 1 << 15
    r: int = 8
    p: int = 3

    def hash(self, password: str) -> bytes:
        # Keyboards differ in how they compose an accent.
        typed = unicodedata.normalize("NFKC", password).encode(errors="backslashreplace")
        return hashlib.scrypt(typed, salt=self.salt, n=self.n, r=self.r, p=self.p, maxmem=1 << 30, dklen=32)


class Operator(msgspec.Struct, frozen=True, kw_only=True):
    name: str
    created: datetime
    scrypt: Scrypt
    hash: bytes


class OperatorStore:
    """Calls that take a password are slow on purpose: keep them off an event loop."""

    def __init__(self) -> None:
        self._file = _StateFile("operators.json", Operator)

    def all(self) -> tuple[Operator, ...]:
        return self._file.read()

    def get(self, name: str) -> Operator | None:
        return next((each for each in self.all() if each.name.lower() == name.lower()), None)

    def authenticate(self, name: str, password: str) -> Operator | None:
        operator = self.get(name)
        if operator is None:
            Scrypt(salt=bytes(16)).hash(password)  # or the time taken would tell which names exist
            return None
        return operator if hmac.compare_digest(operator.scrypt.hash(password), operator.hash) else None

    def check_new_name(self, name: str) -> None:
        if _checked_name(name, "an operator").lower() in _RESERVED:
            raise InvalidArgument(f"In the audit log, {name} means that no named person decided. Choose another name.")
        if self.get(name):
            raise InvalidArgument(f"There is an operator named {name} already. See `stockade operators password`.")

    def require(self, name: str) -> Operator:
        if operator := self.get(name):
            return operator
        raise InvalidArgument(f"There is no operator named {values.shown(name)}. See `stockade operators list`.")

    def add(self, name: str, password: str, *, only_if_first: bool = False) -> Operator:
        self.check_new_name(name)
        operator = _with_password(name, _now(), password)
        with self._file.editing() as operators:
            if only_if_first and operators:
                raise InvalidArgument("There is an operator already. Add more with `stockade operators add`.")
            self.check_new_name(name)  # again, now that nobody else can write
            operators.append(operator)
        return operator

    def set_password(self, name: str, password: str) -> None:
        with self._file.editing() as operators:
            old = self.require(name)
            operators[operators.index(old)] = _with_password(old.name, old.created, password)

    def remove(self, name: str) -> None:
        with self._file.editing() as operators:
            operators.remove(self.require(name))


def _with_password(name: str, created: datetime, password: str) -> Operator:
    if not SHORTEST_PASSWORD <= len(password) <= LONGEST_PASSWORD:
        raise InvalidArgument(f"A password needs {SHORTEST_PASSWORD} to {LONGEST_PASSWORD:,} characters.")
    scrypt = Scrypt(salt=os.urandom(16))
    return Operator(name=name, created=created, scrypt=scrypt, hash=scrypt.hash(password))


def _checked_name(name: str, what: str) -> str:
    if not _NAME.fullmatch(name):
        raise InvalidArgument(
            f"{values.shown(name)} cannot name {what}: use up to 64 ASCII letters, digits and . _ @ -, "
            "starting with a letter or a digit."
        )
    return name


def _now() -> datetime:
    return datetime.now(UTC).replace(microsecond=0)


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
    return Key(id=secrets.token_hex(8), name=name, sha256=_digest(secret), created=_now()), secret


def _environment_key(secret: str) -> tuple[Key, ...]:
    if not secret:
        return ()
    if not (secret.isascii() and secret.isprintable()):
        raise InvalidArgument(f"{VARIABLE} must be printable ASCII, to fit in a header. `stockade keys add` makes one.")
    return (Key(id=ENVIRONMENT, name=ENVIRONMENT, sha256=_digest(secret), created=_now()),)


def _digest(secret: str) -> str:
    return hashlib.sha256(secret.encode(errors="backslashreplace")).hexdigest()
