"""A server to run inside a sandbox, and a client for it."""

import socket

from support.host import TIMEOUT

PORT = 3000
# Answers with all that it was sent, but only once the client has finished sending.
_ECHO = """
import socket, sys, threading
def serve(client):
    with client:
        client.sendall(client.makefile("rb").read())
family = socket.AF_INET6 if ":" in sys.argv[1] else socket.AF_INET
server = socket.create_server((sys.argv[1], int(sys.argv[2])), family=family, backlog=512)
print("ready", flush=True)
threading.stack_size(1 << 18)
while True:
    threading.Thread(target=serve, args=server.accept()[:1]).start()
"""


def start(box, code=_ECHO, address="127.0.0.1", port=PORT):
    process = box.commands.start(["python3", "-c", code, address, str(port)])
    assert process.read().startswith("ready"), process.wait().stderr
    return process


def connect(exposed, address="127.0.0.1", timeout=TIMEOUT):
    return socket.create_connection((address, exposed.port), timeout)


def finish(client, data=b""):
    with client, client.makefile("rb") as answer:
        client.sendall(data)
        client.shutdown(socket.SHUT_WR)
        return answer.read()
