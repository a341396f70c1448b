"""Static analysis of cells, scripts and shell commands: a guardrail against honest mistakes, not a boundary.

`inspection` hands each piece of code to the reader for its language. A reader records what it finds on the `Source`,
and queues any code that it meets in another language. What counts as risky is data, in `rules`.
"""

from stockade.analysis.inspection import analyze, inspect, inspect_paths
from stockade.analysis.report import Report, TooMuchWork

__all__ = ["Report", "TooMuchWork", "analyze", "inspect", "inspect_paths"]
