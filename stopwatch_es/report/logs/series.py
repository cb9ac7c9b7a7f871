"""Parses cells into numbers: a metric's values, with their epochs, steps and run IDs."""

import re
import sys
from array import array

from .columns import MISSING_VALUES, is_counter_name, is_run_id, parse_number
from .rows import AMBIGUOUS_CELL, Row, Rows

GROUPED_DIGITS = re.compile(r"[1-9]\d{0,2}([,.'_ \xa0\u202f])\d{3}(\1\d{3})*")  # matches 1,000
FRACTION = re.compile(r"[\[(]?\s*(\d[\d,.'_\s]*?)\s*(?:/|of)\s*\d[\d,.'_\s]*[\])]?")  # matches 3/100


class Series:
    """The values of one metric column, with the counters and run IDs that `index_columns` names."""

    def __init__(self, metric: str, index_columns: list[str]) -> None:
        self.metric = metric
        self.values = array("d")
        self.run_ids: dict[str, list[str]] = {name: [] for name in index_columns if is_run_id(name)}
        # The columns with a number in every row so far: an integer, unless the name is that of a counter.
        self.counters = {name: array("d") for name in index_columns if name not in self.run_ids}
        self._named_counters = set(filter(is_counter_name, self.counters))
        self._error: str | None = None
        self._decimal_mark: str | None = None  # None until a value contains one
        self._ambiguous_value: str | None = None  # location and text of the first value such as 1,234

    @property
    def error_message(self) -> str | None:
        """The reason why the column cannot be read, or None."""
        if self._ambiguous_value and self._decimal_mark != "," and not self._error:
            return (
                f"{self._ambiguous_value} may have a decimal or a thousands comma; "
                "save the log with decimal points"
            )
        return self._error

    def add_row(self, row: Row, cell: object) -> None:
        """Append the metric value `cell`, and the epoch, step and run IDs of `row`, to this series.

        If `cell` is not a number, set `error_message` instead.
        """
        if (value := parse_number(cell)) is None:
            description = AMBIGUOUS_CELL if cell is AMBIGUOUS_CELL else f"{cell!r:.60}, which is not a number"
            self._error = self._error or f"{row.location}: {self.metric} is {description}"
            return
        if self._decimal_mark != "," and type(cell) is str:
            if "," in cell and row.delimiter != ";" and GROUPED_DIGITS.fullmatch(cell.lstrip("+-")):
                self._ambiguous_value = self._ambiguous_value or f"{row.location}: {cell!r}"
            elif "," in cell or "." in cell:
                self._decimal_mark = "," if "," in cell else "."
        self.values.append(value)
        for name, ids in self.run_ids.items():
            run_id = str(row.cells.get(name)).strip()
            ids.append(ids[-1] if ids and run_id in MISSING_VALUES else sys.intern(run_id))
        for name in list(self.counters):
            count = self._parse_counter(cell := row.cells.get(name), row)
            is_named = name in self._named_counters
            if count is not None and abs(count) < 2**53 and (is_named or count.is_integer()):
                self.counters[name].append(count)
            elif self.counters.pop(name) and is_named and type(cell) is str and cell.isalpha():
                # This is a summary row, such as one of means.
                self._error = self._error or f"{row.location}: {name} is {cell!r:.60}, which is not a number"

    def _parse_counter(self, cell: object, row: Row) -> float | None:
        """Parse an epoch or a step, which may have thousands separators or be a fraction such as 3/100.

        Any separator other than the values' decimal mark is a thousands separator.
        """
        if type(cell) is str and (fraction := FRACTION.fullmatch(cell)):
            cell = fraction[1]
        if type(cell) is str and not cell.isdecimal() and (grouped := GROUPED_DIGITS.fullmatch(cell)):
            decimal_mark = self._decimal_mark or ("," if row.delimiter == ";" else ".")
            if grouped[1] != decimal_mark or grouped[2]:
                cell = cell.replace(grouped[1], "")
        return parse_number(cell)


def read_series(rows: Rows, metrics: list[str], index_columns: list[str]) -> list[Series]:
    """Collect the values of each column in `metrics` from `rows`, and return one `Series` for each.

    `index_columns` names the epoch, step and run ID columns to store with the values. All metrics are read in
    one pass, since an export may have hundreds of runs side by side.
    """
    series_by_metric = {metric: Series(metric, index_columns) for metric in metrics}
    for row in rows:
        for metric in series_by_metric.keys() & row.cells.keys():
            if str(cell := row.cells[metric]).strip() not in MISSING_VALUES:
                series_by_metric[metric].add_row(row, cell)
    return list(series_by_metric.values())
