"""The row type that every log reader yields."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

type Notify = Callable[[str], object]  # receives a message about rows that are skipped

AMBIGUOUS_CELL = "in several columns of that name"  # replaces the differing cells of a duplicated column
FREE_TEXT_HINT = (
    "Free-text logs are not read; log to CSV, TSV, JSON, JSON Lines or TensorBoard, "
    "or pass the values to stopwatch_es.replay()"
)


class Row(NamedTuple):
    """One record of a log, with its cells by column name."""

    location: str  # for error messages, such as "line 3"
    cells: dict[str, object]
    delimiter: str | None = None  # set only for a table, whose first row contains all column names


type Rows = Iterator[Row]
