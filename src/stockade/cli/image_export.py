"""`stockade image export`."""

import os
import re
import sys
from typing import Annotated

import typer

from stockade.cli import exits

_TAGGED = re.compile(r"[a-z0-9][a-z0-9_.:/-]*:\w[\w.-]{0,127}", re.ASCII)


def export(
    file: Annotated[str, typer.Argument(metavar="FILE", help="The archive to make, or - for stdout.")],
    name: Annotated[str, typer.Option("--image", metavar="NAME", help="One of `stockade image list`.")] = "default",
    reference: Annotated[
        str | None, typer.Option("--as", metavar="REPOSITORY:TAG", help="Its name in the archive.")
    ] = None,
) -> None:
    """Write an image as `docker save` would, to push to a registry or load on a cluster's nodes."""
    with exits.reporting_failures() as printer:
        from stockade.backends.images import engines, rootfs, store

        if not store.is_name(name):
            raise exits.UsageError(f"--image takes a name from `stockade image list`, not {name!r}.")
        reference = reference or engines.reference(name)
        if not _TAGGED.fullmatch(reference):
            raise exits.UsageError(f"--as takes a name such as registry.example/stockade:default, not {reference!r}.")
        root = rootfs(name, None)
        if file == "-":
            if sys.stdout.isatty():
                raise exits.UsageError("An archive is not for a terminal. Name a file, or add a pipe.")
            engines.write_archive(root, reference, sys.stdout.buffer)
            return
        if os.path.lexists(file):
            raise exits.UsageError(f"{file} exists already. Remove it, or name another file.")
        with open(file, "xb") as output:
            try:
                engines.write_archive(root, reference, output)
            except BaseException:
                output.close()
                os.unlink(file)
                raise
        printer.notice(f"Wrote {reference} to {file}.")
