"""Lets a running kernel import what `pip install` has just put in the user's site-packages."""

import os
import site
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType


class LatePackages:
    """The last finder to be asked. The folder did not exist when the template looked, and Python remembers that."""

    def __init__(self) -> None:
        self._folder = site.getusersitepackages()
        self._seen = 0

    @classmethod
    def install(cls) -> None:
        finder = cls()
        sys.path.append(finder._folder)
        sys.meta_path.append(finder)

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        try:
            changed = os.stat(self._folder).st_mtime_ns
        except OSError:
            return None
        if changed == self._seen:
            return None
        self._seen = changed
        sys.path_importer_cache.pop(self._folder, None)
        site.addsitedir(self._folder)
        return PathFinder.find_spec(name, path, target)
