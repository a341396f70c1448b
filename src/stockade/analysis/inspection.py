"""The entry points: bounds on the work, and the choice of reader."""

from collections.abc import Mapping, Sequence
from importlib.util import decode_source

from stockade.analysis import rules
from stockade.analysis.notebook import repair_cell, with_plain_newlines
from stockade.analysis.python_reader import read_python
from stockade.analysis.report import BRIEF_WORK, Draft, Language, Report, Source, TooMuchWork, size_of
from stockade.analysis.shell_reader import read_shell
from stockade.errors import InvalidArgument
from stockade.results import Finding

_LARGEST = 256 * 1024
_TOO_LARGE = "it is over 256 KB; split it, or put its data in a file"
_TOO_DEEP = "it is nested too deeply"
_TOO_MUCH = "it is nested too deeply, or uses long values too often; split it"
# Code inside code is read once for each level, and a value once for each use, so the total is capped too.
_WORK_PER_CHARACTER = 6
_FREE_WORK = 200_000


def analyze(code: str, language: Language = "cell") -> list[Finding]:
    """Finds what is risky in a notebook cell, a Python script or a shell command, without running it."""
    if not isinstance(code, str):
        raise InvalidArgument(f"`code` must be a string, not {type(code).__name__}.")
    if language not in ("cell", "script", "shell"):
        raise InvalidArgument(f"`language` must be 'cell', 'script' or 'shell', not {language!r}.")
    if language != "cell" or len(code) > _LARGEST:
        return inspect(code, language).findings
    repaired = repair_cell(code)
    return _inspect(repaired, language, {}, 1 + _lines_lost(code, repaired)).findings


def inspect(
    code: str | bytes | Sequence[str],
    language: Language,
    aliases: Mapping[str, str] | None = None,
    brief: bool = False,
    project: str | None = None,
) -> Report:
    """`aliases` comes from the report on the previous cell. Never raises, but for TooMuchWork if it must be `brief`."""
    return _inspect(code, language, aliases or {}, 1, brief, project)


def inspect_paths(paths: Sequence[str], project: str | None = None) -> list[Finding]:
    """What a command would be told for naming these paths."""
    source = Source(Draft({}, 0), "", "shell", 1, 1)
    for path in (each for each in paths if rules.is_sensitive(each, project)):
        source.flag(1, rules.SENSITIVE, path)
    return source.draft.findings


def _inspect(
    code: str | bytes | Sequence[str],
    language: Language,
    aliases: Mapping[str, str],
    line: int,
    brief: bool = False,
    project: str | None = None,
) -> Report:
    size = size_of(code)
    draft = Draft(aliases, BRIEF_WORK if brief else _FREE_WORK + _WORK_PER_CHARACTER * size, project)
    draft.spend(size)
    whole = Source(draft, "", language, max(line, 1), max(line, 1))
    try:
        if size > _LARGEST:
            whole.flag_unreadable(1, _TOO_LARGE)
            return draft.finish()
        code = _decoded(code, language)
        breaks = code.count("\n") if isinstance(code, str) else sum(each.count("\n") for each in code)
    except Exception:  # a declared encoding can name any codec, and each fails in its own way
        whole.flag_unreadable(1, "it is not text in UTF-8 or in the encoding that it declares")
        return draft.finish()
    draft.queue.append(Source(draft, code, language, line, line + breaks))
    for source in draft.queue:  # grows as readers find code inside code
        try:
            _read(source)
        except TooMuchWork:
            if brief:
                raise
            source.flag_unreadable(1, _TOO_MUCH)
            break
    return draft.finish()


def _read(source: Source) -> None:
    try:
        if source.language == "shell" or isinstance(source.code, list):
            read_shell(source)
        else:
            read_python(source)
    except TooMuchWork:
        raise
    except (RecursionError, MemoryError):  # Python's parser reports a full stack as either
        source.flag_unreadable(1, _TOO_DEEP)
    except Exception as error:  # a fault of ours must not let code through unread
        source.flag_unreadable(1, f"analysis failed with {type(error).__name__}")


def _decoded(code: str | bytes | Sequence[str], language: Language) -> str | list[str]:
    if isinstance(code, bytes):
        return code.decode() if language == "shell" else decode_source(code)
    if not isinstance(code, str):
        return list(code)
    return code if language == "shell" else with_plain_newlines(code)


def _lines_lost(code: str, repaired: str) -> int:
    """Repair drops a fence with the blank lines around it, and may add a `%%bash` line in its place."""
    code = with_plain_newlines(code)
    if code.count("\n") == repaired.count("\n"):
        return 0
    closing_fence = code.rstrip().count("\n")
    return closing_fence - repaired.count("\n") - 1
