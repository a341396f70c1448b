import contextlib
import hashlib
import json
import socket

import pytest
from engine_stand_ins import fake_engine
from support.host import run_client

from stockade import BackendUnavailable, InvalidArgument, Sandbox
from stockade.backends.docker.backend import DockerBackend, PodmanBackend
from stockade.backends.shared import engine
from stockade.errors import how_to_install


def found(kind="docker", host=None):
    with engine.connect(kind, host) as client:
        return client.info()["Name"]


def add_context(machine, name, url, **settings):
    folder = machine / "home/.docker/contexts/meta" / hashlib.sha256(name.encode()).hexdigest()
    folder.mkdir(parents=True)
    (folder / "meta.json").write_text(json.dumps({"Endpoints": {"docker": {"Host": url, **settings}}}))
    return folder


def test_the_usual_places_are_tried_in_order(machine):
    places = ["system/podman.sock", "session/podman/podman.sock", "system/docker.sock"]
    places += ["home/.docker/desktop/docker.sock", "home/.docker/run/docker.sock", "session/docker.sock"]
    with contextlib.ExitStack() as stack:
        for place in places:
            stack.enter_context(fake_engine(machine / place))
            assert found() == str(machine / place)
        assert found("podman") == str(machine / places[1])


def test_what_is_named_comes_first(machine, monkeypatch):
    with contextlib.ExitStack() as stack:
        for name in ("system/docker.sock", "current", "chosen", "variable", "argument", "podman"):
            stack.enter_context(fake_engine(machine / name))
        for name in ("current", "chosen"):
            add_context(machine, name, f"unix://{machine}/{name}")
        (machine / "home/.docker/config.json").write_text('{"currentContext": "current"}')
        assert found() == f"{machine}/current"
        monkeypatch.setenv("DOCKER_CONTEXT", "default")
        assert found() == f"{machine}/system/docker.sock"
        monkeypatch.setenv("DOCKER_CONTEXT", "chosen")
        assert found() == f"{machine}/chosen"
        monkeypatch.setenv("DOCKER_HOST", f"unix://{machine}/variable")
        monkeypatch.setenv("CONTAINER_HOST", f"unix://{machine}/podman")
        assert (found(), found("podman")) == (f"{machine}/variable", f"{machine}/podman")
        assert found(host=f"{machine}/argument") == f"{machine}/argument"


def test_a_named_socket_that_is_missing_is_an_error_and_no_other_is_taken(machine, monkeypatch):
    monkeypatch.setenv("DOCKER_HOST", f"unix://{machine}/missing")
    with fake_engine(machine / "system/docker.sock"), pytest.raises(BackendUnavailable) as caught:
        Sandbox(backend="docker")
    assert f"no socket at {machine}/missing (from DOCKER_HOST). Start Docker" in str(caught.value)


def test_a_stale_socket_is_passed_over(machine):
    (machine / "session").mkdir()
    with socket.socket(socket.AF_UNIX) as stale:
        stale.bind(f"{machine}/session/docker.sock")
    with pytest.raises(BackendUnavailable, match=r"session/docker\.sock does not answer \(Connection refused\)"):
        found()
    with fake_engine(machine / "system/docker.sock"):
        assert found() == f"{machine}/system/docker.sock"


def test_a_broken_context_or_configuration_is_named(machine, monkeypatch):
    monkeypatch.setenv("DOCKER_CONFIG", str(machine))
    (machine / "config.json").write_text('{"currentContext": "lost"}')
    with pytest.raises(BackendUnavailable, match=r"'lost'.*docker context use"):
        found()
    (machine / "config.json").write_text("{")
    with pytest.raises(BackendUnavailable, match=r"config\.json cannot be read"):
        found()


def test_a_context_brings_its_own_keys(machine, monkeypatch):
    digest = add_context(machine, "far", "tcp://engine.invalid:2376").name
    keys = machine / "home/.docker/contexts/tls" / digest / "docker"
    keys.mkdir(parents=True)
    monkeypatch.setenv("DOCKER_CONTEXT", "far")
    assert [each.tls for each in engine.candidates("docker")] == [engine.Tls(keys, verify=True)]


def test_an_old_engine_is_refused(machine):
    with fake_engine(machine / "old", api="1.39"), pytest.raises(BackendUnavailable, match=r"1\.39.*Upgrade"):
        found(host=f"{machine}/old")


def test_an_ssh_address_cannot_smuggle_a_command():
    assert engine._ssh_command("ssh://ada@far.invalid:2222", "docker")[-9:] == (
        ["-l", "ada", "-p", "2222", "--", "far.invalid", "docker", "system", "dial-stdio"]
    )
    with pytest.raises(BackendUnavailable, match="ssh address"):
        engine._ssh_command("ssh://far.invalid/$(id)", "docker")


def test_without_docker_py_the_error_names_the_install_command(machine):
    code = """
        sys.modules["docker"] = None
        from stockade.backends.docker.backend import DockerBackend
        try:
            Sandbox(backend=DockerBackend(sys.argv[1]))
        except BackendUnavailable as error:
            print(error)
    """
    assert how_to_install("docker") in run_client(code, machine / "missing")


@pytest.mark.parametrize("keys", [{"host": 1}, {"host": ""}, {"runtime": "a\n"}, {"spares": -1}])
def test_a_bad_setting_is_named(keys):
    with pytest.raises(InvalidArgument, match=next(iter(keys))):
        PodmanBackend(**keys)


def test_the_two_backends_never_share_spares():
    assert len({DockerBackend(), DockerBackend(), PodmanBackend(), DockerBackend(runtime="runsc")}) == 3
