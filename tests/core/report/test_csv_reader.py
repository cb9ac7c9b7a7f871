"""Delimited tables."""

import csv
import io

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.core.report.helpers import read_curve


@given(
    cells=st.lists(st.none() | st.floats(), min_size=1, max_size=12).filter(
        lambda cells: set(cells) != {None}
    ),
    delimiter=st.sampled_from(",;\t"),
    header=st.sampled_from(["val_loss", "VAL_LOSS", "  Val_Loss ", "Val Loss"]),
    title=st.sampled_from([[], ["Run 7, val loss"], ["val_loss"], ["My run", "", ""], ["a", "b", "c", "d"]]),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    newline=st.sampled_from(["\n", "\r\n", "\r"]),
    mark=st.sampled_from(["", "\ufeff"]),
    extras=st.lists(
        st.tuples(st.integers(0, 12), st.sampled_from(["blank", "commas", "header"])), max_size=3
    ),
    metric=st.sampled_from([None, "val_loss"]),
)
def test_csv_values_are_independent_of_dialect(
    cells, delimiter, header, title, quoting, newline, mark, extras, metric
):
    decimal_mark = "," if delimiter == ";" else "."
    header_rows = [title, ["Epoch", header, "note"]]
    rows = [
        [i + 1, "" if cell is None else repr(cell).replace(".", decimal_mark), "a; b, c"]
        for i, cell in enumerate(cells)
    ]
    for index, extra in extras:
        rows[index:index] = {"blank": [[]], "commas": [["", "", ""]], "header": header_rows}[extra]
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter, quoting=quoting, lineterminator=newline).writerows(
        header_rows + rows
    )
    steps, values = read_curve(mark + text.getvalue(), metric)
    assert repr(list(zip(steps, values, strict=True))) == repr(
        [(i + 1, c) for i, c in enumerate(cells) if c is not None]
    )


def test_csv_units_row_is_not_header():
    with pytest.raises(ValueError, match="line 2: val_loss is 'nats'"):
        read_curve("epoch,val_loss\nn,nats\n0,0.5\n1,0.25\n")


def test_csv_accepts_bar_delimiter_and_decimal_comma():
    assert (
        read_curve("epoch|val_loss\n0|1.125\n") == read_curve("epoch;val_loss\n0;1,125\n") == ([0], [1.125])
    )
