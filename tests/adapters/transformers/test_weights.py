"""The final weights when other components modify, swap or restore them."""

from contextlib import nullcontext

import pytest
from torch import nn
from transformers import TrainerCallback

from stopwatch_es.adapters.transformers import EarlyStopping
from tests.adapters.scenarios import KilledError
from tests.adapters.transformers.helpers import (
    MLP,
    WEIGHT_FEATURES,
    EMACallback,
    KillCallback,
    compute_loss,
    make_regression_trainer,
    train_and_assert_best,
)


@pytest.mark.parametrize("is_first", [False, True])
@pytest.mark.parametrize("feature", WEIGHT_FEATURES)
def test_model_ends_on_best_with_weight_modifying_feature(feature, is_first):
    callback = train_and_assert_best((feature, "default"), is_first)[1]
    assert callback.best < callback.stopper.history[-1][1]


def test_derived_metric_belongs_to_evaluated_weights():
    class DerivedMetric(TrainerCallback):
        def on_evaluate(self, args, state, control, metrics, **kwargs):
            metrics["eval_rmse"] = metrics["eval_loss"] ** 0.5

    (
        trainer := make_regression_trainer(
            callback := EarlyStopping("rmse", patience=3), callbacks=[EMACallback(0), DerivedMetric()]
        )
    ).train()
    assert compute_loss(trainer.model) ** 0.5 == pytest.approx(callback.best, rel=1e-5)


def test_peft_model_saves_only_trainable_weights():
    trainer, callback = train_and_assert_best(("LoRA", "default"))
    trainable_names = [
        name for name, parameter in trainer.model.named_parameters() if parameter.requires_grad
    ]
    assert list(callback.stopper.load()) == trainable_names


@pytest.mark.parametrize("conflict", ["load_best_model_at_end", "second callback"])
def test_restore_conflict_disables_restore_or_raises_if_requested(conflict):
    def make_options(**restore_options):
        if conflict == "second callback":
            return {"extra_callbacks": [EarlyStopping("fit", mode="max", patience=None, **restore_options)]}
        return {"metric_for_best_model": "fit", "load_best_model_at_end": True}

    (
        trainer := make_regression_trainer(callback := EarlyStopping("loss", patience=2), **make_options())
    ).train()
    best = max(row["eval_fit"] for row in trainer.state.log_history if "eval_fit" in row)
    assert (trainer.evaluate()["eval_fit"], trainer.state.best_metric) == (best, best)
    assert (callback.restore_best_weights, callback.stopper.kept, callback.stopper.stopped) == (
        False,
        False,
        True,
    )
    with pytest.raises(ValueError, match="restore_best_weights=False"):
        restore_options = {"restore_best_weights": True}
        make_regression_trainer(
            EarlyStopping("loss", **restore_options), kill_epoch=0, **make_options(**restore_options)
        ).train()


def test_zero_3_weights_on_nvme_require_load_best_model_at_end():
    weight = (model := MLP()).net[0].weight
    vars(weight).update(ds_id=0, ds_tensor=weight.detach(), nvme_swapper=object())  # as DeepSpeed marks them
    with pytest.raises(ValueError, match="ZeRO-3"):
        make_regression_trainer(EarlyStopping(), model=model).train()
    make_regression_trainer(
        callback := EarlyStopping(patience=2), model=model, load_best_model_at_end=True
    ).train()
    assert compute_loss(model) == pytest.approx(callback.best) and not callback.restore_best_weights


@pytest.mark.parametrize("name", ["probe_error", "loss"])
def test_late_metric_raises_if_measured_after_weight_swap(name):
    class LateMetric(TrainerCallback):
        def on_evaluate(self, args, state, control, metrics, model, **kwargs):
            metrics["eval_probe_error"] = compute_loss(model)

    trainer = make_regression_trainer(
        callback := EarlyStopping(name, patience=3), callbacks=[EMACallback(0), LateMetric()]
    )
    with pytest.raises(ValueError, match="which weights scored it") if name != "loss" else nullcontext():
        trainer.train()
    assert (
        callback.best is None
        if name != "loss"
        else compute_loss(trainer.model) == pytest.approx(callback.best, rel=1e-5)
    )


def test_forward_hook_is_removed_after_keyboard_interrupt():
    class Interrupter(TrainerCallback):
        def on_evaluate(self, *args, **kwargs):
            assert nn.modules.module._global_forward_pre_hooks
            raise KeyboardInterrupt

    trainer = make_regression_trainer(EarlyStopping("bleu"), callbacks=[Interrupter()])
    with pytest.raises(KeyboardInterrupt):
        trainer.train()
    assert not nn.modules.module._global_forward_pre_hooks


def test_first_callback_restores_after_interrupted_fit():
    first, second = EarlyStopping(patience=None), EarlyStopping("fit", mode="min", patience=None)
    trainer = make_regression_trainer(first, True, extra_callbacks=[second], kill_epoch=2)
    with pytest.raises(KilledError):
        trainer.train()
    trainer.remove_callback(KillCallback)
    trainer.train(True)
    assert (
        compute_loss(trainer.model) == pytest.approx(first.best, rel=1e-5) and not second.restore_best_weights
    )
