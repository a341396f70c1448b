"""Reads the audit log, and spoils it."""

import contextlib
import sqlite3

from stockade import AuditLog


def records_of(box, *kinds, **filters):
    return list(AuditLog().records(sandbox=box.sandbox_id, kinds=kinds, **filters))


def run_sql(path, script):
    with contextlib.closing(sqlite3.connect(path, isolation_level=None, timeout=30)) as database:
        database.executescript(script)


@contextlib.contextmanager
def unwritable(path):
    """Every new record fails, as on a full disk. File modes would not stop root."""
    run_sql(path, "CREATE TRIGGER spoilt BEFORE INSERT ON records BEGIN SELECT RAISE(FAIL, 'disk is full'); END")
    try:
        yield
    finally:
        run_sql(path, "DROP TRIGGER spoilt")
