"""The engine route, on the private daemons of .ci/rigs. Every base image is made here, so no registry is asked."""

import contextlib
import os
import secrets
from concurrent.futures import ThreadPoolExecutor

import pytest
from support.backends import skip_unless_it_must_work
from support.host import eventually

from stockade import BackendUnavailable, DockerBackend, Sandbox
from stockade.backends import images
from stockade.backends.images import building, definition, engines, package_sets, store, trees
from stockade.backends.images.definition import Recipe
from stockade.backends.shared import engine

pytestmark = pytest.mark.timeout(600)


@pytest.fixture(scope="module", params=["docker", pytest.param("podman", marks=pytest.mark.long)])
def kind(request):
    return request.param


@pytest.fixture(scope="module")
def host(kind):
    variable = f"STOCKADE_TEST_{kind.upper()}_HOST"
    return os.environ.get(variable) or skip_unless_it_must_work(f"{variable} is not set; see .ci/rigs/{kind}.sh")


@pytest.fixture(scope="module")
def client(kind, host):
    with engine.connect(kind, host) as client:
        client.timeout = 300
        yield client


@pytest.fixture(scope="module")
def base(client, default_root, tmp_path_factory):
    """Debian with Python, a set-id file and another user 1000. Its apt-get only notes what it is asked."""
    scratch = tmp_path_factory.mktemp("base")
    trees.clone(default_root, root := scratch / "root", share=False, without=default_root / "opt")
    for path in [*(root / "usr/local/bin").iterdir(), *root.glob("usr/local/lib/*/*/stockade.pth")]:
        path.unlink()
    (root / "etc/passwd").write_text("root:x:0:0::/root:/bin/sh\nother:x:1000:1000::/:/bin/sh\n")
    (root / "usr/bin/apt-get").write_text('#!/bin/sh\necho "$@" >> /apt-calls\n')
    (root / "usr/bin/apt-get").chmod(0o755)
    (root / "usr/bin/true").chmod(0o4755)
    name = f"localhost/stockade-test-base:{secrets.token_hex(4)}"
    engines.import_root(client, root, name, scratch)
    trees.remove(scratch)
    yield name
    client.remove_image(name)


@pytest.fixture(autouse=True)
def only_the_private_engine(kind, host, base, empty_home, monkeypatch):
    monkeypatch.setenv("DOCKER_HOST" if kind == "docker" else "CONTAINER_HOST", host)
    monkeypatch.setattr(definition, "BASE_IMAGE", base)
    # The rigs have no network to give a build.
    build = engines._build
    monkeypatch.setattr(engines, "_build", lambda *args, **keys: build(*args, **{**keys, "network_mode": "none"}))
    yield
    for image in store.listing():
        building.remove(image.name, print)
    building.remove_unused(print)


def run(client, image, script):
    settings = client.create_host_config(network_mode="none", read_only=True)
    container = client.create_container(image, ["sh", "-c", script], host_config=settings)
    with contextlib.ExitStack() as cleanup:
        cleanup.callback(client.remove_container, container, force=True)
        client.start(container)
        client.wait(container)
        return client.logs(container).decode()


@pytest.mark.long
def test_an_image_of_the_users_from_build_to_removal(client, kind, base):
    image, is_new = building.build(Recipe(base=base), "mine", kind, (steps := []).append)
    assert is_new and any(step.startswith("Step") for step in steps)
    assert building.build(Recipe(base=base), "mine", kind, print) == (image, False)

    reference = images.in_engine(client, "mine", None)
    script = """id -un; find /usr -type f -perm -4000; test -e /apt-calls && echo apt
        python -c 'import IPython, os; print(os.path.exists(IPython.__cached__))'; pip --version | cut -c1-3"""
    assert run(client, reference, script).split() == ["user", "True", "pip"]

    root = images.rootfs("mine", None)
    assert (root / "etc/hosts").read_text() == definition.FILES["/etc/hosts"]
    assert trees.inside(root, f"{definition.SITE_PACKAGES}/IPython").is_dir()

    derived = images.in_engine(client, "mine", ["six"])
    assert run(client, derived, "id -un; python -c 'import IPython, six; print(six.PY3)'").split() == ["user", "True"]

    building.remove("mine", pytest.fail)
    assert not [each for each in engines.image_ids(client) if image.id in each]
    assert not root.exists()


