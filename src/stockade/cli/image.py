"""`stockade image`."""

import enum
import os
import re
import sys
import time
from typing import Annotated

import typer

from stockade.cli import exits
from stockade.cli.flags import JsonList, command_group, flag

_TAGGED = re.compile(r"[a-z0-9][a-z0-9_.:/-]*:\w[\w.-]{0,127}", re.ASCII)

image_app = command_group("Build the image that the container, gVisor and microVM backends run.")


class Builder(enum.Enum):
    AUTO = "auto"
    DOCKER = "docker"
    PODMAN = "podman"
    MMDEBSTRAP = "mmdebstrap"


@image_app.command()
def build(
    dev: Annotated[bool, flag("--dev", None, "Add git, curl and a compiler.")] = False,
    desktop: Annotated[bool, flag("--desktop", None, "Add an X server, a terminal and a browser.")] = False,
    base: Annotated[str | None, flag("--from", "IMAGE", "Add what the guest needs to a container image.")] = None,
    tag: Annotated[str | None, flag("--tag", "NAME", "The name to pass as `image`.")] = None,
    builder: Annotated[Builder, typer.Option("--with", help="What builds it.")] = Builder.AUTO,
    force: Annotated[bool, flag("--force", None, "Build again, with the latest of every package.")] = False,
) -> None:
    """Build an image, unless it is up to date, and print its name."""
    with exits.reporting_failures() as printer:
        from stockade.backends.images import building, definition

        start = time.monotonic()

        def report(step: str) -> None:
            printer.notice(f"[{time.monotonic() - start:3.0f} s] {step}")

        recipe = definition.Recipe(dev, base, desktop)
        image, is_new = building.build(recipe, tag, builder.value, report, force=force)
        if is_new:
            report(f"Built {image.name} ({image.id}).")
        else:
            printer.notice(f"{image.name} ({image.id}) is up to date. --force builds it again.")
        printer.stdout.write_line(image.name)


@image_app.command("list")
def list_images(as_json: JsonList = False) -> None:
    """Show the images that have been built."""
    with exits.reporting_failures(as_json) as printer:
        import msgspec

        from stockade.backends.images import store

        images = [(image, store.size_of(image)) for image in store.listing()]
        if as_json:
            printer.json([{**msgspec.structs.asdict(image), "size": size} for image, size in images])
            return
        rows = []
        for image, size in images:
            when = time.strftime("%Y-%m-%d %H:%M", time.localtime(image.built_at))
            room = "-" if size is None else f"{size >> 20} MiB"
            rows.append((image.name, image.id, when, image.built_with, room, image.base or "-"))
        headings = "NAME", "ID", "BUILT", "WITH", "SIZE", "FROM"
        printer.table(headings, rows, "There are no images. Build one with: stockade image build")


@image_app.command()
def remove(
    names: Annotated[list[str] | None, typer.Argument(metavar="[NAME]...", show_default=False)] = None,
    unused: Annotated[
        bool, flag("--unused", None, "Remove replaced builds, package sets and copies of folders.")
    ] = False,
) -> None:
    """Remove images and all that was made from them. Close the sandboxes that run on them first."""
    with exits.reporting_failures() as printer:
        from stockade.backends.images import building

        if not names and not unused:
            raise exits.UsageError("Name an image from `stockade image list`, or pass --unused.")
        for name in dict.fromkeys(names or ()):
            building.remove(name, printer.notice)
            printer.notice(f"Removed {name}.")
        if unused:
            building.remove_unused(printer.notice)
            printer.notice("Removed what no name stands for.")


@image_app.command()
def export(
    file: Annotated[str, typer.Argument(metavar="FILE", help="The archive to make, or - for stdout.")],
    name: Annotated[str, typer.Option("--image", metavar="NAME", help="One of `stockade image list`.")] = "default",
    reference: Annotated[str | None, flag("--as", "REPOSITORY:TAG", "Its name in the archive.")] = None,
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
