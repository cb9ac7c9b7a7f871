"""The summary of a run, and its history across a resume."""

import json
from math import inf, nan

import pytest

from stopwatch_es import Monitor, replay
from stopwatch_es.adapters.callback import EarlyStopping
from tests.core.adapt.helpers import FakeModel


def round_trip_json(value):
    return json.loads(json.dumps(value, allow_nan=False))


def test_summary_is_strict_json_and_survives_resume():
    monitor = replay([3, 1, nan, inf, 0], steps=[10, 20, 30, 40, 50], patience=2)
    expected = {"mode": "min", "patience": 2, "reason": "patience", "best": 1.0, "best_step": 20}
    expected |= {"last_step": 40, "counter": 2, "evaluation_count": 4}
    assert round_trip_json(monitor.get_summary()) == expected
    assert type(monitor.get_summary()["reason"]) is str
    resumed = Monitor(patience=2)
    resumed.load_state_dict(round_trip_json(monitor.state_dict()))
    assert resumed.get_summary() == expected


def test_summary_of_new_monitor_has_no_results():
    summary = Monitor(mode="max", patience=None).get_summary()
    assert list(summary.values()) == ["max", None, None, None, None, None, 0, 0]


def test_summary_of_callback_adds_metric_and_epoch():
    callback = EarlyStopping(patience=1)
    callback.set_model(model := FakeModel())
    callback.on_train_begin()
    for epoch, value in enumerate([2, 1, 3]):
        callback.on_epoch_end(epoch, {"val_loss": value, "val_auc": nan})
    callback.on_train_end()
    expected = {"monitor": "val_loss", "best_epoch": 1, "best_metrics": {"val_loss": 1, "val_auc": "nan"}}
    assert model.stop_training
    assert round_trip_json(callback.get_summary()) == callback.stopper.get_summary() | expected


def test_resume_from_state_without_history_starts_history_there():
    state = replay([3, 1, 2]).state_dict()
    del state["history"]
    resumed = Monitor()
    resumed.load_state_dict(state)
    resumed.should_stop(4)
    assert (resumed.history, resumed.counter) == ([(3, 4)], 2)


def test_state_of_new_monitor_has_only_keys_that_earlier_releases_stored():
    assert "history" not in Monitor().state_dict()  # dcp.load requires each of its keys


def test_resume_may_restart_steps_but_second_loop_after_it_raises():
    resumed = Monitor()
    resumed.load_state_dict(replay([3, 2, 1]).state_dict())
    for step in (0, 1):
        resumed.should_stop(5, step=step)
    assert [step for step, _ in resumed.history] == [0, 1, 2, 0, 1]
    with pytest.raises(ValueError, match="went back from 1 to 0"):
        resumed.should_stop(5, step=0)
