"""Scenarios drawn from the options of TrainingArguments, compared with the built-in callback."""

import os
import shutil
from contextlib import suppress

import pytest
import torch
from hypothesis import assume
from hypothesis import strategies as st
from safetensors.numpy import load_file
from torch import nn
from transformers import EarlyStoppingCallback, Trainer, TrainerCallback, TrainingArguments
from transformers.trainer_utils import get_last_checkpoint

from stopwatch_es.adapters.transformers import EarlyStopping
from stopwatch_es.adapters.transformers import EarlyStoppingCallback as DropInCallback
from tests.adapters import scenarios
from tests.adapters.scenarios import (
    KilledError,
    ValidationLog,
    assert_is_best,
    assert_observed,
    get_positions,
    one_of,
    select_options,
)
from tests.support import use_temporary_directory

pytestmark = pytest.mark.filterwarnings("ignore")
DATASET = [
    {"x": torch.tensor(x), "labels": torch.tensor(y)} for x, y in zip(scenarios.x, scenarios.y, strict=True)
]
ARGUMENTS = {
    "eval_delay": one_of(1, 2),
    "eval_on_start": st.just(True),
    "save_total_limit": one_of(1, 2),
    "logging_strategy": one_of("epoch", "no"),
    "logging_steps": one_of(1, 3),
    "gradient_accumulation_steps": one_of(2, 3),
    "max_steps": st.integers(4, 25),
    "lr_scheduler_type": one_of("constant", "cosine", "reduce_lr_on_plateau"),
    "restore_callback_states_from_checkpoint": st.just(True),
    "per_device_eval_batch_size": one_of(3, 32),
    "disable_tqdm": st.just(True),
}
BY_EPOCH = {"eval_strategy": "epoch", "save_strategy": "epoch"}
SCHEDULES = one_of(
    BY_EPOCH,
    BY_EPOCH | {"load_best_model_at_end": True},
    {"eval_strategy": "epoch"},
    {"eval_strategy": "epoch", "save_steps": 2},
    {"eval_strategy": "epoch", "save_strategy": "no"},
    {"eval_strategy": "steps", "eval_steps": 2, "save_strategy": "epoch"},
    {"eval_strategy": "steps", "eval_steps": 3, "save_steps": 2},
    {"eval_strategy": "steps", "eval_steps": 0.2, "save_steps": 1},
    {"eval_strategy": "steps", "eval_steps": 2, "save_steps": 2, "load_best_model_at_end": True},
    {"eval_strategy": "steps", "eval_steps": 1, "save_steps": 3, "load_best_model_at_end": True},
)


def copy_weights(model):
    return {key: value.cpu().numpy().copy() for key, value in model.state_dict().items()}


class Model(nn.Module):
    _keys_to_ignore_on_save = None

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.net = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 1))
        self.evaluated = None

    def forward(self, x, labels):
        if not self.training:
            self.evaluated = copy_weights(self)
        return {"loss": nn.functional.mse_loss(out := self.net(x), labels), "logits": out}


class ProgressTracker(TrainerCallback):
    """Exposes the Trainer's state to `compute_metrics`, and kills training at step `kill_at`."""

    def __init__(self, kill_at):
        self.kill_at = kill_at

    def on_train_begin(self, args, state, control, **kwargs):
        self.state, self.start = state, state.global_step

    def on_step_begin(self, args, state, control, **kwargs):
        if state.global_step == self.kill_at:
            raise KilledError


class WeightExporter(TrainerCallback):
    def on_train_end(self, args, state, control, model, **kwargs):
        model.exported = copy_weights(model)


class AveragingCallback(TrainerCallback):
    def __init__(self, writes_back):
        self.average, self.writes_back = scenarios.MovingAverage(), writes_back

    def on_optimizer_step(self, args, state, control, model, **kwargs):
        self.average.update(model)

    def on_step_end(self, args, state, control, model, **kwargs):
        if control.should_evaluate:
            self.average.swap(model)

    on_epoch_end = on_step_end

    def on_evaluate(self, args, state, control, model, **kwargs):
        if self.average.is_swapped_in:
            self.average.swap(model)

    def on_train_end(self, args, state, control, model, **kwargs):
        if self.writes_back:
            self.average.swap(model)


