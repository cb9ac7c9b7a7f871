"""What Lightning's checkpoints and `best_model_path` hold during and after a fit."""

import os
from datetime import timedelta
from pathlib import Path

import lightning
import pytest
import torch
from lightning.pytorch import callbacks

from stopwatch_es.adapters.lightning import EarlyStopping
from tests.adapters.lightning.curve_helpers import (
    CurveModule,
    compute_loss,
    curve_train_loader,
    curve_val_loader,
    make_curve_trainer,
)
from tests.adapters.lightning.network_helpers import (
    QUIET_OPTIONS,
    WEIGHT_FEATURES,
    Configuration,
    check_fit,
    compute_score,
    make_module,
    prepare_fit,
    train_loader,
    val_loader,
)


def test_last_checkpoint_at_train_end_has_last_weights():
    checkpointer = callbacks.ModelCheckpoint(".", save_last=True, every_n_epochs=99)
    make_curve_trainer(EarlyStopping("val_error", patience=1), checkpointer).fit(
        module := CurveModule([1, 2]), curve_train_loader, curve_val_loader
    )
    (last_module := CurveModule()).load_state_dict(torch.load("last.ckpt", weights_only=True)["state_dict"])
    assert [compute_loss(module), compute_loss(last_module)] == module.losses


def test_fast_dev_run_writes_no_file(tmp_path):
    make_curve_trainer(EarlyStopping(path_to_save="best.pt"), fast_dev_run=True).fit(
        CurveModule(), curve_train_loader, curve_val_loader
    )
    assert list(tmp_path.iterdir()) == []


def test_checkpoint_saved_after_fit_has_best_weights():
    trainer, _, callback = check_fit([WEIGHT_FEATURES["WeightAveraging"]])
    trainer.save_checkpoint("final.ckpt")
    (loaded := make_module()).load_state_dict(torch.load("final.ckpt")["state_dict"])
    assert compute_score(loaded) == pytest.approx(callback.best, rel=1e-5)


def test_best_checkpoint_is_separate_for_each_trainer():
    callback, best_values = EarlyStopping(patience=1), []
    trainers = [
        lightning.Trainer(max_epochs=20, callbacks=callback, default_root_dir=name, **QUIET_OPTIONS)
        for name in "ab"
    ]
    for trainer, learning_rate in zip(trainers, (0.03, 0.1), strict=True):
        (module := make_module()).lr = learning_rate
        trainer.fit(module, train_loader, val_loader)
        best_values.append(callback.best)
    assert [trainer.test(dataloaders=val_loader)[0]["val_loss"] for trainer in trainers] == pytest.approx(
        best_values
    )


@pytest.mark.parametrize("path", [None, "best.pt"])
def test_evaluation_after_fit_uses_best_weights_unless_given_path(path):
    callback, module = EarlyStopping(patience=3, path_to_save=path), make_module()
    (trainer := lightning.Trainer(max_epochs=20, callbacks=callback, **QUIET_OPTIONS)).fit(
        module, train_loader, val_loader
    )
    (last,) = Path("checkpoints").glob("epoch*")
    for loop in (trainer.validate, trainer.test):
        for options, value in [
            ({}, callback.best),
            ({"ckpt_path": last}, callback.stopper.history[-1][1]),
            ({"ckpt_path": "best"}, callback.best),
            ({"ckpt_path": "best", "model": make_module()}, callback.best),
        ]:
            assert loop(dataloaders=val_loader, verbose=False, **options)[0]["val_loss"] == pytest.approx(
                value
            )
            assert compute_score(trainer.lightning_module) == pytest.approx(value)


@pytest.mark.parametrize("path", [None, "best.pt"])
def test_checkpoint_at_best_step_stores_weights_once_and_resumes(path):
    trainer, module, callback = check_fit([lambda: Configuration(trainer={"max_epochs": 1})], path=path)
    checkpoint = torch.load("last.ckpt", weights_only=True)
    weights = checkpoint["callbacks"][callback.state_key]["saver"]["weights"]
    assert all(weights[key].data_ptr() == value.data_ptr() for key, value in checkpoint["state_dict"].items())
    if path:
        os.remove(path)  # as if the process had been killed before its write
    best = callback.best
    trainer, module, callback = prepare_fit([lambda: Configuration(trainer={"max_epochs": 1})], path=path)
    trainer.fit(module, train_loader, val_loader, ckpt_path="last.ckpt")
    assert (callback.best, compute_score(module), os.path.exists("best.pt")) == (
        best,
        pytest.approx(best),
        bool(path),
    )


