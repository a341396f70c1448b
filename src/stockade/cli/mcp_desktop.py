"""The flags of `stockade mcp --desktop`."""

import re
from typing import NamedTuple

from stockade.cli.exits import UsageError
from stockade.desktop import geometry
from stockade.desktop.view import assets
from stockade.errors import require_extra


class Screen(NamedTuple):
    size: geometry.Size
    is_watched: bool


def read_flags(desktop: bool, size: str | None, watch: bool) -> Screen | None:
    if not desktop:
        if size is not None or watch:
            raise UsageError("--size and --watch go only with --desktop.")
        return None
    if watch:  # or it would fail only at a client's first call
        require_extra("websockets", "desktop")
        assets.novnc_folder()
    if size is None:
        return Screen(geometry.USUAL_SIZE, watch)
    if not (match := re.fullmatch(r"([0-9]{1,9})[xX]([0-9]{1,9})", size)):
        raise UsageError(f"--size {size}: expected WIDTHxHEIGHT, such as 1280x800.")
    return Screen(geometry.screen_size((int(match[1]), int(match[2]))), watch)
