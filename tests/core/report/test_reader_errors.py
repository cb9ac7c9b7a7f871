"""Malformed and truncated logs."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.core.report.helpers import read_curve, read_curves


@given(
    st.sampled_from(["", "epoch,val_loss\n", '{"val_loss": ']),
    st.text('01.,;"{}[]:\n\r\t\0 nae-') | st.binary(),
)
def test_reader_returns_runs_or_value_error_for_any_bytes(prefix, suffix):
    try:
        runs = read_curves(prefix.encode() + (suffix if isinstance(suffix, bytes) else suffix.encode()))
    except ValueError as error:
        assert type(error) is ValueError
    else:
        assert runs and all(len(set(steps)) == len(values) > 0 for steps, values in runs)


@pytest.mark.parametrize(
    ("text", "metric", "message"),
    [
        ("title\n\nepoch,val_loss\n0,1\n1,oops\n", None, "line 5: val_loss is 'oops'"),
        ("epoch,val_loss\n0,1_0\n", None, "line 2"),
        ("epoch,val_loss\n0,0,5\n", None, "line 2: 3 cells under a header of 2"),
        ("epoch,val_loss\n0,1\nmean,1\n", None, "line 3: epoch is 'mean'"),
        ('epoch,val_loss\n0,"1,234"\n', None, "line 2: '1,234' may have a decimal or a thousands comma"),
        ('epoch,val_loss\n0,"1\n1,2\n', None, "line 3: unexpected end"),
        ("epoch,loss,acc\n0,1,1\n", "f1", "no column 'f1'.*'loss', 'acc'"),
        ("epoch,loss,acc\n0,1,1\n", None, "no obvious validation loss.*'loss', 'acc'"),
        ("val/a_loss,val/b_loss,lr\n1,1,1\n", None, "several.*'val/a_loss', 'val/b_loss'$"),
        ("val_loss,val_loss\n1,2\n", "val_loss", "several columns"),
        ("epoch,val_loss\n", None, "has no values"),
        ("0,1\n1,2\n", None, "no row of column names"),
        ('{"val_loss": 1}\n{"val_loss": true}', None, "line 2: val_loss is True"),
        ('{"val_loss": 1}\n{"val_lo\n{"val_loss": 1}', None, "line 2: not valid JSON"),
        ('# run 7\n{"val_loss": 1}', None, "line 1: not valid JSON"),
        ('{"val_loss": 1}\n[1]', None, "line 2: expected a JSON object"),
        ('{"val_loss": 1, "x": ' + "[" * 50_000 + "]" * 50_000 + "}", None, "nested too deep"),
        (
            "epoch,val_loss\n" + "".join(f"{n},1\n" for n in (0, 7, 3, 9, 4, 8, 2, 6)),
            None,
            "not in the order",
        ),
        ("val_loss\n1\n".encode("utf-16"), None, "not UTF-8"),
        ("\n", None, "empty"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_reader_error_names_cause(text, metric, message):
    with pytest.raises(ValueError, match=message):
        read_curve(text, metric)


@pytest.mark.parametrize(
    ("complete_log", "truncated_rows"),
    [
        ("epoch,loss,val_loss,lr\n1,9,0.5,1\n", ["2", "2,8,", "2,8,0.", "2,8,0.2"]),
        ("epoch,val_loss\n1,0.5\n", ["2", "2,0.", "2,1e-", '2,"0.2']),
        ('{"epoch": 1, "val_loss": 0.5}\n', ["{", '{"epoch": 2, "val_loss": 0.2']),
    ],
)
def test_truncated_last_row_is_skipped_and_reported(complete_log, truncated_rows):
    for row in truncated_rows:
        notes = []
        assert read_curves(complete_log + row, notify=notes.append) == [([1], [0.5])]
        assert set(notes) == {f"line {len(complete_log.splitlines()) + 1} is truncated, and was skipped"}


@pytest.mark.parametrize(
    "line",
    [
        "Epoch {n}/9 - loss: 0.5 - val_loss: 0.{n}",
        "2024-05-01 12:00:0{n},123 INFO epoch {n}, train loss 0.5, val loss 0.{n}",
        "Epoch: 00{n}/200 | Batch 0000/0057 | Cost: 1.{n}",
        "epoch {n} | val_loss | 0.{n}",
        "[{n}] val_loss=0.{n}",
        "{{'eval_loss': 0.{n}, 'epoch': {n}.0}}",
    ],
)
@pytest.mark.parametrize("metric", [None, "val_loss"])
def test_free_text_raises_with_hint(line, metric):
    with pytest.raises(ValueError, match="Free-text logs are not read"):
        read_curve("Starting training\n" + "".join(line.format(n=n) + "\n" for n in range(9)), metric)
