"""What it costs a sandbox to reach out: requests that carry a secret, and calls of the host's functions.

Run as a program, it is the TLS server on the host's loopback that those requests go to.
"""

import contextlib
import http.server
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from unittest import mock

from stockade import Policy, Sandbox, Secret
from stockade.bench import speed
from stockade.bench.report import MEGABYTE, Measurement, PeerFigure, Scale
from stockade.bench.work import Program, WrongOutput

_TOKEN = "made-up-token-of-the-benchmark"
_REQUESTS, _CALLS = 300, 500
# It prints the seconds for each request, after one that opens the connection.
_CLIENT = """
import http.client, os, sys, time
port, size, count = map(int, sys.argv[1:])
if proxy := os.environ.get("https_proxy"):
    line = http.client.HTTPSConnection(proxy.removeprefix("http://").rstrip("/"))
    line.set_tunnel("127.0.0.1", port)
else:
    line = http.client.HTTPSConnection("127.0.0.1", port)
piece = bytearray(1 << 20)
def get(size):
    line.request("GET", f"/{size}", headers={"Authorization": "Bearer " + os.environ["TOKEN"]})
    answer = line.getresponse()
    assert answer.status == 200 and sum(iter(lambda: answer.readinto(piece), 0)) == size, answer.reason
get(1)
began = time.perf_counter()
for _ in range(count):
    get(size)
print((time.perf_counter() - began) / count)
"""


def kept_connection(policy: Policy, scale: Scale) -> Measurement:
    ours, direct = ([each * 1000 for each in column] for column in _seconds(policy, scale, 1000, _REQUESTS))
    figure, peers_figure = statistics.median(ours), statistics.median(direct)
    peer = PeerFigure(name="on the host", figure=peers_figure, ratio=peers_figure / figure, rounds=direct)
    note = f"{figure - peers_figure:.2f} ms are added. The peer is the same client with the token itself, and no proxy."
    return Measurement(figure=figure, unit="ms", rounds=ours, peers=[peer], note=note)


def download(policy: Policy, scale: Scale) -> Measurement:
    size = scale.file_mebibytes << 20
    ours, direct = ([size / MEGABYTE / each for each in column] for column in _seconds(policy, scale, size, 1))
    figure, peers_figure = statistics.median(ours), statistics.median(direct)
    peer = PeerFigure(name="on the host", figure=peers_figure, ratio=figure / peers_figure, rounds=direct)
    note = "decrypted, searched for the secret and encrypted again. The peer is the same client with no proxy."
    return Measurement(figure=figure, unit="MB/s", rounds=ours, peers=[peer], note=note)


def function_call(policy: Policy, scale: Scale) -> Measurement:
    def add(first: int, second: int) -> int:
        return first + second

    calls = Program(f"print(sum(add(n, 1) - n for n in range({_CALLS})))", f"{_CALLS}\n")
    with Sandbox(policy, functions=[add]) as box:
        measured = speed.alternate(
            lambda: speed.timed(lambda: calls.run_in(box)) / _CALLS,
            "an empty cell",
            lambda: speed.timed(lambda: Program("", "").run_in(box), _CALLS),
            scale,
        )
    note = f"batches of {_CALLS}, one after another. Each call and each cell has its two records in the audit log."
    return Measurement(figure=measured.figure, unit="ms", rounds=measured.rounds, peers=measured.peers, note=note)


def _seconds(policy: Policy, scale: Scale, size: int, count: int) -> Sequence[Sequence[float]]:
    """For each request in each round: in a sandbox, and on the host."""
    with _server() as (port, roots):
        secrets = {"TOKEN": Secret(_TOKEN, hosts=[f"127.0.0.1:{port}"])}
        words = ["-I", "-c", _CLIENT, *map(str, (port, size, count))]

        def inside() -> float:
            run = box.commands.run(["python", *words], timeout=600)
            return _figure(run.stdout, run.stderr)

        def outside() -> float:
            env = {"SSL_CERT_FILE": roots, "TOKEN": _TOKEN}
            done = subprocess.run([sys.executable, *words], env=env, capture_output=True, text=True)
            return _figure(done.stdout, done.stderr)

        with Sandbox(policy, secrets=secrets, max_transfer=2 * size * count * (scale.rounds + 1) + (1 << 20)) as box:
            return list(zip(*[(inside(), outside()) for _ in range(scale.rounds + 1)][1:], strict=True))


def _figure(stdout: str, stderr: str) -> float:
    try:
        return float(stdout)
    except ValueError:
        raise WrongOutput(f"The client failed: {stderr[-500:]!r}.") from None


@contextlib.contextmanager
def _server() -> Iterator[tuple[int, str]]:
    """Its port, and the file of its CA, which this process trusts meanwhile."""
    with tempfile.TemporaryDirectory(prefix="stockade-bench-") as folder:
        roots = os.path.join(folder, "ca.pem")
        with (
            mock.patch.dict(os.environ, SSL_CERT_FILE=roots),
            subprocess.Popen([sys.executable, "-m", __name__, roots], stdout=subprocess.PIPE, text=True) as server,
        ):
            try:
                assert server.stdout
                yield int(_figure(server.stdout.readline(), "its server did not start")), roots
            finally:
                server.kill()


class _Handler(http.server.BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm, wbufsize = "HTTP/1.1", True, 65536
    _BODY = memoryview(os.urandom(1 << 20))

    def do_GET(self) -> None:
        size = int(self.path[1:])
        self.send_response_only(200 if self.headers["Authorization"] == f"Bearer {_TOKEN}" else 401)
        self.send_header("Content-Length", str(size))
        self.end_headers()
        for start in range(0, size, len(self._BODY)):
            self.wfile.write(self._BODY[: size - start])


def _serve(roots: str) -> None:
    from cryptography.hazmat.primitives.serialization import Encoding

    from stockade.gate.network.authority import Authority

    authority = Authority(["127.0.0.1"])
    with open(roots, "wb") as file:
        file.write(authority.certificate.public_bytes(Encoding.PEM))
    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
    server.socket = authority.context_for("127.0.0.1").wrap_socket(server.socket, server_side=True)
    print(server.server_port, flush=True)
    server.serve_forever()


if __name__ == "__main__":
    _serve(sys.argv[1])
