"""A made-up internet on loopback: web servers, a company's proxy, and a resolver that knows only what it is told."""

import contextlib
import functools
import hashlib
import os
import select
import socket
import socketserver
import ssl
import threading
from http.server import BaseHTTPRequestHandler
from typing import NamedTuple
from urllib.parse import urlsplit

import trustme
from support.guests import placed

GREETING = "hello from the mock"
CERTIFIED = ("127.0.0.1", "site.test", "other.test", "*.site.test", "*.wikipedia.org", "wikipedia.org", "arxiv.org")


class Resolver:
    """Replaces the host's resolver and clears its proxy settings, so that no test can reach a real name."""

    def __init__(self, monkeypatch):
        self.asked = []
        self.answers = {}  # by name, the addresses of successive look-ups; the last one stands
        self._real = socket.getaddrinfo
        monkeypatch.setattr(socket, "getaddrinfo", self._look_up)
        for name in list(os.environ):
            if name.lower().endswith("_proxy"):
                monkeypatch.delenv(name)

    def _look_up(self, host, port, family=0, type=0, proto=0, flags=0):
        if not host.startswith("127.0.0."):
            self.asked.append(host)
            if not (answers := self.answers.get(host)):
                raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")
            host = answers.pop(0) if len(answers) > 1 else answers[0]
        return self._real(host, port, family, type, proto, flags | socket.AI_NUMERICHOST)


def asking_about(site, folder, monkeypatch):
    """The flags with which a command that the test starts asks about site.test. Every name leads to loopback there."""
    (folder / "sitecustomize.py").write_text(
        "import socket\nreal = socket.getaddrinfo\nsocket.getaddrinfo = lambda _, *a, **k: real('127.0.0.1', *a, **k)"
    )
    monkeypatch.setenv("PYTHONPATH", str(folder))
    return ["--allow-domain", "@ask", "--allow-domain", site.target]


class Request(NamedTuple):
    method: str
    path: str
    headers: dict  # by lower-case name
    body: bytes


@functools.cache
def authority():
    return trustme.CA()


@functools.cache
def _server_context():
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority().issue_cert(*CERTIFIED).configure_cert(context)
    return context


def trust_the_mocks(box):
    """Returns the `env` with which the usual clients accept the mocks' certificate."""
    box.files.write("/tmp/ca.pem", authority().cert_pem.bytes())
    names = ("SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "GIT_SSL_CAINFO", "PIP_CERT")
    return dict.fromkeys(names, placed(box, "/tmp/ca.pem"))


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    timeout = 30
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def receive(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if self.headers.get("Transfer-Encoding") == "chunked":
            while size := int(self.rfile.readline(), 16):
                body += self.rfile.read(size + 2)[:-2]
            self.rfile.readline()
        headers = {name.lower(): value for name, value in self.headers.items()}
        self.server.requests.append(Request(self.command, self.path, headers, body))
        return body

    def answer(self, body, status=200, **headers):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), "Content-Type": "text/html", **headers}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    def do_GET(self):
        self.receive()
        path = urlsplit(self.path).path
        page = self.server.pages.get(path, GREETING.encode() if path == "/" else None)
        if isinstance(page, str):
            self.answer(b"", 302, Location=page)
        else:
            self.answer(page or b"", 404 if page is None else 200)

    def do_POST(self):
        self.answer(hashlib.sha256(self.receive()).hexdigest().encode())

    def do_CONNECT(self):
        self.receive()
        self.close_connection = True
        if self.server.tunnels_to is None:
            self.answer(b"", 407)
            return
        with socket.create_connection(self.server.tunnels_to.server_address) as far:
            self.wfile.write(b"HTTP/1.1 200 OK\r\n\r\n")
            other = {far: self.connection, self.connection: far}
            while (ready := select.select(list(other), [], [], 30)[0]) and (data := ready[0].recv(1 << 16)):
                other[ready[0]].sendall(data)


class Site(socketserver.TCPServer):
    """GET gives one of `pages`, where a string is a redirect, and POST gives the body's SHA-256.

    It can stand for a proxy too: it answers a whole URL itself, and joins every CONNECT to the site `tunnels_to`.
    """

    request_queue_size = 256

    def __init__(self, scheme="http", address=("127.0.0.1", 0), pages=None, tunnels_to=None):
        super().__init__(address, _Handler)
        self.scheme, self.pages, self.tunnels_to = scheme, dict(pages or {}), tunnels_to
        self.port = self.server_address[1]
        self.target = f"{address[0]}:{self.port}"
        self.url = f"{scheme}://{self.target}"
        self.connections = 0
        self.requests = []
        self._context = _server_context() if scheme == "https" else None
        self._accepting = threading.Thread(target=self._accept, daemon=True)
        self._accepting.start()

    def server_close(self):
        with contextlib.suppress(OSError):
            self.socket.shutdown(socket.SHUT_RDWR)
        super().server_close()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                accepted = self.socket.accept()
                self.connections += 1
                threading.Thread(target=self._serve, args=accepted, daemon=True).start()

    def _serve(self, line, client):
        with contextlib.suppress(OSError, ValueError), line:
            secured = self._context.wrap_socket(line, server_side=True) if self._context else line
            with secured:
                _Handler(secured, client, self)
