"""How `best-<monitor>.ckpt` is written, and which fits may replace it."""

import os
import shutil
from pathlib import Path

import fsspec
import lightning
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint, WeightAveraging

from stopwatch_es.adapters.lightning import EarlyStopping
from tests.adapters.lightning.helpers import (
    BEST_WEIGHT,
    InterruptedRegressor,
    Regressor,
    list_checkpoints,
    load_best_weight,
    load_weight,
    make_loader,
    make_trainer,
    run_fit,
)


def run_job(max_epochs=5, ckpt_path=None, target=2, row_count=2, directory="out", **options):
    """Run a fit with new objects, as another process would, and return its `ModelCheckpoint`."""
    checkpointer = ModelCheckpoint(directory, save_last=True, **options)
    trainer = make_trainer(EarlyStopping(patience=None), checkpointer, max_epochs=max_epochs)
    run_fit(trainer, target=target, row_count=row_count, ckpt_path=ckpt_path)
    return checkpointer


def test_best_checkpoint_is_saved_through_subclasses():
    class RecordingCheckpoint(ModelCheckpoint):
        def _save_checkpoint(self, trainer, filepath):
            saves.append(("ModelCheckpoint", filepath, trainer.lightning_module.weight.item()))
            super()._save_checkpoint(trainer, filepath)

    class RecordingTrainer(lightning.Trainer):
        def save_checkpoint(self, filepath, *args, **kwargs):
            saves.append(("Trainer", filepath, self.lightning_module.weight.item()))
            super().save_checkpoint(filepath, *args, **kwargs)

    saves = []
    run_fit(make_trainer(EarlyStopping(), RecordingCheckpoint("out"), trainer_class=RecordingTrainer))
    expected = (os.path.realpath("out/best-val_loss.ckpt"), pytest.approx(BEST_WEIGHT))
    assert saves[-2:] == [("ModelCheckpoint", *expected), ("Trainer", *expected)]


def test_best_checkpoint_allows_hook_that_removes_state_dict():
    class ExportingRegressor(Regressor):
        def on_save_checkpoint(self, checkpoint):
            checkpoint["exported"] = checkpoint.pop("state_dict")

    run_fit(trainer := make_trainer(EarlyStopping()), ExportingRegressor())
    checkpoint = torch.load(trainer.checkpoint_callback.best_model_path)
    assert "state_dict" not in checkpoint
    assert checkpoint["exported"]["weight"].item() == pytest.approx(BEST_WEIGHT)


@pytest.mark.parametrize(
    "encode", [torch.Tensor.half, lambda weight: (weight * 16).to(torch.int8), lambda weight: weight[None]]
)
def test_best_checkpoint_keeps_encoding_of_hook(encode):
    class EncodingRegressor(Regressor):
        def on_save_checkpoint(self, checkpoint):
            checkpoint["state_dict"]["weight"] = encode(checkpoint["state_dict"]["weight"])

    run_fit(trainer := make_trainer(EarlyStopping()), EncodingRegressor())
    saved = torch.load(trainer.checkpoint_callback.best_model_path)["state_dict"]["weight"]
    torch.testing.assert_close(saved, encode(torch.tensor([BEST_WEIGHT])))


@pytest.mark.parametrize("save_weights_only", [False, True])
def test_best_checkpoint_has_best_average(save_weights_only):
    checkpointer = ModelCheckpoint(save_weights_only=save_weights_only)
    run_fit(trainer := make_trainer(callback := EarlyStopping(), WeightAveraging(), checkpointer))
    assert (load_best_weight(trainer) - 2) ** 2 == pytest.approx(callback.best, rel=1e-4)
    assert callback.best_epoch == 2


@pytest.mark.parametrize("resume_name", ["last.ckpt", "best-val_loss.ckpt"])
def test_resumes_leave_one_best_checkpoint(resume_name):
    run_job(3)
    for max_epochs in (5, 5, 7, 7):  # two of them have nothing left to train
        checkpointer = run_job(max_epochs, f"out/{resume_name}")
        assert list_checkpoints("best*") == [Path(checkpointer.best_model_path).name]
        assert load_weight(checkpointer.best_model_path) == pytest.approx(BEST_WEIGHT)


def test_resumes_leave_one_best_checkpoint_on_remote_filesystem(tmp_path):
    directory = f"memory://{tmp_path.name}"
    run_job(3, directory=directory)
    checkpointer = run_job(5, f"{directory}/last.ckpt", directory=directory)
    assert checkpointer.best_model_path == f"{directory}/best-val_loss.ckpt"
    assert len(fsspec.filesystem("memory").glob(f"{directory}/best*")) == 1
    assert os.listdir() == []


@pytest.mark.parametrize("has_new_callbacks", [False, True])
def test_second_fits_leave_one_best_and_one_last_checkpoint(has_new_callbacks):
    class ConfiguringRegressor(Regressor):
        def configure_callbacks(self):
            return EarlyStopping() if has_new_callbacks else callback

    callback, module, trainer = EarlyStopping(), ConfiguringRegressor(), make_trainer()
    for max_epochs in (3, 5, 7):
        run_fit(trainer, module, max_epochs=max_epochs)
        assert list_checkpoints() == ["best-val_loss.ckpt", f"epoch={max_epochs - 1}-step={max_epochs}.ckpt"]
        assert load_best_weight(trainer) == pytest.approx(BEST_WEIGHT)