def make_trainer(scenario, early_stopping, kill_at=None, **options):
    model, validation_log, progress = Model(), ValidationLog(scenario), ProgressTracker(kill_at)

    def compute_metrics(predictions):
        step = progress.state.global_step
        if step == progress.start or len(predictions.label_ids) != 8:  # eval_on_start, or the other dataset
            return {"error": 9.0}
        return {"error": validation_log.add_validation(step, model.evaluated)}

    datasets = {
        name: DATASET[:8] if name == "monitored" else DATASET[:4] for name in scenario.get("datasets", ())
    }
    args = TrainingArguments(
        "out",
        use_cpu=torch.cuda.device_count() != 1,
        report_to=[],
        learning_rate=0.05,
        per_device_train_batch_size=4,
        **{"metric_for_best_model": "monitored_error" if datasets else "error", "greater_is_better": False}
        | {"num_train_epochs": scenario["epochs"]}
        | scenario["schedule"]
        | select_options(scenario, *ARGUMENTS)
        | options,
    )
    extra_callbacks = [
        progress,
        *([AveragingCallback(scenario["swaps"] == "and writes back")] if "swaps" in scenario else []),
    ]
    trainer = Trainer(
        model,
        args,
        train_dataset=DATASET[: 4 * scenario["batches"]],
        eval_dataset=datasets or DATASET[:8],
        compute_metrics=compute_metrics,
        callbacks=[
            WeightExporter(),
            *scenarios.shuffle_callbacks(scenario, [early_stopping, *extra_callbacks]),
        ],
    )
    return trainer, validation_log


def make_callback(callback_class, scenario, **options):
    """Create the built-in callback or its replacement, from the same positional or keyword arguments."""
    if scenario["seed"] % 2:
        return callback_class(scenario["patience"], 0.0, **options)
    return callback_class(early_stopping_patience=scenario["patience"], **options)


def run_builtin_callback(scenario):
    with use_temporary_directory():
        trainer, validation_log = make_trainer(scenario, make_callback(EarlyStoppingCallback, scenario))
        steps = trainer.train().global_step
    references = [trainer.model]
    del trainer
    return validation_log, steps, scenarios.is_freed(references, collect=False)


@scenarios.draw_scenarios(
    {"epochs": one_of(6, 4, 4.5), "batches": one_of(4, 3, 6), "schedule": SCHEDULES},
    datasets=one_of(("monitored", "other"), ("other", "monitored")),
    path_to_save=one_of("best.pt", "best.safetensors"),
    swaps=one_of("only", "and writes back"),
    trains_twice=st.just(True),
    kill_at=st.integers(2, 15),
    **ARGUMENTS,
)
def test_scenario_stops_like_builtin_callback_and_ends_on_best(scenario):
    expected, steps, is_freed_without_gc = run_builtin_callback(scenario)
    assume(expected)
    options = select_options(scenario, "path_to_save")
    trainer, validation_log = make_trainer(
        scenario, callback := make_callback(DropInCallback, scenario, **options), scenario.get("kill_at")
    )
    with suppress(KilledError):
        trainer.train()
        if "trains_twice" in scenario and "kill_at" not in scenario:
            # The step count restarts, and so does the run.
            validation_log.clear()
            shutil.rmtree("out")
            trainer.train()
    validations = candidates = validation_log
    if trainer.is_in_train:
        assert_observed(callback, validations)
        callback.stopper.saver.flush()
        checkpoint = get_last_checkpoint("out") if os.path.isdir("out") else None
        saved_at = int(checkpoint.rpartition("-")[2]) if checkpoint else 0
        trainer, validation_log = make_trainer(
            scenario, callback := make_callback(DropInCallback, scenario, **options)
        )
        trainer.train(checkpoint)
        restored = [validation for validation in validations if validation.position <= saved_at]
        # A file also has what came after the checkpoint.
        candidates = [
            *(validations if checkpoint and "path_to_save" in scenario else restored),
            *validation_log,
        ]
        validations = [*restored, *validation_log]

    assert_observed(callback, validations)
    assert (get_positions(validations), trainer.state.global_step) == (get_positions(expected), steps)
    assert_is_best(copy_weights(trainer.model), candidates)
    assert_is_best(trainer.model.exported, candidates)
    references = [trainer.model]
    del trainer
    assert scenarios.is_freed(references, collect=not is_freed_without_gc)


