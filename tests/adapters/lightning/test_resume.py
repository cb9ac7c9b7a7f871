"""Resuming a fit from a Lightning checkpoint."""

import contextlib
import os
import pickle
import signal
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
    STANDALONE_FEATURES,
    TRAINER_FEATURES,
    Configuration,
    check_fit,
    compute_score,
    prepare_fit,
    train_loader,
    val_loader,
)
from tests.adapters.scenarios import (
    KilledError,
)
from tests.support import use_temporary_directory


@pytest.mark.parametrize("path", [None, "best.pt"])
@pytest.mark.parametrize("interval", [4, 2, 1])
def test_resume_keeps_counter_and_weights_with_new_patience(path, interval):
    curve = {interval * (index + 1): value for index, value in enumerate([2, 1, 3, 4, 5, 6, 7, 8, 9])}
    checkpointer = callbacks.ModelCheckpoint(".", save_last=True)
    first = [
        EarlyStopping("val_error", patience=1, path_to_save=path),
        EarlyStopping(patience=None),
        checkpointer,
    ]
    first[1].restore_best_weights = False
    make_curve_trainer(*first, val_check_interval=interval).fit(
        module := CurveModule(curve), curve_train_loader, curve_val_loader
    )
    checkpoint = torch.load("last.ckpt", weights_only=True)
    (last_module := CurveModule()).load_state_dict(checkpoint["state_dict"])
    assert (compute_loss(last_module), compute_loss(module), len(checkpoint["callbacks"])) == (
        module.losses[2],
        module.losses[1],
        3,
    )

    callback = EarlyStopping("val_error", patience=3, path_to_save=path)
    make_curve_trainer(callback, val_check_interval=interval).fit(
        resumed := CurveModule(curve), curve_train_loader, curve_val_loader, ckpt_path="last.ckpt"
    )
    assert [value for _, value in callback.stopper.history] == [2, 1, 3, 4, 5]
    assert (compute_loss(resumed), callback.best_epoch) == (module.losses[1], first[0].best_epoch)


def test_resume_of_stopped_run_does_not_train():
    checkpointer = callbacks.ModelCheckpoint(".", save_last=True)
    make_curve_trainer(EarlyStopping("val_error", patience=1), checkpointer).fit(
        first := CurveModule([1, 2]), curve_train_loader, curve_val_loader
    )
    resumed_trainer = make_curve_trainer(EarlyStopping("val_error", patience=1, verbose=1))
    resumed_trainer.fit(
        resumed := CurveModule([0]), curve_train_loader, curve_val_loader, ckpt_path="last.ckpt"
    )
    assert (resumed_trainer.global_step, compute_loss(resumed)) == (8, first.losses[0])


@pytest.mark.parametrize("interval", [4, 2])
@pytest.mark.parametrize(
    "hook",
    ["train_batch_end", "validation_start", "validation_batch_end", "validation_epoch_end", "validation_end"],
)
def test_resume_observes_each_validation_once_from_any_hook(hook, interval):
    def save_checkpoint(trainer, *args):
        if trainer.global_step == 3 * interval:
            trainer.save_checkpoint("early.ckpt")

    curve = {interval * index: value for index, value in enumerate([3, 2, 1, 4, 5, 6, 7], 1)}
    checkpointer = callbacks.LambdaCallback(**{f"on_{hook}": save_checkpoint})
    make_curve_trainer(checkpointer, EarlyStopping("val_error", patience=2), val_check_interval=interval).fit(
        first := CurveModule(curve), curve_train_loader, curve_val_loader
    )
    trainer = make_curve_trainer(
        callback := EarlyStopping("val_error", patience=2), val_check_interval=interval
    )
    trainer.fit(
        resumed := CurveModule(dict.fromkeys(range(99), 9) | curve),
        curve_train_loader,
        curve_val_loader,
        ckpt_path="early.ckpt",
    )
    assert (callback.stopper.state_dict()["seen"], callback.best, callback.best_epoch) == (
        5,
        1,
        (3 * interval - 1) // 4,
    )
    assert compute_loss(resumed) == first.losses[2]


