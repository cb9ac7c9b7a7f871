"""Reads logs that are one JSON document or JSON Lines."""

import json
import re
from collections.abc import Iterator
from typing import Any, TextIO

from .rows import FREE_TEXT_HINT, Notify, Row, Rows

MAX_DEPTH = 100
TOO_DEEP_MESSAGE = f"the JSON is nested too deep; up to {MAX_DEPTH} levels are read"


def is_json_document(first_line: str, *next_lines: str) -> bool:
    """Return whether a file that starts with these non-blank lines is a single JSON document."""
    if not next_lines:
        return first_line.startswith(("{", "["))
    is_closed = first_line[0] + first_line[-1] in ("{}", "[]")
    is_open = re.match(r'{\s*("|$)|\[\s*({|$)', first_line) is not None and not is_closed
    return is_open or first_line.startswith("[{")


def read_json_lines(file: TextIO, notify: Notify) -> Rows:
    """Yield a row for each line of `file`. A truncated last line is skipped and reported to `notify`."""
    for line_number, text in enumerate(file, 1):
        if text.startswith("{") and not text.endswith(("\r", "\n", "}")):
            notify(f"line {line_number} is truncated, and was skipped")
        elif text.strip():
            yield _make_row(f"line {line_number}", _parse_json(text, line_number))


def read_json_document(file: TextIO) -> Rows:
    """Yield the rows of a list of records, a trainer_state.json, or Keras's `history.history`.

    A transformers Trainer's manual evaluations are skipped. They repeat the step of a scheduled evaluation,
    or the step at which training ended.
    """
    document = _parse_json(file.read(), 1)
    if is_trainer_log := isinstance(document, dict) and isinstance(document.get("log_history"), list):
        document = document["log_history"]
    elif isinstance(document, dict):
        document = _convert_to_records(document)
    is_trainer_log |= any(isinstance(entry, dict) and "train_runtime" in entry for entry in document)
    final_step = None
    last_steps: dict[tuple[str, ...], object] = {}  # by the column names of an evaluation
    for entry_number, entry in enumerate(document, 1):
        row = _make_row(f"entry {entry_number}", entry)
        step = row.cells.get("step") if is_trainer_log else None
        if "train_runtime" in row.cells:
            final_step = step
        elif step is None or step not in (final_step, last_steps.get(tuple(row.cells))):
            if any(name.startswith("eval_") for name in row.cells):
                last_steps[tuple(row.cells)] = step
            yield row


def _parse_json(text: str, first_line_number: int) -> Any:
    """Parse `text`, or raise a `ValueError` that names the invalid line of the file."""
    try:
        return json.loads(text.rstrip())
    except json.JSONDecodeError as error:
        line_number = first_line_number + error.lineno - 1
        raise ValueError(f"line {line_number}: not valid JSON ({error.msg}). {FREE_TEXT_HINT}") from None
    except RecursionError:
        raise ValueError(f"line {first_line_number}: {TOO_DEEP_MESSAGE}") from None


def _make_row(location: str, record: object) -> Row:
    """Return the JSON object `record` as a `Row` with flat names such as `val/loss`. Raise on a non-object.

    `location`, such as "line 3", is for error messages.
    """
    if not isinstance(record, dict):
        raise ValueError(f"{location}: expected a JSON object")
    return Row(location, dict(_flatten_json(record)))


def _flatten_json(
    value: object, name: str = "", keep_lists: bool = False, depth: int = 0
) -> Iterator[tuple[str, object]]:
    """Yield each leaf of `value` with a name such as `val/loss` or `ap[0]`.

    With `keep_lists`, a list is a leaf. So is an object whose keys are all indices, as pandas writes a
    column; it is converted to a list.
    """
    if depth > MAX_DEPTH:
        raise ValueError(TOO_DEEP_MESSAGE)
    if isinstance(value, dict) and keep_lists and value and all(map(str.isdecimal, value)):
        value = [value[key] for key in sorted(value, key=int)]
    if isinstance(value, dict):
        for key, child in value.items():
            yield from _flatten_json(child, f"{name}/{key}" if name else key, keep_lists, depth + 1)
    elif isinstance(value, list) and not keep_lists:
        for index, child in enumerate(value):
            yield from _flatten_json(child, f"{name}[{index}]", keep_lists, depth + 1)
    else:
        yield name, value


def _convert_to_records(document: dict[str, object]) -> list[dict[str, object]]:
    """Convert a dict of columns, {"loss": [1, 2]}, to a list of rows, [{"loss": 1}, {"loss": 2}].

    A `document` without lists is the only row. Only lists of equal length share rows: with Keras's
    `validation_freq`, the epochs of a shorter list are unknown.
    """
    records_by_length: dict[int, list[dict[str, object]]] = {}
    for name, cells in _flatten_json(document, keep_lists=True):
        if isinstance(cells, list):
            records = records_by_length.setdefault(len(cells), [{} for _ in cells])
            for record, cell in zip(records, cells, strict=True):
                record.update(_flatten_json(cell, name))
    return [record for records in records_by_length.values() for record in records] or [document]
