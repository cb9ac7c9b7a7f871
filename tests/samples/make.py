"""Small runs whose checkpoints are the samples in `v1/0.2` and `v1/0.3`. Run this under that release.

In each, the model's bias is the number of completed epochs, and the best value comes after the second.
"""

import shutil

import numpy as np
import torch

CURVE = [3.0, 1.0, 2.0, 2.0, 2.0]


def run_lightning_fit(epoch_count, resume_path=None, checkpoints=False):
    """Fit for at most `epoch_count` epochs. Return the callback and the model's final bias."""
    import lightning

    from stopwatch_es.adapters.lightning import EarlyStopping

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.bias = torch.nn.Parameter(torch.zeros(1))

        def training_step(self, batch, index):
            return -self.bias.sum()

        def validation_step(self, batch, index):
            self.log("val_loss", CURVE[self.current_epoch])

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 1.0)

    callback, data = EarlyStopping(patience=2), torch.utils.data.DataLoader(torch.ones(1))
    options = {"logger": False, "enable_checkpointing": checkpoints, "accelerator": "cpu"}
    checkpoint_callback = lightning.pytorch.callbacks.LambdaCallback(
        on_validation_end=lambda trainer, _: trainer.save_checkpoint(f"lightning-{trainer.global_step}.ckpt")
    )
    trainer = lightning.Trainer(
        max_epochs=epoch_count, callbacks=[callback, checkpoint_callback], num_sanity_val_steps=0, **options
    )
    trainer.fit(module := Module(), data, data, ckpt_path=resume_path)
    return callback, module.bias.item()


def run_transformers_training(epoch_count, resume_path=None):
    """Train for at most `epoch_count` epochs. Return the callback and the model's final bias."""
    import transformers

    from stopwatch_es.adapters.transformers import EarlyStopping

    class Model(torch.nn.Module):
        _keys_to_ignore_on_save = None

        def __init__(self):
            super().__init__()
            self.bias = torch.nn.Parameter(torch.zeros(1))

        def forward(self, labels):
            return {"loss": -self.bias.sum(), "logits": labels}

    options = {"optim": "sgd", "learning_rate": 1, "lr_scheduler_type": "constant", "max_grad_norm": 0}
    options |= {"eval_strategy": "epoch", "save_strategy": "epoch", "save_only_model": True, "report_to": []}
    args = transformers.TrainingArguments(
        "transformers", num_train_epochs=epoch_count, use_cpu=True, **options
    )
    callback, data = EarlyStopping("wer", patience=2), [{"labels": torch.ones(1)}]
    trainer = transformers.Trainer(Model(), args, None, data, data, callbacks=[callback])
    trainer.compute_metrics = lambda _: {"wer": CURVE[trainer.state.global_step - 1]}
    trainer.train(resume_path)
    return callback, trainer.model.bias.item()


def run_keras_fit(epoch_count, resume_path):
    """Fit, with an interrupt after `epoch_count` epochs. Return the callback and the model's final bias."""
    import keras

    from stopwatch_es.adapters.keras import EarlyStopping

    def set_bias_and_loss(epoch, logs):
        model.layers[0].bias.assign([epoch + 1.0])
        logs["loss"] = CURVE[epoch]

    def interrupt_fit(epoch, logs):
        if epoch == epoch_count:
            raise KeyboardInterrupt

    model, callback = (
        keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)]),
        EarlyStopping("loss", 0, 2),
    )
    model.compile("sgd", "mse")
    scripted_callback = keras.callbacks.LambdaCallback(
        on_epoch_begin=interrupt_fit, on_epoch_end=set_bias_and_loss
    )
    callbacks = [scripted_callback, callback, keras.callbacks.BackupAndRestore(resume_path)]
    model.fit(np.ones((1, 1)), np.ones(1), epochs=5, callbacks=callbacks, verbose=0)
    return callback, model.get_weights()[1].item()


if __name__ == "__main__":
    from contextlib import suppress
    from pathlib import Path

    from stopwatch_es.adapters.torch import EarlyStopping

    EarlyStopping(path_to_save="best.safetensors").should_stop(1.0, {"bias": torch.full((1,), 2.0)}, 1)
    run_lightning_fit(3, checkpoints=True), run_transformers_training(3)
    for best_path in Path().glob("checkpoints/best*"):  # from release 0.3 on
        best_path.rename(best_path.name)
    shutil.rmtree("checkpoints")
    for epoch_count in (2, 3):
        with suppress(KeyboardInterrupt):
            run_keras_fit(epoch_count, f"keras-{epoch_count}")
    shutil.rmtree("transformers/checkpoint-1")
    for unused_path in ["lightning-1.ckpt", *Path().glob("transformers/*/training_args.bin")]:
        Path(unused_path).unlink()
