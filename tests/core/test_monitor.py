"""What the Monitor adds to the rule: input checks, the calls of its saver, stored state and reporting."""

import json
import logging
from fractions import Fraction
from math import inf, nan

import numpy as np
import pytest

from stopwatch_es import MemorySaver, Monitor, NoCheckpointError, Record, replay
from tests.support import TwoMethodSaver, get_marker, get_status, make_weights, observe_values


@pytest.mark.parametrize(
    ("name", "invalid_values"),
    [
        ("mode", ["auto", "MIN", None]),
        ("patience", [-1, 1.5, "3", True]),
        ("min_delta", [-0.1, nan, inf, None, "0", False]),
        ("relative", [1, "yes"]),
        ("baseline", [nan, inf, "1"]),
        ("warmup", [-1, None]),
        ("min_evals", [-1, 0.5]),
        ("target", [nan, [1]]),
        ("divergence", [nan, True]),
        ("saver", ["best.npz", MemorySaver]),
    ],
)
def test_invalid_option_error_names_it(name, invalid_values):
    for value in invalid_values:
        with pytest.raises((TypeError, ValueError), match=f"^{name} must be"):
            Monitor(**{name: value})


@pytest.mark.parametrize(
    "value",
    ["1", None, True, np.True_, [1.0], 1j, np.ones(2), np.ones(0), np.str_("1"), 10**400, np.ma.masked],
)
def test_invalid_value_changes_nothing(value):
    monitor = Monitor()
    observe_values(monitor, [2, 3])
    before = get_status(monitor)
    with pytest.raises((TypeError, ValueError), match=r"^value must be"):
        monitor.should_stop(value, make_weights(9))
    assert get_status(monitor) == before


@pytest.mark.parametrize(
    "value",
    [
        2,
        Fraction(2),
        np.float16(2),
        np.float64(2),
        np.longdouble(2),
        np.uint8(2),
        np.full((1, 1), 2),
    ],
)
def test_real_scalar_is_stored_as_float(value):
    monitor = Monitor()
    monitor.should_stop(value, step=np.int64(7))
    assert (type(monitor.best), type(monitor.best_step), monitor.history) == (float, int, [(7, 2.0)])


@pytest.mark.parametrize("step", [1.0, "1", True])
def test_step_must_be_integer(step):
    with pytest.raises(TypeError, match=r"^step must be an integer"):
        Monitor().should_stop(1.0, step=step)


def test_state_is_read_only():
    monitor = Monitor(mode="max", patience=3, min_delta=0.5)
    assert (monitor.mode, monitor.patience, monitor.min_delta) == ("max", 3, 0.5)
    assert get_status(monitor) == (None, None, 0, False, None, [])
    monitor.history.append((0, 0.0))
    assert monitor.history == []
    with pytest.raises(AttributeError):
        monitor.best = 1.0


def test_reset_clears_all_state():
    monitor = Monitor(patience=1)
    observe_values(monitor, [1, 2])
    monitor.reset()
    assert (get_status(monitor), monitor.state_dict()) == (get_status(Monitor()), Monitor().state_dict())


def test_new_best_without_weights_raises_once_weights_are_stored():
    monitor = Monitor()
    observe_values(monitor, [2])
    assert monitor.should_stop(3) is False
    before = get_status(monitor)
    with pytest.raises(ValueError, match="step 2 is a new best but came without weights"):
        monitor.should_stop(1)
    assert get_status(monitor) == before


def test_saver_without_weights_warns_once():
    monitor = Monitor(saver=MemorySaver())
    with pytest.warns(UserWarning, match="no weights") as caught:
        for value in (3, 2, 1):
            monitor.should_stop(value)
    assert [warning.filename for warning in caught] == [__file__]
    with pytest.raises(NoCheckpointError, match="none were passed at best_step=2"):
        monitor.load()
    with pytest.raises(NoCheckpointError, match="no finite value"):
        replay([nan]).load()


class RecordingSaver(TwoMethodSaver):
    def __init__(self, wants=lambda record: True):
        super().__init__()
        self.calls, self.wants = [], wants
        for hook in ("reset", "begin", "check", "flush", "end"):
            setattr(self, hook, lambda hook=hook: self.calls.append(hook))

    def save(self, weights, record):
        self.calls.append(record)


def test_saver_receives_each_finite_value_and_context_hooks():
    saver = RecordingSaver()
    with Monitor(mode="max", patience=2, warmup=1, saver=saver) as monitor:
        observe_values(monitor, [9, 2, nan, 1])
    monitor.reset()
    monitor.should_stop(0)
    records = [call for call in saver.calls if isinstance(call, Record)]
    assert records == [Record(2, 1, "max", True), Record(1, 3, "max", False)]
    assert [saver.calls.count(hook) for hook in ("begin", "check", "flush", "end", "reset")] == [
        1,
        4,
        1,
        1,
        1,
    ]


