"""Servers that stand where an engine would."""

import contextlib
import http.server
import json
import select
import socket
import socketserver
import threading

from stockade.backends.shared import owners


@contextlib.contextmanager
def serving(server):
    server.daemon_threads = True
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    try:
        yield server
    finally:
        server.shutdown()
        server.server_close()


def fake_engine(path, api="1.41"):
    """Answers every request with its version, and with its own path as its name."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            body = json.dumps({"ApiVersion": api, "Name": str(path)}).encode()
            self.wfile.write(b"HTTP/1.0 200 OK\r\nContent-Length: %d\r\n\r\n%s" % (len(body), body))

    path.parent.mkdir(parents=True, exist_ok=True)
    return serving(socketserver.ThreadingUnixStreamServer(str(path), Handler))


def front(host, tls=None, path=None):
    """A loopback port, or a socket at `path`, that leads to the test engine's socket."""

    class Handler(socketserver.BaseRequestHandler):
        def handle(self):
            with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX) as far:
                near = tls.wrap_socket(self.request, server_side=True) if tls else self.request
                far.connect(host.removeprefix("unix://"))
                with near:
                    while True:
                        for source in select.select([near, far], [], [])[0]:
                            if not (data := source.recv(65536)):
                                return
                            (far if source is near else near).sendall(data)

    if path:
        return serving(socketserver.ThreadingUnixStreamServer(str(path), Handler))
    return serving(socketserver.ThreadingTCPServer(("127.0.0.1", 0), Handler))


def containers_of(client, pid):
    return [each["Id"] for each in client.containers(all=True, filters={"label": f"{owners.PID}={pid}"})]


def record_of(client, box):
    return client.inspect_container(box._core._guest.instance.container_id)
