"""The file of results. It has one writer, and whenever that dies, it holds whole lines and at most one torn one."""

import codecs
import contextlib
import json
import os
import stat
import sys
from collections.abc import Iterator
from typing import IO, Literal

from stockade.batch.jobs import JobId, JobResult, NoAnswer, is_id
from stockade.batch.ledger import Ledger
from stockade.errors import InvalidArgument, StockadeError
from stockade.policy.values import shown

IfNotEmpty = Literal["refuse", "resume", "overwrite"]

VERSION = 1

_LINE_START = b'{"id": '


def encode(result: JobResult) -> bytes:
    return json.dumps({**result.to_dict(), "version": VERSION}).encode() + b"\n"


class Results:
    def __init__(self, path: str, if_not_empty: IfNotEmpty, ledger: Ledger) -> None:
        """Resuming enters the finished jobs in `ledger`, and takes the other jobs' lines out of the file."""
        self._name = path
        self._path = os.path.realpath(path)
        self._file = self._open_locked()
        try:
            if if_not_empty == "resume":
                self._resume(ledger)
            elif if_not_empty == "overwrite":
                self._file.truncate(0)
            elif os.fstat(self._file.fileno()).st_size:
                raise InvalidArgument(f"{path} is not empty. Pass --resume to complete it, or --overwrite.")
        except BaseException:
            self._file.close()
            raise

    def write(self, line: bytes) -> None:
        """Past the file object's buffer, so the line is in the kernel's hands when this returns."""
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

    def _resume(self, ledger: Ledger) -> None:
        """Changes nothing until all of the file has proved to be ours."""
        whole, has_retries, lacks_newline = 0, False, False
        for number, line, record in self._records():
            whole += len(line)
            lacks_newline = not line.endswith(b"\n")
            if record and record[1] == NoAnswer.UNAVAILABLE:
                has_retries = True
            elif record and (earlier := ledger.add_result(record[0], number, record[1])):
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
        """Through a copy that is locked before it takes the name, so that there is no moment to die or slip in at."""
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
