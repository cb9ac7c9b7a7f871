"""Generated Trainer configurations, compared with Lightning's `EarlyStopping`."""

from contextlib import suppress

import numpy as np
import pytest
import torch
from hypothesis import assume
from hypothesis import strategies as st
from lightning.pytorch import callbacks

from stopwatch_es.adapters.lightning import EarlyStopping
from tests.adapters import scenarios
from tests.adapters.lightning.scenario_helpers import (
    CALLBACK_FACTORIES,
    CHECKPOINTS,
    LOGGING_METHODS,
    SCHEDULES,
    SWAPS,
    TRAINER_OPTIONS,
    copy_weights,
    find_newest_checkpoint,
    fit_scenario,
    prepare_scenario,
)
from tests.adapters.scenarios import (
    KilledError,
    assert_is_best,
    assert_observed,
    get_positions,
    one_of,
    select_options,
)
from tests.support import use_temporary_directory

pytestmark = pytest.mark.filterwarnings("ignore")


def run_second_fit(scenario, trainer, module):
    """Run the second fit if `scenario` has one, and return the validation count of the first."""
    count = len(module.validation_log)
    if "more_epochs" in scenario:
        trainer.fit_loop.max_epochs += scenario["more_epochs"]
        module.exports.clear()
        fit_scenario(trainer, module)
    return count


def make_early_stopping(callback_class, scenario, **overrides):
    """Create this callback or the built-in one, with the same arguments."""
    options = select_options(scenario, "stopping_threshold", "divergence_threshold", "check_finite")
    if scenario["schedule"]:  # the built-in callback mistakes val_check_interval=1 for 1.0
        options["check_on_train_epoch_end"] = False
    return callback_class(
        "val_loss",
        scenario.get("min_delta", 0),
        scenario["patience"],
        False,
        "min",
        False,
        **options | overrides,
    )


def run_with_builtin_callback(scenario):
    with use_temporary_directory():
        trainer, module = prepare_scenario(scenario, make_early_stopping(callbacks.EarlyStopping, scenario))
        fit_scenario(trainer, module)
        run_second_fit(scenario, trainer, module)
    return module.validation_log, module.position


REQUIRED_OPTIONS = {
    "epochs": st.integers(4, 7),
    "batches": one_of(7, 3, 4),
    "schedule": SCHEDULES,
    "logs": LOGGING_METHODS,
    "others": st.sets(one_of(*CALLBACK_FACTORIES)),
}
OPTIONAL_OPTIONS = TRAINER_OPTIONS | {
    "checkpoint": CHECKPOINTS,
    "scheduler": one_of("epoch", "step", "plateau"),
    "manual": st.just(True),
    "check_finite": st.booleans(),
    "stopping_threshold": st.just(-99.0),
    "divergence_threshold": st.just(99.0),
    "min_delta": one_of(0.125, 0.5),
    "path_to_save": one_of("best.pt", "best.safetensors"),
    "swaps": SWAPS,
}


@scenarios.draw_scenarios(REQUIRED_OPTIONS, kill_at=st.integers(3, 20), **OPTIONAL_OPTIONS)
def test_scenario_matches_builtin_callback(scenario):
    check_scenario(scenario)


def test_scenario_with_second_fit_matches_builtin_callback():
    """`max_steps` and `min_epochs` are left out, since they would apply to both fits."""
    optional = {
        name: value for name, value in OPTIONAL_OPTIONS.items() if name not in ("max_steps", "min_epochs")
    }
    second_fit_validation_counts = []

    @scenarios.draw_scenarios(REQUIRED_OPTIONS | {"more_epochs": st.integers(1, 4)}, **optional)
    def run_scenarios(scenario):
        second_fit_validation_counts.append(check_scenario(scenario))

    run_scenarios()
    assert np.count_nonzero(second_fit_validation_counts) >= scenarios.SCENARIO_COUNT / 2


