"""What is asked of an image is looked for in that image, on the real engines."""

import os
import subprocess
import sys

import e2b
import pytest
from support import backends
from support.engines import docker, kubernetes
from support.host import TIMEOUT, eventually
from support.served import serving

from stockade import BackendUnavailable

CAUSES = {
    "docker": "image: Docker does not have localhost/stockade:defualt",
    "podman": "image: Podman does not have localhost/stockade:defualt",
    "kubernetes": "image: the node cannot get localhost/stockade:defualt",
}
NO_NUMPY = "import sys; sys.modules['numpy'] = None\n"
NO_NAMESPACES = """
import errno, pyseccomp
refusal = pyseccomp.SyscallFilter(pyseccomp.ALLOW)
refusal.add_rule(pyseccomp.ERRNO(errno.EPERM), "unshare")
refusal.load()
"""
ANALYSE = """
from stockade import Sandbox, backends
with Sandbox("data_analyst", preload=["numpy"], backend=backends.AutoBackend(spares=0)) as box:
    print(box.info().backend, box.run_code("import numpy; len(numpy.ones(2))").text)
"""


@pytest.fixture
def engines():
    try:
        return f"""
            [backends]
            docker.host = "{docker.rig("docker")}"
            podman.host = "{docker.rig("podman")}"
            kubernetes.kubeconfig = "{kubernetes.rig()}/role.kubeconfig"
        """
    except BackendUnavailable as error:
        backends.skip_unless_it_must_work(str(error))


def test_a_mistyped_image_is_named_by_the_probe_the_check_and_a_create(engines, tmp_path):
    config = engines + "[templates]\n"
    config += "".join(f'{name} = {{backend = "{name}", image = "localhost/stockade:defualt"}}\n' for name in CAUSES)
    with serving(tmp_path, config) as server, server.client() as client:
        check = server.stockade("serve", "--check", f"--config={tmp_path}/server.toml")
        assert eventually(lambda: "still being tried" not in client.get("/ready").text, 2 * TIMEOUT)
        ready = client.get("/ready")
        assert (check.returncode, ready.status_code, client.get("/health").status_code) == (1, 503, 200)
        for name, cause in CAUSES.items():
            with pytest.raises(e2b.SandboxException, match=cause) as caught:
                e2b.Sandbox.create(name, **server.sdk)
            for said in (check.stdout, ready.text, server.log.read_text(), str(caught.value)):
                assert cause in said
                assert "retry" not in said.lower()
                assert "try again" not in said.lower()


@pytest.mark.parametrize(
    ("host", "has_engine", "expected"),
    [
        (NO_NAMESPACES, True, "docker 2"),
        (NO_NAMESPACES, False, "profile needs numpy"),
        ("", True, "profile needs numpy"),
    ],
    ids=["docker", "landlock", "native"],
)
def test_auto_asks_the_host_for_a_profiles_packages_only_if_it_takes_no_image(host, has_engine, expected, tmp_path):
    backends.require("docker")
    env = {**os.environ, "DOCKER_HOST": docker.rig("docker") if has_engine else f"unix://{tmp_path}/absent"}
    command = [sys.executable, "-c", NO_NUMPY + host + ANALYSE]
    done = subprocess.run(command, env=env, capture_output=True, text=True, check=False)
    assert expected in done.stdout + done.stderr
