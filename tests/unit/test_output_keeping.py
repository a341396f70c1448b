import re

from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from stockade.sandbox.output import Displays, Text, render_both

seeded = settings(
    derandomize=True, database=None, deadline=None, max_examples=100, suppress_health_check=list(HealthCheck)
)

# Characters of each UTF-8 length, in runs, so that texts fall on both sides of the limits.
runs = st.tuples(st.sampled_from("a\né€😀"), st.integers(1, 80))
texts = st.lists(runs, max_size=8).map(lambda runs: "".join(character * count for character, count in runs))
limits = st.integers(100, 400)
steps = st.integers(1, 300)
MARKER = re.compile(r"\n\[\.\.\. (\d+) bytes cut \.\.\.\]\n")


def kept(data, limit, step=1000):
    text = Text(limit)
    for start in range(0, len(data), step):
        text.add(data[start : start + step])
    return text


@seeded
@given(texts, texts, limits, steps)
def test_head_and_tail_are_kept_whole_within_the_limit(stdout, stderr, limit, step):
    rendered = render_both(kept(stdout.encode(), limit, step), kept(stderr.encode(), limit, step), limit)
    assert len("".join(rendered).encode()) <= limit
    assert (rendered == (stdout, stderr)) == (len((stdout + stderr).encode()) <= limit)
    for original, shown in zip((stdout, stderr), rendered, strict=True):
        if shown != original:
            head, cut, tail = MARKER.split(shown)
            assert head and original.startswith(head)
            assert tail and original.endswith(tail)
            assert len((head + tail).encode()) + int(cut) == len(original.encode())


@seeded
@given(st.binary(max_size=20), st.integers(1, 100), limits)
def test_bytes_that_are_not_text_stay_within_the_limit_in_characters(piece, times, limit):
    assert len(kept(piece * times, limit).render(limit)) <= limit


@seeded
@given(texts, limits, steps)
def test_a_reader_that_keeps_up_misses_nothing(text, limit, step):
    data, output, step = text.encode(), Text(limit), min(step, limit // 2)
    for start in range(0, len(data), step):
        output.add(data[start : start + step])
        assert output.since(start) == data[start : start + step]


def test_a_flood_on_one_stream_does_not_push_out_the_other():
    flood, message = kept(b"x" * 100_000, 1000), kept(b"the real error", 1000)
    assert render_both(flood, message, 1000)[1] == render_both(message, flood, 1000)[0] == "the real error"


def shown(limit, *contents):
    """The last of the contents is the cell's value."""
    displays = Displays(limit)
    for number, content in enumerate(contents, 1):
        displays.add_part(b"text/plain\n" + content[:3])
        displays.add_part(b"text/plain\n" + content[3:])
        displays.finish_result(is_last_expression=number == len(contents))
    return [result.text for result in displays.results], displays.truncated


def test_results_are_joined_from_their_parts():
    assert shown(100, b"one\ntwo", b"three") == (["one\ntwo", "three"], False)


def test_a_result_that_does_not_fit_is_dropped_whole():
    assert shown(100, b"x" * 101, b"value") == (["value"], True)


def test_the_last_expression_displaces_earlier_results():
    assert shown(100, b"first", b"x" * 95, b"value") == (["first", "value"], True)
