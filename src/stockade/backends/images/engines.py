"""Images in a container engine's terms: builds, imports and exports, and the archive that `docker save` writes.

Everything crosses the engine's API, since it may be on another machine.
"""

import collections
import contextlib
import hashlib
import io
import json
import platform
import re
import tarfile
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import IO, Any

from stockade.backends.images import definition, package_sets, store, trees
from stockade.backends.shared.engine import Client, Kind, describe
from stockade.errors import BackendUnavailable, PolicyError
from stockade.protocol.wire import GUEST_ID

Progress = Callable[[str], None]  # is told each step of a build or a removal

KINDS: tuple[Kind, ...] = ("docker", "podman")
# "localhost" keeps an engine from ever looking for one of these in a public registry.
_REPOSITORY = "localhost/stockade"
TIMEOUT = 1800
_ARCHITECTURES = {"x86_64": "amd64", "aarch64": "arm64"}
_LAYER, _CONFIG = "layer.tar", "config.json"
_STEP = re.compile(r"step (\d+/\d+) ?: (\w+)", re.IGNORECASE)


def reference(image_id: str) -> str:
    return f"{_REPOSITORY}:{image_id}"


def find(client: Client, image: str) -> str | None:
    """The engine's id for the image, if it has it."""
    from docker.errors import NotFound

    with _failing_to(f"look for {image}"), contextlib.suppress(NotFound):
        return str(client.inspect_image(image)["Id"])
    return None


def obtain(client: Client, image: str, report: Progress, *, refresh: bool = False) -> str:
    if refresh or not find(client, image):
        report(f"Pulling {image}")
        with _failing_to(f"pull {image}"):
            _follow(client.pull(image, stream=True, decode=True), report)
    with _failing_to(f"find {image}"):
        return str(client.inspect_image(image)["Id"])


def build(
    client: Client, recipe: definition.Recipe, image_id: str, scratch: Path, report: Progress, *, force: bool
) -> None:
    system = reference(f"{image_id}-system")
    trees.make_folder(context := scratch / "system")
    _build(client, recipe.dockerfile(), context, system, report, nocache=force)
    try:
        add_packages(client, system, recipe.python_packages, image_id, scratch, report)
    finally:
        with contextlib.suppress(BackendUnavailable):
            remove(client, system)


def add_packages(
    client: Client, base: str, requirements: Sequence[str], image_id: str, scratch: Path, report: Progress
) -> None:
    python = _python_of(client, base)
    report(f"Installing the packages for Python {python.release} on {python.platform}")
    trees.make_folder(context := scratch / "packages")
    package_sets.download(requirements, python, context / definition.CONTEXT_FOLDER)
    _build(
        client,
        definition.package_set_dockerfile(base, image_id),
        context,
        reference(image_id),
        report,
        network_mode="none",
    )


def import_root(client: Client, root: Path, target: str, scratch: Path) -> None:
    tag = target.rpartition(":")[2]
    # docker-py's own import gives up after the client's timeout, and Podman needs the tag in "repo".
    with _packed(root, scratch) as archive, _failing_to("import the image"):
        answer = client.post(
            f"{client.base_url}/v{client.api_version}/images/create",
            params={"fromSrc": "-", "repo": target, "changes": definition.import_settings(tag)},
            data=archive,
            headers={"Content-Type": "application/x-tar"},
            timeout=TIMEOUT,
        )
    if not find(client, target):
        raise BackendUnavailable(f"The engine could not import the image: {answer.text.strip()[-1000:]}")


def export_root(client: Client, image: str, root: Path, scratch: Path) -> None:
    with (scratch / "root.tar").open("w+b") as archive:
        with _failing_to("export the image"), _container(client, image) as container:
            archive.writelines(client.export(container))
        archive.seek(0)
        trees.unpack(archive, root)
    trees.add_standard_files(root)