def test_best_checkpoint_is_not_target_of_last_link():
    trainer = make_trainer(EarlyStopping(), ModelCheckpoint("out", save_last="link", every_n_epochs=5))
    module = run_fit(trainer)
    last_weight = load_weight("out/last.ckpt")
    run_fit(trainer, module, max_epochs=6)
    assert load_weight("out/last.ckpt") == last_weight > 4


def test_rerun_overwrites_best_checkpoint_without_version_counter():
    for target, expected_weight in [(2, BEST_WEIGHT), (2.7, 2.71)]:
        checkpointer = run_job(target=target, enable_version_counter=False)
        assert list_checkpoints("best*") == ["best-val_loss.ckpt"]
        assert load_weight(checkpointer.best_model_path) == pytest.approx(expected_weight)


def test_identical_jobs_keep_separate_best_checkpoints():
    first, second = run_job(), run_job()
    first_content = Path(first.best_model_path).read_bytes()
    resumed = run_job(7, second.last_model_path)
    assert resumed.best_model_path == second.best_model_path != first.best_model_path
    assert Path(first.best_model_path).read_bytes() == first_content


def test_job_avoids_name_that_another_job_is_writing():
    class SlowCheckpoint(ModelCheckpoint):
        def _save_checkpoint(self, trainer, filepath):
            if Path(filepath).name.startswith("best"):
                concurrent_jobs.append(run_job(target=2.7))
            super()._save_checkpoint(trainer, filepath)

    concurrent_jobs = []
    run_fit(trainer := make_trainer(EarlyStopping(), SlowCheckpoint("out")))
    assert load_best_weight(trainer) == pytest.approx(BEST_WEIGHT)
    assert load_weight(concurrent_jobs[0].best_model_path) == pytest.approx(2.71)


def test_jobs_resumed_from_one_checkpoint_keep_separate_best_checkpoints():
    shutil.copy(run_job(3).last_model_path, "branch.ckpt")
    assert run_job(5, "branch.ckpt").best_model_path != run_job(6, "branch.ckpt").best_model_path


def test_resume_from_before_best_step_keeps_best_checkpoint():
    first = run_job(target=3.4, save_top_k=-1)
    run_job(2, "out/epoch=0-step=1.ckpt", target=3.4, save_top_k=-1)
    assert load_weight(first.best_model_path) == pytest.approx(3.439)


@pytest.mark.parametrize("resume_name", ["last.ckpt", "best-val_loss.ckpt"])
def test_new_run_from_checkpoint_keeps_best_checkpoint_of_old_run(resume_name):
    first = run_job()
    second = run_job(12, f"out/{resume_name}", target=4.6, row_count=4)
    assert load_weight(first.best_model_path) == pytest.approx(BEST_WEIGHT)
    assert load_weight(second.best_model_path) == pytest.approx(4.6, abs=0.3)


def test_second_fit_that_starts_new_run_keeps_best_checkpoint_of_old_run():
    module = run_fit(trainer := make_trainer(EarlyStopping()))
    first_path = trainer.checkpoint_callback.best_model_path
    torch.nn.init.constant_(module.weight, 5)
    run_fit(trainer, module, max_epochs=7)
    assert (load_weight(first_path), load_best_weight(trainer)) == pytest.approx((BEST_WEIGHT, 5.5))


def test_best_checkpoint_is_not_duplicated_if_filename_starts_with_its_name():
    checkpointer = ModelCheckpoint(filename="best-{val_loss:.2f}", monitor="val_loss")
    run_fit(make_trainer(EarlyStopping(), checkpointer))
    assert list_checkpoints() == ["best-val_loss=0.01.ckpt"]


def test_name_of_deleted_best_checkpoint_is_reused():
    os.remove(path := run_job().best_model_path)
    assert run_job().best_model_path == path


def test_restore_after_interrupt_updates_best_model_path(monkeypatch):
    monkeypatch.setattr("signal.signal", lambda *_: None)  # Lightning would leave SIGINT ignored
    trainer, module = make_trainer(callback := EarlyStopping()), InterruptedRegressor()
    with pytest.raises(SystemExit):
        run_fit(trainer, module)
    callback.restore()
    callback.restore()
    assert list_checkpoints() == ["best-val_loss.ckpt", "epoch=3-step=4.ckpt"]
    (metrics,) = trainer.validate(dataloaders=make_loader(2), verbose=False)
    assert (metrics["val_loss"], module.weight.item()) == pytest.approx((callback.best, BEST_WEIGHT))

    resumed = run_fit(make_trainer(EarlyStopping()), ckpt_path=trainer.checkpoint_callback.best_model_path)
    assert resumed.weight.item() == pytest.approx(BEST_WEIGHT)
    assert list_checkpoints("best*") == ["best-val_loss.ckpt"]


def test_best_checkpoint_has_no_float64_tensor_which_mps_cannot_load():
    checkpointer = ModelCheckpoint("out", monitor="val_loss")
    run_fit(trainer := make_trainer(EarlyStopping(warmup=2), checkpointer))
    assert Path(checkpointer.best_model_path).name == "best-val_loss.ckpt"
    state = torch.load(checkpointer.best_model_path)["callbacks"][checkpointer.state_key]
    assert {state["best_model_score"].dtype, trainer.callback_metrics["val_loss"].dtype} == {torch.float32}
