"""Says which extra to install when a part of Stockade needs a library that the core does without."""

import importlib.util

from stockade.errors import MissingExtra


def require(module: str, extra: str) -> None:
    if importlib.util.find_spec(module) is None:
        raise MissingExtra(f"This needs the `{module}` package. Install it with: pip install 'stockade[{extra}]'")
