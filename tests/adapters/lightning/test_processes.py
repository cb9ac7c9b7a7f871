"""What DataLoader workers and the main process of a spawn-based strategy receive from the callback."""

import os
import pickle
import tempfile
from copy import deepcopy
from pathlib import Path

import lightning
import pytest
import torch
from torch.utils.data import DataLoader

from stopwatch_es import NoCheckpointError
from stopwatch_es.adapters.lightning import EarlyStopping
from tests.adapters.lightning.helpers import (
    BEST_WEIGHT,
    Regressor,
    list_checkpoints,
    load_best_weight,
    make_loader,
    make_trainer,
    run_fit,
)
from tests.adapters.lightning.network_helpers import (
    QUIET_OPTIONS,
    NetworkMixin,
    compute_score,
    train_loader,
    val_loader,
)
from tests.support import run_python

TABLE_BYTES = 1_000_000  # more than a pipe holds


class LargeRegressor(Regressor):
    def __init__(self):
        super().__init__()
        self.register_buffer("table", torch.zeros(TABLE_BYTES, dtype=torch.uint8))


class ConfiguringRegressor(LargeRegressor):
    def configure_callbacks(self):
        return EarlyStopping()


def pickle_for_child(value):
    """Pickle `value` as `multiprocessing` does when it starts a child with spawn or forkserver."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("multiprocessing.context._tls.spawning_popen", object(), raising=False)
        return pickle.dumps(value)


class PickleRecorder(lightning.Callback):
    """Measures the pickle of the Trainer, which a `collate_fn` that is a DataModule's method includes."""

    def __init__(self):
        self.sizes = {}

    def on_train_epoch_end(self, trainer, module):
        self.sizes[trainer.state.fn] = len(pickle_for_child(trainer))

    on_test_start = on_train_epoch_end


@pytest.mark.parametrize("module_class", [LargeRegressor, ConfiguringRegressor])
def test_pickle_for_worker_has_no_best_weights(module_class):
    trainer = make_trainer(EarlyStopping(), recorder := PickleRecorder())
    module = run_fit(trainer, module_class())
    trainer.test(module, make_loader(2), verbose=False)
    assert recorder.sizes == pytest.approx({"fit": TABLE_BYTES, "test": TABLE_BYTES}, rel=0.2)


class InspectingDataModule(lightning.LightningDataModule):
    def collate_rows(self, rows):
        callback = self.trainer.early_stopping_callback
        assert callback.best == pytest.approx(0.01, rel=1e-4)
        with pytest.raises(NoCheckpointError):
            callback.stopper.load()
        return torch.tensor(rows)

    def test_dataloader(self):
        options = {"collate_fn": self.collate_rows, "num_workers": 1, "multiprocessing_context": "spawn"}
        return DataLoader([2.0], **options)


def test_worker_sees_best_value_without_weights():
    module = run_fit(trainer := make_trainer(callback := EarlyStopping()))
    (metrics,) = trainer.test(module, datamodule=InspectingDataModule(), verbose=False)
    assert metrics["val_loss"] == callback.best


class CopyingRegressor(Regressor):
    def on_train_epoch_end(self):
        if self.current_epoch == 4:
            callback = self.trainer.early_stopping_callback
            self.copies = [deepcopy(callback), pickle.loads(pickle.dumps(callback))]


def test_other_copies_keep_best_weights():
    copies = run_fit(make_trainer(callback := EarlyStopping()), CopyingRegressor()).copies
    copies.append(pickle.loads(pickle_for_child(callback)))  # outside a Trainer call, as `ddp_spawn` does
    assert [copy.stopper.load()["weight"].item() for copy in copies] == pytest.approx([BEST_WEIGHT] * 3)


@pytest.mark.filterwarnings("ignore:.*is from an earlier run")
@pytest.mark.parametrize(("device_count", "path_to_save"), [(2, None), (1, "best.pt")])
def test_main_process_receives_results_of_spawned_fit(device_count, path_to_save, tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", temporary_directory := tempfile.mkdtemp(dir=tmp_path))
    callback = deepcopy(original := EarlyStopping(patience=2, path_to_save=path_to_save))
    run_fit(make_trainer(callback, strategy="ddp_spawn", devices=device_count), LargeRegressor())
    assert (callback.best_epoch, callback.stopped_epoch, original.best) == (1, 3, None)
    assert callback.best_metrics == {"val_loss": callback.best} == pytest.approx({"val_loss": 0.01}, rel=1e-4)
    assert [step for step, _ in callback.stopper.history] == [1, 2, 3, 4]
    callback.restore(module := LargeRegressor())
    assert module.weight.item() == pytest.approx(BEST_WEIGHT)
    assert not [name for name in os.listdir(temporary_directory) if name.startswith("stopwatch_es")]

    assert run_fit(make_trainer(callback), target=3.7).weight.item() == pytest.approx(3.439)  # a new run


@pytest.mark.filterwarnings("ignore:.*is from an earlier run")
def test_second_spawned_fit_writes_to_same_path():
    callback = EarlyStopping(patience=2, path_to_save="best.pt")
    for target, expected_weight in [(2, BEST_WEIGHT), (3.7, 3.439)]:
        module = run_fit(make_trainer(callback, strategy="ddp_spawn", devices=2), target=target)
        assert (
            module.weight.item() == torch.load("best.pt")["weight"].item() == pytest.approx(expected_weight)
        )


def run_second_fits_on_two_ranks():
    trainer = make_trainer(callback := EarlyStopping(), strategy="ddp", devices=2)
    module = run_fit(trainer)
    for max_epochs, target, expected_epoch, expected_weight, expected_names in [
        (6, 2, 1, BEST_WEIGHT, ["best-val_loss.ckpt"]),
        (10, 3.7, 7, 3.439, ["best-val_loss-v1.ckpt", "best-val_loss.ckpt"]),  # a new run
    ]:
        run_fit(trainer, module, target=target, max_epochs=max_epochs)
        assert callback.best_epoch == expected_epoch
        assert module.weight.item() == load_best_weight(trainer) == pytest.approx(expected_weight)
        assert list_checkpoints("best*") == expected_names


def test_second_fits_on_two_ranks():
    function_name = run_second_fits_on_two_ranks.__name__
    Path("main.py").write_text(f"from {__name__} import {function_name}\n{function_name}()")
    run_python("main.py")


class PicklableModule(NetworkMixin, lightning.LightningModule):
    pass


def test_spawned_fit_returns_best_weights():
    trainer = lightning.Trainer(
        max_epochs=20, callbacks=EarlyStopping(patience=2), strategy="ddp_spawn", **QUIET_OPTIONS
    )
    trainer.fit(module := PicklableModule(), train_loader, val_loader)
    best_path = trainer.checkpoint_callback.best_model_path
    assert compute_score(
        PicklableModule.load_from_checkpoint(best_path, map_location=module.device)
    ) == compute_score(module)
    assert compute_score(
        PicklableModule.load_from_checkpoint(*Path("checkpoints").glob("epoch*"))
    ) > compute_score(module)