def test_load_raises_if_saver_declined_best():
    monitor = Monitor(saver=RecordingSaver(wants=lambda record: record.step != 1))
    observe_values(monitor, [2, 1, 3])
    with pytest.raises(NoCheckpointError):
        monitor.load()
    assert monitor.history == [(0, 2), (1, 1), (2, 3)]


def test_saver_receives_resume_and_no_check_outside_context():
    observe_values(first := Monitor(saver=(saver := RecordingSaver())), [2])
    saver.load_state_dict = lambda state, best: saver.calls.append(best)  # None: "the weights are not here"
    first.load_state_dict(first.state_dict())
    assert saver.calls[-1] == Record(2, 0, "min", True) and "check" not in saver.calls
    with pytest.raises(NoCheckpointError):
        first.load()


def test_options_are_keywords():
    with pytest.raises(TypeError):
        Monitor("max")


def test_saver_rejects_second_monitor():
    Monitor(saver=(saver := MemorySaver()))
    with pytest.raises(ValueError, match="already serves"):
        Monitor(saver=saver)


def test_resume_loads_state_and_history_but_not_options():
    state = replay([1, 2, nan], patience=2).state_dict()
    resumed = Monitor(patience=4)
    resumed.load_state_dict(json.loads(json.dumps(state, allow_nan=False)))
    assert str(get_status(resumed)) == str((1.0, 0, 2, False, None, [(0, 1.0), (1, 2.0), (2, nan)]))
    assert [resumed.should_stop(5), resumed.should_stop(5)] == [False, True]
    assert resumed.history[3:] == [(3, 5), (4, 5)]
    with pytest.raises(NoCheckpointError):
        resumed.load()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"mode": "max"}, "saved with mode='max'"),
        ({"version": 2}, "version 2, newer"),
        ({"counter": -1}, "counter must be"),
        ({"best": "0.5"}, "best must be"),
        ({"history": [[0, "0.5"]]}, "history must be"),
        ({"saver": {}}, "weights are not in it"),
    ],
)
def test_resume_from_invalid_state_changes_nothing(change, message):
    monitor, source = Monitor(), Monitor()
    observe_values(monitor, [3, 2])
    observe_values(source, [1])
    before = get_status(monitor)
    with pytest.raises((TypeError, ValueError), match=message):
        monitor.load_state_dict(source.state_dict() | change)
    with pytest.raises(ValueError, match="lacks 'version'"):
        monitor.load_state_dict({"weight": 1})
    assert (get_status(monitor), get_marker(monitor.load())) == (before, 1)


def test_monitor_logs_and_prints_nothing(caplog, capsys):
    with caplog.at_level(logging.INFO, "stopwatch_es"):
        monitor = replay([2, 1, 3], steps=[10, 20, 30], patience=0)
    expected = "stopped (patience) after 3 values: best 1 at step 20, 1 of 1 misses"
    assert caplog.messages == ["new best 2.0 at step 10", "new best 1.0 at step 20", expected]
    assert repr(monitor) == f"<Monitor mode='min' patience=0, {expected}>"
    assert str(Monitor(patience=None)) == "not stopped after 0 values: no best yet, 0 misses"
    assert capsys.readouterr() == ("", "")


def test_restarted_steps_raise_until_reset():
    monitor = Monitor(patience=1)
    for step, value in [
        (1, 3),
        (1, 2),
        (3, 4),
        (2, 4),
    ]:  # a repeated or earlier step, or going on after a stop
        monitor.should_stop(value, make_weights(step), step)
    before = get_status(monitor)
    with pytest.raises(ValueError, match=r"went back from 2 to 1.*reset\(\)"):
        monitor.should_stop(9, make_weights(9), 1)
    assert get_status(monitor) == before
    monitor.load_state_dict(monitor.state_dict())
    assert monitor.should_stop(9, make_weights(9), 0)
    monitor.reset()
    assert not monitor.should_stop(9, make_weights(9), 1)
    assert replay([3, 2, 1], steps=[0, 1, 0]).best == 1


@pytest.mark.parametrize("mode", ["min", "max"])
@pytest.mark.parametrize("infinity", [float("inf"), -float("inf")])
def test_infinite_divergence_stops_only_on_non_finite_value(mode, infinity):
    monitor = Monitor(mode=mode, divergence=infinity)
    assert [monitor.should_stop(value) for value in (1e300, -1e300, infinity)] == [False, False, True]
