"""Monitors and readers that the tests of the file savers share."""

import json

from stopwatch_es import FileSaver, Monitor
from tests.support import get_marker

LARGE_SIZE = 100_000
CHILD_IMPORTS = (
    "from tests.core.savers.helpers import make_file_monitor; from tests.support import observe_values; "
)


def make_file_monitor(path="best.npz", **options):
    return Monitor(patience=3, saver=FileSaver(path, **options))


def read_marker(path="best.npz"):
    return get_marker(FileSaver(path).load())


def write_json(weights, path):
    path.write_text(json.dumps(weights))


def read_json(path):
    return json.loads(path.read_text())


def make_json_monitor(path="best.json", **options):
    return Monitor(saver=FileSaver(path, **{"write": write_json, "read": read_json} | options))


def observe_json_weights(monitor, *values):
    for value in values:
        monitor.should_stop(value, {"w": value})
    return monitor
