"""Certificates by which the proxy stands in for a host, and TLS over an endpoint. No key ever reaches a guest."""

import asyncio
import contextlib
import datetime
import functools
import ipaddress
import os
import ssl
import sys
import tempfile
import warnings
from collections.abc import Callable, Collection, Sequence
from typing import Self, TypeVar

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import pkcs12
from cryptography.x509.oid import ExtendedKeyUsageOID

from stockade.gate.network.endpoints import Endpoint
from stockade.policy import domains

T = TypeVar("T")

_PEM = serialization.Encoding.PEM
_LASTS = datetime.timedelta(days=390)  # browsers refuse a longer one
_RECORD = 1 << 14
_USAGES = ("digital_signature", "content_commitment", "key_encipherment", "data_encipherment", "key_agreement")
_USAGES_OF_A_CA = ("key_cert_sign", "crl_sign")


class Authority:
    """It can vouch for `hosts` and no others. Python 3.13 insists on the key usages and identifiers."""

    def __init__(self, hosts: Collection[str]) -> None:
        self.hosts = frozenset(hosts)
        self._key = ec.generate_private_key(ec.SECP256R1())
        self._name = _name(f"Stockade sandbox {os.urandom(8).hex()}")
        limits = [] if "*" in hosts else [(_constraints(hosts), True)]
        self.certificate = self._sign(
            self._name, self._key, [(x509.BasicConstraints(True, 0), True), (_usage(*_USAGES_OF_A_CA), True), *limits]
        )
        self.context_for = functools.lru_cache(maxsize=64)(self._context_for)

    def _context_for(self, host: str) -> ssl.SSLContext:
        key, address = ec.generate_private_key(ec.SECP256R1()), domains.address_of(host)
        extensions = [
            (x509.BasicConstraints(False, None), True),
            (_usage("digital_signature"), True),
            (x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH]), False),
            (x509.SubjectAlternativeName([x509.IPAddress(address) if address else x509.DNSName(host)]), False),
        ]
        context, password = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), os.urandom(32).hex().encode()
        context.set_alpn_protocols(["http/1.1"])
        context.num_tickets = 0
        with tempfile.TemporaryDirectory(prefix="stockade-") as folder:  # ssl takes a key only from a file
            with open(path := os.path.join(folder, "host.pem"), "wb") as file:
                file.write(self._sign(_name("Stockade's proxy"), key, extensions).public_bytes(_PEM))
                file.write(
                    key.private_bytes(
                        _PEM, serialization.PrivateFormat.PKCS8, serialization.BestAvailableEncryption(password)
                    )
                )
            context.load_cert_chain(path, password=password)
        return context

    def _sign(
        self, subject: x509.Name, key: ec.EllipticCurvePrivateKey, extensions: Sequence[tuple[x509.ExtensionType, bool]]
    ) -> x509.Certificate:
        began = datetime.datetime.now(datetime.UTC) - datetime.timedelta(days=1)  # a guest's clock may be behind
        builder = x509.CertificateBuilder(
            self._name,
            subject,
            key.public_key(),
            x509.random_serial_number(),
            began.replace(tzinfo=None),
            (began + _LASTS).replace(tzinfo=None),
        )
        identifiers = (
            x509.SubjectKeyIdentifier.from_public_key(key.public_key()),
            x509.AuthorityKeyIdentifier.from_issuer_public_key(self._key.public_key()),
        )
        for extension, is_critical in (*extensions, *((each, False) for each in identifiers)):
            builder = builder.add_extension(extension, is_critical)
        return builder.sign(self._key, hashes.SHA256())


def _name(text: str) -> x509.Name:
    """Not as a common name, which some clients would hold to the name constraints."""
    return x509.Name([x509.NameAttribute(x509.NameOID.ORGANIZATION_NAME, text)])


def _usage(*granted: str) -> x509.KeyUsage:
    return x509.KeyUsage(
        **{each: each in granted for each in (*_USAGES, *_USAGES_OF_A_CA, "encipher_only", "decipher_only")}
    )


