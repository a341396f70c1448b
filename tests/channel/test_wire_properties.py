import contextlib
import itertools
import json

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from scripted_guest import ENDING, entry

from stockade.protocol import channel, messages, wire
from stockade.protocol.channel import printable

seeded = settings(
    derandomize=True, database=None, deadline=None, max_examples=50, suppress_health_check=list(HealthCheck)
)

LIMIT = 64
kinds = st.integers(wire.OPEN, wire.FAIL)
frames = st.lists(st.tuples(kinds, st.integers(0, 2**32 - 1), st.binary(max_size=LIMIT)), max_size=8)
cuts = st.lists(st.integers(0, 400), max_size=10)
# Not st.text(), which leaves out surrogates and takes seconds to build its tables.
any_text = st.lists(st.integers(0, 0x10FFFF).map(chr), max_size=10).map("".join)
valid_text = any_text.map(lambda text: text.encode(errors="replace").decode())


def json_of(leaves, keys):
    def holding(inner):
        return leaves | st.lists(inner, max_size=3) | st.dictionaries(keys, inner, max_size=3)

    return holding(holding(leaves))


def encoded(sent):
    return b"".join(wire.frame(*each) for each in sent)


def decoded(data, at=()):
    """The frames, followed by "refused" if the decoder gave up."""
    decoder, found = wire.Decoder(LIMIT), []
    try:
        for start, end in itertools.pairwise([0, *sorted(at), None]):
            for frame in decoder.feed(memoryview(data)[start:end]):
                found.append(frame)
    except wire.WireError:
        found.append("refused")
    return found


@seeded
@given(frames, cuts)
def test_frames_survive_being_cut_anywhere(sent, at):
    assert decoded(encoded(sent), at) == sent


@seeded
@given(frames.filter(bool), st.integers(1, wire.HEADER.size))
def test_an_unfinished_frame_is_held_back(sent, missing):
    assert decoded(encoded(sent)[:-missing]) == sent[:-1]


@seeded
@given(frames, st.integers(0, 400), st.binary(min_size=1, max_size=20), cuts)
def test_damaged_bytes_give_only_valid_frames_however_they_are_cut(sent, where, damage, at):
    data = encoded(sent)
    data = data[:where] + damage + data[where + 1 :]
    found = decoded(data, at)
    assert found == decoded(data)
    accepted = [frame for frame in found if frame != "refused"]
    assert data.startswith(encoded(accepted))
    assert all(wire.OPEN <= kind <= wire.FAIL and len(payload) <= LIMIT for kind, _, payload in accepted)


@seeded
@given(frames, kinds, st.integers(LIMIT + 1, 2**32 - 1))
def test_an_oversized_frame_is_refused_by_its_header(sent, kind, length):
    assert decoded(encoded(sent) + wire.HEADER.pack(kind, 1, length)) == [*sent, "refused"]


def test_every_unknown_kind_is_refused():
    unknown = [0, *range(wire.FAIL + 1, 256)]
    assert [decoded(wire.frame(kind, 1)) for kind in unknown] == [["refused"]] * len(unknown)


def test_an_empty_frame_still_costs_credit():
    assert wire.cost(b"") > 0


@seeded
@given(json_of(st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | valid_text, valid_text))
def test_messages_survive_the_trip(message):
    assert wire.loads(wire.dumps(message)) == message


@seeded
@given(json_of(st.none() | st.booleans() | st.integers() | st.floats() | any_text, any_text))
def test_our_json_is_the_standard_librarys_to_the_letter(value):
    assert wire.dumps(value).decode() == json.dumps(value, separators=(",", ":"))


@pytest.mark.parametrize("payload", [b"", b" ", b"{}{}", b"1 x", b"\x0c1", b'"\xc3\xa9"', b"[" * 100_000], ids=range(7))
def test_what_is_not_one_value_in_ascii_is_refused(payload):
    with pytest.raises(wire.WireError):
        wire.loads(payload)


def test_a_file_name_that_is_not_unicode_survives_the_trip():
    name = b"caf\xe9".decode(errors="surrogateescape")
    assert channel.parse(wire.dumps(entry(name)), messages.Entry).name == name


@pytest.mark.parametrize(
    ("shape", "valid"),
    [
        (messages.Ending, ENDING | {"status": 0, "cpu_time": 0, "peak_memory": 0, "error": None, "problem": ""}),
        (messages.Entry, entry("a", target=None, leads_to=None)),
        (messages.Failure, {"errno": "EIO", "message": ""}),
        (messages.Started, {"op": "started", "pid": 1}),
        (messages.Location, {"path": "a", "exists": True, "is_folder": False, "holds_content": False}),
        (messages.Denied, {"op": "denied", "rule": "modules", "target": "a", "message": "b"}),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
@seeded
@given(st.integers(0, 20), json_of(st.none() | st.booleans() | st.integers() | st.floats() | any_text, any_text))
def test_any_value_in_any_field_is_parsed_or_refused(shape, valid, index, value):
    assert isinstance(channel.parse(wire.dumps(valid), shape), shape)
    key = list(valid)[index % len(valid)]
    with contextlib.suppress(wire.WireError):
        assert isinstance(channel.parse(wire.dumps(valid | {key: value}), shape), shape)


@seeded
@given(any_text)
def test_guest_text_is_made_safe_for_a_terminal(text):
    assert printable(f"\x1b[2J{text}\r\n").isprintable()
