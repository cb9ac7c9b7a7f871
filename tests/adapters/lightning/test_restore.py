"""Which weights the module has after a fit or an interrupt."""

import pytest
import torch
from lightning.pytorch import callbacks
from torch import nn

from stopwatch_es.adapters.lightning import EarlyStopping
from tests.adapters.lightning.curve_helpers import (
    CurveModule,
    compute_loss,
    curve_train_loader,
    curve_val_loader,
    make_curve_trainer,
)
from tests.adapters.lightning.network_helpers import (
    WEIGHT_FEATURES,
    Configuration,
    TrainingMetricsMixin,
    check_fit,
    compute_score,
    prepare_fit,
    train_loader,
    val_loader,
)


@pytest.mark.parametrize("ending", ["patience", "epochs", "another callback"])
def test_restore_ends_on_best_value(ending):
    module, callback = CurveModule(), EarlyStopping(patience=2 if ending == "patience" else None)
    other_callbacks = [callbacks.EarlyStopping("val_loss", patience=2)] * (ending == "another callback")
    (trainer := make_curve_trainer(callback, *other_callbacks)).fit(
        module, curve_train_loader, curve_val_loader
    )
    history = callback.stopper.history
    assert (
        trainer.validate(module, curve_val_loader, verbose=False)[0]["val_loss"]
        == callback.best
        < history[-1][1]
    )
    assert (callback.stopper.history, trainer.current_epoch < 20) == (history, ending != "epochs")
    assert callback.stopper.best_step == 4 * (callback.best_epoch + 1)


def test_restore_after_interrupt_matches_file(monkeypatch):
    monkeypatch.setattr("signal.signal", lambda *_: None)  # Lightning would leave SIGINT ignored
    callback = EarlyStopping("val_error", path_to_save="best.pt")
    with pytest.raises(SystemExit):
        make_curve_trainer(callback).fit(
            module := CurveModule([2, 1, KeyboardInterrupt]), curve_train_loader, curve_val_loader
        )
    (loaded := CurveModule()).load_state_dict(torch.load("best.pt", weights_only=True))
    callback.restore()
    assert compute_loss(module) == compute_loss(loaded) == module.losses[1]


def test_stochastic_weight_averaging_raises_before_first_step():
    trainer, module, _ = prepare_fit([lambda: Configuration([callbacks.StochasticWeightAveraging(0.01, 1)])])
    with pytest.raises(ValueError, match="restore_best_weights=False"):
        trainer.fit(module, train_loader, val_loader)
    assert trainer.global_step == 0


@pytest.mark.parametrize("requires_restore", [False, True])
def test_first_of_two_callbacks_restores_unless_second_requires_it(requires_restore):
    other_callback = EarlyStopping("late_loss")
    configuration = Configuration(
        [other_callback],
        [TrainingMetricsMixin],
        options={"restore_best_weights": True} if requires_restore else {},
    )
    trainer, module, callback = prepare_fit([lambda: configuration])
    trainer.fit(module, train_loader, val_loader)
    assert (other_callback.restore_best_weights, callback.restore_best_weights) == (
        not requires_restore,
        requires_restore,
    )
    assert compute_score(module) == pytest.approx(
        callback.best if requires_restore else callback.stopper.history[-1][1], rel=1e-5
    )


@pytest.mark.parametrize("feature", ["nothing", "EMA callback"])
def test_restore_precedes_export_that_changes_layers(feature):
    class Fusing:
        def on_train_end(self):
            self.net = nn.Sequential(self.net)

    check_fit([WEIGHT_FEATURES[feature], lambda: Configuration(mixins=[Fusing])])


def test_restore_works_with_state_dict_without_arguments():
    class Filtering:
        def state_dict(self):
            return super().state_dict()

    check_fit([lambda: Configuration(mixins=[Filtering], options={"trainable_only": True})])