@pytest.mark.parametrize("feature", ["nothing", "pruning"])
def test_best_model_path_loads_and_resumes(feature):
    trainer, module, callback = check_fit([WEIGHT_FEATURES[feature]])
    best = trainer.checkpoint_callback.best_model_path
    assert compute_score(type(module).load_from_checkpoint(best)) == pytest.approx(callback.best, rel=1e-5)
    optimizers = [torch.load(path)["optimizer_states"][0]["state"] for path in (best, "last.ckpt")]
    torch.testing.assert_close(*optimizers)
    if feature == "nothing":  # it had stopped, and gets one more validation as a second fit does
        resumed_trainer, module, resumed = prepare_fit([Configuration])
        resumed_trainer.fit(module, train_loader, val_loader, ckpt_path=best)
        assert resumed_trainer.global_step == trainer.global_step + len(train_loader)
        assert (
            compute_score(module) == pytest.approx(resumed.best, rel=1e-5) and resumed.best <= callback.best
        )


def test_best_model_path_excludes_warmup():
    trainer, module, callback = prepare_fit(
        [lambda: Configuration(options={"warmup": 9}, checkpoint={"monitor": "val_loss"})]
    )
    trainer.fit(module, train_loader, val_loader)
    assert min(module.validation_values) < callback.best == trainer.checkpoint_callback.best_model_score
    assert trainer.test(module, val_loader, "best", verbose=False)[0]["val_loss"] == pytest.approx(
        callback.best
    )


def test_best_model_path_keeps_better_model_of_earlier_fit():
    checkpointer, module, best_values = callbacks.ModelCheckpoint(".", monitor="val_loss"), make_module(), []
    for module.lr in (0.03, 1.0):
        all_callbacks = [callback := EarlyStopping(), checkpointer]
        (trainer := lightning.Trainer(callbacks=all_callbacks, max_epochs=3, **QUIET_OPTIONS)).fit(
            module, train_loader, val_loader
        )
        best_values.append(callback.best)
    assert checkpointer.best_model_score == best_values[0] < best_values[1]
    assert trainer.test(module, val_loader, "best", verbose=False)[0]["val_loss"] == pytest.approx(
        best_values[0]
    )


@pytest.mark.parametrize(
    "save_schedule", [{"every_n_train_steps": 3}, {"train_time_interval": timedelta(0, 0, 1)}]
)
def test_best_model_path_excludes_checkpoint_saved_between_validations(save_schedule):
    trainer, module, callback = check_fit(
        [lambda: Configuration(checkpoint={"monitor": "val_loss", **save_schedule})]
    )
    assert trainer.test(module, val_loader, "best", verbose=False)[0]["val_loss"] == pytest.approx(
        callback.best
    )


def test_best_checkpoint_is_written_only_if_needed_and_replaces_no_file():
    for epochs, names in [
        (1, []),
        (15, ["best-val_loss.ckpt"]),
        (15, ["best-val_loss-v1.ckpt", "best-val_loss.ckpt"]),
    ]:
        check_fit([lambda epochs=epochs: Configuration(trainer={"max_epochs": epochs})])
        assert sorted(map(str, Path().glob("best*"))) == names


@pytest.mark.parametrize("owner", ["callback", "module"])
def test_best_checkpoint_has_best_weights_if_hook_saves_average(owner):
    def edit_checkpoint(*arguments):
        checkpoint = arguments[-1]
        checkpoint["rate"] = checkpoint["optimizer_states"][0]["param_groups"][0]["lr"]
        checkpoint["state_dict"] = {key: value * 0.5 for key, value in checkpoint["state_dict"].items()}

    hook = {"on_save_checkpoint": edit_checkpoint}
    configuration = (
        Configuration([callbacks.LambdaCallback(**hook)])
        if owner == "callback"
        else Configuration([], [type("M", (), hook)])
    )
    trainer, _, callback = check_fit([lambda: configuration])
    saved = torch.load(trainer.checkpoint_callback.best_model_path)
    (loaded := make_module()).load_state_dict(saved["state_dict"])
    assert (compute_score(loaded), saved["rate"]) == (pytest.approx(callback.best, rel=1e-5), 0.03)


def test_best_checkpoint_does_not_modify_state_dict_of_hook():
    def edit_checkpoint(trainer, module, checkpoint):
        checkpoint["state_dict"] = zeros

    zeros = {key: value * 0 for key, value in make_module().state_dict().items()}
    check_fit([lambda: Configuration([callbacks.LambdaCallback(on_save_checkpoint=edit_checkpoint)])])
    assert not any(value.any() for value in zeros.values())