def test_resume_from_slurm_checkpoint_written_during_save(tmp_path):
    class SignalingModule(CurveModule):
        def get_extra_state(self):
            return SignalOnCopy() if self.current_epoch == 1 and not os.path.exists("hpc.ckpt") else None

        def set_extra_state(self, state):
            pass

    class SignalOnCopy:
        def __deepcopy__(self, memo):
            Path("hpc.ckpt").touch()
            signal.raise_signal(signal.SIGUSR1)

    trainer = make_curve_trainer(EarlyStopping("val_error"), max_epochs=2)
    previous_handler = signal.signal(signal.SIGUSR1, lambda *_: trainer.save_checkpoint("hpc.ckpt"))
    trainer.fit(first := SignalingModule([2, 1]), curve_train_loader, curve_val_loader)
    signal.signal(signal.SIGUSR1, previous_handler)
    callback = EarlyStopping("val_error", patience=1)
    make_curve_trainer(callback).fit(
        resumed := SignalingModule({8: 1, 12: 3}), curve_train_loader, curve_val_loader, ckpt_path="hpc.ckpt"
    )
    assert (callback.stopper.history, compute_loss(resumed)) == ([(4, 2), (8, 1), (12, 3)], first.losses[1])


@pytest.mark.parametrize("feature", TRAINER_FEATURES | STANDALONE_FEATURES)
def test_resume_ends_on_best_with_trainer_feature(feature):
    check_fit(
        [(TRAINER_FEATURES | STANDALONE_FEATURES)[feature]],
        kill_epoch=None if feature == "LearningRateFinder" else 3,
    )


def test_resume_runs_interrupted_validation():
    def raise_killed_error(trainer, *args):
        if trainer.global_step == 8:
            raise KilledError

    other_callbacks = [
        callbacks.OnExceptionCheckpoint("."),
        callbacks.LambdaCallback(on_validation_batch_end=raise_killed_error),
    ]
    trainer, module, _ = prepare_fit([lambda: Configuration(other_callbacks)])
    with pytest.raises(KilledError):
        trainer.fit(module, train_loader, val_loader)
    trainer, module, callback = prepare_fit([Configuration])
    trainer.fit(module, train_loader, val_loader, ckpt_path="on_exception.ckpt")
    assert [step for step, _ in callback.stopper.history][:3] == [4, 8, 12]


@pytest.mark.parametrize("path", [None, "best.pt"])
@pytest.mark.parametrize("limit", [{}, {"max_steps": 8}], ids=["continues", "has nothing left to train"])
def test_resume_runs_skipped_validation(path, limit):
    factories = [lambda: Configuration(checkpoint={"every_n_train_steps": 4}, trainer=limit)]
    with use_temporary_directory():
        uninterrupted = check_fit(factories, path=path)[2].stopper
    trainer, module, _ = prepare_fit(factories, path=path, kill_epoch=2)
    with contextlib.suppress(KilledError):
        trainer.fit(module, train_loader, val_loader)
    trainer, module, callback = prepare_fit(factories, path=path)
    trainer.fit(module, train_loader, val_loader, ckpt_path="last.ckpt")
    assert callback.stopper.history[:2] == uninterrupted.history[:2]
    assert compute_score(module) == pytest.approx(callback.best, rel=1e-5)


def test_resume_of_stopped_run_stays_stopped_if_strategy_loads_late():
    class LateLoadingStrategy(lightning.pytorch.strategies.SingleDeviceStrategy):
        restore_checkpoint_after_setup = True

    first = check_fit([Configuration])[0]
    trainer, module, callback = prepare_fit(
        [lambda: Configuration(trainer={"strategy": LateLoadingStrategy(first.strategy.root_device)})]
    )
    trainer.fit(module, train_loader, val_loader, ckpt_path="last.ckpt")
    assert (trainer.global_step, compute_score(module)) == (first.global_step, pytest.approx(callback.best))


def test_resume_state_keeps_pending_evaluations_in_pickle():
    pending = {"owed_epoch": 2, "owed_value": (2, {"val_loss": 0.5})}
    callback = EarlyStopping()
    callback.load_state_dict(callback.state_dict() | pending)
    state = pickle.loads(pickle.dumps(callback)).__getstate__()["stopwatch_es"]
    assert {key: state[key] for key in pending} == pending
