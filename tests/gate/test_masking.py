import re

from hypothesis import given, settings
from hypothesis import strategies as st

from stockade.gate.audit.masking import Masks

values = st.lists(st.text("ab. ", min_size=4, max_size=20), max_size=4)


@settings(derandomize=True, deadline=None, max_examples=200)
@given(values, st.data(), st.sampled_from([0, 100]))
def test_it_masks_what_a_pattern_of_all_the_values_would(secrets, data, others):
    masks = Masks()
    masks.add([*secrets, *(f"{number:04}" for number in range(others))])
    pieces = st.text("ab. ", max_size=6) | st.sampled_from(["", *secrets, *(each[:17] + "..." for each in secrets)])
    text = "".join(data.draw(st.lists(pieces, max_size=6)))
    whole = map(re.escape, sorted(secrets, key=len, reverse=True))
    shortened = (rf"{re.escape(each[:16])}\S{{0,300}}?(?=\.\.\.)" for each in secrets if len(each) > 16)
    assert masks.masked(text) == re.sub("|".join([*whole, *shortened, "(?!)"]), "[masked]", text)


def test_the_work_of_masking_does_not_grow_with_the_values_so_far():
    class Counted(set):
        looks = 0

        def __contains__(self, value):
            Counted.looks += 1
            return super().__contains__(value)

    masks = Masks()
    masks.add(f"made-up-{number:06}" for number in range(20_000))
    masks._values = Counted(masks._values)
    assert masks.masked("a made-up-000000 and a made-up-019999") == "a [masked] and a [masked]"
    assert Counted.looks == 2


def test_a_new_value_on_each_call_compiles_no_pattern_and_all_stay_masked(log, make_echo_box, monkeypatch):
    box, compiled, compile_ = make_echo_box(), [], re.compile
    box.run_code("1", env={"TOKEN": "made-up-first"})
    monkeypatch.setattr(re, "compile", lambda pattern, *flags: compiled.append(pattern) or compile_(pattern, *flags))
    for number in range(200):
        box.run_code("1", env={"TOKEN": f"{number}-made-up"})
    last = box.run_code("'made-up-first 7-made-up'")
    assert [pattern for pattern in compiled if "made" in str(pattern)] == []
    assert next(log.records(id=last.id)).body["code"] == "'[masked] [masked]'"
