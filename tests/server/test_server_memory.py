"""What a key, or a stranger, can make the server hold."""

import json

import pytest

from stockade.server.bodies import check_json
from stockade.server.problems import Problem


def test_json_of_very_many_values_is_refused_before_it_is_parsed(sandbox, direct, framed):
    client, many = direct(sandbox), [[]] * 20_000
    answers = [
        client.post("/execute", json={"code": "1", "unused": many}),
        client.post("/process.Process/Start", **framed({"process": {"cmd": "true", "args": many}})),
    ]
    assert [(each.status_code, "over 10,000 values" in each.text) for each in answers] == [(413, True)] * 2
    wide = json.dumps({"code": '"', "unused": many}).encode("utf-16")
    assert "UTF-8" in client.post("/execute", content=wide, headers={"Content-Type": "application/json"}).text


def test_what_is_inside_a_json_string_is_not_counted():
    check_json(json.dumps({"code": '\\", [{' * 50_000, "names": {f"n{n}": "" for n in range(9000)}}).encode())
    check_json(b'"' + b'\\"' * 500_000)
    for text in (json.dumps(["\\", *[0] * 20_000]).encode(), b'""' * 50_000):
        with pytest.raises(Problem, match="values"):
            check_json(text)
