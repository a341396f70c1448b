"""The benchmark runs and reports in the right shape. Nothing here depends on how fast anything is."""

import dataclasses
import json
import os
import subprocess
import sys

import pytest
import typer
from typer.testing import CliRunner

from stockade import Sandbox
from stockade.bench import memory, projects, rows, speed, suite, work
from stockade.bench.report import QUICK, Measurement, PeerFigure, Scale
from stockade.bench.rows import TimesAsLong, TimesFaster, Under
from stockade.bench.work import PRINT_ONE, Program, WrongOutput
from stockade.cli.bench import bench

TINY = Scale(rounds=2, batch_seconds=0, open_sandboxes=3, file_mebibytes=1)


def invoke(*arguments):
    app = typer.Typer()
    app.command()(bench)
    return CliRunner().invoke(app, arguments)


@pytest.fixture(scope="module")
def report():
    """Every kind of measurement. The pandas row is the first one again, with a slow import."""
    return suite.run([rows.ROWS[name] for name in ("start", "cell", "density", "transfer")], TINY)


def test_every_row_has_a_figure_and_a_verdict(report):
    assert [row.name for row in report.rows] == ["start", "cell", "density", "transfer"]
    for row in report.rows:
        assert row.verdict in ("met", "missed", "unknown"), row.problem
        assert row.template_start_ms > 0
        assert "memory" in row.limits
    assert [row.measurement.unit for row in report.rows] == ["ms", "ms", "MB", "MB"]
    assert report.rows[2].measurement.figure > 0


def test_timed_rows_carry_their_rounds_and_their_peer(report):
    for row in report.rows[:2]:
        (peer,) = row.measurement.peers
        assert len(row.measurement.rounds) == len(peer.rounds) == TINY.rounds
        assert peer.ratio == pytest.approx(peer.figure / row.measurement.figure)


def test_the_table_names_the_rows_and_the_setting(report, capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "120")
    suite.show(report)
    shown = capsys.readouterr().out
    for part in (
        "Ratio",
        "each of 3 open sandboxes",
        "< 5 MB",
        "p99",
        "Fork server start",
        "Machine:",
        "held by",
        "short run",
    ):
        assert part in shown


@pytest.mark.parametrize(
    "name",
    [
        "project-open",
        "project-changes",
        "project-tests",
        "upload",
        "download",
        "port",
        "secret-request",
        "secret-body",
        "function",
    ],
)
def test_a_project_row_has_a_peer_and_leaves_nothing(name, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    small = dataclasses.replace(TINY, rounds=1, project_files=200, folder_files=30, tested_modules=1)
    row = rows.measure(rows.ROWS[name], small)
    if row.verdict == "skipped" and "`test` package" in row.problem:
        pytest.skip(row.problem)
    assert row.verdict in ("met", "missed"), row.problem
    (peer,) = row.measurement.peers
    assert len(row.measurement.rounds) == len(peer.rounds) == 1
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    "name", ["child-floats", "rollback-strings", "resume-strings", "snapshot-strings", "children-strings", "paused"]
)
def test_a_snapshot_row_is_measured(name):
    row = rows.measure(rows.ROWS[name], dataclasses.replace(TINY, rounds=1, state_megabytes=1, children=2))
    assert row.verdict in ("met", "missed", "unknown"), row.problem
    assert row.measurement.figure > 0


def test_a_review_that_lacks_an_edit_is_never_timed(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    changes = Sandbox.changes
    monkeypatch.setattr(Sandbox, "changes", lambda box: changes(box)[1:])
    row = rows.measure(rows.ROWS["project-changes"], dataclasses.replace(TINY, project_files=projects.EDITS))
    assert row.verdict == "failed" and "as the changes" in row.problem


@pytest.mark.parametrize(("figure", "verdicts"), [(99, ["met", "missed"]), (101, ["missed", "met"])])
def test_the_bars_in_milliseconds_and_megabytes_a_second(figure, verdicts):
    measured = Measurement(figure=figure, unit="ms")
    assert [rows.ROWS[name].bar.judge(measured) for name in ("project-changes", "port")] == verdicts


def test_only_chooses_rows_and_json_is_all_that_is_printed(report, monkeypatch):
    asked = []
    monkeypatch.setattr(suite, "run", lambda chosen, size: asked.extend([*chosen, size]) or report)
    result = invoke("--only", "density", "--only", "start", "--quick", "--json")
    assert asked == [rows.ROWS["start"], rows.ROWS["density"], QUICK]
    assert result.exit_code == 0
    assert set(json.loads(result.stdout)) == {"machine", "scale", "rows"}


def test_an_unknown_row_is_a_usage_error():
    result = invoke("--only", "strat")
    assert result.exit_code == 2
    assert "`start`" in result.output


def test_the_help_names_every_row():
    shown = invoke("--help").output.replace("-\n", "-").replace(" ", "").replace("│", "")
    assert all(name in shown for name in rows.ROWS)


def test_a_row_that_cannot_run_fails_the_command_and_leaves_nothing(monkeypatch, tmp_path):
    monkeypatch.setenv("STOCKADE_HOME", str(tmp_path))
    monkeypatch.setenv("STOCKADE_BACKEND", "missing")
    result = invoke("--only", "cell")
    assert result.exit_code == 1
    assert "failed" in result.stdout and "no backend 'missing'" in result.stdout
    assert list(tmp_path.iterdir()) == []


def test_a_missing_pandas_skips_its_row_and_names_the_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "pandas", None)
    result = rows.measure(rows.ROWS["pandas"], TINY)
    assert result.verdict == "skipped"
    assert "pip install pandas" in result.problem


