"""The image of deploy/kubernetes/Dockerfile, which .ci/server_image.sh builds."""

import re

import docker
from support.cluster import server_image
from support.engines.docker import rig
from support.host import TIMEOUT, eventually

ASK = """
import http.client, sys
for path in ("/health", "/ready"):
    server = http.client.HTTPConnection("127.0.0.1", 8900)
    server.request("GET", path, headers={"X-API-Key": sys.argv[1]})
    print((reply := server.getresponse()).status, reply.read().decode())
"""


def test_its_default_command_serves_and_says_why_a_default_container_is_not_ready():
    image = server_image()
    client = docker.DockerClient(rig("docker"))
    container = client.containers.run(image, detach=True, network_mode="none")
    try:
        key = eventually(lambda: re.search(r"e2b_\w+", container.logs().decode()), 2 * TIMEOUT)
        assert key, container.logs()

        def answers():
            said = container.exec_run(["python", "-c", ASK, key[0]]).output.decode()
            return re.fullmatch(r"200 .*\n503 .*cannot isolate here.*\n", said)

        assert eventually(answers), container.logs()
        container.stop(timeout=TIMEOUT)
        assert container.wait()["StatusCode"] == 0
    finally:
        container.remove(force=True)
        client.close()
