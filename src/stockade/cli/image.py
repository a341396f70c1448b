"""`stockade image`."""

import enum
import time
from typing import Annotated

import typer

from stockade.cli import exits, image_export

image_app = typer.Typer(
    name="image",
    help="Build the image that the container, gVisor and microVM backends run.",
    no_args_is_help=True,
    rich_markup_mode=None,
)


class Builder(enum.Enum):
    AUTO = "auto"
    DOCKER = "docker"
    PODMAN = "podman"
    MMDEBSTRAP = "mmdebstrap"


@image_app.command()
def build(
    dev: Annotated[bool, typer.Option("--dev", help="Add git, curl and a compiler.")] = False,
    desktop: Annotated[bool, typer.Option("--desktop", help="Add an X server, a terminal and a browser.")] = False,
    base: Annotated[
        str | None, typer.Option("--from", metavar="IMAGE", help="Add what the guest needs to a container image.")
    ] = None,
    tag: Annotated[str | None, typer.Option("--tag", metavar="NAME", help="The name to pass as `image`.")] = None,
    builder: Annotated[Builder, typer.Option("--with", help="What builds it.")] = Builder.AUTO,
    force: Annotated[bool, typer.Option("--force", help="Build again, with the latest of every package.")] = False,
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
def list_images(as_json: Annotated[bool, typer.Option("--json", help="Print one JSON list.")] = False) -> None:
    """Show the images that have been built."""
    with exits.reporting_failures(as_json) as printer:
        import msgspec

        from stockade.backends.images import store

        images = [(image, store.size_of(image)) for image in store.listing()]
        if as_json:
            printer.json([{**msgspec.structs.asdict(image), "size": size} for image, size in images])
            return
        if not images:
            printer.notice("There are no images. Build one with: stockade image build")
            return
        table = [("NAME", "ID", "BUILT", "WITH", "SIZE", "FROM")]
        for image, size in images:
            when = time.strftime("%Y-%m-%d %H:%M", time.localtime(image.built_at))
            room = "-" if size is None else f"{size >> 20} MiB"
            table.append((image.name, image.id, when, image.built_with, room, image.base or "-"))
        printer.table(table)


@image_app.command()
def remove(
    names: Annotated[list[str] | None, typer.Argument(metavar="[NAME]...", show_default=False)] = None,
    unused: Annotated[
        bool, typer.Option("--unused", help="Remove replaced builds, package sets and copies of folders.")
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


image_app.command()(image_export.export)