def test_wrong_output_is_never_timed():
    wrong = Program("print(2)", "1\n")
    with pytest.raises(WrongOutput, match="subprocess"):
        work.BARE.run(wrong)
    with Sandbox() as box, pytest.raises(WrongOutput, match="sandbox"):
        wrong.run_in(box)


def test_background_work_is_charged_to_us_and_never_to_the_peer(monkeypatch):
    clock = [0.0]

    def taking(seconds):
        return lambda *_: clock.append(clock[-1] + seconds)

    monkeypatch.setattr(speed.time, "perf_counter", lambda: clock[-1])
    monkeypatch.setattr(speed, "settle", taking(4))
    measured = speed.compare(taking(1), PRINT_ONE, [work.Peer("peer", taking(10))], TINY)
    assert (measured.figure, measured.peers[0].figure) == (5000, 10_000)


def test_a_process_whose_pss_is_hidden_counts_in_full(monkeypatch):
    def hidden(pid):
        raise PermissionError

    monkeypatch.setattr(memory, "proportional_size", hidden)
    measured = memory.share_of([os.getpid()], 1)
    assert measured.is_upper_bound and "upper bound" in measured.note
    assert measured.figure == pytest.approx(memory.resident_size(os.getpid()) / 1e6, rel=0.1)


@pytest.mark.parametrize(
    ("figure", "is_upper_bound", "verdict"),
    [(14, False, "met"), (14, True, "met"), (16, False, "missed"), (16, True, "unknown")],
)
def test_a_memory_bar(figure, is_upper_bound, verdict):
    assert Under(15).judge(Measurement(figure=figure, unit="MB", is_upper_bound=is_upper_bound)) == verdict


@pytest.mark.parametrize(("ratio", "verdict"), [(10, "met"), (9.9, "missed")])
def test_a_speed_bar(ratio, verdict):
    peer = PeerFigure(name="peer", figure=ratio, ratio=ratio, rounds=[])
    assert TimesFaster(10).judge(Measurement(figure=1, unit="ms", peers=[peer])) == verdict


def test_the_bars_with_a_second_condition():
    def against(*ratios):
        names = ["bare", work.JUPYTER]
        found = [
            PeerFigure(name=name, figure=1, ratio=ratio, rounds=[]) for name, ratio in zip(names, ratios, strict=False)
        ]
        return Measurement(figure=1, unit="ms", peers=found)

    assert [rows.ROWS["cell"].bar.judge(against(30, ratio)) for ratio in (1.1, 0.9)] == ["met", "missed"]
    assert [TimesAsLong(6).judge(against(1 / times)) for times in (5.9, 6.1)] == ["met", "missed"]
    crowded = [Measurement(figure=4, unit="MB", slowdown=slowdown) for slowdown in (1.4, 1.6)]
    assert [rows.ROWS["density"].bar.judge(each) for each in crowded] == ["met", "missed"]


def test_a_rival_that_gives_wrong_output_is_named_and_not_timed():
    makers = {"good": lambda _: work.BARE, "bad": lambda _: work.Peer("bad", lambda it: it.check("it", b""))}
    with work.installed(makers, PRINT_ONE) as (found, note):
        assert (found, note.endswith(": bad.")) == ([work.BARE], True)


def test_importing_the_command_does_not_load_the_machinery():
    code = "import sys, stockade.cli.bench; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert [name for name in loaded if "bench" in name] == ["stockade.cli.bench"]
