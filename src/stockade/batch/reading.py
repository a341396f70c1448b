"""Reads jobs from JSON Lines. A bad line costs only itself."""

import base64
import codecs
import json
from collections.abc import Iterator
from typing import IO, NamedTuple

from stockade.batch.jobs import Job
from stockade.batch.ledger import Ledger
from stockade.errors import InvalidArgument
from stockade.policy.values import format_size, shown, without_repeats

LONGEST_LINE = 64 << 20

_PIECE = 1 << 16
_OTHER_FORMATS = {
    (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE): "It is in UTF-16. Save it as UTF-8.",
    (b"\x1f\x8b",): "It is compressed. Pipe it in: gzip -dc FILE | stockade batch -",
}


class BadLine(NamedTuple):
    number: int
    problem: str


def read_jobs(file: IO[bytes], ledger: Ledger) -> Iterator[Job | BadLine]:
    """Raises InvalidArgument if the file as a whole is something else."""
    for number, line in _lines(file):
        for starts, problem in _OTHER_FORMATS.items() if number == 1 else ():
            if line.startswith(starts):
                raise InvalidArgument(f"The input is not JSON Lines. {problem}")
        try:
            job = _job(line)
        except InvalidArgument as error:
            yield BadLine(number, str(error))
            continue
        earlier = ledger.add_job(job.id, number)
        yield BadLine(number, f"Line {earlier} has the id {shown(job.id)} already.") if earlier else job


def count_jobs(file: IO[bytes]) -> int | None:
    """Bad lines count too. None for a pipe."""
    if not file.seekable():
        return None
    start = file.tell()
    count = sum(1 for _ in _lines(file))
    file.seek(start)
    return count


def _lines(file: IO[bytes]) -> Iterator[tuple[int, bytes]]:
    """Leaves out blank ones, and cuts a long one just past the limit."""
    number = 0
    while line := file.readline(LONGEST_LINE + 1):
        number += 1
        rest = line
        while len(line) > LONGEST_LINE and rest and not rest.endswith(b"\n"):
            rest = file.readline(_PIECE)
        if len(line) > LONGEST_LINE or line.removeprefix(codecs.BOM_UTF8).strip():
            yield number, line


def _job(line: bytes) -> Job:
    if len(line) > LONGEST_LINE:
        raise InvalidArgument(f"It is over {format_size(LONGEST_LINE)}. Give large data with --mount.")
    if line.lstrip().startswith(b"["):
        raise InvalidArgument("It starts a list. Put each job on a line of its own, as `jq -c '.[]'` does.")
    try:
        given = json.loads(line.decode("utf-8-sig"), object_pairs_hook=without_repeats)
    except InvalidArgument:
        raise
    except UnicodeDecodeError as error:
        raise InvalidArgument(f"Byte {error.start + 1} is not UTF-8. Save the file as UTF-8.") from None
    except json.JSONDecodeError as error:
        if error.doc[: error.pos].endswith("\r") and error.msg == "Extra data":
            raise InvalidArgument("It holds lines that end in CR alone. Save the file with LF or CRLF.") from None
        problem = f"{error.msg.removesuffix(' at')} at column {error.pos + 1}, {shown(error.doc[error.pos :][:20])}"
        raise InvalidArgument(f"It is not JSON ({problem}). Put one whole object on each line.") from None
    except (ValueError, RecursionError):
        raise InvalidArgument("It has a number that is too long, or is nested too deeply.") from None
    if isinstance(given, dict):
        given["stdin"] = _content("stdin", given.get("stdin"))
        if isinstance(given.get("files"), dict):
            given["files"] = {path: _content(shown(path), each) for path, each in given["files"].items()}
    return Job.from_dict(given)


def _content(name: str, given: object) -> object:
    """JSON has no bytes, so they come as {"base64": "..."}."""
    if not (isinstance(given, dict) and given.keys() == {"base64"}):
        return given
    try:
        return base64.b64decode("".join(given["base64"].split()), validate=True)
    except (ValueError, AttributeError):
        raise InvalidArgument(f"The content of {name} is not valid base64.") from None
