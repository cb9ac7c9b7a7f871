"""Reads logs that are tables, delimited by commas, semicolons, tabs or vertical bars."""

import csv
import re
from collections.abc import Iterator
from itertools import islice
from typing import TextIO

from .columns import (
    MISSING_VALUES,
    find_validation_losses,
    is_counter_name,
    is_exact_counter_name,
    normalize_name,
    parse_number,
)
from .rows import AMBIGUOUS_CELL, FREE_TEXT_HINT, Notify, Row, Rows

HEADER_SEARCH_LINES = 100  # the number of non-blank lines that are searched for the header


def find_header(first_lines: list[tuple[int, str]], metric: str | None) -> tuple[int, str]:
    """Return the line number and the delimiter of a table's header, given (number, text) `first_lines`.

    The header is the first row of names that is directly above numbers and has an epoch, step, validation
    loss or `metric` column. Failing that, it is the first row of names above numbers, or `ValueError` is
    raised.
    """
    csv.field_size_limit(2**31 - 1)
    lines = [(number, text) for number, text in first_lines if text.strip('",;\t| ') not in MISSING_VALUES]
    candidates = []
    for index, (line_number, line) in enumerate(lines):
        rows = [text for _, text in lines[index : index + 4]]
        delimiter = _detect_delimiter(rows[:2])
        names = _split_cells(line, delimiter)
        if not _can_be_header(names):
            continue
        has_step = any(map(is_exact_counter_name, names))
        normalized_names = filter(None, map(normalize_name, names))
        has_metric = find_validation_losses(names) or normalize_name(metric or "") in normalized_names
        are_numeric = [not _can_be_header(_split_cells(row, delimiter)) for row in rows[1:]]
        is_above_numbers = any(are_numeric[:1])
        if (has_step and not are_numeric) or ((has_step or has_metric) and is_above_numbers):
            return line_number, delimiter
        # A row of units may separate the header from the numbers.
        if is_above_numbers or (has_step and len(names) > 1 and any(are_numeric)):
            candidates.append((line_number, delimiter))
    if not candidates:
        raise ValueError(
            f"found no row of column names above numbers in the first {HEADER_SEARCH_LINES} lines. "
            f"{FREE_TEXT_HINT}"
        )
    return candidates[0]


def read_table_rows(file: TextIO, header_line_number: int, delimiter: str, notify: Notify) -> Rows:
    """Yield the rows below the header. A truncated last row is skipped and reported to `notify`."""
    *titles, header = map(str.strip, islice(file, header_line_number))
    names = _split_cells(header, delimiter)
    spellings = {normalize_name(name): name for name in names if name}
    width = len(names)
    empty_cells: dict[str, object] = dict.fromkeys(names)  # only the first row needs all names
    lines = _parse_lines(file, header_line_number, set(titles) - {""}, delimiter, notify)
    for location, cells, has_newline in lines:
        if not any(cells):
            continue
        if not has_newline and (len(cells) < width or _is_truncated_number(cells[-1])):
            notify(f"{location} is truncated, and was skipped")
        elif _is_repeated_header(cells, spellings):
            names = [spellings.get(normalize_name(cell), cell) for cell in cells]
        elif any(cells[len(names) :]):
            raise ValueError(f"{location}: {len(cells)} cells under a header of {len(names)}")
        else:
            width = len(cells)
            yield Row(location, empty_cells | _map_names_to_cells(names, cells), delimiter)
            empty_cells = {}
    yield Row("the header", dict.fromkeys(names))


def _detect_delimiter(lines: list[str]) -> str:
    """Return the delimiter that gives the most cells. A comma ranks last, since it may be a decimal mark."""
    widths = {delimiter: [len(_split_cells(line, delimiter)) for line in lines] for delimiter in ";\t,|"}
    return max(widths, key=lambda mark: (min(widths[mark]) > 1 and mark != ",", widths[mark][0]))


def _can_be_header(cells: list[str]) -> bool:
    """Return whether `cells` can be column names, which requires that none of them is a number.

    Numbers after an epoch or step column and another name are allowed, since they may be class labels.
    """
    for index, cell in enumerate(cells):
        if parse_number(cell) is not None:
            return index > 1 and any(map(is_counter_name, cells[:index]))
    return True


def _is_repeated_header(cells: list[str], spellings: dict[str, str]) -> bool:
    """Return whether the row `cells` repeats the table's header, as happens when a run is appended.

    `spellings` maps each normalized column name of the first header to its original text.
    """
    if not _can_be_header(cells):
        return False
    return len({*map(normalize_name, cells)} & spellings.keys()) >= min(2, len(spellings))


def _split_cells(line: str, delimiter: str) -> list[str]:
    """Parse one CSV `line` into its cells, without their surrounding whitespace."""
    return [cell.strip() for cell in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))]


def _map_names_to_cells(names: list[str], cells: list[str]) -> dict[str, object]:
    """Return {column name: cell} for one row. A repeated name whose cells differ gets `AMBIGUOUS_CELL`."""
    row: dict[str, object] = dict(zip(names, cells, strict=False))
    if len(row) < min(len(names), len(cells)):
        row |= {name: AMBIGUOUS_CELL for name, cell in zip(names, cells, strict=False) if row[name] != cell}
    return row


def _parse_lines(
    file: TextIO, line_offset: int, titles: set[str], delimiter: str, notify: Notify
) -> Iterator[tuple[str, list[str], bool]]:
    """Yield ("line N", cells, whether it ends with a newline) for each remaining CSV row of `file`.

    `line_offset` is the number of lines already read. `titles` are the lines above the header; an appended
    run repeats them, so they count as blank. A last row that is cut inside quotes is reported to `notify`.
    """
    text = ""
    lines = (text := "\n" if line.strip() in titles else line for line in file)
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    try:
        for cells in reader:
            yield f"line {line_offset + reader.line_num}", list(map(str.strip, cells)), text[-1] in "\r\n"
    except csv.Error as error:
        if text[-1] in "\r\n" or not text.count('"') % 2:
            raise ValueError(f"line {line_offset + reader.line_num}: {error}") from None
        notify(f"line {line_offset + reader.line_num} is truncated, and was skipped")


def _is_truncated_number(cell: str) -> bool:
    """Return whether `cell` is an incomplete number, such as "-", "0." or "1e-"."""
    return re.fullmatch(r"-|-?\d+[.,]|-?[\d.,]+e[-+]?", cell) is not None
