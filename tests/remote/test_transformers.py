"""The transformers callback with `path_to_save` at a URL."""

import fsspec
import pytest
import torch

from stopwatch_es.adapters.torch import restore
from stopwatch_es.adapters.transformers import EarlyStopping
from tests.adapters.transformers.helpers import Regressor, make_trainer
from tests.remote.helpers import clear_working_directory


@pytest.mark.parametrize(
    ("key", "checkpoint_step"),
    [("best.pt", 3), ("best.pt", 1), ("best.safetensors", 2)],
    ids=["object", "object ahead of checkpoint", "sidecar"],
)
def test_training_resumes_on_empty_disk(bucket, key, checkpoint_step):
    """The Trainer writes only local checkpoints, so the job copies one checkpoint through the bucket."""
    url, filesystem = f"{bucket.url}/{key}", fsspec.filesystem("s3")
    make_trainer([EarlyStopping(patience=3, path_to_save=url)], max_steps=3).train()
    filesystem.put(f"output/checkpoint-{checkpoint_step}", f"{bucket.url}/checkpoint", recursive=True)
    clear_working_directory()

    filesystem.get(f"{bucket.url}/checkpoint", "downloaded", recursive=True)
    trainer = make_trainer([callback := EarlyStopping(patience=3, path_to_save=url)], max_steps=20)
    trainer.train("downloaded")
    assert (trainer.state.global_step, callback.stopper.best_step) == (5, 2)
    assert trainer.model.weight.item() == pytest.approx(1.9)
    assert not [name for name in bucket.list_keys() if name.startswith("best.1.")]
    restore(restored := Regressor(), url)
    assert torch.equal(restored.weight, trainer.model.weight)
