import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from stockade.cli.escapes import EscapeFilter

DROPPED = {
    "clipboard": "\x1b]52;c;aGk=\x07",
    "clipboard read": "\x1b]52;c;?\x1b\\",
    "iTerm2 file": "\x1b]1337;File=name=YQ==:aGk=\x07",
    "kitty file": "\x1b]5113;ac=send;id=a\x1b\\",
    "kitty graphics": "\x1b_Gt=f;L2V0Yw==\x1b\\",
    "tmux": "\x1bPtmux;\x1b\x1b]52;c;aGk=\x07\x1b\\",
    "setting report": "\x1bP$qrm\n\x1b\\",
    "privacy message": "\x1b^a\x1b\\",
    "C1 string": "\x9d52;c;aGk=\x9c",
    "C1 sequence": "\x9b21t",
    "title": "\x1b]0;a\x07\x1bka\x1b\\\x1b[21t",
    "link": "\x1b]8;;file:///a\x1b\\",
    "colour with a rider": "\x1b]11;?;a\x07\x1b]11;#000\x07",
    "window": "\x1b[8;1;1t\x1b[?3h",
    "printer": "\x1b[5i\x1b[?5i",
    "answerback": "\x05\x1bZ",
    "reply that quotes": "\x1b[?1234$p\x1b[1;1;1;1;1;1*y",
    "scrollback": "\x1b[3J",
    "other emulations": "\x1b[?2l\x1b[?38h\x1b%@\x1b G",
    "keyboard": "\x1b[>1u\x1b[>4;2m\x1b[0;59p",
    "zmodem's mark": "\x18",
    "too long": f"\x1b[{'1;' * 500}m",
}
PASSED = (
    "é\t\r\n\x07\x1b[1;38:2::1:2:3m\x1b[2J\x1b[3;4H\x1b[?1049h\x1b[?25l\x1b[2;9r\x1b(0\x1b[6n\x1b]11;?\x1b\\\x1b[5 q"
)


def filtered(data, size):
    escapes = EscapeFilter()
    return "".join(escapes.feed(data[at : at + size]) for at in range(0, len(data), size))


@pytest.mark.parametrize("size", [1, 2, 3, 4096])
def test_what_acts_on_the_host_is_dropped_and_what_draws_is_not(size):
    for name, sequence in DROPPED.items():
        assert filtered(f"a{sequence}b".encode(), size) == "ab", name
    assert filtered(PASSED.encode(), size) == PASSED
    assert filtered(b"\x1b[?25;3;1000h\x9d", size) == "\x1b[?25;1000h\ufffd"


PIECES = [
    *(bytes([each]) for each in b"\x1b\x1b[]P_\\;?0125cnmthi\x07\x18\n\x00\xc2\x9b\x9d\x9c"),
    b"\x1b]52;",
    b"\x1b[",
]


@given(st.lists(st.sampled_from(PIECES)).map(b"".join), st.integers(1, 5))
def test_dropping_never_joins_the_rest_into_a_new_sequence(data, size):
    passed = filtered(data, 4096)
    rest = re.sub(r"\x1b(\[[0-9;?]*[mPhlJHnc]|[>78]|[()]B|\]1[01];\?(\x07|\x1b\\))", "", passed)
    assert not re.search("[\x1b\x80-\x9f]", rest)
    assert filtered(data, size) == passed


@pytest.mark.parametrize("start", [b"\x1b]52;", b"\x1b[", b"\x1b "])
def test_an_endless_sequence_is_not_kept(start):
    escapes = EscapeFilter()
    assert {escapes.feed(piece) for piece in [start, *[b" " * 65536] * 50]} == {""}
    assert len(repr(vars(escapes))) < 1000


def test_modes_that_were_left_on_are_undone():
    escapes = EscapeFilter()
    escapes.feed(b"plain\r\n")
    assert escapes.undoing() == ""
    escapes.feed(b"\x1b[?1049h\x1b[?1003;2004h\x1b[?25l\x1b[?2004l\x1b[8m\x1b[2;3r\x1b]52;")
    assert escapes.undoing().startswith("\x1b[?1049l\x1b[?1003l\x1b[?25h\x1b7\x1b[r\x1b8\x1b[0m")
    assert escapes.redoing() == "\x1b[?1049h\x1b[?1003h\x1b[?25l"
