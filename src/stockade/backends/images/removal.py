"""Removes images, and all that was made from them, from this host and from the engines that answer."""

import contextlib
from collections.abc import Callable

from stockade.backends.images import engines, store
from stockade.backends.images.engines import Report
from stockade.backends.shared import engine
from stockade.errors import BackendUnavailable, InvalidArgument

# A microVM's copies of an image. Their names do not say of which, so all go; each is made again when next needed.
_COPIES = ("derived/disk-*", "derived/snapshot-*")


def remove(name: str, report: Report) -> None:
    if not (image := store.find(name)):
        raise InvalidArgument(f"There is no image named {name!r}. `stockade image list` shows those there are.")
    with store.workshop(f"{name}-name"):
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
    doomed = [store.folder() / image_id for image_id in filter(is_doomed, store.roots())]
    if doomed:
        doomed += [path for pattern in _COPIES for path in store.folder().glob(pattern)]
    with store.workshop("removal") as scratch:
        for path in doomed:
            with contextlib.suppress(FileNotFoundError):
                path.rename(scratch / path.name)  # moved first, so that nobody finds half of it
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