def _constraints(hosts: Collection[str]) -> x509.NameConstraints:
    """A kind of name that is not mentioned would be unlimited."""
    addresses = [x509.IPAddress(ipaddress.ip_network(each)) for each in hosts if domains.address_of(each)]
    names = [x509.DNSName(each.removeprefix("*.")) for each in hosts if not domains.address_of(each)]
    no_address = [x509.IPAddress(ipaddress.ip_network(each)) for each in ("0.0.0.0/0", "::/0")]
    return x509.NameConstraints([*(names or [x509.DNSName("invalid")]), *addresses], None if addresses else no_address)


def verifier() -> ssl.SSLContext:
    """By the host's own trust store. The first call blocks."""
    return _verifier(os.environ.get("SSL_CERT_FILE"), os.environ.get("SSL_CERT_DIR"))


@functools.lru_cache(maxsize=4)
def _verifier(*settings: str | None) -> ssl.SSLContext:
    context = ssl.create_default_context()
    if sys.platform == "darwin" and not any(settings) and not context.get_ca_certs():
        with contextlib.suppress(OSError):  # python.org's Python comes with no roots
            context.load_verify_locations("/etc/ssl/cert.pem")
    context.hostname_checks_common_name = False
    context.keylog_filename = None  # type: ignore[assignment]  # SSLKEYLOGFILE would let the secret be read back
    context.set_alpn_protocols(["http/1.1"])
    return context


@functools.lru_cache(maxsize=4)
def _roots(context: ssl.SSLContext) -> list[x509.Certificate]:
    """OpenSSL reads a folder of roots only on demand, so a host whose own file replaces the system's has both."""
    system = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    for path in (ssl.get_default_verify_paths().openssl_cafile, "/etc/ssl/certs/ca-certificates.crt"):
        with contextlib.suppress(OSError):
            system.load_verify_locations(path)
    # Some old roots break the rules. catch_warnings() would change the filters of every other thread meanwhile.
    warnings.filterwarnings("ignore", module=__name__)
    found = []
    for each in dict.fromkeys((*context.get_ca_certs(binary_form=True), *system.get_ca_certs(binary_form=True))):
        with contextlib.suppress(ValueError):
            found.append(x509.load_der_x509_certificate(each))
    return found


def trust_stores(authorities: Sequence[Authority]) -> tuple[bytes, bytes]:
    """As PEM, and for Java."""
    roots = [*(each.certificate for each in authorities), *_roots(verifier())]
    for_java = [pkcs12.PKCS12Certificate(each, b"%d" % number) for number, each in enumerate(roots)]
    return b"".join(each.public_bytes(_PEM) for each in roots), pkcs12.serialize_java_truststore(
        for_java, serialization.NoEncryption()
    )


class TlsEndpoint:
    """One task may read while another writes."""

    def __init__(self, inner: Endpoint, context: ssl.SSLContext, server_name: str | None = None) -> None:
        """With no `server_name` it is the server."""
        self._inner = inner
        self._incoming, self._outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
        self._tls = context.wrap_bio(self._incoming, self._outgoing, server_name is None, server_name)
        self._sending = asyncio.Lock()

    async def shake_hands(self) -> Self:
        try:
            await self._until_done(self._tls.do_handshake)
        finally:
            with contextlib.suppress(OSError):
                await self._flush()
        return self

    async def read(self) -> bytes:
        pieces = []
        with contextlib.suppress(ssl.SSLZeroReturnError, ssl.SSLEOFError, ssl.SSLWantReadError):
            pieces.append(await self._until_done(lambda: self._tls.read(_RECORD)))
            while pieces[-1]:
                pieces.append(self._tls.read(_RECORD))
        return b"".join(pieces)

    async def write(self, data: bytes) -> None:
        self._tls.write(data)
        await self._flush()

    async def finish(self) -> None:
        """Tells the other side that nothing was cut off."""
        with contextlib.suppress(OSError):
            with contextlib.suppress(ssl.SSLError):
                self._tls.unwrap()
            await self._flush()

    def write_eof(self) -> None:
        """TLS cannot end one direction alone."""

    def close(self) -> None:
        self._inner.close()

    async def _until_done(self, step: Callable[[], T]) -> T:
        while True:
            try:
                return step()
            except ssl.SSLWantReadError:
                await self._flush()
                if data := await self._inner.read():
                    self._incoming.write(data)
                else:
                    self._incoming.write_eof()

    async def _flush(self) -> None:
        if self._outgoing.pending:
            async with self._sending:
                await self._inner.write(self._outgoing.read())
