"""A sandbox backend for deepagents."""

# ruff: noqa: E402
from stockade.errors import require_extra

require_extra("deepagents", "deepagents")

from stockade.agents.deepagents.backend import SandboxBackend

__all__ = ["SandboxBackend"]
