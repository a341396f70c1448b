"""Turns a sandbox's `image` and `packages` into a folder or an engine's image, and caches what it derives.

Everything in this package blocks, and any process may call it at any time.
"""

import logging
import os
import threading
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from stockade.backends.images import building, definition, engines, package_sets, store, trees
from stockade.backends.shared import packages as host_packages
from stockade.backends.shared.engine import Client, Kind
from stockade.errors import BackendUnavailable, PolicyError

_logger = logging.getLogger("stockade")
_first_use: dict[int, threading.Lock] = {}  # by process, since a forked child may find its parent's held


def rootfs(image: str | None, packages: Sequence[str] | None) -> Path:
    """A root filesystem to mount read-only. Its folder's name changes whenever its content does.

    `image` is None for the default, a name from `stockade image list`, or the absolute path of a folder.
    """
    base = _copy_of(image) if image and os.path.isabs(image) else _built_root(image)
    if packages is None:
        return base
    if not trees.inside(base, definition.PYTHON_FACTS).is_file():
        raise _cannot_take_packages(image)

    def derive(root: Path, scratch: Path) -> None:
        trees.clone(base, root, share=True, without=trees.entry(base, definition.SITE_PACKAGES))
        package_sets.put_into(root, packages, scratch)

    return _cached(_derived_id(base.name, packages), derive)


def in_engine(client: Client, image: str | None, packages: Sequence[str] | None) -> str:
    """The reference to run. An `image` that rootfs() does not know is the engine's own, and comes back as it is."""
    if image and os.path.isabs(image):
        image_id = _copy_of(image).name
    elif built := store.find(store.DEFAULT if image is None else image):
        image_id = built.id
    elif image is None or image in store.USUAL_NAMES:
        raise store.not_built(image or store.DEFAULT)
    elif packages is not None:
        raise _cannot_take_packages(image)
    else:
        return image

    def send(scratch: Path) -> None:
        if not (root := store.folder() / image_id).is_dir():
            raise _elsewhere(image or store.DEFAULT, "is not in this engine")
        engines.import_root(client, root, engines.reference(image_id), scratch)

    base = _cached_in(client, image_id, send)
    if packages is None:
        return base
    derived = _derived_id(image_id, packages)
    return _cached_in(
        client, derived, lambda scratch: engines.add_packages(client, base, packages, derived, scratch, lambda _: None)
    )


def ensure_default(kind: Kind, host: str | None, client: Client) -> None:
    """Builds the default image with this engine if it never was, or if an engine had the only copy and this lacks it.

    Of the sandboxes that start together, in any process, one builds and the others wait.
    """
    if _has_default(client):
        return
    start = time.monotonic()

    def report(step: str) -> None:
        _logger.warning("Stockade: [%3.0f s] %s", time.monotonic() - start, step)

    # The threads' own lock, so that a hundred sandboxes do not each say that they wait.
    with (
        _first_use.setdefault(os.getpid(), threading.Lock()),
        store.locked_scratch("first-use", lambda: report("Another process is building the default image.")),
    ):
        if _has_default(client):
            return
        report("Building the default image. This takes a few minutes, once.")
        try:
            building.build_default(kind, host, report)
        except (BackendUnavailable, PolicyError) as error:
            raise BackendUnavailable(f"{error}\n{store.not_built(store.DEFAULT)}") from error
        report("The default image is built.")


def _has_default(client: Client) -> bool:
    if not (built := store.find(store.DEFAULT)):
        return False
    is_the_users_own = bool(built.base or built.dev or built.desktop)
    if is_the_users_own or (store.folder() / built.id).is_dir():
        return True
    return engines.find(client, engines.reference(built.id)) is not None


def _built_root(image: str | None) -> Path:
    name = store.DEFAULT if image is None else image
    if not store.is_name(name):
        raise BackendUnavailable(
            f"image: {name!r} is neither a name from `stockade image list` nor the absolute path of a folder. "
            f"To use a container image here, run: stockade image build --from {name} --tag NAME"
        )
    if not (built := store.find(name)):
        raise store.not_built(name)
    if not (root := store.folder() / built.id).is_dir():
        raise _elsewhere(name, "has no root filesystem on this host")
    return root


def _copy_of(folder: str) -> Path:
    """A copy cannot change under a running sandbox, and can be given mount points without touching the original."""
    source = Path(os.path.realpath(folder))
    if Path(os.path.realpath(store.folder())).is_relative_to(source):
        raise BackendUnavailable(f"image: {folder} holds Stockade's own cache. Name a root filesystem of its own.")
    try:
        if not any(trees.inside(source, f"{each}/python").is_file() for each in definition.PATH.split(":")):
            raise BackendUnavailable(f"image: {folder} is not a root filesystem with `python` in {definition.PATH}.")
        files = [(found.path, found.stat(follow_symlinks=False)) for found in trees.walk(source)]
    except OSError as error:
        raise BackendUnavailable(f"image: cannot read all of {folder}: {error}.") from error

    def copy(root: Path, scratch: Path) -> None:
        trees.clone(source, root, share=False)
        trees.add_standard_files(root)

    state = [(path, status.st_mode, status.st_size, status.st_mtime_ns) for path, status in files]
    return _cached(f"folder{definition.digest_of(state)}", copy)


def _cached(image_id: str, make: Callable[[Path, Path], None]) -> Path:
    root = store.folder() / image_id
    if not root.is_dir():
        with store.locked_scratch(image_id) as scratch:
            if not root.is_dir():
                make(scratch / "root", scratch)
                (scratch / "root").rename(root)
    return root


def _cached_in(client: Client, image_id: str, make: Callable[[Path], None]) -> str:
    reference = engines.reference(image_id)
    if not engines.find(client, reference):
        with store.locked_scratch(f"engine-{image_id}") as scratch:
            if not engines.find(client, reference):
                make(scratch)
    return reference


def _derived_id(image_id: str, packages: Sequence[str]) -> str:
    return f"{image_id}-{definition.digest_of(sorted(set(packages)), host_packages.FOR_THE_GUEST)}"


def _elsewhere(name: str, problem: str) -> BackendUnavailable:
    return BackendUnavailable(f"The {name!r} image {problem}. Build it again with: {store.build_command(name)}")


def _cannot_take_packages(image: str | None) -> PolicyError:
    return PolicyError(
        f"packages: Stockade did not build {image}, so it cannot replace its packages. Install them in that image, "
        "or make one that can take them with: stockade image build --from IMAGE --tag NAME"
    )
