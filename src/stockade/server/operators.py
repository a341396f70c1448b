"""The people who may sign in to the console. The audit log gives their names for what they decide."""

import hashlib
import hmac
import os
import unicodedata
from datetime import datetime

import msgspec

from stockade.errors import InvalidArgument
from stockade.policy.values import shown
from stockade.server.state_file import StateFile, checked_name, now

SHORTEST_PASSWORD = 12
LONGEST_PASSWORD = 1024

_RESERVED = ("policy", "approver", "server")  # in the audit log, these stand for no person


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
        self._file = StateFile("operators.json", Operator)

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
        if checked_name(name, "an operator").lower() in _RESERVED:
            raise InvalidArgument(f"In the audit log, {name} means that no named person decided. Choose another name.")
        if self.get(name):
            raise InvalidArgument(f"There is an operator named {name} already. See `stockade operators password`.")

    def require(self, name: str) -> Operator:
        if operator := self.get(name):
            return operator
        raise InvalidArgument(f"There is no operator named {shown(name)}. See `stockade operators list`.")

    def add(self, name: str, password: str, *, only_if_first: bool = False) -> Operator:
        self.check_new_name(name)
        operator = _with_password(name, now(), password)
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
