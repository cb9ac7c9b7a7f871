"""JSON documents and JSON Lines."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.core.report.helpers import read_curve


@given(st.lists(st.none() | st.floats(), min_size=1).filter(lambda cells: set(cells) != {None}))
def test_json_lines_round_trip(cells):
    values = read_curve("\n".join(json.dumps({"val_loss": cell}) for cell in cells))[1]
    assert repr(values) == repr([cell for cell in cells if cell is not None])


@pytest.mark.parametrize(
    "final_entries", [[], [{"train_runtime": 1, "step": 8}], [{"train_runtime": 1, "step": 9}]]
)
def test_trainer_log_skips_manual_evaluation(final_entries):
    scheduled = [{"eval_loss": 1 / step, "epoch": step / 8, "step": step} for step in (2, 4, 6, 8)]
    step = final_entries[0]["step"] if final_entries else 8
    history = [*scheduled, *final_entries, {"eval_loss": 0, "epoch": step / 8, "step": step}]
    assert read_curve(json.dumps({"log_history": history})) == ([2, 4, 6, 8], [1 / 2, 1 / 4, 1 / 6, 1 / 8])


@pytest.mark.parametrize("label", ["epoch", "step"])
def test_json_list_equals_json_lines(label):
    rows = [{label: count // 2, "eval_loss": value} for count, value in enumerate([6, 1, 5, 4, 3, 2])]
    assert (
        read_curve(json.dumps(rows))
        == read_curve("\n".join(map(json.dumps, rows)))
        == ([*range(6)], [6, 1, 5, 4, 3, 2])
    )


@pytest.mark.parametrize(
    ("document", "metric"),
    [
        ([{"epoch": n, "train": {"loss": 9}, "val": {"loss": 3 - n}} for n in range(3)], None),
        ([{"epoch": n, "scores": {"val": {"top1": 3 - n}}, "loss": 9} for n in range(3)], "top1"),
        ([{"epoch": n, "ap": [9, 3 - n]} for n in range(3)], "ap[1]"),
        ({"train": {"loss": [9, 9, 9]}, "val": {"loss": [3, 2, 1]}}, None),
        ({"train": [{"epoch": 7}] * 5, "val": [{"loss": 3}, {"loss": 2}, {"loss": 1}]}, None),
        ({"loss": {"0": 9, "1": 9, "2": 9}, "val_loss": {"0": 3, "2": 1, "1": 2}}, None),
    ],
)
def test_json_nested_values_are_flattened(document, metric):
    assert read_curve(json.dumps(document), metric) == ([0, 1, 2], [3, 2, 1])
    if isinstance(document, list):
        assert read_curve("\n".join(map(json.dumps, document)), metric) == ([0, 1, 2], [3, 2, 1])


@pytest.mark.parametrize(
    "document",
    [
        {"config": {"betas": [0.9, 0.99, 0]}, "epoch": [10, 20], "val_loss": [2, 1]},
        {"train": {"step": [1, 2], "loss": [9, 9]}, "val": {"step": [10, 20], "loss": [2, 1]}},
        {"train": [{"step": n} for n in range(5)], "val": [{"step": 10, "loss": 2}, {"step": 20, "loss": 1}]},
    ],
)
def test_json_nested_metric_uses_own_steps(document):
    assert read_curve(json.dumps(document)) == ([10, 20], [2, 1])
