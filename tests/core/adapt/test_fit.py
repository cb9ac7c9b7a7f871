"""Restore conflicts, validation snapshots and resumes of a `Fit`."""

import itertools
from functools import partial

import numpy as np
import pytest

from stopwatch_es.adapt import Fit, Stopper, WeightsBinding
from tests.core.adapt.helpers import FakeModel, make_fit
from tests.support import disable_garbage_collection


@pytest.mark.parametrize("has_list", [False, True])
@pytest.mark.parametrize("requests", list(itertools.product([None, True, False], repeat=3)))
def test_restore_goes_to_explicit_request_or_else_first_callback(requests, has_list):
    def run_fits():
        for index, fit in enumerate(fits):
            if has_list:
                fit.join(fits[:index])
            fit.begin(model)
        for step, (index, fit) in itertools.product(range(4), enumerate(fits)):
            model.w[:] = step
            fit.observe({"val_loss": abs(step - index)}, step)
        for fit in fits:
            fit.end()

    model, fits = FakeModel(), [make_fit(restore_best_weights=request) for request in requests]
    assert [fit.restore_best_weights for fit in fits] == [request is not False for request in requests]
    if requests.count(True) > 1:
        with pytest.raises(ValueError, match="restore_best_weights=False"):
            run_fits()
        return
    run_fits()
    restorer_index = next((requests.index(request) for request in (True, None) if request in requests), 3)
    assert (model.w[0], [fit.restore_best_weights for fit in fits]) == (
        restorer_index,
        [n == restorer_index for n in range(3)],
    )
    fits[2].begin(model)  # alone
    assert fits[2].restore_best_weights == (requests[2] is not False)


def test_interrupted_fit_does_not_conflict_with_next_callback():
    model, interrupted, successor, observer = (
        FakeModel(),
        make_fit(),
        make_fit(),
        make_fit(restore_best_weights=False),
    )
    interrupted.begin(model), successor.begin(model), observer.begin(model)
    assert [fit.observe({"val_loss": 1}, 0) for fit in (successor, observer)] == [False, False]


class FingerprintBinding(WeightsBinding):
    """Of the model's two weights, the first is trained."""

    def fingerprint_trainable(self, model):
        return model.w[0]

    def fingerprint_non_trainable(self, model):
        return {1: model.w[1]}

    def capture(self, model):
        return [model.w[:1], model.w[1:]]

    def restore(self, model, weights):
        model.w = np.concatenate(weights)


def run_validation(fit, value, before, during, after):
    fit.model.w = np.array(before, float)
    fit.before_validation()
    fit.model.w[:] = during
    fit.during_validation()
    fit.model.w[:] = after
    fit.during_validation()
    fit.observe({"val_loss": value}, fit.stopper.evaluation_count)


@pytest.mark.parametrize("path", [None, "best.npz"])
@pytest.mark.parametrize(
    ("during", "after", "kept", "after_finish"),
    [
        pytest.param([1, 1], [1, 1], [1, 1], [9, 9], id="untouched"),
        pytest.param([2, 2], [1, 1], [2, 2], [2, 2], id="swapped"),
        pytest.param([1, 2], [1, 1], [1, 2], [9, 9], id="only a buffer swapped"),
        pytest.param([1, 1], [3, 1], [1, 1], [9, 9], id="edited"),
        pytest.param([1, 1], [1, 3], [1, 3], [9, 9], id="calibrated"),
        pytest.param([2, 2], [1, 3], [2, 3], [2, 3], id="swapped and calibrated"),
    ],
)
def test_snapshot_has_validated_weights_and_calibrated_entries(during, after, kept, after_finish, path):
    (fit := Fit(partial(Stopper, FingerprintBinding()), "val_loss", path_to_save=path)).begin(
        model := FakeModel()
    )
    run_validation(fit, 3, [0, 0], [0, 0], [0, 0])
    run_validation(fit, 1, [1, 1], during, after)
    run_validation(fit, 2, [5, 5], [5, 5], [5, 5])
    fit.end()
    assert model.w.tolist() == kept
    model.w[:] = 9  # by an export, or by an average that is written back
    fit.finish()
    assert model.w.tolist() == after_finish


