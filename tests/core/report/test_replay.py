"""Patience sweeps and the `stopwatch-es replay` command."""

import io
import json
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from stopwatch_es import __version__, replay
from stopwatch_es.report.cli import main
from stopwatch_es.report.sweep import Sweep
from tests.core.strategies import curves, tied_values
from tests.support import run_python


@given(curves, st.lists(st.integers(0, 8)), tied_values.map(abs))
def test_sweep_equals_one_replay_per_patience(curve, patiences, min_delta):
    steps = range(10, 10 + len(curve))
    sweep = Sweep(curve, steps, patiences, "min", min_delta)
    for patience, outcome in zip(patiences, sweep.outcomes, strict=True):
        monitor = replay(curve, steps=steps, patience=patience, min_delta=min_delta)
        stop = monitor.history[-1][0] if monitor.stopped else None
        assert outcome == (patience, stop, len(monitor.history), monitor.best, monitor.best_step)
    sufficient_patiences = (
        n for n in range(1, 40) if replay(curve, patience=n, min_delta=min_delta).best == sweep.best
    )
    assert sweep.min_patience == next(sufficient_patiences)


@pytest.fixture
def log_file():
    rows = enumerate([4, 3, 5, 5, 2, 6, 6, 6, 6, 6], 1)
    Path("log.csv").write_text(
        "epoch,val_loss,$\\acc$\n" + "".join(f"{epoch},{v},{v}\n" for epoch, v in rows)
    )


def test_cli_prints_json(log_file):
    output = run_python("-m", "stopwatch_es", "replay", "log.csv", "--patience", 9, 2, "--json").stdout
    assert json.loads(output) == {
        "metric": "val_loss",
        "mode": "min",
        "evaluations": 10,
        "best": 2,
        "best_step": 5,
        "results": [
            {"patience": 9, "stop_step": None, "evaluations": 10, "best": 2, "best_step": 5},
            {"patience": 2, "stop_step": 4, "evaluations": 4, "best": 3, "best_step": 2},
        ],
    }


def test_cli_prints_table(log_file, capsys):
    assert main(["replay", "log.csv", "--patience", "2", "4", "9"]) == 0
    lines = capsys.readouterr().out.splitlines()
    assert [" ".join(line.split()) for line in lines[3:6]] == [
        "2 4 60% 3 2 1",
        "4 9 10% 2 5 0",
        "9 never 0% 2 5 0",
    ]
    assert "smallest patience that reaches this log's best is 3 (of those above: 4)" in lines[7]


@pytest.mark.parametrize(
    ("args", "cause"),
    [
        (["absent.csv"], "absent.csv"),
        (["."], "no TensorBoard event file"),
        (["log.csv", "--metric", "f1"], "'val_loss'"),
        (["log.csv", "--metric", "epoch"], "set mode"),
        (["log.csv", "--patience", "-1"], "patience must be"),
        (["log.csv", "--min-delta", "nan"], "min_delta must be"),
    ],
)
def test_cli_prints_error_in_one_line(log_file, capsys, args, cause):
    assert main(["replay", *args]) == 1
    out, err = capsys.readouterr()
    assert (out, err.count("\n"), cause in err) == ("", 1, True)


@pytest.fixture
def multi_run_args(log_file):
    Path("rising.csv").write_text("epoch,Val Loss\n1,3\n2,2\n1,5\n2,6\n3,7\n4,8\n5,1\n6,9\n")
    return ["replay", "log.csv", "rising.csv", "--patience", "2", "3", "9"]


def test_cli_prints_json_for_multiple_runs(multi_run_args, capsys):
    assert (
        main([*multi_run_args, "--json"]) == main(["replay", "log.csv", *multi_run_args[3:], "--json"]) == 0
    )
    multi_run_report, single_run_report = map(json.loads, capsys.readouterr().out.splitlines())
    assert list(multi_run_report) == ["metric", "mode", "runs", "summary"]
    assert multi_run_report["runs"][0] == {"name": "log.csv", **single_run_report}
    assert [run["name"] for run in multi_run_report["runs"][1:]] == ["rising.csv #1", "rising.csv #2"]
    assert multi_run_report["summary"] == [
        {"patience": 2, "saved": pytest.approx((6 / 10 + 3 / 6) / 3), "missed": 2},
        {"patience": 3, "saved": pytest.approx((2 / 10 + 2 / 6) / 3), "missed": 1},
        {"patience": 9, "saved": 0, "missed": 0},
    ]


def test_cli_prints_table_for_multiple_runs(multi_run_args, capsys):
    assert main(multi_run_args) == 0
    assert [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()[3:]] == [
        "2 37% 2 of 3 1 4",
        "3 18% 1 of 3 0 4",
        "9 0% 0 of 3 0 0",
        "",
        "The smallest patience that loses no run's best is 4 (of those above: 9).",
        "For patience 2 or 3, 1 of 3 logs is too short to tell.",
        "For patience 9, 2 of 3 logs are too short to tell.",
        "rising.csv #1 was still improving, so its log cannot choose a patience.",
    ]


def test_cli_rejects_logs_of_different_metrics(log_file, capsys):
    Path("other.csv").write_text("acc\n1\n")
    assert main(["replay", "log.csv", "other.csv"]) == 1
    assert "'val_loss' and other.csv has 'acc'; replay them separately" in capsys.readouterr().err


def test_cli_reads_truncated_stdin_of_improving_run(monkeypatch, capsys):
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(b'{"loss": 2}\n{"loss": 1}\n{"lo')))
    assert main(["replay", "-"]) == 0
    out, err = capsys.readouterr()
    assert "still improving" in out and "smallest patience" not in out
    assert err == "stopwatch-es: -: line 3 is truncated, and was skipped\n"


def test_cli_prints_version():
    assert run_python("-m", "stopwatch_es", "--version").stdout == f"stopwatch-es {__version__}\n"


def test_cli_reports_patience_longer_than_log(capsys):
    Path("log.csv").write_text("epoch,val_loss\n0,2\n1,1\n2,3\n")
    main(["replay", "log.csv", "--patience", "2", "3", "50"])
    assert capsys.readouterr().out.endswith("For patience 3 or 50, this log is too short to tell.\n")


@pytest.mark.parametrize("last", [1, "x"], ids=["table", "error"])
def test_cli_escapes_control_characters(last, capsys):
    Path("log.json").write_text(json.dumps({"val\x1b[2J\n_loss": [3, 2, last], "\x07epoch": [1, 2, 3]}))
    main(["replay", "log.json"])
    output = "".join(capsys.readouterr())
    assert "val\\x1b[2J\\n_loss" in output and output.replace("\n", "").isprintable()
