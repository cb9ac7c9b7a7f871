"""The framework-free callback, and with it what all callbacks share."""

import weakref
from math import nan

import pytest

from stopwatch_es import NoCheckpointError
from stopwatch_es.adapters.callback import EarlyStopping
from tests.core.adapt.helpers import FakeModel, run_fake_fit


def test_callback_stops_restores_and_reads_weights_only_for_new_best(capsys):
    model = run_fake_fit(callback := EarlyStopping(patience=2, verbose=1), [nan, 3, 1, 2, 2, 0])
    assert (callback.stopped_epoch, callback.best_epoch, callback.best, model.w[0], model.reads) == (
        4,
        2,
        1,
        2,
        2,
    )
    assert capsys.readouterr().out.splitlines() == [
        "Epoch 5: early stopping (patience); epochs count from 1 here",
        "Restoring the best weights, from epoch 3 (val_loss 1); epochs count from 1 here",
    ]


def test_restore_best_weights_false_leaves_last_weights():
    model = run_fake_fit(callback := EarlyStopping(restore_best_weights=False), [1, 2])
    assert (model.w[0], model.reads) == (1, 0)
    with pytest.raises(NoCheckpointError):
        callback.restore()
    model = run_fake_fit(
        callback := EarlyStopping(restore_best_weights=False, path_to_save="best.npz"), [1, 2]
    )
    assert model.w[0] == 1
    callback.restore()
    assert model.w[0] == 0


def test_start_from_epoch_counts_epochs_and_patience_counts_validations():
    run_fake_fit(
        callback := EarlyStopping(patience=2, start_from_epoch=2),
        [None, 0, None, 1, None, 2, None, 3, None, 4],
    )
    assert (callback.best_epoch, callback.stopped_epoch) == (3, 7)


def test_missing_metric_raises_or_warns():
    with pytest.raises(ValueError, match=r"'f1'.*strict=False.*are: loss, val_loss$"):
        run_fake_fit(EarlyStopping("f1", start_from_epoch=1), [None, 1])
    with pytest.warns(UserWarning, match=r"no 'val_loss' in this fit \(reported: loss\)"):
        run_fake_fit(EarlyStopping(), [None])
    with pytest.warns(UserWarning, match="keeps its last weights"):
        assert run_fake_fit(EarlyStopping(), [nan, nan]).w[0] == 1


def test_resume_continues_run_and_new_fit_resets_it():
    run_fake_fit(first := EarlyStopping(patience=2), [1, 2, 3])
    (resumed := EarlyStopping(patience=4)).load_state_dict(first.state_dict())
    assert (run_fake_fit(resumed, [9, 8, 7, 6], start=3).w[0], resumed.stopped_epoch, resumed.best_epoch) == (
        0,
        4,
        0,
    )
    for callback in (first, resumed):
        assert (run_fake_fit(callback, [9, 8, 7, 6]).w[0], callback.best, callback.stopped_epoch) == (3, 6, 0)


def test_options_are_checked_and_reach_monitor():
    assert [EarlyStopping(name).stopper.mode for name in ("val_acc", "val_mae")] == ["max", "min"]
    assert EarlyStopping("score", mode="max").stopper.mode == "max"
    for invalid_options in ({"monitor": "score"}, {"mode": "up"}, {"min_delta": -0.1}, {"verbose": "auto"}):
        with pytest.raises((TypeError, ValueError), match=r"mode|min_delta|verbose"):
            EarlyStopping(**invalid_options)
    run_fake_fit(callback := EarlyStopping(target=1), [2, 1, 0])
    assert callback.stopped_epoch == 1


def test_verbose_2_prints_each_evaluation(capsys):
    run_fake_fit(EarlyStopping(patience=2, verbose=2), [3, 4])
    assert capsys.readouterr().out.splitlines()[:2] == [
        "step 0: value 3, best 3 at step 0, 0 of 2 misses",
        "step 1: value 4, best 3 at step 0, 1 of 2 misses",
    ]


def test_resume_may_repeat_epoch_index():
    callback = EarlyStopping()
    for value in (3, 2, 1):
        callback.load_state_dict(callback.state_dict())
        run_fake_fit(callback, [value])
    assert callback.best == 1


@pytest.mark.parametrize(
    ("options", "epochs"),
    [({}, [0, 2, 4]), ({"strict": False}, [1, 3]), ({"start_from_epoch": 2}, [2, 3, 4])],
)
def test_intermittent_metric_is_observed_when_reported(options, epochs):
    (callback := EarlyStopping("val_wer", **options)).set_model(FakeModel())
    callback.on_train_begin()
    for epoch in range(5):
        callback.on_epoch_end(epoch, {"val_loss": 0} | ({"val_wer": 1} if epoch in epochs else {}))
    assert [step for step, _ in callback.stopper.history] == epochs


@pytest.mark.parametrize("is_finished", [True, False])
def test_second_fit_starts_new_run_since_loop_cannot_validate_initial_weights(is_finished):
    (callback := EarlyStopping(patience=2)).set_model(model := FakeModel())
    for epochs in ({0: 1, 1: 2}, {2: 9, 3: 8, 4: 8, 5: 8, 6: 8}):
        callback.on_train_begin()
        for epoch, value in epochs.items():
            model.w[:] = epoch
            callback.on_epoch_end(epoch, {"val_loss": value})
            if model.stop_training:
                break
        if is_finished or model.stop_training:
            callback.on_train_end()
    assert (epoch, callback.best, model.w[0]) == (5, 8, 3)


def test_model_is_released_when_fit_ends():
    reference = weakref.ref(run_fake_fit(callback := EarlyStopping(), [1, 2]))
    assert (reference(), callback.model, callback.best) == (None, None, 1)
