"""The validation of the initial weights under `judge_start`."""

import pytest
import torch
from lightning.pytorch import callbacks
from torch.utils.data import DataLoader

from stopwatch_es.adapters.lightning import EarlyStopping
from tests.adapters.lightning.helpers import (
    BEST_WEIGHT,
    RecordingLogger,
    Regressor,
    load_best_weight,
    make_trainer,
    run_fit,
)
from tests.adapters.lightning.network_helpers import (
    STANDALONE_FEATURES,
    TRAINER_FEATURES,
    Configuration,
    TrainingMetricsMixin,
    compute_score,
    make_module,
    prepare_fit,
    train_loader,
    val_loader,
)


def load_optimal_weight(module):
    module.load_state_dict({"weight": torch.tensor([2.0])})


def test_judge_start_logs_start_of_new_run():
    trainer = make_trainer(callback := EarlyStopping(judge_start=True), logger=RecordingLogger())
    module = run_fit(trainer)
    trainer.logger.losses.clear()
    run_fit(trainer, module, target=1, max_epochs=7)
    assert trainer.logger.losses == [value for _, value in callback.stopper.history]
    assert (callback.best_epoch, callback.best) == (-1, pytest.approx(0.81))
    assert load_best_weight(trainer) == pytest.approx(BEST_WEIGHT)


@pytest.mark.parametrize("owner", ["module", "callback", "strategy"])
def test_judge_start_validates_after_on_train_start(owner):
    def load_weight(*_):
        load_optimal_weight(module)

    module, loader = Regressor(), callbacks.LambdaCallback()
    trainer = make_trainer(callback := EarlyStopping(judge_start=True), loader)
    hook_owner = {"module": module, "callback": loader, "strategy": trainer.strategy}[owner]
    hook_owner.on_train_start = load_weight
    run_fit(trainer, module)
    assert (callback.best_epoch, callback.best, module.weight.item()) == (-1, 0, 2)
    assert hook_owner.on_train_start is load_weight


def test_judge_start_works_with_throughput_monitor():
    load_optimal_weight(module := Regressor())
    monitor = callbacks.ThroughputMonitor(batch_size_fn=len)
    run_fit(make_trainer(monitor, EarlyStopping(judge_start=True)), module)
    assert module.weight.item() == 2


def test_error_in_on_train_start_leaves_strategy_unchanged():
    class FailingRegressor(Regressor):
        def on_train_start(self):
            raise OSError("no pretrained weights")

    trainer = make_trainer(EarlyStopping(), EarlyStopping("val_error"))
    trainer.strategy.on_train_start = instance_override = lambda: None
    with pytest.raises(OSError, match="no pretrained weights"):
        run_fit(trainer, FailingRegressor())
    assert trainer.strategy.on_train_start is instance_override


@pytest.mark.parametrize("options", [{"monitor": "mean_loss"}, {"monitor": "val_loss", "strict": False}])
def test_judge_start_raises_before_first_step_if_validation_lacks_metric(options):
    limit = {"limit_val_batches": 0} if "strict" in options else {}
    trainer, module, _ = prepare_fit(
        [
            lambda: Configuration(
                mixins=[TrainingMetricsMixin], trainer=limit, options=options | {"judge_start": True}
            )
        ]
    )
    with pytest.raises(ValueError, match="judge_start=True needs a validation"):
        trainer.fit(module, train_loader, val_loader)
    assert trainer.global_step == 0


@pytest.mark.parametrize(
    "feature", ["built-in EarlyStopping", "LearningRateFinder", "progress bar", "every second epoch"]
)
def test_judge_start_is_hidden_from_other_callbacks(feature):
    other_callback = EarlyStopping("late_loss", restore_best_weights=False)
    configuration = Configuration([other_callback], [TrainingMetricsMixin], options={"judge_start": True})
    trainer, module, callback = prepare_fit(
        [(TRAINER_FEATURES | STANDALONE_FEATURES)[feature], lambda: configuration]
    )
    initial_score = compute_score(make_module())
    trainer.fit(module, train_loader, val_loader)
    assert (
        callback.stopper.history[0] == (0, pytest.approx(initial_score))
        and other_callback.stopper.history[0][0] > 0
    )


def test_judge_start_preserves_generator_shared_by_loaders():
    def get_validation_values(judge_start):
        generator = torch.Generator().manual_seed(0)
        trainer, module, _ = prepare_fit([lambda: Configuration(options={"judge_start": judge_start})])
        shuffled = DataLoader(train_loader.dataset, 8, shuffle=True, generator=generator)
        trainer.fit(module, shuffled, DataLoader(val_loader.dataset, 32, generator=generator))
        return module.validation_values

    assert get_validation_values(True)[1:4] == get_validation_values(False)[:3]
