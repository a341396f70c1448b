"""Builds and removes named images.

The builder is an engine that answers, or else mmdebstrap, which needs Debian's packages but no engine and no registry.
"""

import collections
import contextlib
import os
import re
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Literal

from stockade.backends.images import definition, engines, package_sets, store, trees
from stockade.backends.images.definition import Recipe
from stockade.backends.images.engines import Progress
from stockade.backends.shared import engine
from stockade.errors import BackendUnavailable, InvalidArgument

Builder = Literal["auto", "docker", "podman", "mmdebstrap"]

# Only Linux has backends that run a folder, so only there is one exported from an engine.
_EXPORTS = sys.platform == "linux"
_REFERENCE = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.:/@-]*")
_SETUP = f'PATH=$PATH:/usr/sbin chroot "$1" /usr/bin/env -i PATH={definition.PATH} sh -ec "$STOCKADE_SETUP"'
# A microVM's copies of an image. Their names do not say of which, so all go; each is made again when next needed.
_MICROVM_COPIES = ("derived/disk-*", "derived/snapshot-*")


def build(
    recipe: Recipe, name: str | None, builder: Builder, report: Progress, *, force: bool = False
) -> tuple[store.Image, bool]:
    """Returns the image, and whether it is new. The one that it replaces stays, for the sandboxes running on it."""
    name = _usual_name(recipe) if name is None else name
    _check(recipe, name, builder)
    with store.locked_scratch(f"{name}-name") as scratch:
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
                _build_in(client, recipe, image_id, root, report, force)
            return _keep(recipe, name, image_id, digest, kind, root), True
        _fall_back(recipe, builder, problems, report)
        _build_with_mmdebstrap(recipe, root, scratch, report)
        return _keep(recipe, name, image_id, recipe.digest(), "mmdebstrap", root), True


def build_default(kind: engine.Kind, host: str | None, report: Progress) -> None:
    """With one engine. A name that stands already keeps its id, so that two engines do not undo each other's build."""
    recipe = Recipe()
    with store.locked_scratch(f"{store.DEFAULT}-name") as scratch, engine.connect(kind, host) as client:
        client.timeout = engines.TIMEOUT
        earlier = store.find(store.DEFAULT)
        if earlier and _is_whole(earlier, client):  # `stockade image build` was at work
            return
        image_id, root = earlier.id if earlier else store.new_id(), scratch / "root"
        engines.obtain(client, definition.BASE_IMAGE, report)
        _build_in(client, recipe, image_id, root, report, force=False)
        _keep(recipe, store.DEFAULT, image_id, recipe.digest(), kind, root)


def _build_in(client: engine.Client, recipe: Recipe, image_id: str, root: Path, report: Progress, force: bool) -> None:
    engines.build(client, recipe, image_id, root.parent, report, force=force)
    if _EXPORTS:
        report("Exporting the root filesystem")
        _export(client, engines.reference(image_id), root)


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
    recipe: Recipe, builder: Builder, problems: list[str], report: Progress, force: bool
) -> Iterator[tuple[str, engine.Client, str]]:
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


def _fall_back(recipe: Recipe, builder: Builder, problems: list[str], report: Progress) -> None:
    """Raises the engines' problems, unless mmdebstrap may build the image in their place."""
    problems = list(dict.fromkeys(problems))
    if recipe.base or builder in engines.KINDS:
        raise BackendUnavailable(" ".join(problems))
    if builder == "auto" and not shutil.which("mmdebstrap"):
        cure = ["Or build without an engine, after: apt-get install mmdebstrap"] if _EXPORTS else []
        raise BackendUnavailable(" ".join(problems + cure))
    for problem in problems:
        report(problem)
    report("Building with mmdebstrap")


def _export(client: engine.Client, reference: str, root: Path) -> None:
    try:
        engines.export_root(client, reference, root, root.parent)
    except BaseException:
        with contextlib.suppress(BackendUnavailable):  # no name stands for it, so nothing else would remove it
            engines.remove(client, reference)
        raise


def _is_whole(image: store.Image, client: engine.Client) -> bool:
    if _EXPORTS:
        return (store.folder() / image.id).is_dir()
    return engines.find(client, engines.reference(image.id)) is not None


