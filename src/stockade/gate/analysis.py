"""The path under which release a56e6e0 documented these two."""

from stockade.analysis import analyze, inspect

__all__ = ["analyze", "inspect"]
