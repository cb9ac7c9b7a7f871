"""Models, callbacks and Trainer factories for the tests of the transformers adapter."""

import os
from itertools import takewhile

import peft
import pytest
import torch
from torch import nn
from transformers import EarlyStoppingCallback, PrinterCallback, Trainer, TrainerCallback, TrainingArguments
from transformers.trainer_utils import get_last_checkpoint

from stopwatch_es.adapters.transformers import EarlyStopping
from tests.adapters.regression_data import TRAIN_ROW_COUNT, x, y
from tests.adapters.scenarios import KilledError


class Regressor(torch.nn.Module):
    """A model with one weight, which is 1, 1.9, 2.71, 3.44, 4.1, ... after each step."""

    _keys_to_ignore_on_save = None

    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(1))

    def forward(self, labels):
        logits = self.weight.expand(len(labels)).clone()
        return {"loss": (logits - labels).square().mean(), "logits": logits}


def make_dataset(target, row_count=2):
    return [{"labels": float(target)}] * row_count


def make_trainer(callbacks, eval_dataset=None, model=None, train_dataset=None, **options):
    """Create a Trainer that evaluates and saves at each step. By default, step 2 has the lowest loss."""
    defaults = {"output_dir": "output", "max_steps": 5, "eval_strategy": "steps", "eval_steps": 1}
    defaults |= {"optim": "sgd", "learning_rate": 0.05, "lr_scheduler_type": "constant", "max_grad_norm": 0}
    defaults |= {"save_steps": 1, "use_cpu": True, "report_to": [], "disable_tqdm": True}
    trainer = Trainer(
        Regressor() if model is None else model,
        TrainingArguments(**defaults | options),
        train_dataset=train_dataset or make_dataset(10),
        eval_dataset=eval_dataset or make_dataset(2),
        callbacks=callbacks,
    )
    trainer.remove_callback(PrinterCallback)
    return trainer


def compute_error(prediction):
    return float(abs(prediction.predictions - prediction.label_ids).mean())


def list_checkpoint_steps():
    return sorted(int(name.removeprefix("checkpoint-")) for name in os.listdir("output"))


CURVE_ROWS = torch.randn(32, 5, generator=torch.Generator().manual_seed(0))


CURVE_DATASET = [{"x": row[:4], "labels": row[4:]} for row in CURVE_ROWS]


