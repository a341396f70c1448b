"""Lays rows out as a plain table."""

from collections.abc import Iterator, Sequence

from stockade.cli.terminal import one_line


def aligned(rows: Sequence[Sequence[str]]) -> Iterator[str]:
    table = [tuple(map(one_line, cells)) for cells in rows]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    for cells in table:
        yield "  ".join(map(str.ljust, cells, widths)).rstrip()
