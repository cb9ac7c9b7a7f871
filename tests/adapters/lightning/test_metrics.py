"""Missing, stale and training metrics, and `best_metrics`."""

import lightning
import pytest

from stopwatch_es.adapters.lightning import EarlyStopping
from tests.adapters.lightning.curve_helpers import (
    CurveModule,
    curve_train_loader,
    curve_val_loader,
    make_curve_trainer,
)
from tests.adapters.lightning.network_helpers import (
    QUIET_OPTIONS,
    WEIGHT_FEATURES,
    Configuration,
    TrainingMetricsMixin,
    compute_score,
    make_module,
    prepare_fit,
    train_loader,
    val_loader,
)


def test_missing_metric_or_validation_raises():
    with pytest.raises(ValueError, match=r"'f1'.*are: val_loss$"):
        make_curve_trainer(EarlyStopping("f1"), num_sanity_val_steps=0).fit(
            CurveModule(), curve_train_loader, curve_val_loader
        )
    with pytest.raises(ValueError, match="this fit has none"):
        make_curve_trainer(EarlyStopping(), limit_val_batches=0).fit(
            CurveModule(), curve_train_loader, curve_val_loader
        )


def test_training_metric_is_observed_once_per_epoch():
    class Logging:
        def training_step(self, batch, index=None):
            loss = super().training_step(batch)
            if self.trainer.training:
                self.log("train_loss", loss)
            return loss

    trainer, module, callback = prepare_fit(
        [lambda: Configuration(mixins=[Logging], options={"monitor": "train_loss"})]
    )
    trainer.fit(module, train_loader, val_loader)
    assert [step for step, _ in callback.stopper.history][:3] == [4, 8, 12]


@pytest.mark.parametrize("validates", [True, False])
def test_training_metric_is_observed_in_own_epoch_and_never_stale(validates):
    class Probing:
        def on_train_epoch_end(self):
            if self.current_epoch % 2 == 0:
                self.log("probe_error", compute_score(self))

    callback, module = EarlyStopping("probe_error", patience=2), make_module(Probing)
    trainer = lightning.Trainer(
        max_epochs=30, callbacks=callback, limit_val_batches=int(validates), **QUIET_OPTIONS
    )
    trainer.fit(module, train_loader, val_loader)
    assert [step for step, _ in callback.stopper.history] == list(range(4, trainer.global_step + 1, 8))
    assert compute_score(module) == pytest.approx(callback.best) and callback.stopper.stopped


def test_intermittent_metric_requires_strict_false():
    class IntermittentLogging:
        def on_validation_epoch_end(self):
            if self.current_epoch % 2:
                self.log("val_wer", compute_score(self))

    trainer, module, _ = prepare_fit(
        [lambda: Configuration(mixins=[IntermittentLogging], options={"monitor": "val_wer"})]
    )
    with pytest.raises(ValueError, match="strict=False"):
        trainer.fit(module, train_loader, val_loader)
    trainer, module, callback = prepare_fit(
        [lambda: Configuration(mixins=[IntermittentLogging], options={"monitor": "val_wer", "strict": False})]
    )
    trainer.fit(module, train_loader, val_loader)
    assert [step for step, _ in callback.stopper.history][:2] == [8, 16]
    assert compute_score(module) == pytest.approx(callback.best)


def test_missing_metric_raises_in_infinite_epoch():
    trainer, module, _ = prepare_fit(
        [lambda: Configuration(trainer={"val_check_interval": 2}, options={"monitor": "val_wer"})]
    )
    with pytest.raises(ValueError, match="not reported"):
        trainer.fit(module, (batch for _ in range(9) for batch in train_loader), val_loader)
    assert trainer.global_step == 2


def test_training_metric_keeps_trained_weights_despite_swap():
    class Logging:
        def on_train_batch_end(self, *args):
            self.log("train_loss", compute_score(self))

    trainer, module, callback = prepare_fit(
        [
            WEIGHT_FEATURES["EMA callback"],
            lambda: Configuration(mixins=[Logging], options={"monitor": "train_loss"}),
        ]
    )
    trainer.fit(module, train_loader, val_loader)
    assert compute_score(module) == pytest.approx(callback.best, rel=1e-5)


def test_best_metrics_match_best_weights_and_exclude_stale_values():
    class Sparse(TrainingMetricsMixin):
        def on_validation_epoch_end(self):
            super().on_validation_epoch_end()
            if self.current_epoch == 0:
                self.log("val_first", 1.0)

    trainer, module, callback = prepare_fit([lambda: Configuration(mixins=[Sparse])])
    assert callback.best_metrics == {}
    trainer.fit(module, train_loader, val_loader)
    assert callback.best_epoch and callback.best_metrics.keys() == {
        "val_loss",
        "step_loss",
        "mean_loss",
        "late_loss",
    }
    assert callback.best_metrics["late_loss"] == pytest.approx(1 / (1 + callback.best_epoch))
    assert trainer.callback_metrics["val_loss"].item() == callback.best
