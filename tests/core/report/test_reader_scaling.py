"""The time and memory that reading a log takes."""

import json
import tracemalloc
from pathlib import Path

import pytest

from stopwatch_es.report import logs
from stopwatch_es.report.logs import read_runs
from tests.core.report.helpers import read_curves


def test_reader_memory_is_independent_of_column_count():
    def measure_peak(columns):
        Path("log").write_text(
            "val_loss" + ",x" * columns + "\n" + ("0.5" + ",0.123456" * columns + "\n") * 20_000
        )
        tracemalloc.start()
        read_runs("log")
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return peak

    assert measure_peak(40) < measure_peak(1) + 500_000  # the other columns are 7 MB


def test_reader_makes_two_passes_over_wide_export(monkeypatch):
    passes = []
    monkeypatch.setattr(
        logs,
        "_read_text_rows",
        lambda *args, original=logs._read_text_rows: passes.append(1) or original(*args),
    )
    names = ",".join(f"run {run} - val/loss,run {run} - _step" for run in range(30))
    assert read_curves(f"Step,{names}\n5{',1,0' * 30}\n9{',2,1' * 30}\n") == [([5, 9], [1, 2])] * 30
    assert len(passes) == 2


WIDE_LOGS = {
    "columns of steps": lambda n: (
        ",".join(f"r{j} - val_loss,t{j}_step" for j in range(n)) + "\n" + "1," * 2 * n + "\n"
    ),
    "short rows": lambda n: "val_loss," + ",".join(f"c{j}" for j in range(n)) + "\n" + "1,1\n" * n,
    "unequal lists": lambda n: json.dumps({"val_loss": [1] * n} | {f"c{j}": [1] for j in range(n)}),
}


@pytest.mark.parametrize("shape", WIDE_LOGS)
def test_reader_work_is_linear_in_log_size(shape, monkeypatch):
    def count_and_read(rows, metrics, labels, read_series=logs.read_series):
        rows = list(rows)
        work_counts.append(sum(len(row.cells) for row in rows) + len(metrics) * len(labels))
        return read_series(iter(rows), metrics, labels)

    work_counts = []
    monkeypatch.setattr(logs, "read_series", count_and_read)
    read_curves(WIDE_LOGS[shape](30)), read_curves(WIDE_LOGS[shape](300))
    assert work_counts[1] < 11 * work_counts[0]
