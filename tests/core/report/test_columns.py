"""The selection of the metric and counter columns."""

import csv
import io
import json

import pytest

from tests.core.report.helpers import read_curve, read_curves


@pytest.mark.parametrize(
    "name", ["current_steps", "time/total_timesteps", "envSteps", "train/epoch", "n_iter"]
)
def test_counter_is_recognized_by_suffix(name):
    log = (
        f"total_steps,{name},step_time,val_loss_step,val_loss\n"
        + "9,100,3,1,5\n9,200,1,2,4\n9,300,2,3,6\n" * 2
    )
    assert read_curves(log, "val_loss") == [([100, 200, 300], [5, 4, 6])] * 2


@pytest.mark.parametrize("cells", [[9, 9, 9, 9], [7, 3, 9, 4], [0.1, 0.2, 0.3, 0.4], [0, 0, 0, 3]])
def test_counter_suffix_is_ignored_without_increasing_integers(cells):
    assert read_curve("episode_steps,val_loss\n" + "".join(f"{cell},1\n" for cell in cells)) == (
        [0, 1, 2, 3],
        [1] * 4,
    )


@pytest.mark.parametrize(("delimiter", "mark"), [(",", "."), (";", ","), (";", "."), ("\t", ",")])
@pytest.mark.parametrize("separator", [",", ".", " ", "\xa0", "'", "_"])
def test_counter_accepts_thousands_separators(delimiter, mark, separator):
    steps = [1000, 20_000] if separator == mark else [500, 1000, 2_000_000]
    rows = [["step", "val_loss"], *([f"{step:,}".replace(",", separator), f"0{mark}5"] for step in steps * 2)]
    csv.writer(file := io.StringIO(), delimiter=delimiter).writerows(rows)
    assert [run_steps for run_steps, _ in read_curves(file.getvalue())] == [
        [1, 20] if separator == mark else steps
    ] * 2


def test_metric_error_lists_only_numeric_columns():
    with pytest.raises(ValueError, match=r"one of: 'acc', 'late'$"):
        read_curve("epoch,name,acc,empty,late,mixed\n0,a,1,,,1\n1,b,2,,3,oops\n")
    with pytest.raises(ValueError, match=r"no metric's column holds only numbers$"):
        read_curve("epoch,name,note\n0,a,x\n1,b,\n")


def test_metric_in_duplicated_column_raises():
    with pytest.raises(ValueError, match="line 2: acc is in several columns of that name"):
        read_curve("epoch,acc,acc\n0,1,2\n", "acc")


def test_metric_with_ambiguous_suffix_raises():
    with pytest.raises(ValueError, match=r"several columns match 'loss'.*'train/loss', 'val/loss'"):
        read_curve(json.dumps({"train": {"loss": [9, 9]}, "val": {"loss": [3, 2]}}), "loss")
