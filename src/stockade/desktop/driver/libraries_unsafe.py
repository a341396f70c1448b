"""The calls that the driver makes into Xlib, XTEST and cairo, which the desktop's programs bring with them."""

import ctypes
from ctypes import c_char_p, c_double, c_int, c_long, c_uint, c_ulong, c_void_p
from typing import Any

_TYPES: dict[str, Any] = {"p": c_void_p, "i": c_int, "u": c_uint, "l": c_long, "x": c_ulong, "d": c_double}
_TYPES |= {"s": c_char_p, "-": None}


class Image(ctypes.Structure):
    """The start of an XImage."""

    _fields_ = (*((name, c_int) for name in ("width", "height", "xoffset", "format")), ("data", c_void_p))


class Event(ctypes.Structure):
    """An XClientMessageEvent, with the room that any XEvent takes. Others start alike, as far as `window`."""

    _fields_ = (
        *(("type", c_int), ("serial", c_ulong), ("send_event", c_int), ("display", c_void_p), ("window", c_ulong)),
        *(("message_type", c_ulong), ("format", c_int), ("data", c_long * 24)),
    )


def _load(name: str, signatures: str) -> Any:
    """Each signature is `name:result:arguments`, in the letters of _TYPES."""
    library = ctypes.CDLL(name)
    for signature in signatures.split():
        symbol, result, arguments = signature.split(":")
        function = getattr(library, symbol)
        function.restype, function.argtypes = _TYPES[result], [_TYPES[each] for each in arguments]
    return library


xlib = _load(
    "libX11.so.6",
    """XOpenDisplay:p:s XConnectionNumber:i:p XDefaultRootWindow:x:p XDefaultVisual:p:pi XSetErrorHandler:p:p
    XSync:i:pi XPending:i:p XNextEvent:i:pp XSendEvent:i:pxilp XSelectInput:i:pxl XFree:i:p XChangeProperty:i:pxxxiisi
    XInternAtom:x:psi XGetWindowProperty:i:pxxllixppppp XCreateSimpleWindow:x:pxiiuuuxx XQueryPointer:i:pxppppppp
    XGetImage:p:pxiiuuxi XDestroyImage:i:p XCreatePixmap:x:pxuuu XSetWindowBackgroundPixmap:i:pxx XClearWindow:i:px
    XDisplayKeycodes:i:ppp XGetKeyboardMapping:p:puip XChangeKeyboardMapping:i:piipi XQueryKeymap:i:pp
    XDestroyWindow:i:px""",
)
xtest = _load("libXtst.so.6", "XTestFakeKeyEvent:i:puix XTestFakeButtonEvent:i:puix XTestFakeMotionEvent:i:piiix")
cairo = _load(
    "libcairo.so.2",
    """cairo_image_surface_create_for_data:p:piiii cairo_xlib_surface_create:p:pxpii cairo_surface_destroy:-:p
    cairo_create:p:p cairo_destroy:-:p cairo_scale:-:pdd cairo_set_source_surface:-:ppdd cairo_get_source:p:p
    cairo_pattern_set_extend:-:pi cairo_paint:-:p cairo_set_source_rgb:-:pddd cairo_set_font_size:-:pd
    cairo_move_to:-:pdd cairo_show_text:-:ps""",
)

# A window may close at any moment, and Xlib's own handler would end the process for having asked about it.
_ignore_error = ctypes.CFUNCTYPE(c_int, c_void_p, c_void_p)(lambda display, error: 0)
xlib.XSetErrorHandler(_ignore_error)
