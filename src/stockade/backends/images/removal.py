"""Removes images, and all that was made from them, from this host and from the engines that answer."""

import contextlib
from collections.abc import Callable, Iterator
from pathlib import Path

from stockade.backends.docker import engine
from stockade.backends.images import engines, store
from stockade.backends.images.engines import Report
from stockade.errors import BackendUnavailable, InvalidArgument


def remove(name: str, report: Report) -> None:
    if not (image := store.find(name)):
        raise InvalidArgument(f"There is no image named {name!r}. `stockade image list` shows those there are.")
    with store.workshop(f"name-{name}"):
        store.retire(name)
    _sweep(lambda image_id: store.base_of(image_id) == image.id, report)


def remove_unused(report: Report) -> None:
    """Replaced builds, package sets and copies of folders. The last two are made again when next asked for."""
    named = {image.id for image in store.listing()}
    ours = named | {store.base_of(each) for each in (*store.retired(), *store.roots())}
    # An engine may also hold the images of another STOCKADE_HOME.
    _sweep(lambda image_id: image_id not in named and store.base_of(image_id) in ours, report)


def _sweep(is_doomed: Callable[[str], bool], report: Report) -> None:
    engines_are_clear = _sweep_engines(is_doomed, report)
    for image_id in filter(is_doomed, store.roots()):
        # Moved first, so that nobody finds half a root filesystem.
        with store.workshop(image_id) as scratch, contextlib.suppress(FileNotFoundError):
            for number, path in enumerate([store.folder() / image_id, *_derived_from(image_id)]):
                path.rename(scratch / str(number))
    if engines_are_clear:
        for image_id in filter(is_doomed, store.retired()):
            store.forget(image_id)


def _sweep_engines(is_doomed: Callable[[str], bool], report: Report) -> bool:
    is_clear = True
    for kind in engines.KINDS:
        try:
            client = engine.connect(kind)
        except BackendUnavailable:
            continue
        with client:
            for image_id in filter(is_doomed, engines.image_ids(client)):
                try:
                    engines.remove(client, engines.reference(image_id))
                except BackendUnavailable as error:
                    report(f"{error}. Once it is out of use, run: stockade image remove --unused")
                    is_clear = False
    return is_clear


def _derived_from(image_id: str, folder: Path | None = None) -> Iterator[Path]:
    folder = folder or store.folder() / "derived"
    for path in list(folder.glob("*")):
        if image_id in path.name:
            yield path
        elif folder.name == "derived" and not path.is_symlink():  # a backend may keep a folder of its own
            yield from _derived_from(image_id, path)
