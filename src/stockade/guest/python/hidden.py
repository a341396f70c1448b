"""Libraries that the fork server has loaded unasked. They stay out of `sys.modules` until the agent imports them."""

import contextlib
import importlib
import os
import sys
from collections.abc import Mapping, Sequence
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType

from stockade.guest.python import libraries
from stockade.guest.python.snapshots import renewal
from stockade.protocol.well_known import LIBRARIES, TELLTALES

# Matplotlib can be imported a second time, which is how these come to count. Numpy and pandas cannot.
_MATPLOTLIB_VARIABLES = ("MPL", "MATPLOTLIB", "XDG_", "HOME")
_MATPLOTLIB_FILES = ("matplotlibrc", "~/.config/matplotlib", "~/.matplotlib", *libraries.OWN_FONTS)
_OVER_MATPLOTLIB = ("matplotlib", "matplotlib_inline", "seaborn")
_THREADS = "_NUM_THREADS"


class HiddenLibraries:
    def __init__(self, names: Sequence[str]) -> None:
        self._visible, self._environment = set(sys.modules), dict(os.environ)
        self._brought: dict[str, set[str]] = {}  # the packages that each library's import brought
        self._packages: dict[str, dict[str, ModuleType]] = {}  # those still hidden, with their modules
        for name in (each for each in names if each not in sys.modules):
            before = set(sys.modules)
            with contextlib.suppress(ImportError):  # the agent's own import then says so
                for module in LIBRARIES[name].modules:
                    importlib.import_module(module)
            self._brought[name] = sys.modules.keys() - before

    def hide(self) -> None:
        """Once they are warm. What has no Python file of its own stays."""
        new = {name: module for name, module in sys.modules.items() if name not in self._visible}
        self._packages = {name: {} for name, module in new.items() if "." not in name and _file_of(module)}
        for name in new:
            if (package := self._packages.get(name.partition(".")[0])) is not None:
                package[name] = sys.modules.pop(name)
        for name in os.environ.keys() - self._environment.keys():
            del os.environ[name]
        sys.meta_path.insert(0, self)

    def might_differ(self, code: str, env: Mapping[str, str]) -> bool:
        """Whether a process that has loaded none of them might run this differently."""
        changed = (name for name, value in env.items() if value != self._environment.get(name))
        return bool(TELLTALES.search(" ".join([code, *(name for name in changed if not name.endswith(_THREADS))])))

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name) if name in self._packages else None
        if not (spec and spec.loader and spec.origin == _file_of(self._packages[name][name])):
            return None  # the agent has a module of its own by that name
        load = spec.loader.exec_module

        def show_or_load(module: ModuleType) -> None:
            if name in _OVER_MATPLOTLIB and "matplotlib" in self._packages and self._is_matplotlib_set_up():
                self._forget_matplotlib()
            if name not in self._packages:
                load(module)
                return
            entry = sys.modules.pop(name, None)
            self._show(name)
            if not getattr(spec, "_initializing", False):  # no import statement: LazyLoader keeps its own module
                vars(module).update(vars(sys.modules[name]), __spec__=spec)
                sys.modules[name] = entry or sys.modules[name]

        spec.loader.exec_module = show_or_load  # type: ignore[method-assign]
        return spec

    def _show(self, name: str) -> None:
        modules, library = self._packages.pop(name), LIBRARIES.get(name)
        sys.modules.update(modules)
        renewal.reseed(modules)
        libraries.fit(modules)
        if library:
            for each in (*library.needs, *self._brought.get(name, ())):
                if (
                    each in self._packages
                    and each not in sys.modules
                    and (each in library.needs or each not in LIBRARIES)
                    and not self._is_shadowed(each)
                ):
                    self._show(each)
            self._heed(name, self._changed(library.variables))

    def _is_shadowed(self, name: str) -> bool:
        """By a module of the agent's, such as its own secrets.py."""
        spec = PathFinder.find_spec(name)
        return bool(spec and spec.origin and spec.origin != _file_of(self._packages[name][name]))

    def _changed(self, starts: tuple[str, ...]) -> list[str]:
        names = (each for each in {*os.environ, *self._environment} if each.startswith(starts))
        return sorted(each for each in names if os.environ.get(each) != self._environment.get(each))

    def _heed(self, library: str, changed: Sequence[str]) -> None:
        """Where the first cell gave no sign of them."""
        if any(each.endswith(_THREADS) for each in changed) and libraries.size_thread_pools():
            changed = [each for each in changed if not each.endswith(_THREADS)]
        if changed:
            cure = "Set it in the sandbox's `env` or a kernel's first cell, or set learn_preload=False."
            print(f"stockade: {library} was loaded ahead, before {changed[0]} was set. {cure}", file=sys.stderr)

    def _is_matplotlib_set_up(self) -> bool:
        files = map(os.path.expanduser, _MATPLOTLIB_FILES)
        return bool(self._changed(_MATPLOTLIB_VARIABLES)) or any(map(os.path.exists, files))

    def _forget_matplotlib(self) -> None:
        for name in _OVER_MATPLOTLIB:
            self._packages.pop(name, None)
        for name in [each for each in sys.modules if each.startswith("mpl_toolkits")]:
            del sys.modules[name]


def _file_of(module: object) -> str | None:
    path = vars(module).get("__file__") if isinstance(module, ModuleType) else None
    return path if isinstance(path, str) and path.endswith(".py") else None
