"""The audit log: a hash chain of records in SQLite."""
