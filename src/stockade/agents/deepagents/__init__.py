"""A sandbox backend for deepagents."""

# ruff: noqa: E402
from stockade import extras

extras.require("deepagents", "deepagents")

from stockade.agents.deepagents.backend import SandboxBackend

__all__ = ["SandboxBackend"]
