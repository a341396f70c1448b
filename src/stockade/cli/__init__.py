"""The `stockade` command.

Each command has a module, which `app` lists. A command's help and its usage errors import that module, so it imports
asyncio, the sandbox and Rich only inside its functions. The shared modules:

flags       the flags that several commands have
converting  their values, without pydantic
printing    stdout and stderr, made safe for a terminal
exits       exit statuses, and the line that explains one
listing     code, laid out for a person to judge
launch      the sandbox that the flags describe, with its uploads    (these four load the sandbox)
prompt      the approval question on the terminal
saving      figures and changed files, for --output
reviewing   a project's changes: shown, asked about and applied

And for `exec`:

coding      its policy's defaults, the command's own files, and --home
attaching   the command's input, output and signals
terminal    raw mode, and giving the terminal back
escapes     the sequences that a sandbox may send to it
"""

import atexit
import gc
import sys


def main() -> None:
    atexit.register(gc.freeze)  # so that the exit does not search every module for garbage
    if sys.argv[1:2] in (["run"], ["exec"]):  # most of their time is imports, which make none
        gc.disable()  # until the sandbox is open
    from stockade.cli.app import app

    app(prog_name="stockade")
