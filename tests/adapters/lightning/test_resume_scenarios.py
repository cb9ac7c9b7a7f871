"""Generated fits that are killed, or resumed from one of their checkpoints."""

import os
import random
import shutil
from contextlib import suppress
from glob import glob

import lightning
import numpy as np
import pytest
import torch
from hypothesis import strategies as st
from lightning.pytorch import callbacks
from torch.utils.data import DataLoader

from stopwatch_es.adapters.lightning import EarlyStopping
from tests.adapters import scenarios
from tests.adapters.lightning.network_helpers import (
    DEVICE_OPTIONS,
)
from tests.adapters.lightning.scenario_helpers import (
    CHECKPOINTS,
    SWAPS,
    ScenarioModule,
    copy_weights,
    dataset,
    find_newest_checkpoint,
    fit_scenario,
    prepare_scenario,
)
from tests.adapters.scenarios import (
    KilledError,
    ValidationLog,
    assert_is_best,
    one_of,
    select_options,
)
from tests.support import use_temporary_directory

pytestmark = pytest.mark.filterwarnings("ignore")


class TrainingMetricModule(ScenarioModule):
    """Reports a training metric, whose value depends on the epoch alone."""

    def training_step(self, batch, index):
        logging_method = self.scenario["logs"]
        value = self.validation_log.get_value(self.current_epoch)
        self.log("train_error", value, on_step="step" in logging_method, on_epoch="epoch" in logging_method)
        return super().training_step(batch, index)

    def optimizer_step(self, *args, **options):
        super().optimizer_step(*args, **options)
        if self.trainer.is_last_batch:
            self.validation_log.add_validation(self.current_epoch, copy_weights(self))

    def validation_step(self, batch, index):
        pass


@scenarios.draw_scenarios(
    {
        "epochs": st.integers(4, 7),
        "batches": one_of(2, 4),
        "schedule": one_of(
            {}, {"val_check_interval": 0.5}, {"limit_val_batches": 0}, {"val_check_interval": 1}
        ),
        "logs": one_of("epoch", "step", "step and epoch"),
        "others": st.just(()),
        "checkpoint": CHECKPOINTS.filter(lambda options: options and "monitor" not in options),
        "kill_at": st.integers(2, 12),
    },
    path_to_save=st.just("best.pt"),
)
def test_resume_scenario_with_training_metric_ends_on_best(scenario):
    validations, module = [], None
    for kill_at in (scenario["kill_at"], None):
        callback = EarlyStopping("train_error", **select_options(scenario, "patience", "path_to_save"))
        trainer, _ = prepare_scenario(scenario, callback)
        earlier, module = module, TrainingMetricModule(scenario, ValidationLog(scenario))
        module.kill_at, checkpoint = kill_at, find_newest_checkpoint()
        with suppress(KilledError):
            fit_scenario(trainer, module, ckpt_path=checkpoint)
        validations = candidates = [*validations[: module.resume_position], *module.validation_log]
        if checkpoint and "path_to_save" in scenario:
            candidates = [*earlier.validation_log, *module.validation_log]
        if not trainer.interrupted:
            break
    assert (callback.stopper.evaluation_count, callback.stopper.counter) == (
        len(validations),
        scenarios.compute_counters(validations)[-1],
    )
    assert max(scenarios.compute_counters(validations)[:-1], default=0) < scenario["patience"]
    assert_is_best(copy_weights(module), candidates)


class UploadingLogger(lightning.pytorch.loggers.CSVLogger):
    def after_save_checkpoint(self, checkpoint_callback):
        if os.path.exists(checkpoint_callback.best_model_path):
            self.best = torch.load(checkpoint_callback.best_model_path)["state_dict"]


class LargeModule(ScenarioModule):
    """Has a buffer that dominates the size of a checkpoint."""

    def __init__(self, scenario, validation_log):
        super().__init__(scenario, validation_log)
        self.register_buffer("table", torch.arange(50_000.0))


