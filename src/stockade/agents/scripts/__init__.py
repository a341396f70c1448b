"""Work that is done beside the files, by the sandbox's Python. It needs no program, so a `commands` rule allows it.

Each module here imports only the harmless standard library, and has a main(path, options) that prints its answer.
"""

import functools
import inspect
import re
from collections.abc import Sequence
from types import ModuleType

from stockade.agents.replies import Reply
from stockade.agents.tool import PAGE
from stockade.results import Outcome
from stockade.sandbox import arguments
from stockade.sandbox.facades import AsyncSandbox, placed

_MISTAKE = 3  # the exit code with which a script says why it cannot answer
_ROOM_FOR_NOTES = 1000

# The path is written out, so that analysis judges it as it would in a file call. Options are only data.
_SCRIPT = """# Stockade's own script for a tool. It only reads.
import sys
del sys.path[0]  # or a file in the project could stand in for a module
import json, os
{modules}
sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace", line_buffering=True)
try:
    main(os.path.expanduser({path!a}), json.loads(sys.argv[1]))
except (OSError, ValueError) as error:
    print(getattr(error, "strerror", error))
    sys.exit({mistake})
"""


async def run(box: AsyncSandbox, modules: Sequence[ModuleType], path: str, options: str) -> Reply:
    """`modules` are joined into one script, whose last main() is called."""
    path = arguments.path("path", path)
    script = _SCRIPT.format(modules="\n".join(map(_source, modules)), path=await placed(box, path), mistake=_MISTAKE)
    ran = await box.run_script(script, args=[options])
    text = ran.stdout[: PAGE + _ROOM_FOR_NOTES].removesuffix("\n")
    if ran.exit_code == _MISTAKE:
        return Reply(f"[error] {path}: {text.removesuffix('.')}.", is_error=True)
    if ran.outcome != Outcome.OK:
        why = ran.error.value[:_ROOM_FOR_NOTES] if ran.error else ""
        return Reply(f"{text}\n[{ran.outcome}] It did not finish. {why}".lstrip(), is_error=True)
    return Reply(text)


@functools.cache
def _source(module: ModuleType) -> str:
    return re.sub(r"(?m)^from stockade\b.*\n", "", inspect.getsource(module))
