"""Fits a kernel to what the E2B SDKs expect: its folder, and results that also come as data."""

import contextlib
import functools
import json
import os
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

from IPython.core.display_functions import display
from IPython.core.formatters import BaseFormatter

from stockade.guest.python.kernel import Shell
from stockade.guest.python.libraries import when_imported

# A result that is over `max_output` is dropped whole, so these extra forms are left out well before that.
_MOST_VALUES = 200_000
_SHARE_OF_OUTPUT = 4


class _AsJson(BaseFormatter):
    convert: Callable[[Any], object]

    def __call__(self, value: object) -> bytes | None:
        with contextlib.suppress(Exception):  # the usual forms must still be shown
            if self.enabled and (converted := self.convert(value)) is not None:
                text = json.dumps(converted, default=_plain).encode()
                return text if len(text) <= Shell.instance().reporter.max_output // _SHARE_OF_OUTPUT else None
        return None


def prepare(folder: str | None) -> None:
    """With no `folder`, it stays where it is."""
    if folder:
        with contextlib.suppress(OSError):  # it was there when the context was made
            os.chdir(folder)
            os.environ["PWD"] = folder
    if "stockade/table" in getattr(Shell.instance().display_formatter, "formatters", ()):  # it came in an image
        return
    sys.path[:] = ["", *(each for each in sys.path if each not in ("", "/workspace"))]
    formatters = Shell.instance().display_formatter
    assert formatters is not None
    for mime, convert in (("stockade/table", _table), ("stockade/chart", _chart), ("stockade/value", _value)):
        formatter = formatters.formatters[mime] = _AsJson()
        formatter.convert = convert
    when_imported("PIL.Image", _fit_pillow)


def _table(value: Any) -> object:
    if _is_instance(value, "pandas", "DataFrame") and value.size <= _MOST_VALUES:
        return {str(name): column.tolist() for name, column in value.items()}
    return None


def _chart(value: Any) -> object:
    if not _is_instance(value, "matplotlib.figure", "Figure"):
        return None
    from stockade.guest.python import charts

    return charts.of_figure(value)


def _value(value: Any) -> object:
    return value if isinstance(value, list | dict) and len(value) <= _MOST_VALUES else None


def _is_instance(value: object, module: str, name: str) -> bool:
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def _plain(value: Any) -> object:
    if type(value).__name__ in ("NAType", "NaTType"):
        return None
    if hasattr(value, "isoformat"):
        return value.isoformat()
    if type(value).__module__ == "numpy" and value.size <= _MOST_VALUES:
        return value.tolist()
    if type(value).__module__.partition(".")[0] in ("decimal", "datetime", "pandas", "uuid"):
        return str(value)
    raise TypeError


def _fit_pillow(module: ModuleType) -> None:
    """An image that a cell shows, or saves under a name, becomes a result."""
    save = module.Image.save

    @functools.wraps(save)
    def save_and_show(image: Any, fp: Any, *args: Any, **options: Any) -> None:
        save(image, fp, *args, **options)
        if isinstance(fp, str | os.PathLike) and sys._getframe(1).f_globals.get("__name__") == "__main__":
            display(image)

    module.Image.save = save_and_show
    module.Image.show = lambda image, title=None: display(image)