def test_the_default_recipe_and_a_package_set_on_it(client, kind, fake_downloads):
    image, _ = building.build(Recipe(dev=True), None, kind, print)
    assert (image.name, image.built_with) == ("dev", kind)
    asked = run(client, images.in_engine(client, "dev", None), "cat /apt-calls; python -c 'import pandas' && echo ok")
    assert {*Recipe(dev=True).system_packages, "ok"} <= set(asked.split())
    derived = images.in_engine(client, "dev", ["six"])
    assert run(client, derived, f"ls /usr/local/bin; cd {definition.SITE_PACKAGES}; ls *.py").split() == [
        *("python", "six", "six.py")
    ]

    # An engine that lacks the image is sent the exported root filesystem.
    for each in (derived, reference := engines.reference(image.id)):
        engines.remove(client, each)
    assert images.in_engine(client, "dev", None) == reference
    assert run(client, reference, "id -un; python -c 'import pandas; print(pandas.x)'").split() == ["user", "1"]


def test_where_nothing_is_exported_the_engine_holds_the_only_copy(client, kind, base, fake_downloads, monkeypatch):
    monkeypatch.setattr(building, "_EXPORTS", False)
    image, _ = building.build(Recipe(base=base), None, kind, print)
    assert image.name.startswith("from-stockade-test-base-") and store.roots() == []
    assert building.build(Recipe(base=base), None, kind, print) == (image, False)
    engines.remove(client, images.in_engine(client, image.name, None))
    with pytest.raises(BackendUnavailable, match=f"stockade image build --from {base} --tag {image.name}"):
        images.in_engine(client, image.name, None)


@pytest.mark.parametrize("exports", [False, pytest.param(True, marks=pytest.mark.long)])
def test_the_first_sandboxes_build_the_default_image_once(client, host, monkeypatch, caplog, exports):
    def download(requirements, python, target):
        assert {"pandas", "openpyxl", "pyarrow"} <= set(requirements)
        real_download(["six"], python, target)

    def start(_=None):
        with Sandbox(backend=DockerBackend(host, spares=0)) as box:
            return box.run_code("import six; 6 * 7").text

    def builds():
        return caplog.text.count("Building the default image")

    real_download = package_sets.download
    monkeypatch.setattr(package_sets, "download", download)
    monkeypatch.setattr(building, "_EXPORTS", exports)
    with ThreadPoolExecutor(3) as pool:
        with store.locked_scratch("first-use"):  # as another process would hold it, until it was killed
            answers = pool.map(start, range(3))
            assert eventually(lambda: "Another process" in caplog.text)
            assert builds() == 0
        assert list(answers) == ["42"] * 3
    assert (builds(), "Step 3/" in caplog.text) == (1, True)
    (image,) = store.listing()
    engines.remove(client, engines.reference(image.id))  # as `docker system prune --all` would
    assert (start(), builds()) == ("42", 1 if exports else 2)
    assert ([each.id for each in store.listing()], store.retired()) == ([image.id], [])


def test_a_first_build_that_fails_gives_the_cause_and_the_command(host, monkeypatch):
    monkeypatch.setattr(definition, "_ADD_PYTHON", definition._ADD_PYTHON.replace("(3, 11)", "(4, 0)"))
    with pytest.raises(BackendUnavailable, match=r"(?s)no Python 3\.11 or later.*stockade image build$"):
        Sandbox(backend=DockerBackend(host, spares=0))
    assert store.listing() == []


def test_a_failing_step_is_quoted(kind, base, monkeypatch):
    monkeypatch.setattr(definition, "_ADD_PYTHON", definition._ADD_PYTHON.replace("(3, 11)", "(4, 0)"))
    with pytest.raises(BackendUnavailable, match=r"no Python 3\.11 or later") as caught:
        building.build(Recipe(base=base), "mine", kind, print)
    assert len(str(caught.value)) < 500
    assert store.listing() == []
