"""Whether a second fit continues the run or starts a new one."""

from contextlib import nullcontext

import lightning
import pytest
import torch
from lightning.pytorch import callbacks
from lightning.pytorch.tuner import Tuner
from torch.utils.data import DataLoader, TensorDataset

from stopwatch_es.adapters.lightning import EarlyStopping
from tests.adapters.lightning.curve_helpers import (
    CurveModule,
    curve_train_loader,
    curve_val_loader,
    make_curve_trainer,
)
from tests.adapters.lightning.helpers import (
    BEST_WEIGHT,
    InterruptedRegressor,
    RecordingLogger,
    Regressor,
    load_best_weight,
    make_loader,
    make_trainer,
    run_fit,
)
from tests.adapters.lightning.network_helpers import (
    QUIET_OPTIONS,
    Configuration,
    check_fit,
    compute_score,
    make_module,
    prepare_fit,
    train_loader,
    val_loader,
    x,
    y,
)
from tests.adapters.regression_data import TRAIN_ROW_COUNT
from tests.adapters.scenarios import (
    KilledError,
)


@pytest.mark.parametrize("options", [{}, {"num_sanity_val_steps": 2}, {"check_val_every_n_epoch": 2}])
def test_second_fit_continues_run_without_logging_its_check(options):
    trainer = make_trainer(callback := EarlyStopping(), logger=RecordingLogger(), **options)
    module = run_fit(trainer)
    run_fit(trainer, module, max_epochs=8)
    assert (module.weight.item(), callback.best_epoch) == (pytest.approx(BEST_WEIGHT), 1)
    assert trainer.logger.losses == [value for _, value in callback.stopper.history]
    assert trainer.num_sanity_val_steps == options.get("num_sanity_val_steps", 0)


def test_initial_validation_is_sanity_check_on_all_batches():
    events = []
    recorder = callbacks.LambdaCallback(
        on_sanity_check_start=lambda *_: events.append("start"),
        on_validation_batch_end=lambda trainer, *_: events.append(trainer.sanity_checking),
        on_sanity_check_end=lambda *_: events.append("end"),
    )
    trainer = make_trainer(callback := EarlyStopping(), recorder)
    module, loader = Regressor(), DataLoader(torch.tensor([1.0, 2.0, 3.0]))
    trainer.fit(module, make_loader(10), loader)
    events.clear()
    trainer.fit_loop.max_epochs = 6
    trainer.fit(module, make_loader(10), loader)
    assert events == ["start", True, True, True, "end", False, False, False]
    assert callback.best_epoch == 1


def test_second_fit_continues_run_if_module_skips_sanity_checks():
    class SkippingRegressor(Regressor):
        def validation_step(self, targets):
            if not self.trainer.sanity_checking:
                super().validation_step(targets)

    module = run_fit(trainer := make_trainer(EarlyStopping()), SkippingRegressor())
    assert run_fit(trainer, module, max_epochs=8).weight.item() == pytest.approx(BEST_WEIGHT)


@pytest.mark.parametrize("bar_class", [callbacks.TQDMProgressBar, callbacks.RichProgressBar])
def test_initial_validation_leaves_progress_bar_running(bar_class, capsys):
    module = run_fit(trainer := make_trainer(EarlyStopping(), bar_class(), enable_progress_bar=True))
    run_fit(trainer, module, max_epochs=8)
    assert "Epoch 7" in "".join(capsys.readouterr())


@pytest.mark.parametrize("monitor", [None, "val_loss"])
@pytest.mark.parametrize("row_count", [2, 4])
def test_second_fit_on_other_data_ends_on_its_own_best(monitor, row_count):
    trainer = make_trainer(callback := EarlyStopping(), callbacks.ModelCheckpoint(monitor=monitor))
    module = run_fit(trainer)
    for max_epochs in (9, 11):  # the third fit continues the second's run
        run_fit(trainer, module, target=3.7, row_count=row_count, max_epochs=max_epochs)
        assert callback.best_epoch == 6 and callback.best > 0.05  # the first fit scored 0.01
        assert (module.weight.item(), load_best_weight(trainer)) == pytest.approx((3.439, 3.439))


@pytest.mark.parametrize("edited_weight", [None, 7.0])
def test_second_fit_with_nothing_to_train_leaves_weights(edited_weight):
    module = run_fit(trainer := make_trainer(callback := EarlyStopping()))
    if edited_weight:
        torch.nn.init.constant_(module.weight, edited_weight)
    with pytest.warns(UserWarning, match="observed no") if edited_weight else nullcontext():
        run_fit(trainer, module)
    assert module.weight.item() == pytest.approx(edited_weight or BEST_WEIGHT)
    assert callback.best_epoch == (None if edited_weight else 1)
    assert load_best_weight(trainer) == pytest.approx(BEST_WEIGHT)


def test_resume_compares_lengths_if_first_validation_is_late():
    run_fit(trainer := make_trainer(EarlyStopping(), max_epochs=2, check_val_every_n_epoch=2))
    resumed = make_trainer(EarlyStopping(), max_epochs=6, check_val_every_n_epoch=2)
    module = run_fit(resumed, target=3.7, row_count=4, ckpt_path=trainer.checkpoint_callback.best_model_path)
    assert module.weight.item() == pytest.approx(3.439)


