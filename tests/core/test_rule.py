"""The rule by example. test_specification.py has it in general."""

from math import inf, nan

import pytest

from stopwatch_es import Monitor, replay
from tests.support import get_marker, observe_values

# values, options, index of the stop, its reason, index of the kept weights
CASES = [
    ([0.5313, 0.5314, 0.5311], {"patience": 2}, None, None, 2),
    ([1, 2, 3, 4], {"patience": 2}, 2, "patience", 0),
    ([1, 1, 1], {"patience": 2}, 2, "patience", 0),
    ([1, nan, nan], {"patience": 2}, 2, "patience", 0),
    ([nan, 3, 2], {"patience": 2}, None, None, 2),
    ([4, 3.5, 9], {"patience": 2, "min_delta": 0.5}, 2, "patience", 1),
    ([4, 3.625, 3.25, 2.875, 2.5], {"patience": 2, "min_delta": 0.5}, None, None, 4),
    ([-9, -8, -7], {"mode": "max", "patience": 1}, None, None, 2),
    ([-10, -9.5, -9], {"patience": 2, "min_delta": 0.1, "relative": True}, 2, "patience", 0),
    ([-10, -10.5, -10.9], {"patience": 2, "min_delta": 0.1, "relative": True}, 2, "patience", 2),
    ([1, -inf, inf], {"patience": 2}, 2, "patience", 0),
    ([1, 2], {"patience": 0}, 1, "patience", 0),
    ([1, *[2] * 50], {"patience": None}, None, None, 0),
    ([1, *[2] * 50], {}, 10, "patience", 0),
    ([5, 4, 3], {"patience": 2, "baseline": 1}, 1, "patience", 1),
    ([0, nan, 5, 6], {"patience": 1, "warmup": 2, "divergence": 9}, 3, "patience", 2),
    ([1, 2, 3, 4, 5], {"patience": 1, "min_evals": 4}, 3, "patience", 0),
    ([3, 2, 1], {"target": 2, "min_evals": 9}, 1, "target", 1),
    ([1, 5, 6], {"divergence": 5}, 2, "divergence", 0),
    ([1, -inf], {"divergence": inf, "patience": 1}, 1, "divergence", 0),
    ([3], {"divergence": 2, "target": 4}, 0, "divergence", 0),
    ([3], {"target": 4, "baseline": 1, "patience": 1}, 0, "target", 0),
]


@pytest.mark.parametrize(("values", "options", "stop", "reason", "kept"), CASES)
def test_stop_index_reason_and_best_match_example(values, options, stop, reason, kept):
    monitor = Monitor(**options)
    assert observe_values(monitor, values) == stop
    assert monitor.reason == reason
    assert (monitor.best, monitor.best_step, get_marker(monitor.load())) == (values[kept], kept, kept)
    replayed = replay(values, **options)
    assert (str(replayed), len(replayed.history)) == (str(monitor), len(monitor.history))


def test_stop_is_undone_by_later_improvement():
    monitor = Monitor(patience=1)
    assert observe_values(monitor, [2, 3]) == 1
    assert observe_values(monitor, [1], start=2) is None
    assert (monitor.stopped, monitor.reason, get_marker(monitor.load())) == (False, None, 2)
