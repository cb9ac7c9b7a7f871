"""Rank scenarios for the transformers callback."""

import torch
from torch import nn
from transformers import Trainer, TrainingArguments

from stopwatch_es.adapters.transformers import EarlyStopping
from tests.adapters.torch.distributed.helpers import (
    RANK,
    ROWS,
    assert_initial_evaluation_is_best,
    assert_matches_rank_zero_file,
    make_model,
)


class Regressor(nn.Module):
    def __init__(self):
        super().__init__()
        self.network = make_model(32)

    def forward(self, inputs, labels):
        logits = self.network(inputs)
        return {"loss": nn.functional.mse_loss(logits, labels), "logits": logits}


def make_trainer(callback, curve, output_dir="out", save_strategy="no", **options):
    """Return a trainer that reports the values of `curve` as `eval_wer`, and zeros after them."""
    values, dataset = iter(curve), [{"inputs": row[:4], "labels": row[4:]} for row in ROWS]
    arguments = TrainingArguments(
        output_dir,
        eval_strategy="epoch",
        save_strategy=save_strategy,
        num_train_epochs=20,
        learning_rate=0.05,
        use_cpu=True,
        ddp_backend="gloo",
        disable_tqdm=True,
        report_to=[],
        **options,
    )
    return Trainer(
        Regressor(),
        arguments,
        train_dataset=dataset[:16],
        eval_dataset=dataset[16:],
        compute_metrics=lambda _: {"wer": next(values, 0)},
        callbacks=[callback],
    )


def check_transformers_stop_and_resume():
    def get_training_history(curve, patience, resume=None, path="best.pt"):
        callback = EarlyStopping("wer", patience=patience, path_to_save=path)
        trainer = make_trainer(callback, curve, "../../out", "epoch", save_only_model=True)
        trainer.train(resume)
        assert_matches_rank_zero_file(trainer.model)
        return callback.stopper.history

    history = get_training_history([[5, 4, 3], [1, 4, 7]][RANK], 2)
    assert history == [(1, 3), (2, 4), (3, 5)]
    assert get_training_history([9], 3, resume=True) == [*history, (4, 9)]
    # Without `path_to_save`, the best weights come from the checkpoint directory.
    assert get_training_history([9], 4, resume=True, path=None) == [*history, (4, 9), (5, 9)]


def check_transformers_with_judge_start():
    callback = EarlyStopping("wer", patience=2, judge_start=True)
    (trainer := make_trainer(callback, [[1, 5, 6], [3, 5, 6]][RANK])).train()
    torch.testing.assert_close(trainer.model.state_dict(), Regressor().state_dict())
    assert_initial_evaluation_is_best(callback)
