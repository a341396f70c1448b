"""Takes, scales and compresses pictures of the screen."""

import ctypes
import time
import zlib
from collections.abc import Sequence

from stockade.desktop.driver.display_unsafe import Display
from stockade.desktop.driver.libraries_unsafe import Image, cairo, xlib

_Z_PIXMAP, _ALL_PLANES, _DEPTH = 2, 0xFFFF_FFFF, 24
_RGB24, _EXTEND_PAD = 1, 3
_LOOK_EVERY = 0.03
_HINT = b"Right-click for the browser and the terminal"


def grab(display: Display, region: Sequence[int]) -> bytes:
    """`region` is x, y, width and height. Each pixel is blue, green, red and an unused byte."""
    image = xlib.XGetImage(display.handle, display.root, *region, _ALL_PLANES, _Z_PIXMAP)
    if not image:
        raise OSError("the screen no longer has the size that it was given")
    pixels = ctypes.string_at(Image.from_address(image).data, region[2] * region[3] * 4)
    xlib.XDestroyImage(image)
    return pixels


def grab_when_still(display: Display, region: Sequence[int], still_for: float, deadline: float) -> bytes:
    pixels, changed_at = grab(display, region), time.monotonic()
    while time.monotonic() < min(changed_at + still_for, deadline):
        time.sleep(_LOOK_EVERY)
        if (latest := grab(display, region)) != pixels:
            pixels, changed_at = latest, time.monotonic()
    return pixels


def scaled(pixels: bytes, old: Sequence[int], new: Sequence[int]) -> bytes:
    if old == new:
        return pixels
    result = ctypes.create_string_buffer(new[0] * new[1] * 4)
    source = cairo.cairo_image_surface_create_for_data(pixels, _RGB24, *old, old[0] * 4)
    target = cairo.cairo_image_surface_create_for_data(result, _RGB24, *new, new[0] * 4)
    pen = cairo.cairo_create(target)
    cairo.cairo_scale(pen, new[0] / old[0], new[1] / old[1])
    cairo.cairo_set_source_surface(pen, source, 0, 0)
    cairo.cairo_pattern_set_extend(cairo.cairo_get_source(pen), _EXTEND_PAD)
    cairo.cairo_paint(pen)
    cairo.cairo_destroy(pen)
    cairo.cairo_surface_destroy(source)
    cairo.cairo_surface_destroy(target)
    return result.raw


def compressed(pixels: bytes, width: int) -> bytes:
    """What a PNG's IDAT chunk holds. The host writes the rest of the file."""
    rgb = bytearray(len(pixels) // 4 * 3)
    rgb[0::3], rgb[1::3], rgb[2::3] = pixels[2::4], pixels[1::4], pixels[0::4]
    view, length = memoryview(rgb), width * 3
    rows = (view[start : start + length] for start in range(0, len(rgb), length))
    return zlib.compress(b"\0".join([b"", *rows]), 2)  # each row starts with its filter: none


def paint_background(display: Display, size: Sequence[int]) -> None:
    """A model that is shown a blank screen cannot tell what to do with it."""
    pixmap = xlib.XCreatePixmap(display.handle, display.root, *size, _DEPTH)
    surface = cairo.cairo_xlib_surface_create(display.handle, pixmap, xlib.XDefaultVisual(display.handle, 0), *size)
    pen = cairo.cairo_create(surface)
    cairo.cairo_set_source_rgb(pen, 0.16, 0.22, 0.28)
    cairo.cairo_paint(pen)
    cairo.cairo_set_source_rgb(pen, 0.85, 0.88, 0.9)
    cairo.cairo_set_font_size(pen, size[0] / 60)
    cairo.cairo_move_to(pen, size[0] / 30, size[1] - size[0] / 30)
    cairo.cairo_show_text(pen, _HINT)
    cairo.cairo_destroy(pen)
    cairo.cairo_surface_destroy(surface)
    xlib.XSetWindowBackgroundPixmap(display.handle, display.root, pixmap)
    xlib.XClearWindow(display.handle, display.root)