def test_resume_ignores_scores_from_dataset_of_other_length():
    for max_epochs, target, row_count, expected_weight in [
        (3, 2, 2, BEST_WEIGHT),
        (6, 3.7, 4, 3.439),
        (8, 3.7, 4, 3.439),
    ]:
        last = callbacks.ModelCheckpoint("out", filename="last", enable_version_counter=False)
        ranked = callbacks.ModelCheckpoint("out", monitor="val_loss")
        trainer = make_trainer(EarlyStopping(), ranked, last, max_epochs=max_epochs)
        ckpt_path = "out/last.ckpt" if max_epochs > 3 else None
        module = run_fit(trainer, target=target, row_count=row_count, ckpt_path=ckpt_path)
        assert module.weight.item() == load_best_weight(trainer) == pytest.approx(expected_weight)


@pytest.mark.parametrize(("restores", "expected_weight"), [(True, BEST_WEIGHT), (False, 4.0951)])
def test_second_fit_after_interrupt_is_checked(restores, expected_weight, monkeypatch):
    monkeypatch.setattr("signal.signal", lambda *_: None)  # Lightning would leave SIGINT ignored
    trainer, module = make_trainer(callback := EarlyStopping()), InterruptedRegressor()
    with pytest.raises(SystemExit):
        run_fit(trainer, module)
    if restores:
        callback.restore()
    run_fit(trainer, module, max_epochs=7)
    assert module.weight.item() == load_best_weight(trainer) == pytest.approx(expected_weight)


def test_initial_validation_does_not_consume_iterator():
    trainer = make_trainer(callback := EarlyStopping(), check_val_every_n_epoch=2, max_epochs=4)
    module = run_fit(trainer)
    trainer.fit_loop.max_epochs = 6
    trainer.fit(module, make_loader(10), iter([torch.tensor([2.0])]))
    assert [step for step, _ in callback.stopper.history] == [6]


@pytest.mark.parametrize("intermediate_call", ["nothing", "validate a checkpoint", "tune"])
def test_new_fit_starts_new_run(intermediate_call):
    callback, checkpointer = EarlyStopping("val_error", patience=2), callbacks.ModelCheckpoint(".")
    make_curve_trainer(callback, checkpointer).fit(
        CurveModule([1, 2, 3]), curve_train_loader, curve_val_loader
    )
    second = make_curve_trainer(callback, max_epochs=4)
    if intermediate_call == "validate a checkpoint":
        make_curve_trainer(callback).validate(
            CurveModule(), curve_val_loader, ckpt_path=checkpointer.best_model_path, verbose=False
        )
    elif intermediate_call == "tune":
        Tuner(second).lr_find(
            CurveModule(), curve_train_loader, curve_val_loader, num_training=3, update_attr=False
        )
    second.fit(CurveModule([9, 8, 7, 6]), curve_train_loader, curve_val_loader)
    assert callback.best == 6


def test_second_fit_continues_run_with_configure_callbacks():
    class Configuring:
        def configure_callbacks(self):
            return EarlyStopping(patience=None)

    (trainer := lightning.Trainer(max_epochs=8, **QUIET_OPTIONS)).fit(
        module := make_module(Configuring), train_loader, val_loader
    )
    best = trainer.early_stopping_callback.best_score
    trainer.fit_loop.max_epochs, module.lr = 10, 1.0
    trainer.fit(module, train_loader, val_loader)
    assert trainer.test(dataloaders=val_loader, verbose=False)[0]["val_loss"] == pytest.approx(best)


def test_second_fit_continues_run_on_same_trainer():
    trainer, module, callback = check_fit([lambda: Configuration(trainer={"max_epochs": 4})])
    best, observed_count = callback.best, len(callback.stopper.history)
    trainer.fit_loop.max_epochs = 6
    trainer.fit(module, train_loader, val_loader)
    assert compute_score(module) == pytest.approx(callback.best) and callback.best <= best
    assert len(callback.stopper.history) > observed_count


@pytest.mark.parametrize("resume_source", ["the same Trainer", "the best checkpoint", "last.ckpt"])
def test_validation_dataset_of_other_length_starts_new_run(resume_source):
    trainer, module, callback = check_fit([lambda: Configuration(trainer={"max_epochs": 7})])
    best, path = callback.best, None
    if resume_source != "the same Trainer":
        path = resume_source if resume_source == "last.ckpt" else trainer.checkpoint_callback.best_model_path
        trainer, module, callback = prepare_fit([lambda: Configuration(options={"min_evals": 9})])
    trainer.fit_loop.max_epochs, trainer.should_stop, module.validation_values = 9, False, []
    other_data = (x[TRAIN_ROW_COUNT : TRAIN_ROW_COUNT + 9], y[TRAIN_ROW_COUNT : TRAIN_ROW_COUNT + 9] + 9)
    trainer.fit(module, train_loader, DataLoader(TensorDataset(*other_data), 9), ckpt_path=path)
    assert min(module.validation_values) > best
    assert (
        module.training_step(other_data).item()
        == pytest.approx(min(module.validation_values))
        == callback.best
    )


def test_second_fit_after_interrupt_in_first_epoch_keeps_restored_best():
    def interrupt_first_fit(trainer, module, batch, index):
        if index == 3 and module.lr:
            module.lr = 0
            raise KilledError
        if not module.lr:
            module.net[2].bias.data += 9

    options = {"val_check_interval": 1, "max_epochs": 1}
    configuration = Configuration(
        [callbacks.LambdaCallback(on_train_batch_start=interrupt_first_fit)], trainer=options
    )
    trainer, module, callback = prepare_fit([lambda: configuration])
    with pytest.raises(KilledError):
        trainer.fit(module, train_loader, val_loader)
    best = callback.best
    callback.restore()
    trainer.fit(module, train_loader, val_loader)
    assert compute_score(module) == pytest.approx(best) == callback.best < callback.stopper.history[-1][1]