def _keep(recipe: Recipe, name: str, image_id: str, digest: str, built_with: str, root: Path) -> store.Image:
    image = store.Image(name, image_id, digest, built_with, time.time(), recipe.base, recipe.dev, recipe.desktop)
    if root.is_dir():
        root.rename(store.folder() / image.id)
    store.save(image, root.parent)
    return image


def _build_with_mmdebstrap(recipe: Recipe, root: Path, scratch: Path, report: Progress) -> None:
    with (scratch / "system.tar").open("w+b") as archive:
        _run_mmdebstrap(recipe, archive.fileno(), report)
        report("Unpacking the system")
        archive.seek(0)
        trees.unpack(archive, root)
    trees.add_standard_files(root)
    report("Installing and compiling the Python packages")
    package_sets.put_into(root, recipe.python_packages, scratch, from_debian=True)


def _run_mmdebstrap(recipe: Recipe, output: int, report: Progress) -> None:
    if not (program := shutil.which("mmdebstrap")):
        raise BackendUnavailable("mmdebstrap is not installed. Install it with: apt-get install mmdebstrap")
    options = ["--variant=essential", "--format=tar", f"--include={','.join(recipe.system_packages)}"]
    mirror = [chosen] if (chosen := os.environ.get("STOCKADE_DEBIAN_MIRROR")) else []
    last_lines: collections.deque[str] = collections.deque(maxlen=8)
    with subprocess.Popen(
        [program, *options, f"--customize-hook={_SETUP}", "--", definition.DEBIAN_RELEASE, "-", *mirror],
        env={**os.environ, "STOCKADE_SETUP": recipe.setup_script()},
        stdin=subprocess.DEVNULL,
        stdout=output,
        stderr=subprocess.PIPE,
        text=True,
        errors="replace",
        umask=0o022,
        process_group=0,
    ) as process:
        try:
            for line in process.stderr or ():
                last_lines.append(line.strip())
                if line.startswith("I: ") and _SETUP not in line:
                    report(f"mmdebstrap: {line[3:].strip()}")
        except BaseException:
            os.killpg(process.pid, signal.SIGINT)  # not SIGKILL: it has mounts to undo
            process.communicate()
            raise
    if process.returncode:
        raise BackendUnavailable(
            "mmdebstrap failed. It needs a Debian mirror (STOCKADE_DEBIAN_MIRROR names another), and either root or "
            "the uidmap package and a line in /etc/subuid. It said:\n" + "\n".join(last_lines)
        )


def remove(name: str, report: Progress) -> None:
    """Removes the image and all that was made from it, from this host and from the engines that answer."""
    if not (image := store.find(name)):
        raise InvalidArgument(f"There is no image named {name!r}. `stockade image list` shows those there are.")
    with store.locked_scratch(f"{name}-name"):
        store.retire(name)
    _sweep(lambda image_id: store.base_of(image_id) == image.id, report)


def remove_unused(report: Progress) -> None:
    """Replaced builds, package sets and copies of folders. The last two are made again when next asked for."""
    named = {image.id for image in store.listing()}
    ours = named | {store.base_of(each) for each in (*store.retired(), *store.roots())}
    # An engine may also hold the images of another STOCKADE_HOME.
    _sweep(lambda image_id: image_id not in named and store.base_of(image_id) in ours, report)


def _sweep(is_unwanted: Callable[[str], bool], report: Progress) -> None:
    engines_are_clear = _sweep_engines(is_unwanted, report)
    unwanted = [store.folder() / image_id for image_id in filter(is_unwanted, store.roots())]
    if unwanted:
        unwanted += [path for pattern in _MICROVM_COPIES for path in store.folder().glob(pattern)]
    with store.locked_scratch("removal") as scratch:
        for path in unwanted:
            with contextlib.suppress(FileNotFoundError):
                path.rename(scratch / path.name)  # moved first, so that nobody finds half of it
    if engines_are_clear:
        for image_id in filter(is_unwanted, store.retired()):
            store.forget(image_id)


def _sweep_engines(is_unwanted: Callable[[str], bool], report: Progress) -> bool:
    is_clear = True
    for kind in engines.KINDS:
        try:
            client = engine.connect(kind)
        except BackendUnavailable:
            continue
        with client:
            for image_id in filter(is_unwanted, engines.image_ids(client)):
                try:
                    engines.remove(client, engines.reference(image_id))
                except BackendUnavailable as error:
                    report(f"{error}. Once it is out of use, run: stockade image remove --unused")
                    is_clear = False
    return is_clear
