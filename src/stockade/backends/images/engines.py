"""Images inside Docker or Podman. Everything crosses the API, since the engine may be on another machine."""

import collections
import contextlib
import io
import re
import tarfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from stockade.backends.images import definition, dockerfiles, package_sets, trees
from stockade.backends.shared.engine import describe
from stockade.backends.shared.engine.discovery import Kind
from stockade.errors import BackendUnavailable, PolicyError

if TYPE_CHECKING:
    import docker

Report = Callable[[str], None]

KINDS: tuple[Kind, ...] = ("docker", "podman")
# "localhost" keeps an engine from ever looking for one of these in a public registry.
REPOSITORY = "localhost/stockade"
TIMEOUT = 1800
_STEP = re.compile(r"step (\d+/\d+) ?: (\w+)", re.IGNORECASE)


def reference(image_id: str) -> str:
    return f"{REPOSITORY}:{image_id}"


def find(client: "docker.APIClient", image: str) -> str | None:
    """The engine's id for the image, if it has it."""
    from docker.errors import NotFound

    with _failing_to(f"look for {image}"), contextlib.suppress(NotFound):
        return str(client.inspect_image(image)["Id"])
    return None


def obtain(client: "docker.APIClient", image: str, report: Report, *, refresh: bool = False) -> str:
    if refresh or not find(client, image):
        report(f"Pulling {image}")
        with _failing_to(f"pull {image}"):
            _follow(client.pull(image, stream=True, decode=True), report)
    with _failing_to(f"find {image}"):
        return str(client.inspect_image(image)["Id"])


def build(
    client: "docker.APIClient", recipe: definition.Recipe, image_id: str, scratch: Path, report: Report, *, force: bool
) -> None:
    system = reference(f"{image_id}-system")
    trees.make_folder(context := scratch / "system")
    _build(client, dockerfiles.system(recipe), context, system, report, nocache=force)
    try:
        add_packages(client, system, recipe.python_packages, image_id, scratch, report)
    finally:
        with contextlib.suppress(BackendUnavailable):
            remove(client, system)


def add_packages(
    client: "docker.APIClient", base: str, requirements: Sequence[str], image_id: str, scratch: Path, report: Report
) -> None:
    python = _python_of(client, base)
    report(f"Installing the packages for Python {python.release} on {python.platform}")
    trees.make_folder(context := scratch / "packages")
    package_sets.download(requirements, python, context / dockerfiles.CONTEXT_FOLDER)
    _build(client, dockerfiles.package_set(base, image_id), context, reference(image_id), report, network_mode="none")


def import_root(client: "docker.APIClient", root: Path, target: str, scratch: Path) -> None:
    tag = target.rpartition(":")[2]
    with (scratch / "root.tar").open("w+b") as archive:
        trees.pack(root, archive)
        archive.seek(0)
        # docker-py's own import gives up after the client's timeout, and Podman needs the tag in "repo".
        with _failing_to("import the image"):
            answer = client.post(
                f"{client.base_url}/v{client.api_version}/images/create",
                params={"fromSrc": "-", "repo": target, "changes": dockerfiles.for_import(tag)},
                data=archive,
                headers={"Content-Type": "application/x-tar"},
                timeout=TIMEOUT,
            )
    if not find(client, target):
        raise BackendUnavailable(f"The engine could not import the image: {answer.text.strip()[-1000:]}")


def export_root(client: "docker.APIClient", image: str, root: Path, scratch: Path) -> None:
    with (scratch / "root.tar").open("w+b") as archive:
        with _failing_to("export the image"), _container(client, image) as container:
            archive.writelines(client.export(container))
        archive.seek(0)
        trees.unpack(archive, root)
    trees.furnish(root)


def image_ids(client: "docker.APIClient") -> list[str]:
    """Ours, each package set before its base."""
    with _failing_to("list its images"):
        tags = {tag for image in client.images() for tag in image.get("RepoTags") or ()}
    return sorted((tag.rpartition(":")[2] for tag in tags if tag.startswith(reference(""))), reverse=True)


def remove(client: "docker.APIClient", image: str) -> None:
    with _failing_to(f"remove {image}"):
        client.remove_image(image)


def _build(
    client: "docker.APIClient", dockerfile: str, context: Path, tag: str, report: Report, **options: Any
) -> None:
    (context / "Dockerfile").write_bytes(dockerfile.encode())
    with context.with_suffix(".tar").open("w+b") as archive:
        trees.pack(context, archive)
        archive.seek(0)
        with _failing_to("build the image"):
            events = client.build(
                fileobj=archive, custom_context=True, tag=tag, rm=True, forcerm=True, decode=True, **options
            )
            _follow(events, report)


def _follow(events: Iterable[dict[str, Any]], report: Report) -> None:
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


def _python_of(client: "docker.APIClient", image: str) -> package_sets.Python:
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
def _container(client: "docker.APIClient", image: str) -> Iterator[str]:
    """One that never starts: the API shows an image's files in no other way."""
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
