"""Checkpoints of releases 0.2.0 and 0.3.0, from the best epoch and the next one, load and resume."""

import shutil

import pytest
import torch

from stopwatch_es.adapters.torch import restore
from tests.samples import make
from tests.support import ROOT

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture(autouse=True, params=["0.2", "0.3"])
def release(request):
    shutil.copytree(ROOT / "tests/samples/v1" / request.param, "stored")


def test_restore_reads_safetensors_with_sidecar_file():
    (model := torch.nn.Module()).bias = torch.nn.Parameter(torch.zeros(1))
    assert (restore(model, "stored/best.safetensors"), model.bias.item()) == ((1.0, 1, "min", True), 2)


@pytest.mark.parametrize("epoch_count", [2, 3], ids=["at the best", "after it"])
@pytest.mark.parametrize(
    ("run_training", "path_template"),
    [
        (make.run_lightning_fit, "lightning-{}.ckpt"),
        (make.run_transformers_training, "transformers/checkpoint-{}"),
        (make.run_keras_fit, "keras-{}"),
    ],
)
def test_resume_from_framework_checkpoint_restores_best_weights(run_training, path_template, epoch_count):
    callback, bias = run_training(5, "stored/" + path_template.format(epoch_count))
    assert (bias, callback.best, callback.best_epoch, callback.stopper.counter) == (2, 1, 1, 2)
    assert callback.best_metrics == {callback.monitor: 1}
    assert len(callback.stopper.history) == 4 - epoch_count


@pytest.mark.parametrize("release", ["0.3"], indirect=True)
def test_resume_from_weights_only_checkpoint_names_last_checkpoint(release):
    assert torch.load("stored/best-val_loss.ckpt")["state_dict"]["bias"].item() == 2
    with pytest.raises(ValueError, match=r"Resume from the last checkpoint: .*epoch=2-step=3\.ckpt"):
        make.run_lightning_fit(5, "stored/best-val_loss.ckpt")
