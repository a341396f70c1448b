"""The files of jobs and of results."""

import contextlib
import io
import json
import tracemalloc

import pytest

from stockade import InvalidArgument, Job, JobResult, StockadeError
from stockade.batch import files
from stockade.batch.files import IdIndex, ResultsFile, encode, read_jobs
from stockade.batch.jobs import NoAnswer

GOOD = b'{"id": "good", "code": "1"}\n'


@pytest.fixture
def index():
    with contextlib.closing(IdIndex()) as made:
        yield made


def line_of(job_id, outcome=NoAnswer.REFUSED):
    return encode(JobResult.of_error(job_id, outcome, "Name", "é\n\u2028"))


def resumed(path):
    with contextlib.closing(IdIndex()) as index:
        ResultsFile(str(path), "resume", index).close()
    return path.read_bytes()


def test_jobs_are_read_as_people_and_tools_write_them(index):
    text = (
        '\ufeff{"id": 1, "code": "a\u2028é", "stdin": null, "args": null, "files": null, "timeout": null}\r\n'
        '\r\n  \n{"code": "", "id": "1", "stdin": {"base64": "/w=="}, "args": ["-x"], "timeout": 2.5}\n'
        '\ufeff {"id": "\\ud800", "code": "", "files": {"a/b": "text", "c": {"base64": "AA\\nE="}}} '
    )
    assert list(read_jobs(io.BytesIO(text.encode()), index)) == [
        Job(1, "a\u2028é"),
        Job("1", "", stdin=b"\xff", args=["-x"], timeout=2.5),
        Job("\ud800", "", files={"a/b": "text", "c": b"\0\1"}),
    ]


@pytest.mark.parametrize(
    ("line", "problem"),
    [
        (b'{"id": 1, "code": "cut', "not JSON"),
        (b"{'id': 1, 'code': ''}", "at column 2"),
        (b'{"id": 1, "code": "\xe9"}', "Byte 20 is not UTF-8"),
        (b'[{"id": 1, "code": ""}]', "a line of its own"),
        (b"3", "an object"),
        (b'{"id": ' + b"[" * 4000, "It "),  # too deep, or on a newer Python cut short
        (b'{"id": 1, "code": ""}\r{"id": 2, "code": ""}', "CR alone"),
        (b'{"code": ""}', "no `id`"),
        (b'{"id": 1, "code": null}', "no `code`"),
        (b'{"id": 1.5, "code": ""}', "id must be"),
        (b'{"id": true, "code": ""}', "id must be"),
        (b'{"id": "", "code": ""}', "id must be"),
        (b'{"id": 1, "code": ["x"]}', "code must be"),
        (b'{"id": 1, "code": "", "code": "2"}', "'code' twice"),
        (b'{"id": 1, "code": "", "Stdin": ""}', "'Stdin' is not one of a job's keys"),
        (b'{"id": 1, "code": "", "stdin": 5}', "stdin must be"),
        (b'{"id": 1, "code": "", "args": "a b"}', "args must be"),
        (b'{"id": 1, "code": "", "args": [1]}', "args must be"),
        (b'{"id": 1, "code": "", "files": ["a"]}', "files must be"),
        (b'{"id": 1, "code": "", "files": {"a": {"base64": "!"}}}', "'a' is not valid base64"),
        (b'{"id": 1, "code": "", "timeout": NaN}', "timeout must be"),
        (b'{"id": 1, "code": "", "timeout": 0}', "timeout must be"),
        (b'{"id": "first", "code": "other"}', "Line 1 has the id 'first'"),
        (b'{"id": 1, "code": "%s"}' % (b"x" * 200_000), "over 4 KiB"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_a_bad_line_is_named_and_costs_no_other(index, monkeypatch, line, problem):
    monkeypatch.setattr(files, "LONGEST_LINE", 4096)
    first, bad, last = read_jobs(io.BytesIO(b'{"id": "first", "code": ""}\n\n%s\n%s' % (line, GOOD)), index)
    assert (first.id, bad.number, last.id) == ("first", 3, "good")
    assert problem in bad.problem


@pytest.mark.parametrize(
    ("content", "problem"), [(GOOD.decode().encode("utf-16"), "UTF-16"), (b"\x1f\x8b\x08", "gzip")]
)
def test_a_file_of_another_kind_is_refused_whole(index, content, problem):
    with pytest.raises(InvalidArgument, match=problem):
        list(read_jobs(io.BytesIO(content), index))


@pytest.mark.parametrize("before", [b"", line_of("a"), line_of("u", NoAnswer.UNAVAILABLE) + line_of("a")])
def test_resuming_mends_a_last_line_that_is_torn_anywhere(tmp_path, before):
    path, last, kept = tmp_path / "out", line_of("b"), line_of("a") * bool(before)
    for length in (*range(10), 100, len(last) - 2):
        for padding in (b"", bytes(50)):
            path.write_bytes(before + last[:length] + padding)
            assert resumed(path) == kept
    path.write_bytes(before + last[:-1])
    assert resumed(path) == kept + last


def test_resuming_takes_out_only_the_unavailable_and_keeps_the_files_link_mode_and_lock(tmp_path, index):
    real, link = tmp_path / "real", tmp_path / "link"
    real.write_bytes(line_of(1) + line_of(2, NoAnswer.UNAVAILABLE) + line_of("1"))
    real.chmod(0o640)
    link.symlink_to(real)
    (tmp_path / ".real.resuming").write_text("left by a resume that was killed")
    with contextlib.closing(ResultsFile(str(link), "resume", index)) as results:
        results.write(line_of(2))
        for mode in ("refuse", "resume", "overwrite"):
            with pytest.raises(StockadeError, match="Another batch is writing"):
                ResultsFile(str(real), mode, index)
    assert [index.outcome_of(each) for each in (1, 2, "1")] == ["refused", None, "refused"]
    assert real.read_bytes() == line_of(1) + line_of("1") + line_of(2)
    assert (link.is_symlink(), real.stat().st_mode & 0o777) == (True, 0o640)
    assert sorted(each.name for each in tmp_path.iterdir()) == ["link", "real"]


@pytest.mark.parametrize(
    ("content", "problem"),
    [
        (b"my notes", "line 1 .* not a job's result"),
        (GOOD, "line 1 .* not a job's result"),
        (line_of(1, NoAnswer.UNAVAILABLE) + line_of(2)[:30] + b"\n" + line_of(3), "line 2 .* not a job's result"),
        (line_of(1) * 2, "line 2 .* as line 1 does"),
        (b'{"id": 1, "outcome": "ok", "version": 2}\n', "newer Stockade"),
    ],
    ids=["text", "jobs", "damaged", "repeated", "newer"],
)
def test_a_file_that_cannot_be_resumed_is_left_as_it_is(tmp_path, content, problem):
    (tmp_path / "out").write_bytes(content)
    with pytest.raises(InvalidArgument, match=problem):
        resumed(tmp_path / "out")
    assert (tmp_path / "out").read_bytes() == content


def test_neither_file_is_held_in_memory(tmp_path, index):
    names = [f"{number:0500}" for number in range(3000)]
    (tmp_path / "out").write_bytes(b"".join(map(line_of, names)) + line_of("u", NoAnswer.UNAVAILABLE))
    (tmp_path / "in").write_text("".join(json.dumps({"id": name, "code": ""}) + "\n" for name in names))
    tracemalloc.start()
    try:
        ResultsFile(str(tmp_path / "out"), "resume", index).close()
        with open(tmp_path / "in", "rb") as file:
            assert sum(index.outcome_of(job.id) == "refused" for job in read_jobs(file, index)) == 3000
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 3000 * 500 / 3