@scenarios.draw_scenarios(
    {
        "epochs": one_of(4, 6),
        "batches": one_of(3, 4),
        "schedule": SCHEDULES.filter(lambda schedule: "load_best_model_at_end" not in schedule),
    },
    share=0.5,
    save_total_limit=one_of(1, 2),
    path_to_save=st.just("best.pt"),
)
def test_scenario_leaves_loadable_and_resumable_checkpoints(scenario):
    def run_training(early_stopping, resume=None, **options):
        trainer, validation_log = make_trainer(scenario, early_stopping, **options)
        trainer.add_callback(SaveRecorder())
        trainer.train(resume)
        return trainer, validation_log

    class SaveRecorder(TrainerCallback):
        def on_save(self, args, state, control, **kwargs):
            saved_steps.add(state.global_step)

    def make_early_stopping(**options):
        return EarlyStopping("error", **select_options(scenario, "patience", "path_to_save") | options)

    saved_steps, no_metric = set(), {"metric_for_best_model": None, "greater_is_better": None}
    with use_temporary_directory():
        run_training(EarlyStoppingCallback(scenario["patience"]))
        builtin_byte_count = scenarios.count_bytes("out", "*.safetensors")
    trainer, validation_log = run_training(callback := make_early_stopping(), **no_metric)
    best, state = min(validation_log, key=lambda validation: validation.value), trainer.state
    assert (state.best_metric, state.best_global_step) == (best.value, best.position)
    assert state.best_model_checkpoint == (
        f"out/checkpoint-{best.position}" if best.position in saved_steps else None
    )
    if scenario.get("save_total_limit") == 1 and not callback.stopper.stopped:
        kept_steps = saved_steps & {best.position, max(saved_steps, default=0)}
        assert set(os.listdir("out")) == {f"checkpoint-{step}" for step in kept_steps}
    else:
        assert scenarios.count_bytes("out", "*.safetensors") <= builtin_byte_count
    if state.best_model_checkpoint:
        assert_is_best(load_file(f"{state.best_model_checkpoint}/model.safetensors"), validation_log)
        assert not scenarios.count_bytes(state.best_model_checkpoint, "best-*")
    directories = {state.best_model_checkpoint, get_last_checkpoint("out")} - {None}
    for directory in [shutil.copytree(source, f"copies/{source}") for source in sorted(directories)]:
        early_stopping = EarlyStopping("error", patience=None)
        if "path_to_save" in scenario:
            early_stopping = make_early_stopping(
                patience=None, path_to_save=shutil.copy("best.pt", f"{directory}.pt")
            )
        resumed, resumed_log = run_training(early_stopping, directory, num_train_epochs=7, **no_metric)
        step = int(directory.rpartition("-")[2])
        restored = [entry for entry in validation_log if entry.position <= step or "path_to_save" in scenario]
        assert resumed.state.global_step == 7 * scenario["batches"]
        assert_is_best(copy_weights(resumed.model), [*restored, *resumed_log])


@scenarios.draw_judge_start_scenarios(
    path_to_save=st.just("best.pt"), eval_on_start=st.just(True), loads=st.just(True)
)
def test_scenario_with_judge_start_ends_on_best(scenario):
    schedule = BY_EPOCH | {"load_best_model_at_end": "loads" in scenario and "warmup" not in scenario}
    scenario = {"epochs": 6, "batches": 2, "schedule": schedule} | scenario

    def run_training(options, kill_at):
        def compute_metrics(predictions):
            step = trainer.state.global_step
            if step == validation_log.resume_position or (
                step == 0 and not callback.judge_start
            ):  # eval_on_start
                return {"error": 9.0}
            return {
                "error": validation_log.add_validation(step, trainer.model.evaluated),
                "position": step,
                "odd": float("nan"),
            }

        trainer, validation_log = make_trainer(
            scenario, callback := EarlyStopping(**options), kill_at and 2 * kill_at - 1
        )
        trainer.model.net.append(nn.Dropout(0.2))
        trainer.compute_metrics = compute_metrics
        checkpoint = get_last_checkpoint("out") if os.path.isdir("out") else None
        validation_log.resume_position = checkpoint and int(checkpoint.rpartition("-")[2])
        with suppress(KilledError):
            trainer.train(checkpoint)
            assert callback.best_epoch != -1 or (
                trainer.state.best_metric,
                trainer.state.best_model_checkpoint,
            ) == (callback.best, None)
            return callback, copy_weights(trainer.model), validation_log
        return callback, None, validation_log

    scenarios.check_judge_start(scenario, run_training, start=0)
