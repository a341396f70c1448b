"""The packages of each built-in profile. A test holds them to the extras in pyproject.toml."""

import importlib.util
import re
import sys
from collections.abc import Collection, Iterable
from typing import NamedTuple

from stockade.errors import PolicyError, how_to_install


class Extra(NamedTuple):
    name: str
    packages: tuple[str, ...]
    needed: tuple[str, ...]  # the modules without which the profile is refused


EXTRAS = {
    "data_analyst": Extra(
        "data",
        ("matplotlib", "numpy", "openpyxl", "pandas", "pyarrow", "scikit-learn", "scipy", "seaborn", "xlrd"),
        ("pandas", "numpy", "matplotlib", "seaborn", "scipy", "sklearn"),
    ),
    "web_researcher": Extra("web", ("beautifulsoup4", "lxml", "requests"), ("requests", "bs4")),
    "code_assistant": Extra("code", ("mypy", "pytest", "ruff"), ("pytest", "ruff", "mypy")),
}
IN_DEFAULT_IMAGE = (*(package for extra in EXTRAS.values() for package in extra.packages), "httpx")

_IMPORTED_AS = {
    "beautifulsoup4": "bs4",
    "opencv_python": "cv2",
    "opencv_python_headless": "cv2",
    "pillow": "PIL",
    "pyyaml": "yaml",
    "scikit_image": "skimage",
    "scikit_learn": "sklearn",
}


def of(profile: str | None) -> tuple[str, ...]:
    return EXTRAS[profile].packages if profile else IN_DEFAULT_IMAGE


def modules_of(requirements: Iterable[str]) -> list[str]:
    """By the usual naming, since a policy is settled before any package is fetched."""
    names = (re.sub(r"[-.]", "_", re.split(r"[^\w.-]", each)[0]).lower() for each in requirements)
    modules = (_IMPORTED_AS.get(name, name.removeprefix("python_")) for name in names)
    return [each for each in modules if each.isidentifier() and each not in sys.stdlib_module_names]


def require_on_host(profile: str, still_wanted: Collection[str]) -> None:
    extra = EXTRAS[profile]
    if missing := [tool for tool in extra.needed if tool in still_wanted and importlib.util.find_spec(tool) is None]:
        raise PolicyError(f"The {profile} profile needs {', '.join(missing)}. {how_to_install(extra.name)}")
