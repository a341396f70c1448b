"""The ids that a batch has seen. They are kept on disk, so that memory does not grow with their number."""

import contextlib
import json
import sqlite3
from collections.abc import Iterator

from stockade.batch.jobs import JobId
from stockade.errors import StockadeError


class Ledger:
    """For one thread at a time. SQLite removes the file as it opens it, so not even SIGKILL leaves it behind."""

    def __init__(self) -> None:
        with _explained():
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
        with _explained():
            row = self._database.execute("SELECT outcome FROM done WHERE id = ?", [json.dumps(job_id)]).fetchone()
        return row[0] if row else None

    def close(self) -> None:
        self._database.close()

    def _add(self, table: str, job_id: JobId, *rest: object) -> int | None:
        row = json.dumps(job_id), *rest  # as JSON, 1 and "1" stay apart and any string can be stored
        with _explained():
            marks = ", ".join("?" * len(row))
            if self._database.execute(f"INSERT OR IGNORE INTO {table} VALUES ({marks})", row).rowcount:
                return None
            return int(self._database.execute(f"SELECT line FROM {table} WHERE id = ?", row[:1]).fetchone()[0])


@contextlib.contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except sqlite3.Error as error:
        raise StockadeError(f"Cannot keep the list of ids ({error}). Set TMPDIR to a folder with room.") from error