class BatchNormModel(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.net = nn.Sequential(nn.Linear(4, 32), nn.BatchNorm1d(32), nn.ReLU(), nn.Linear(32, 1))

    def forward(self, x, labels):
        return {"loss": nn.functional.mse_loss(logits := self.net(x), labels), "logits": logits}


def make_curve_trainer(*callbacks, curve=(), eval_dataset=None, **options):
    """Create a Trainer with two steps per epoch, which reports `curve` as `eval_wer` and then zeros."""
    values = iter(curve)

    def compute_wer(_):
        if (value := next(values, 0)) is KeyboardInterrupt:
            raise value
        return {"wer": value}

    defaults = {"output_dir": "out", "eval_strategy": "epoch", "save_strategy": "no", "num_train_epochs": 20}
    args = TrainingArguments(
        learning_rate=0.05, use_cpu=True, disable_tqdm=True, report_to=[], **defaults | options
    )
    return Trainer(
        BatchNormModel(),
        args,
        train_dataset=CURVE_DATASET[:16],
        eval_dataset=eval_dataset or CURVE_DATASET[16:],
        compute_metrics=compute_wer,
        callbacks=list(callbacks),
    )


def get_eval_losses(trainer):
    """Return the losses of the evaluations before the end of training."""
    entries = takewhile(lambda entry: "train_runtime" not in entry, trainer.state.log_history)
    return [entry["eval_loss"] for entry in entries if "eval_loss" in entry]


REGRESSION_DATASET = [
    {"x": torch.tensor(row), "labels": torch.tensor(label)} for row, label in zip(x, y, strict=True)
]


class MLP(nn.Module):
    _keys_to_ignore_on_save = None

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.net = nn.Sequential(nn.Linear(8, 64), nn.ReLU(), nn.Linear(64, 1))

    def forward(self, x, labels):
        return {"loss": nn.functional.mse_loss(logits := self.net(x), labels), "logits": logits}


def make_lora_model():
    return peft.get_peft_model(MLP(), peft.LoraConfig(target_modules=["0"], modules_to_save=["2"]))


@torch.no_grad()
def compute_loss(model):
    device = next(model.parameters()).device
    return model(*(torch.tensor(array[TRAIN_ROW_COUNT:], device=device) for array in (x, y)))["loss"].item()


class EMACallback(TrainerCallback):
    """Swaps in an exponential moving average for each scheduled evaluation from `start_step` on."""

    def __init__(self, start_step):
        self.start_step, self.average, self.is_swapped_in = start_step, None, False

    def on_optimizer_step(self, args, state, control, model, **kwargs):
        self.average = self.average or [parameter.detach().clone() for parameter in model.parameters()]
        for average, parameter in zip(self.average, model.parameters(), strict=True):
            average.lerp_(parameter.detach(), 0.3)

    def on_step_end(self, args, state, control, model, **kwargs):
        if control.should_evaluate and state.global_step >= self.start_step and self.average:
            self.swap_weights(model)

    on_epoch_end = on_step_end

    def on_evaluate(self, args, state, control, model, **kwargs):
        if self.is_swapped_in:
            self.swap_weights(model)

    def swap_weights(self, model):
        self.is_swapped_in = not self.is_swapped_in
        for average, parameter in zip(self.average, model.parameters(), strict=True):
            original = parameter.data.clone()
            parameter.data.copy_(average), average.copy_(original)


class WeightShrinker(TrainerCallback):
    def on_evaluate(self, args, state, control, model, **kwargs):
        if state.global_step > 4:
            model.net[2].weight.data.mul_(0.9)


class KillCallback(TrainerCallback):
    def __init__(self, epoch):
        self.epoch = epoch

    def on_step_begin(self, args, state, control, **kwargs):
        if int(state.epoch) == self.epoch:
            raise KilledError


WEIGHT_FEATURES = {
    "default": dict,
    "EMA": lambda: {"callbacks": [EMACallback(start_step=0)]},
    "EMA that starts late": lambda: {"callbacks": [EMACallback(start_step=8)]},
    "shrinking after evaluation": lambda: {"callbacks": [WeightShrinker()]},
    "schedule-free": lambda: {"optim": "schedule_free_adamw", "learning_rate": 0.05},
    "LoRA": lambda: {"model": make_lora_model(), "remove_unused_columns": False},
}


BY_LOSS = {"metric_for_best_model": "loss"}


TRAINER_FEATURES = {
    "default": dict,
    "by steps": lambda: {
        "eval_strategy": "steps",
        "eval_steps": 3,
        "save_strategy": "steps",
        "save_steps": 2,
    },
    "saving just before evaluating": lambda: {"save_strategy": "steps", "save_steps": 4},
    "max_steps": lambda: {"eval_strategy": "steps", "eval_steps": 4, "max_steps": 31},
    "one checkpoint": lambda: {"save_total_limit": 1},
    "eval_on_start": lambda: {"eval_on_start": True, "eval_delay": 2},
    "accumulation": lambda: {"gradient_accumulation_steps": 2},
    "load_best_model_at_end": lambda: BY_LOSS | {"load_best_model_at_end": True},
    "built-in callback": lambda: (
        BY_LOSS | {"load_best_model_at_end": True, "extra_callbacks": [EarlyStoppingCallback(2)]}
    ),
    "restored callbacks": lambda: {"restore_callback_states_from_checkpoint": True},
}


def compute_regression_metrics(predictions):
    error = float(abs(predictions.predictions - predictions.label_ids).max())
    return {"worst": error, "wer": error, "fit": -error}


def make_regression_trainer(
    callback, is_first=False, kill_epoch=None, model=None, callbacks=(), extra_callbacks=(), **options
):
    """Create a Trainer that overfits a regression, with `callback` first or last among its callbacks."""
    defaults = {
        "output_dir": "out",
        "eval_strategy": "epoch",
        "save_strategy": "epoch",
        "num_train_epochs": 14,
        "learning_rate": 0.03,
        "lr_scheduler_type": "constant",
        "per_device_eval_batch_size": 64,
        "label_names": ["labels"],
        "use_cpu": torch.cuda.device_count() != 1,  # several GPUs would multiply the batch size
    }
    args = TrainingArguments(disable_tqdm=True, report_to=[], **defaults | options)
    ordered_callbacks = (
        [callback, *callbacks, *extra_callbacks] if is_first else [*callbacks, *extra_callbacks, callback]
    )
    trainer = Trainer(
        model or MLP(),
        args,
        train_dataset=REGRESSION_DATASET[:TRAIN_ROW_COUNT],
        eval_dataset=REGRESSION_DATASET[TRAIN_ROW_COUNT:],
        compute_metrics=compute_regression_metrics,
        callbacks=[*ordered_callbacks, KillCallback(kill_epoch)],
    )
    trainer.remove_callback(PrinterCallback)
    return trainer


def train_and_assert_best(features, is_first=False, path=None, kill_epoch=None):
    """Train with the named `features`, resume if killed, and assert that the final model scores `best`."""

    def create_trainer(kill_epoch):
        callback = EarlyStopping(patience=3, path_to_save=path)
        return make_regression_trainer(
            callback, is_first, kill_epoch, **WEIGHT_FEATURES[features[0]]() | TRAINER_FEATURES[features[1]]()
        ), callback

    trainer, callback = create_trainer(kill_epoch)
    try:
        trainer.train()
    except KilledError:
        callback.stopper.saver.flush()
        trainer, callback = create_trainer(None)
        trainer.train(get_last_checkpoint("out"))
    assert compute_loss(trainer.model) == pytest.approx(callback.best, rel=1e-5)
    assert trainer.evaluate()["eval_loss"] == pytest.approx(callback.best, rel=1e-5)
    return trainer, callback