@pytest.mark.parametrize(
    ("change", "best"), [("nothing", 1), ("the count starts over", 2), ("model", 2), ("metric", 2)]
)
def test_second_fit_continues_only_with_same_count_model_and_metric(change, best):
    (fit := make_fit()).begin(model := FakeModel())
    fit.observe({"val_loss": 1}, 0)
    fit.end()
    fit.monitor = "val_mae" if change == "metric" else fit.monitor
    fit.begin(FakeModel() if change == "model" else model, count=int(change != "the count starts over"))
    fit.validate_start(lambda: fit.observe({fit.monitor: 1}, 0))
    fit.observe({fit.monitor: 2}, 1)
    assert fit.stopper.best == best


def test_best_epoch_is_right_if_validations_share_step():
    (fit := make_fit()).begin(FakeModel())
    for epoch, value in enumerate([3, 1, 2]):
        fit.observe({"val_loss": value}, step=0, epoch=epoch, evaluation_id=epoch)
    assert fit.best_epoch == fit.state_dict()["best_epoch"] == 1


@pytest.mark.parametrize("ending", ["end", "fail"])
def test_model_is_referenced_only_during_fit(ending):
    (fit := make_fit()).begin(FakeModel())
    fit.observe({"val_loss": 1}, 0)
    assert fit.model is not None
    with disable_garbage_collection():
        fit.end() if ending == "end" else fit.fail(KeyError())
        with pytest.raises(ValueError, match="its model is gone"):
            fit.restore()


def test_resume_without_validation_remembers_weight_swap():
    first, resumed = (Fit(partial(Stopper, FingerprintBinding()), "val_loss") for _ in range(2))
    first.begin(model := FakeModel())
    run_validation(first, 1, [1, 1], [2, 2], [1, 1])
    resumed.load_state_dict(first.state_dict())
    resumed.begin(model), resumed.end()
    model.w[:] = 9
    resumed.finish()
    assert model.w.tolist() == [2, 2]


def test_control_characters_in_metric_name_are_escaped(capsys):
    name = "val\x1b_loss"
    (fit := Fit(partial(Stopper, WeightsBinding()), name, verbose=1)).begin(FakeModel())
    with pytest.raises(ValueError, match=r"are: other\\x1b$"):
        fit.observe({"other\x1b": 1}, 0)
    fit.observe({name: 1}, 0), fit.end()
    assert "(val\\x1b_loss 1)" in capsys.readouterr().out


def test_resume_with_file_ahead_learns_best_epoch_at_that_step():
    (first := make_fit(path_to_save="best.npz")).begin(FakeModel())
    first.observe({"val_loss": 3}, 10, epoch=0)
    state = first.state_dict()
    first.observe({"val_loss": 1}, 20, epoch=1), first.fail(KeyError())
    (resumed := make_fit(path_to_save="best.npz")).load_state_dict(state)
    resumed.begin(FakeModel())
    resumed.observe({"val_loss": 1}, 20, epoch=1)
    assert (resumed.stopper.best, resumed.best_epoch) == (1, 1)


@pytest.mark.parametrize(
    ("start", "options", "stop", "best_epoch"),
    [
        (1, {}, 1, -1),
        (1, {"warmup": 2}, 3, -1),
        (1, {"min_evals": 4}, 3, -1),
        (1, {"target": 1}, 0, -1),
        (1, {"baseline": 0}, 1, -1),
        (float("nan"), {"divergence": 9}, 2, 0),
    ],
)
def test_judge_start_value_can_be_best_and_counts_toward_no_limit(start, options, stop, best_epoch):
    (fit := make_fit(judge_start=True, **options)).begin(model := FakeModel())
    model.w[:] = -1
    fit.validate_start(lambda: fit.observe({"val_loss": start, "table": [1, 2], "name": "x"}, -1))
    assert not fit.should_stop
    for epoch in range(9):
        model.w[:] = epoch
        if fit.observe({"val_loss": 5}, epoch):
            break
    fit.end()
    assert (epoch, fit.best_epoch, model.w[0], list(fit.best_metrics)) == (
        stop,
        best_epoch,
        best_epoch,
        ["val_loss"],
    )