def write_archive(root: Path, reference: str, output: IO[bytes], command: Sequence[str] = ("python",)) -> None:
    """In the form that registries' tools and containerd read. `output` may be a pipe."""
    with _packed(root, store.folder()) as layer, tarfile.open(fileobj=output, mode="w|", bufsize=1 << 16) as archive:
        digest = hashlib.file_digest(layer, "sha256").hexdigest()
        user = f"{GUEST_ID}:{GUEST_ID}"
        config = {
            "architecture": _ARCHITECTURES.get(platform.machine(), platform.machine()),
            "os": "linux",
            "config": {"Cmd": list(command), "User": user, "Env": [f"PATH={definition.PATH}"]},
            "rootfs": {"type": "layers", "diff_ids": [f"sha256:{digest}"]},
        }
        manifest = [{"Config": _CONFIG, "RepoTags": [reference], "Layers": [_LAYER]}]
        _add(archive, _LAYER, layer)
        _add(archive, _CONFIG, io.BytesIO(json.dumps(config).encode()))
        _add(archive, "manifest.json", io.BytesIO(json.dumps(manifest).encode()))


def image_ids(client: Client) -> list[str]:
    """Those that Stockade made, each package set before its base."""
    with _failing_to("list its images"):
        tags = {tag for image in client.images() for tag in image.get("RepoTags") or ()}
    return sorted((tag.rpartition(":")[2] for tag in tags if tag.startswith(reference(""))), reverse=True)


def remove(client: Client, image: str) -> None:
    with _failing_to(f"remove {image}"):
        client.remove_image(image)


def _build(client: Client, dockerfile: str, context: Path, tag: str, report: Progress, **options: Any) -> None:
    (context / "Dockerfile").write_bytes(dockerfile.encode())
    with _packed(context, context.parent) as archive, _failing_to("build the image"):
        events = client.build(
            fileobj=archive, custom_context=True, tag=tag, rm=True, forcerm=True, decode=True, **options
        )
        _follow(events, report)


def _follow(events: Iterable[dict[str, Any]], report: Progress) -> None:
    from docker.errors import DockerException

    last_lines: collections.deque[str] = collections.deque(maxlen=6)
    for event in events:
        if error := event.get("error"):
            # The engine quotes the failed script whole; what the script printed says more.
            raise DockerException("\n".join(last_lines) if "-ec" in error and last_lines else error)
        for line in filter(None, map(str.strip, event.get("stream", "").splitlines())):
            if step := _STEP.match(line):
                last_lines.clear()
                report(f"Step {step[1]}: {step[2]}")
            elif not line.startswith(("--->", "-->", "Removing intermediate")):
                last_lines.append(re.sub(r"\x1b\[\d*m", "", line))


def _python_of(client: Client, image: str) -> package_sets.Python:
    from docker.errors import NotFound

    with _failing_to(f"read {image}"), _container(client, image) as container:
        try:
            pieces, _ = client.get_archive(container, definition.PYTHON_FACTS)
        except NotFound:
            raise PolicyError("packages: only an image made by `stockade image build` can take them.") from None
        with tarfile.open(fileobj=io.BytesIO(b"".join(pieces))) as members:
            file = members.extractfile(members.getmembers()[0])
            return package_sets.Python.parse(file.read() if file else b"")


@contextlib.contextmanager
def _packed(root: Path, scratch: Path) -> Iterator[io.BufferedRandom]:
    with tempfile.TemporaryFile(dir=scratch) as archive:
        trees.pack(root, archive)
        archive.seek(0)
        yield archive


@contextlib.contextmanager
def _container(client: Client, image: str) -> Iterator[str]:
    """A container that is never started. The API reads an image's files only through a container."""
    host = client.create_host_config(network_mode="none")
    container = client.create_container(image, ["python"], host_config=host)["Id"]
    try:
        yield container
    finally:
        client.remove_container(container, v=True, force=True)


@contextlib.contextmanager
def _failing_to(action: str) -> Iterator[None]:
    from docker.errors import DockerException
    from urllib3.exceptions import HTTPError

    try:
        yield
    except (DockerException, HTTPError, OSError) as error:
        raise BackendUnavailable(f"The engine could not {action}: {describe(error)}") from error


def _add(archive: tarfile.TarFile, name: str, content: IO[bytes]) -> None:
    member = tarfile.TarInfo(name)
    member.size = content.seek(0, io.SEEK_END)
    content.seek(0)
    archive.addfile(member, content)
