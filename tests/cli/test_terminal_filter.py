import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from stockade.cli.printing import TerminalFilter, one_line


def filtered(*pieces):
    terminal = TerminalFilter()
    return "".join(map(terminal.feed, pieces)) + terminal.finish()


@pytest.mark.parametrize(
    ("sent", "shown"),
    [
        ("語\ta\r\n".encode(), "語\ta\r\n"),
        (b"\x1b[1;38;2;1;2;3mhi\x1b[m", "\x1b[1;38;2;1;2;3mhi\x1b[m\x1b[0m"),
        (b"\x1b[2J\x1b[1A\x08", r"\x1b[2J\x1b[1A\x08"),
        (b"\x1b]52;c;aGk=\x07", r"\x1b]52;c;aGk=\x07"),
        (b"\x1b[31;8mhidden", r"\x1b[31;8mhidden"),
        (b"\x1b[>4;2m", r"\x1b[>4;2m"),
        (b"\xc2\x9b2J \x9b2J", r"\x9b2J \x9b2J"),
        (b"\x1b[31", r"\x1b[31"),
        ("a\u202eb\u2066c\u2028".encode(), r"a\u202eb\u2066c\u2028"),
    ],
)
def test_only_text_and_colours_pass_however_they_are_split(sent, shown):
    assert filtered(sent) == shown
    assert filtered(*(bytes([each]) for each in sent)) == shown


@settings(derandomize=True, deadline=None)
@given(st.lists(st.sampled_from([b"\x1b", b"[", b"3", b"1;", b"m", b"J", b"\xc2", b"\x9b"]) | st.binary(max_size=3)))
def test_no_control_gets_through(pieces):
    shown = filtered(*pieces)
    assert shown == filtered(b"".join(pieces))
    assert not re.search(r"[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f]", re.sub(r"\x1b\[[0-9;]*m", "", shown))


def test_a_quoted_name_cannot_break_colour_or_reverse_our_line():
    assert one_line("é\n\r\x1b[31m\u202e\udc80") == r"é\n\r\x1b[31m\u202e\udc80"
