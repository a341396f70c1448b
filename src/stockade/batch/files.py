"""The JSON Lines files of `stockade batch`: the jobs, the results, and an index of the ids in both."""

import base64
import codecs
import contextlib
import dataclasses
import json
import os
import sqlite3
import stat
import sys
from collections.abc import Iterable, Iterator
from typing import IO, Any, Literal, NamedTuple

from stockade.batch.jobs import Job, JobId, JobResult, NoAnswer, is_id
from stockade.errors import InvalidArgument, StockadeError
from stockade.gate.audit.masking import Masks
from stockade.policy.values import format_size, shown, without_repeats

LONGEST_LINE = 64 << 20
_PIECE = 1 << 16
_OTHER_FORMATS = {
    (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE): "It is in UTF-16. Save it as UTF-8.",
    (b"\x1f\x8b",): "It is compressed. Pipe it in: gzip -dc FILE | stockade batch -",
}
IfNotEmpty = Literal["refuse", "resume", "overwrite"]
VERSION = 1
_LINE_START = b'{"id": '
_QUOTING_THE_JOB = ("stdout", "stderr", "text", "error", "results", "changed_files", "findings", "denials")
_NEVER_QUOTING = ("kind", "rule", "severity", "png", "jpeg", "pdf")


class IdIndex:
    """The ids that a batch has seen, kept on disk so that memory does not grow with their number.

    For one thread at a time. SQLite removes the file as it opens it, so not even SIGKILL leaves it behind.
    """

    def __init__(self) -> None:
        with _index_errors():
            self._database = sqlite3.connect("", isolation_level=None, check_same_thread=False)
            self._database.executescript(
                """
                PRAGMA journal_mode = OFF;
                CREATE TABLE done (id TEXT PRIMARY KEY, line INTEGER, outcome TEXT) WITHOUT ROWID;
                CREATE TABLE given (id TEXT PRIMARY KEY, line INTEGER) WITHOUT ROWID;
                BEGIN;
                """
            )

    def add_result(self, job_id: JobId, line: int, outcome: str) -> int | None:
        """Gives the line of an earlier result with this id, if there is one."""
        return self._add("done", job_id, line, outcome)

    def add_job(self, job_id: JobId, line: int) -> int | None:
        """Gives the line of an earlier job with this id, if there is one."""
        return self._add("given", job_id, line)

    def outcome_of(self, job_id: JobId) -> str | None:
        with _index_errors():
            row = self._database.execute("SELECT outcome FROM done WHERE id = ?", [json.dumps(job_id)]).fetchone()
        return row[0] if row else None

    def close(self) -> None:
        self._database.close()

    def _add(self, table: str, job_id: JobId, *rest: object) -> int | None:
        row = json.dumps(job_id), *rest  # as JSON, 1 and "1" stay apart and any string can be stored
        with _index_errors():
            marks = ", ".join("?" * len(row))
            if self._database.execute(f"INSERT OR IGNORE INTO {table} VALUES ({marks})", row).rowcount:
                return None
            return int(self._database.execute(f"SELECT line FROM {table} WHERE id = ?", row[:1]).fetchone()[0])


@contextlib.contextmanager
def _index_errors() -> Iterator[None]:
    try:
        yield
    except sqlite3.Error as error:
        raise StockadeError(f"Cannot keep the list of ids ({error}). Set TMPDIR to a folder with room.") from error


class BadLine(NamedTuple):
    number: int
    problem: str


def read_jobs(file: IO[bytes], index: IdIndex) -> Iterator[Job | BadLine]:
    """A bad line does not stop the others. Raises InvalidArgument if the whole file is in another format."""
    for number, line in _lines(file):
        for starts, problem in _OTHER_FORMATS.items() if number == 1 else ():
            if line.startswith(starts):
                raise InvalidArgument(f"The input is not JSON Lines. {problem}")
        try:
            job = _job(line)
        except InvalidArgument as error:
            yield BadLine(number, str(error))
            continue
        earlier = index.add_job(job.id, number)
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


def encode(result: JobResult, hidden: Iterable[str] = ()) -> bytes:
    """`hidden` has the values of the job's `env`, which it may have printed or written."""
    masks = Masks()
    masks.add(hidden)
    if masks.longest:
        result = dataclasses.replace(result, files={path: _masked(each, masks) for path, each in result.files.items()})
    record = result.to_dict()
    if masks.longest:
        record |= {key: _masked(record[key], masks) for key in _QUOTING_THE_JOB}
    return json.dumps({**record, "version": VERSION}).encode() + b"\n"


def _masked(value: Any, masks: Masks) -> Any:
    if isinstance(value, bytes):
        return masks.masked(value.decode(errors="surrogateescape")).encode(errors="surrogateescape")
    if isinstance(value, list):
        return [_masked(each, masks) for each in value]
    if not isinstance(value, dict):
        return masks.masked(value) if isinstance(value, str) else value
    masked = {key: each if key in (*_NEVER_QUOTING, "json") else _masked(each, masks) for key, each in value.items()}
    # A displayed object may have a value in a key or a number, and may be nested to any depth, so it goes whole.
    if masked.get("json") is not None and masks.masked(text := str(masked["json"])) != text:
        masked["json"] = None
    return masked


