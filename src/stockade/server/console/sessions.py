"""Who is signed in to the console: passwords, their throttle, cookies and the check of a request's origin.

A session has two secrets, and every request needs both. The cookie is out of any script's reach. The token is sent
by the console's script, which no other site can do; it also covers what a cookie cannot, since a browser hands
cookies to every port of a host.
"""

import asyncio
import hashlib
import hmac
import logging
import math
import secrets
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar
from urllib.parse import urlsplit

from starlette.requests import HTTPConnection

from stockade.server.credentials import Operator, OperatorStore
from stockade.server.problems import Problem
from stockade.server.throttle import Throttle

LIFETIME = 12 * 3600
_MOST_FOR_ONE_OPERATOR = 50
_MOST_WAITING_TO_HASH = 32
T = TypeVar("T")
_logger = logging.getLogger("stockade")
PREFIX = "/console"
COOKIE = "stockade_console"
TOKEN_HEADER = "X-Console-Token"


@dataclass(frozen=True)
class Session:
    id: bytes
    cookie_digest: bytes
    operator: Operator
    ends: float

    def has_cookie(self, cookie: str) -> bool:
        return hmac.compare_digest(_digest(cookie), self.cookie_digest)


@dataclass(frozen=True)
class Credentials:
    name: str
    cookie: str
    token: str


class Sessions:
    """They are held in memory, so a restart signs everyone out."""

    def __init__(self, operators: OperatorStore) -> None:
        self._operators = operators
        self._open: dict[bytes, Session] = {}
        self._throttle = Throttle()
        self._hashing = asyncio.Lock()  # a flood of attempts gets one core at most
        self._waiting_to_hash = 0
        self._setup_token = None if operators.all() else secrets.token_urlsafe(24)

    @property
    def setup_token(self) -> str | None:
        """Lets whoever started the server become its first operator. It is void for good once there is one."""
        if self._setup_token and self._operators.all():
            self._setup_token = None
        return self._setup_token

    @property
    def has_operators(self) -> bool:
        return bool(self._operators.all())

    async def set_up(self, token: str, name: str, password: str) -> Credentials:
        expected = self.setup_token
        if expected is None or not hmac.compare_digest(_digest(token), _digest(expected)):
            raise Problem(403, "This set-up link is used up or out of date. Run `stockade operators add NAME`.")
        operator = await self._hash(lambda: self._operators.add(name, password, only_if_first=True))
        self._setup_token = None
        return self._begin(operator)

    async def sign_in(self, name: str, password: str, address: str) -> Credentials:
        if wait := self._throttle.charge(name, address):
            raise Problem(429, f"Too many failed attempts. Try again in {math.ceil(wait)} seconds.")
        operator = await self._hash(lambda: self._operators.authenticate(name, password))
        if operator is None:
            _logger.warning("A sign-in to the console from %r failed.", address)
            raise Problem(401, "The name or the password is wrong.")
        self._throttle.refund(name, address)
        return self._begin(operator)

    def find(self, cookie: str, token: str) -> Session:
        """Raises with the reason, which the page shows above its form."""
        session = self._open.get(_digest(cookie, token))
        if session and self.is_open(session):
            return session
        if not token:
            raise Problem(401, "Sign in as an operator. An API key cannot do this.")
        if not cookie or (session and time.time() >= session.ends):
            raise Problem(401, f"Your session is over: it lasts {LIFETIME // 3600} hours, and needs its cookie.")
        if session:
            raise Problem(401, "You were signed out, because your password was changed or your account removed.")
        raise Problem(401, "You were signed out, because the server restarted or you signed out elsewhere.")

    def is_open(self, session: Session) -> bool:
        """Removing the operator, or changing the password, ends it."""
        is_current = session.id in self._open and time.time() < session.ends
        return is_current and self._operators.get(session.operator.name) == session.operator

    def end(self, session: Session) -> None:
        self._open.pop(session.id, None)

    def _begin(self, operator: Operator) -> Credentials:
        theirs = [each for each in self._open.values() if each.operator.name == operator.name]
        for oldest in theirs[: 1 - _MOST_FOR_ONE_OPERATOR]:
            self.end(oldest)
        given = Credentials(operator.name, secrets.token_urlsafe(32), secrets.token_urlsafe(32))
        session = Session(_digest(given.cookie, given.token), _digest(given.cookie), operator, time.time() + LIFETIME)
        self._open[session.id] = session
        return given

    async def _hash(self, work: Callable[[], T]) -> T:
        if self._waiting_to_hash >= _MOST_WAITING_TO_HASH:
            raise Problem(429, "Too many people are signing in at once. Try again shortly.")
        self._waiting_to_hash += 1
        try:
            async with self._hashing:
                return await asyncio.to_thread(work)
        finally:
            self._waiting_to_hash -= 1


def _digest(*parts: str) -> bytes:
    return hashlib.sha256(ascii(parts).encode()).digest()


def cookie_of(connection: HTTPConnection) -> str:
    return connection.cookies.get(cookie_name(connection), "")


def require_own_origin(connection: HTTPConnection) -> None:
    """SameSite alone would trust another port or subdomain. What sends neither header is not a browser."""
    headers = connection.headers
    try:
        if "sec-fetch-site" in headers:
            is_own = headers["sec-fetch-site"] == "same-origin"
        else:
            is_own = "origin" not in headers or urlsplit(headers["origin"]).netloc == headers.get("host")
    except ValueError:
        is_own = False
    if not is_own:
        raise Problem(403, "This request came from another site's page. Use the console's own.")


def cookie_name(connection: HTTPConnection) -> str:
    """With the port, or two servers on one host would sign each other's operators out."""
    _, port = connection.scope.get("server") or ("", 0)
    return f"{COOKIE}_{port}"