def resume_from_checkpoints(scenario, make_callbacks):
    """Fit, check the best checkpoint, and yield each resume's module, validations and checkpoint size."""

    def prepare_run(epochs):
        options = scenario["schedule"] | {
            "limit_train_batches": scenario["batches"],
            "logger": UploadingLogger("logs", "", 0),
        }
        trainer = lightning.Trainer(callbacks=make_callbacks(), max_epochs=epochs, **DEVICE_OPTIONS | options)
        return trainer, LargeModule(scenario, ValidationLog(scenario))

    trainer, module = prepare_run(scenario["epochs"])
    fit_scenario(trainer, module)
    best_path, size = trainer.checkpoint_callback.best_model_path, scenarios.count_bytes("logs", "*.ckpt")
    newest = max(glob("logs/**/*.ckpt", recursive=True), key=os.path.getmtime)
    loaded = LargeModule.load_from_checkpoint(best_path, scenario=scenario, validation_log=None)
    trainer.test(module, DataLoader(dataset, 32), ckpt_path="best", verbose=False)
    (uploaded := LargeModule(scenario, None)).load_state_dict(trainer.logger.best)
    for weights in (copy_weights(loaded), module.tested, copy_weights(uploaded)):
        assert_is_best(weights, module.validation_log)
    for path in [shutil.copy(best_path, "best_copy.ckpt"), shutil.copy(newest, "newest.ckpt")]:
        resumed_trainer, resumed = prepare_run(scenario["epochs"] + 2)
        resumed.earlier_validations = module.validation_log
        fit_scenario(resumed_trainer, resumed, ckpt_path=path)
        assert resumed_trainer.current_epoch == scenario["epochs"] + 2 and resumed.validation_log
        yield resumed, [*module.validation_log, *resumed.validation_log], size


@scenarios.draw_scenarios(
    {
        "epochs": st.integers(3, 6),
        "batches": one_of(2, 4),
        "schedule": one_of({}, {"val_check_interval": 0.5}),
        "logs": one_of("step", "epoch end"),
    },
    share=0.25,
    scheduler=one_of("epoch", "plateau"),
    path_to_save=st.just("best.pt"),
)
def test_resume_scenario_from_best_or_newest_checkpoint_ends_on_best(scenario):
    def get_patience():  # the resumed fits run to their end
        return 99 if os.path.exists("best_copy.ckpt") else scenario["patience"]

    def make_builtin_callbacks():
        return [
            callbacks.EarlyStopping("val_loss", patience=99),
            callbacks.ModelCheckpoint(monitor="val_loss", save_last=True),
        ]

    with use_temporary_directory():
        builtin_size = max(size for _, _, size in resume_from_checkpoints(scenario, make_builtin_callbacks))
    options = select_options(scenario, "path_to_save")
    validation_log = []
    for module, validations, size in resume_from_checkpoints(
        scenario, lambda: [EarlyStopping(patience=get_patience(), **options)]
    ):
        validation_log = (
            [*validation_log, *validations] if options else validations
        )  # a file also has the best of the resume before
        assert_is_best(copy_weights(module), validation_log)
        assert (
            size < builtin_size + (0.1 if options else 1.1) * module.table.nbytes
        )  # the last checkpoint also holds the best weights


class RandomModule(ScenarioModule):
    def validation_step(self, batch, index):
        torch.rand(1), random.random()
        super().validation_step(batch, index)
        self.log_dict(
            {"val_error": self.value, "val_position": float(self.position), "val_odd": float("nan")}
        )

    def training_step(self, batch, index):
        return super().training_step(batch, index) * random.random()

    def on_load_checkpoint(self, checkpoint):
        self.validation_log.resume_position = checkpoint["global_step"]


@scenarios.draw_judge_start_scenarios(
    path_to_save=st.just("best.pt"),
    swaps=SWAPS,
    scheduler=st.just("plateau"),
    checkpoint=one_of({"save_last": True}, {"save_last": True, "monitor": "val_error"}),
)
def test_resume_scenario_with_judge_start_ends_on_best(scenario):
    scenario = {"epochs": 6, "batches": 2, "schedule": {}, "logs": "step", "others": ()} | scenario

    def run_fit_once(options, kill_at):
        trainer, _ = prepare_scenario(scenario, callback := EarlyStopping("val_error", **options))
        random.seed(0)
        module = RandomModule(scenario, validation_log := ValidationLog(scenario))
        module.kill_at, validation_log.resume_position = kill_at and 2 * kill_at - 1, None
        with suppress(KilledError):
            trainer.fit(
                module,
                DataLoader(dataset, 4, True),
                DataLoader(dataset, 16),
                ckpt_path=find_newest_checkpoint(),
            )
            np.testing.assert_equal(
                {name: trainer.callback_metrics[name].item() for name in callback.best_metrics},
                callback.best_metrics,
            )
            if callback.best_epoch == -1 and "swaps" not in scenario:
                loaded = ScenarioModule.load_from_checkpoint(
                    trainer.checkpoint_callback.best_model_path, scenario=scenario, validation_log=None
                )
                np.testing.assert_equal(copy_weights(loaded), copy_weights(module))
            return callback, copy_weights(module), validation_log
        return callback, None, validation_log

    scenarios.check_judge_start(scenario, run_fit_once, start=0)
