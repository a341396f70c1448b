"""Builds a named image with whichever builder this host has."""

import contextlib
import re
import shutil
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from stockade.backends.images import debootstrap, definition, engines, store
from stockade.backends.images.definition import Recipe
from stockade.backends.images.engines import Report
from stockade.backends.shared import engine
from stockade.errors import BackendUnavailable, InvalidArgument

if TYPE_CHECKING:
    import docker

Builder = Literal["auto", "docker", "podman", "mmdebstrap"]

# Only Linux has the backends that take a folder.
_EXPORTS = sys.platform == "linux"
_REFERENCE = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.:/@-]*")


def build(
    recipe: Recipe, name: str | None, builder: Builder, report: Report, *, force: bool = False
) -> tuple[store.Image, bool]:
    """Returns the image, and whether it is new. The one that it replaces stays, for the sandboxes running on it."""
    name = _usual_name(recipe) if name is None else name
    _check(recipe, name, builder)
    with store.workshop(f"{name}-name") as scratch:
        earlier = None if force else store.find(name)
        if earlier and earlier.recipe == recipe.digest() and (store.folder() / earlier.id).is_dir():
            return earlier, False
        image_id, root = store.new_id(), scratch / "root"
        problems: list[str] = []
        for kind, client, base_id in _engines_with_base(recipe, builder, problems, report, force):
            with client:
                digest = recipe.digest(base_id if recipe.base else "")
                if earlier and earlier.recipe == digest and _is_whole(earlier, client):
                    return earlier, False
                report(f"Building with {kind}")
                engines.build(client, recipe, image_id, scratch, report, force=force)
                if _EXPORTS:
                    report("Exporting the root filesystem")
                    _export(client, engines.reference(image_id), root)
            return _keep(_record(name, image_id, digest, kind, recipe), root), True
        _fall_back(recipe, builder, problems, report)
        debootstrap.build(recipe, root, scratch, report)
        return _keep(_record(name, image_id, recipe.digest(), "mmdebstrap", recipe), root), True


def _record(name: str, image_id: str, digest: str, built_with: str, recipe: Recipe) -> store.Image:
    return store.Image(name, image_id, digest, built_with, time.time(), recipe.base, recipe.dev, recipe.desktop)


def _usual_name(recipe: Recipe) -> str:
    if not recipe.base:
        return store.DESKTOP if recipe.desktop else store.DEV if recipe.dev else store.DEFAULT
    # Never the base's own name, which must go on meaning the engine's latest image of that name.
    stem = re.sub(r"[^a-z0-9_.]+", "-", recipe.base.partition("@")[0].rpartition("/")[2].lower())
    return f"from-{stem[: 47 if recipe.desktop else 50]}{'-dev' * recipe.dev}{'-desktop' * recipe.desktop}"


def _check(recipe: Recipe, name: str, builder: Builder) -> None:
    if recipe.base is not None and not _REFERENCE.fullmatch(recipe.base):
        raise InvalidArgument(f"--from takes a container image, such as python:3.12-slim, not {recipe.base!r}.")
    if recipe.base and builder == "mmdebstrap":
        raise InvalidArgument("--from needs the engine that holds the image. Use --with docker or --with podman.")
    if not store.is_name(name):
        raise InvalidArgument(
            f"--tag takes up to 64 lower-case letters, digits and '_.-', starting with a letter or digit, not {name!r}."
        )


def _engines_with_base(
    recipe: Recipe, builder: Builder, problems: list[str], report: Report, force: bool
) -> "Iterator[tuple[str, docker.APIClient, str]]":
    """Those that answer and have, or can pull, the base image. The others' reasons go to `problems`."""
    for kind in engines.KINDS:
        if builder not in ("auto", kind):
            continue
        client = None
        try:
            client = engine.connect(kind)
            client.timeout = engines.TIMEOUT  # an engine is silent while it prepares an export
            # A user's image may exist nowhere else, so only ours is pulled again.
            refresh = force and not recipe.base
            base_id = engines.obtain(client, recipe.base or definition.BASE_IMAGE, report, refresh=refresh)
        except BackendUnavailable as error:
            problems.append(str(error))
            if client:
                client.close()
        else:
            yield kind, client, base_id


def _fall_back(recipe: Recipe, builder: Builder, problems: list[str], report: Report) -> None:
    """Raises unless mmdebstrap is to do it."""
    problems = list(dict.fromkeys(problems))
    if recipe.base or builder in engines.KINDS:
        raise BackendUnavailable(" ".join(problems))
    if builder == "auto" and not shutil.which("mmdebstrap"):
        cure = ["Or build without an engine, after: apt-get install mmdebstrap"] if _EXPORTS else []
        raise BackendUnavailable(" ".join(problems + cure))
    for problem in problems:
        report(problem)
    report("Building with mmdebstrap")


def _export(client: "docker.APIClient", reference: str, root: Path) -> None:
    try:
        engines.export_root(client, reference, root, root.parent)
    except BaseException:
        with contextlib.suppress(BackendUnavailable):  # no name stands for it, so nothing else would remove it
            engines.remove(client, reference)
        raise


def _is_whole(image: store.Image, client: "docker.APIClient") -> bool:
    if _EXPORTS:
        return (store.folder() / image.id).is_dir()
    return engines.find(client, engines.reference(image.id)) is not None


def _keep(image: store.Image, root: Path) -> store.Image:
    if root.is_dir():
        root.rename(store.folder() / image.id)
    store.save(image, root.parent)
    return image
