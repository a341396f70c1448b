"""IPython's shell, fitted to a sandbox: no terminal, no history file, and displays sent to the supervisor."""

import base64
import json
import os
import subprocess
import sys
from typing import Any

from IPython.core import page
from IPython.core.displayhook import DisplayHook
from IPython.core.displaypub import DisplayPublisher
from IPython.core.interactiveshell import InteractiveShell
from traitlets.config import Config

from stockade.guest.python import streams
from stockade.guest.python.reporter import Reporter

INLINE_FIGURES = "module://matplotlib_inline.backend_inline"
_BINARY_FORMS = ("image/png", "image/jpeg", "image/gif", "image/webp", "application/pdf")
# For these the formatter would try a dozen rich forms, only to end at repr().
_PLAIN_TYPES = (int, bool, str, bytes)


class Shell(InteractiveShell):
    reporter: Reporter
    # An error that a magic such as %%capture or %run handled itself.
    shown_error: BaseException | None = None

    def forms_of(self, value: object) -> dict[str, bytes]:
        if type(value) in _PLAIN_TYPES:
            return _encoded({"text/plain": repr(value)})
        assert self.display_formatter is not None
        return _encoded(self.display_formatter.format(value)[0])

    def system(self, cmd: str) -> None:
        streams.flush()
        shell = "/bin/bash" if os.path.exists("/bin/bash") else "/bin/sh"
        env = {**os.environ, "MPLBACKEND": "Agg"}
        self.user_ns["_exit_code"] = subprocess.call([shell, "-c", self.var_expand(cmd, depth=1)], env=env)

    def showtraceback(self, exc_tuple: Any = None, *args: Any, **kwargs: Any) -> None:
        self.shown_error = exc_tuple[1] if exc_tuple else sys.exception()

    def showsyntaxerror(self, *args: Any, **kwargs: Any) -> None:
        self.shown_error = sys.exception()

    def showindentationerror(self) -> None:
        self.shown_error = sys.exception()

    def enable_gui(self, gui: str | None = None) -> None:
        """There is no event loop to join: figures are sent as images."""

    def init_virtualenv(self) -> None:
        """The interpreter already has the right packages."""


class _Publisher(DisplayPublisher):
    def publish(self, data: dict[str, Any], *args: Any, **kwargs: Any) -> None:
        Shell.instance().reporter.show(_encoded(data))

    def clear_output(self, wait: bool = False) -> None:
        """Results are a record, so nothing is taken back."""


class _NestedCellHook(DisplayHook):
    """Shows the value of a cell that a magic runs. Ordinary cells do not come through here."""

    def write_output_prompt(self) -> None:
        pass

    def write_format_data(self, format_dict: dict[str, Any], md_dict: Any = None) -> None:
        Shell.instance().reporter.show(_encoded(format_dict))


def create_shell(reporter: Reporter) -> Shell:
    config = Config()
    config.HistoryManager.enabled = False
    config.InteractiveShell.colors = "nocolor"
    config.InteractiveShell.separate_in = ""
    shell = Shell.instance(config=config, display_pub_class=_Publisher, displayhook_class=_NestedCellHook)
    shell.reporter = reporter
    shell.set_hook("show_in_pager", page.as_hook(lambda data, *_, **__: print(_plain(data))), 50)
    shell.user_ns.update(exit=sys.exit, quit=sys.exit)
    assert shell.display_formatter is not None
    shell.display_formatter.formatters["image/png"].for_type_by_name("matplotlib.figure", "Figure", _figure_png)
    return shell


def _figure_png(figure: Any) -> Any:
    from IPython.core.pylabtools import print_figure

    return print_figure(figure, "png")


def _plain(data: str | dict[str, str]) -> str:
    return data if isinstance(data, str) else data.get("text/plain", "")


def _encoded(forms: dict[str, Any]) -> dict[str, bytes]:
    encoded = {}
    for mime, data in forms.items():
        if isinstance(data, bytes):
            encoded[mime] = data
        elif isinstance(data, str) and mime in _BINARY_FORMS:
            encoded[mime] = base64.b64decode(data)
        elif isinstance(data, str) and not mime.endswith("json"):
            encoded[mime] = data.encode("utf-8", "backslashreplace")
        else:
            encoded[mime] = json.dumps(data, default=str).encode()
    return encoded