class ResultsFile:
    """It has one writer. Whenever that dies, the file holds whole lines and at most one torn one."""

    def __init__(self, path: str, if_not_empty: IfNotEmpty, index: IdIndex) -> None:
        """Resuming enters the finished jobs in `index`, and takes the other jobs' lines out of the file."""
        self._name = path
        self._path = os.path.realpath(path)
        self._file = self._open_locked()
        try:
            if if_not_empty == "resume":
                self._resume(index)
            elif if_not_empty == "overwrite":
                self._file.truncate(0)
            elif os.fstat(self._file.fileno()).st_size:
                raise InvalidArgument(f"{path} is not empty. Pass --resume to complete it, or --overwrite.")
        except BaseException:
            self._file.close()
            raise

    def write(self, line: bytes) -> None:
        """Past the file object's buffer, so the line survives a kill once this returns."""
        rest = memoryview(line)
        with self._named():
            while rest:
                rest = rest[os.write(self._file.fileno(), rest) :]

    def close(self) -> None:
        with self._file, self._named():
            os.fsync(self._file.fileno())

    @contextlib.contextmanager
    def _named(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            error.filename = self._name
            raise

    def _open_locked(self) -> IO[bytes]:
        while True:
            with self._named(), contextlib.ExitStack() as on_failure:
                file = on_failure.enter_context(open(self._path, "a+b"))
                if not _try_to_lock(file):
                    raise StockadeError(f"Another batch is writing {self._name}. Wait for it, or name another file.")
                # The batch before us may have put a new file in this one's place.
                if os.path.samestat(os.fstat(file.fileno()), os.stat(self._path)):
                    on_failure.pop_all()
                    return file

    def _resume(self, index: IdIndex) -> None:
        """Changes nothing until every line has proved to be a result."""
        whole, has_retries, lacks_newline = 0, False, False
        for number, line, record in self._records():
            whole += len(line)
            lacks_newline = not line.endswith(b"\n")
            if record and record[1] == NoAnswer.UNAVAILABLE:
                has_retries = True
            elif record and (earlier := index.add_result(record[0], number, record[1])):
                raise self._unusable(number, f"has the id {shown(record[0])}, as line {earlier} does")
        if has_retries:
            self._drop_retries()
        else:
            self._file.truncate(whole)
            self.write(b"\n" * lacks_newline)

    def _records(self) -> Iterator[tuple[int, bytes, tuple[JobId, str] | None]]:
        """Each line with its id and outcome, or None if it is blank. A torn last line is left out."""
        self._file.seek(0)
        for number, line in enumerate(self._file, 1):
            text = line.removeprefix(codecs.BOM_UTF8)
            if not text.strip():
                yield number, line, None
                continue
            try:
                record = json.loads(text)
            except (ValueError, RecursionError):
                # A power cut can leave zeros where the end was not yet on the disk.
                if not line.endswith(b"\n") and _LINE_START.startswith(text.rstrip(b"\0")[: len(_LINE_START)]):
                    return
                record = None
            if not (isinstance(record, dict) and is_id(record.get("id")) and _is_word(record.get("outcome"))):
                raise self._unusable(number, "is not a job's result")
            if record.get("version", VERSION) != VERSION:
                raise self._unusable(number, f"has format {shown(record['version'])}, which needs a newer Stockade")
            yield number, line, (record["id"], record["outcome"])

    def _drop_retries(self) -> None:
        """Renames a locked copy over the file, so that a crash loses nothing and no second batch can take it."""
        folder, name = os.path.split(self._path)
        temporary = os.path.join(folder, f".{name[:200]}.resuming")
        with contextlib.suppress(FileNotFoundError):
            os.unlink(temporary)
        with contextlib.ExitStack() as on_failure:
            copy = on_failure.enter_context(open(temporary, "a+b", opener=_create_private))
            on_failure.callback(os.unlink, temporary)
            _try_to_lock(copy)
            for _, line, record in self._records():
                if record and record[1] != NoAnswer.UNAVAILABLE:
                    copy.write(line.removesuffix(b"\n") + b"\n")
            copy.flush()
            os.fsync(copy.fileno())
            _copy_rights(os.fstat(self._file.fileno()), copy)
            if sys.platform == "win32":  # which renames no open file
                copy.close()
                self._file.close()
            os.replace(temporary, self._path)
            on_failure.pop_all()
        self._file.close()
        self._file = self._open_locked() if copy.closed else copy

    def _unusable(self, number: int, problem: str) -> InvalidArgument:
        return InvalidArgument(
            f"Cannot resume: line {number} of {self._name} {problem}. The file is unchanged; "
            "take that line out, or name another file."
        )


def _is_word(outcome: object) -> bool:
    return isinstance(outcome, str) and outcome.isidentifier() and len(outcome) <= 40


def _create_private(path: str, flags: int) -> int:
    return os.open(path, flags | os.O_EXCL, 0o600)


def _copy_rights(original: os.stat_result, copy: IO[bytes]) -> None:
    if sys.platform != "win32":
        with contextlib.suppress(PermissionError):
            os.fchown(copy.fileno(), original.st_uid, original.st_gid)
        os.fchmod(copy.fileno(), stat.S_IMODE(original.st_mode))


def _try_to_lock(file: IO[bytes]) -> bool:
    """The lock ends with the process, however that ends."""
    try:
        if sys.platform == "win32":
            import msvcrt

            file.seek(1 << 30)  # such a lock also keeps readers out, so it is away from the first lines
            msvcrt.locking(file.fileno(), msvcrt.LK_NBLCK, 1)
        else:
            import fcntl

            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except (BlockingIOError, PermissionError):
        return False
    except OSError as error:  # as on some cluster filesystems
        cure = "Write to another filesystem, or to stdout with --output -"
        raise OSError(error.errno, f"It cannot be locked against a second batch ({error.strerror}). {cure}") from error
    return True
