"""The tools that a model is given, defined once, and a thin adapter for each framework and API.

An adapter imports its framework only when it is imported itself.
"""

from stockade.agents.replies import Figure, Reply, SharedFile
from stockade.agents.toolbox import Definition, Toolbox

__all__ = ["Definition", "Figure", "Reply", "SharedFile", "Toolbox"]
