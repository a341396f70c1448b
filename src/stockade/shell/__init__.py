"""A conservative reader of bash. It runs nothing, and raises `ShellSyntaxError` where it is unsure.

`words` reads quoting and expansions, `grammar` finds the simple commands, and `wrappers` finds those that they start.
"""

from stockade.shell.words import Invocation, Redirection, ShellSyntaxError, Word
from stockade.shell.wrappers import invocations

__all__ = ["Invocation", "Redirection", "ShellSyntaxError", "Word", "invocations"]
