"""The viewer's files: our page, and the host's copy of noVNC. None of them ever comes from a sandbox."""

import functools
import os
import re
from pathlib import Path
from typing import NamedTuple

from stockade.errors import BackendUnavailable

HEADERS = {
    # noVNC makes its cursor from a data: URL.
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; img-src data:; "
    "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'self'",
    "Cache-Control": "no-store",
    "Cross-Origin-Opener-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
}

_OWN = {"": "index.html", "viewer.js": "viewer.js", "viewer.css": "viewer.css"}
_TYPES = {".html": "text/html", ".js": "text/javascript", ".css": "text/css"}
_IN_NOVNC = re.compile(r"novnc/((?:core|vendor)(?:/[\w-]{1,40}){1,6}\.js)", re.ASCII)
_USUAL_PLACES = ("/usr/share/novnc", "/usr/share/webapps/novnc", "/usr/local/share/novnc")


class Asset(NamedTuple):
    body: bytes
    content_type: str


def find(path: str) -> Asset | None:
    """`path` is what follows the view's own URL, which is the page."""
    novnc = novnc_folder()
    if path in _OWN:
        return _read(Path(__file__).with_name("page") / _OWN[path])
    if (match := _IN_NOVNC.fullmatch(path)) and (novnc / match[1]).is_file():
        return _read(novnc / match[1])
    return None


def novnc_folder() -> Path:
    chosen = os.environ.get("STOCKADE_NOVNC")
    for folder in map(Path, [chosen] if chosen else _USUAL_PLACES):
        if (folder / "core/rfb.js").is_file():
            return folder
    where = f"{chosen}, which STOCKADE_NOVNC names," if chosen else "this host"
    raise BackendUnavailable(
        f"The live view needs noVNC, and {where} does not have it. "
        "Run `apt-get install novnc`, or set STOCKADE_NOVNC to an unpacked release of it (1.3 or later)."
    )


@functools.cache
def _read(file: Path) -> Asset:
    return Asset(file.read_bytes(), f"{_TYPES[file.suffix]}; charset=utf-8")
