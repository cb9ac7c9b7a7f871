"""When a second fit continues a run, and when `judge_start` or an assigned `monitor` starts one."""

import json
import warnings
from math import nan

import pytest

from tests.core.adapt.helpers import FakeModel, make_fit


def run_first_fit(ending="end", **options):
    """The best is 1 at step 0. A weight equals its step."""
    fit, model = make_fit(**options), FakeModel()
    fit.begin(model)
    fit.validate_start(lambda: fit.observe({fit.monitor: 9}, -1))
    for step, value in enumerate([1, 3]):
        model.w[:] = step
        fit.observe({fit.monitor: value}, step)
    if ending != "no hook":
        getattr(fit, ending)()
    return fit, model


def run_second_fit(fit, model, start_value, loaders=()):
    """Its only trained value is 5 at step 2. Return how often the initial weights were validated."""
    validations = []

    def validate():
        validations.append(start_value)
        if start_value is not None:
            fit.observe({fit.monitor: start_value}, -1)

    fit.begin(model, count=2)
    fit.validate_start(validate, loaders)
    model.w[:] = 2
    fit.observe({fit.monitor: 5}, 2)
    fit.end()
    return len(validations)


@pytest.mark.parametrize("ending", ["end", "fail", "no hook"])
@pytest.mark.parametrize(
    ("start_value", "expected_history"),
    [(1, [1, 3, 5]), (1.00001, [1, 3, 5]), (1.001, [5]), (0.5, [5]), (3, [5]), (nan, [5]), (None, [5])],
)
def test_second_fit_continues_only_if_initial_weights_score_best(ending, start_value, expected_history):
    fit, model = run_first_fit(ending)
    assert run_second_fit(fit, model, start_value) == 1
    assert [value for _, value in fit.stopper.history] == expected_history
    assert model.w[0] == (0 if len(expected_history) > 1 else 2)


@pytest.mark.parametrize("ending", ["end", "fail"])
def test_second_fit_starts_new_run_if_adapter_never_validates_start(ending):
    fit, model = run_first_fit(ending)
    fit.begin(model, count=2)
    fit.observe({"val_loss": 5}, 2)
    assert fit.stopper.best == 5


@pytest.mark.parametrize(("monitor", "loaders"), [("train_loss", ()), ("val_loss", [iter([1])])])
def test_second_fit_skips_validation_that_cannot_confirm_best(monitor, loaders):
    fit, model = run_first_fit(monitor=monitor)
    assert run_second_fit(fit, model, 1, loaders) == 0
    assert (fit.stopper.best, model.w[0]) == (5, 2)


def test_second_fit_without_restore_is_not_validated():
    fit, model = run_first_fit(restore_best_weights=False)
    assert (run_second_fit(fit, model, 7), fit.stopper.best, model.w[0]) == (0, 1, 2)


@pytest.mark.parametrize(("start_value", "expected"), [(1, (1, 0)), (4, (4, -1)), (7, (5, 2))])
def test_second_fit_with_judge_start_validates_once(start_value, expected):
    fit, model = run_first_fit(judge_start=True)
    assert run_second_fit(fit, model, start_value) == 1
    assert (fit.stopper.best, fit.best_epoch) == expected


@pytest.mark.parametrize(
    ("ending", "start_value", "validation_count", "expected_best"),
    [("fail", 7, 0, 1), ("end", 7, 1, 5), ("end", 1, 1, 1), ("end", None, 1, 1)],
)
def test_resume_is_checked_only_after_finished_fit(ending, start_value, validation_count, expected_best):
    first, model = run_first_fit(ending, path_to_save="best.npz")
    resumed = make_fit(path_to_save="best.npz")
    resumed.load_state_dict(json.loads(json.dumps(first.state_dict(), allow_nan=False)))
    with warnings.catch_warnings(action="ignore"):  # a new run backs up the file
        assert run_second_fit(resumed, model, start_value) == validation_count
    assert resumed.stopper.best == expected_best


@pytest.mark.parametrize(("start_value", "expected_best"), [(1, 1), (7, 5), (None, 5)])
def test_second_fit_with_new_callback_is_checked_after_interrupt(start_value, expected_best):
    first, model = run_first_fit("fail")
    second = make_fit()
    second.continue_run_of(first)
    run_second_fit(second, model, start_value)
    assert second.stopper.best == expected_best


@pytest.mark.parametrize(("sizes", "is_new_run"), [([8, 2], False), (None, False), ([8, 3], True)])
def test_resume_starts_new_run_on_other_dataset_lengths(sizes, is_new_run):
    first, model = run_first_fit("no hook")
    first.set_validation_sizes([8, 2])
    resumed = make_fit()
    resumed.load_state_dict(first.state_dict())
    resumed.begin(model, count=2)
    assert resumed.set_validation_sizes(sizes) == is_new_run
    assert resumed.stopper.best == (None if is_new_run else 1)


def test_judge_start_raises_if_adapter_never_validates_start():
    fit = make_fit(judge_start=True)
    fit.begin(FakeModel())
    with pytest.raises(ValueError, match=r"judge_start=True .* validate_start\(\)"):
        fit.observe({"val_loss": 1}, 0)


def test_judge_start_raises_if_restoring_callback_does_not_judge_start():
    make_fit("val_mae", judge_start=True).join([make_fit(judge_start=True)])
    with pytest.raises(ValueError, match="judge_start=True cannot protect"):
        make_fit("val_mae", judge_start=True).join([make_fit()])


@pytest.mark.parametrize("when", ["before any fit", "between fits", "during a fit"])
@pytest.mark.parametrize(("mode", "expected_best"), [("auto", 8), ("min", 6)])
def test_assigned_monitor_gets_its_own_mode_and_run(when, mode, expected_best):
    if when == "before any fit":
        fit, model = make_fit(mode=mode), FakeModel()
    else:
        fit, model = run_first_fit("end" if when == "between fits" else "no hook", mode=mode)
    fit.monitor = "val_accuracy"
    if when != "during a fit":
        fit.begin(model, count=2)
    for step, value in enumerate([7, 8, 6], 2):
        fit.observe({"val_accuracy": value}, step)
    assert (fit.stopper.best, fit.stopper.evaluation_count) == (expected_best, 3)


def test_assigned_monitor_without_known_mode_raises_and_changes_nothing():
    fit = make_fit()
    with pytest.raises(ValueError, match="mode"):
        fit.monitor = "val_score"
    assert fit.monitor == "val_loss"
