"""Fits libraries to cells, each as it is imported, since importing them here would slow every kernel."""

import contextlib
import functools
import os
import sys
from collections.abc import Callable, Mapping, Sequence
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

from stockade.linux.descriptors import read_whole
from stockade.protocol.well_known import FONT_LISTS

OWN_FONTS = ("~/.fonts", "~/.local/share/fonts")
_FITS: dict[str, Callable[[ModuleType], None]] = {}
_fitted: dict[str, ModuleType] = {}


class _Finder:
    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path, target) if name in _FITS else None
        if spec and spec.loader:
            load = spec.loader.exec_module

            def load_and_fit(module: ModuleType) -> None:
                load(module)
                fit({name: module})

            spec.loader.exec_module = load_and_fit  # type: ignore[method-assign]
        return spec


def install() -> None:
    sys.meta_path.insert(0, _Finder())
    when_imported("numba.core.caching", _fit_numba)
    when_imported("plotly.io._renderers", _fit_plotly)
    when_imported("altair.vegalite", _fit_altair)
    when_imported("matplotlib", _give_font_list)
    when_imported("matplotlib.text", _fit_fonts)


def when_imported(name: str, how: Callable[[ModuleType], None]) -> None:
    _FITS[name] = how
    fit(sys.modules)


def fit(modules: Mapping[str, ModuleType]) -> None:
    """Each once. Those that the fork server has loaded may have been fitted there."""
    for name in [each for each in _FITS if each in modules and _fitted.get(each) is not modules[each]]:
        _fitted[name] = modules[name]
        with contextlib.suppress(Exception):  # a version that we do not know must still import
            _FITS[name](modules[name])


def fork_by_default(context: ModuleType) -> None:
    """Only a forked worker has a cell's functions. This sets no start method, so the agent still can."""
    context._default_context._default_context = context._concrete_contexts["fork"]


def size_thread_pools() -> bool:
    """To what the variables say now: the fork server's libraries have pools of one. False if it cannot."""
    try:
        import threadpoolctl
    except ImportError:
        return False

    def wanted(*names: str) -> int:
        given = (os.environ.get(f"{name}_NUM_THREADS", "") for name in names)
        return next((int(each) for each in given if each.isdecimal() and int(each)), cores)

    cores = os.cpu_count() or 1
    threadpoolctl.threadpool_limits({"blas": min(wanted("OPENBLAS", "MKL", "OMP"), cores), "openmp": wanted("OMP")})
    return True


def _fit_numba(caching: ModuleType) -> None:
    """It caches a function that has no file only if the name is one of IPython's."""
    locator = getattr(caching, "IPythonCacheLocator", None) or caching._IPythonCacheLocator
    locate = locator.from_function
    locator.from_function = lambda function, file: locate(function, file.replace("<cell ", "<ipython-"))


def _fit_plotly(module: ModuleType) -> None:
    """Its own renderers need nbformat, and send megabytes of JavaScript."""
    from IPython.core.display_functions import display

    class Renderer(module.ExternalRenderer):  # type: ignore[misc,name-defined]
        def render(self, figure: dict[str, Any]) -> None:
            kinds = ", ".join(dict.fromkeys(each.get("type", "scatter") for each in figure["data"]))
            text = f"[A plotly chart was shown, as data and not as an image: {kinds or 'empty'}]"
            display({**module.PlotlyRenderer().to_mimebundle(figure), "text/plain": text}, raw=True)

    module.renderers["stockade"] = Renderer()
    module.renderers.default = os.environ.get("PLOTLY_RENDERER") or "stockade"


def _fit_altair(module: ModuleType) -> None:
    as_html = module.renderers.get()
    module.renderers.register("stockade", lambda spec, **keys: {**as_html(spec, **keys), "application/json": spec})
    module.renderers.enable("stockade")


def _give_font_list(matplotlib: ModuleType) -> None:
    if not any(os.path.exists(os.path.expanduser(each)) for each in OWN_FONTS):
        for name in set(os.listdir(FONT_LISTS)) - set(os.listdir(cache := matplotlib.get_cachedir())):
            with open(f"{cache}/{name}", "wb") as file:
                file.write(read_whole(os.open(f"{FONT_LISTS}/{name}", os.O_RDONLY)))


def _fit_fonts(module: ModuleType) -> None:
    """Matplotlib falls back only on fonts that it is told of. Each text adds those that its characters need."""
    from matplotlib.font_manager import FontManager, fontManager
    from matplotlib.ft2font import FT2Font

    set_text, find = module.Text.set_text, FontManager._find_fonts_by_props
    seen, fallbacks = set("\n\N{MINUS SIGN}"), list[str]()

    def plainest(font: Any) -> tuple[object, ...]:
        regular = font.style == "normal" and font.weight == 400
        return font.name != "DejaVu Sans", not regular, "Sans" not in font.name, len(font.name), font.fname

    @functools.wraps(set_text)
    def set_text_and_add_fonts(self: Any, s: object) -> None:
        set_text(self, s)
        missing = {each for each in self.get_text() if not each.isascii()} - seen
        seen.update(missing)
        fonts = sorted(fontManager.ttflist, key=plainest) if missing else ()
        for path in dict.fromkeys(font.fname for font in fonts if not font.name.startswith("Last Resort")):
            with contextlib.suppress(OSError, RuntimeError):  # the font has gone since it was listed
                if missing and (font := FT2Font(path)) and (has := {c for c in missing if font.get_char_index(ord(c))}):
                    missing -= has
                    fallbacks.extend({path} - {*fallbacks})

    def find_with_fallbacks(self: Any, prop: Any, fontext: Any = "ttf", *args: Any, **keys: Any) -> Any:
        return [*find(self, prop, fontext, *args, **keys), *(fallbacks if fontext == "ttf" else ())]

    module.Text.set_text, FontManager._find_fonts_by_props = set_text_and_add_fonts, find_with_fallbacks  # type: ignore[method-assign]
