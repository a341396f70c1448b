"""The built-in profiles, and the extra that brings each one's tools."""

import importlib.util
import os
from collections.abc import Collection

from stockade.errors import PolicyError

_EXTRAS = {"data_analyst": "data", "web_researcher": "web", "code_assistant": "code"}
_TOOLS = {
    "data_analyst": ("pandas", "numpy", "matplotlib", "seaborn", "scipy", "sklearn"),
    "web_researcher": ("requests", "bs4"),
    "code_assistant": ("pytest", "ruff", "mypy"),
}
NAMES = tuple(_EXTRAS)


def path_of(name: str) -> str:
    return os.path.join(os.path.dirname(__file__), f"{name}.toml")


def require_tools(name: str, still_wanted: Collection[str]) -> None:
    missing = [tool for tool in _TOOLS[name] if tool in still_wanted and importlib.util.find_spec(tool) is None]
    if missing:
        raise PolicyError(
            f"The {name} profile needs {', '.join(missing)}. Install with: pip install 'stockade[{_EXTRAS[name]}]'"
        )