def check_scenario(scenario):
    """Compare a run with that of Lightning's callback, and return its second fit's validation count."""
    expected, steps = run_with_builtin_callback(scenario)
    assume(expected)
    options = select_options(scenario, "path_to_save")
    trainer, module = prepare_scenario(
        scenario, callback := make_early_stopping(EarlyStopping, scenario, **options)
    )
    module.kill_at = scenario.get("kill_at")
    with suppress(KilledError):
        fit_scenario(trainer, module)
    first_fit_validation_count = run_second_fit(scenario, trainer, module)
    validations = candidates = module.validation_log
    second_fit_validation_count = len(validations) - first_fit_validation_count
    # A swap is detected in the trainable weights, which differ only after the first optimizer step.
    assume(trainer.global_step or "swaps" not in scenario)
    if "more_epochs" in scenario and module.sanity_value != min(
        validation.value for validation in validations[:first_fit_validation_count]
    ):
        assert isinstance(scenario.get("swaps"), tuple)  # it has swapped in its average from the first fit
        check_new_run(scenario, callback, module, validations[first_fit_validation_count:])
        return second_fit_validation_count
    was_killed = trainer.interrupted
    if was_killed:
        assert_observed(callback, validations)
        trainer, module = prepare_scenario(
            scenario, callback := make_early_stopping(EarlyStopping, scenario, **options)
        )
        fit_scenario(trainer, module, ckpt_path=(checkpoint := find_newest_checkpoint()))
        # A file also has what came after the checkpoint.
        candidates = [
            *validations[: None if checkpoint and "path_to_save" in scenario else module.resume_position],
            *module.validation_log,
        ]
        validations = [*validations[: module.resume_position], *module.validation_log]

    assert_observed(callback, validations)
    counters = scenarios.compute_counters(validations, scenario.get("min_delta", 0))
    exhausted_flags = [count >= scenario["patience"] for count in counters]
    assert callback.stopper.stopped == any(exhausted_flags[-1:])
    stops = {count for count, is_exhausted in enumerate(exhausted_flags, 1) if is_exhausted}
    assert "min_epochs" in scenario or stops <= {
        len(validations),
        None if was_killed else first_fit_validation_count,
    }
    has_recovered = "min_epochs" in scenario and exhausted_flags != sorted(
        exhausted_flags
    )  # the built-in callback stops
    if was_killed and checkpoint and is_resumed_mid_epoch(scenario):
        limit = count_batches_without_stop(scenario)
        assert module.position == limit or (module.position < limit and stops)
    elif not has_recovered:
        assert (get_positions(validations), module.position) == (get_positions(expected), steps)
    if candidates:
        for weights in (copy_weights(module), *module.exports):
            assert_is_best(weights, candidates)
        if trainer.checkpoint_callback and scenario.get("checkpoint", {}).keys() <= {"save_last"}:
            saved = torch.load(trainer.checkpoint_callback.best_model_path, "cpu")["state_dict"]
            assert_is_best({key: value.double().numpy() for key, value in saved.items()}, candidates)
    holder = [module]
    del trainer, module
    assert scenarios.is_freed(holder, collect=True)  # a Trainer and its module refer to each other
    return second_fit_validation_count


def check_new_run(scenario, callback, module, validations):
    assert_observed(callback, validations)
    counters = scenarios.compute_counters(validations, scenario.get("min_delta", 0))
    assert max(counters[:-1], default=0) < scenario["patience"]
    if validations:
        assert_is_best(copy_weights(module), validations)


def is_resumed_mid_epoch(scenario):
    """Return whether a resume starts mid-epoch, and so diverges from an uninterrupted run."""
    by_steps = "max_steps" in scenario or "every_n_train_steps" in (scenario.get("checkpoint") or {})
    return by_steps or bool(scenario["schedule"])


def count_batches_without_stop(scenario):
    with use_temporary_directory():
        for kill_at in (scenario["kill_at"], None):
            trainer, module = prepare_scenario(
                scenario, callbacks.EarlyStopping("val_loss", patience=99, strict=False)
            )
            module.kill_at = kill_at
            with suppress(KilledError):
                fit_scenario(trainer, module, ckpt_path=find_newest_checkpoint())
    return module.position
