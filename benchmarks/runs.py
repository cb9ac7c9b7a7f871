"""Training runs in each framework, with its defaults, for each way of saving the best weights.

Each `make_*_variants` takes a `Workload`, and returns the variants by name: no saving, the baseline, then
stopwatch_es. Each variant is a complete run, from creating the callback to the final restore.
"""

import os
from functools import partial

import jax
import keras
import lightning
import numpy as np
import orbax.checkpoint as orbax
import torch
import transformers
from lightning.pytorch.callbacks import EarlyStopping as LightningStopping
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.utils.data import DataLoader

from stopwatch_es import FileSaver, Monitor
from stopwatch_es.adapters import keras as keras_adapter
from stopwatch_es.adapters import lightning as lightning_adapter
from stopwatch_es.adapters import transformers as transformers_adapter
from stopwatch_es.adapters.torch import EarlyStopping


def make_network(workload):
    return torch.nn.Sequential(
        *(torch.nn.Linear(workload.width, workload.width) for _ in range(workload.layers))
    )


def make_path_variants(paths, run):
    """Return `run` bound to each of `paths`, by label. A path of None saves in memory."""
    return {
        f"stopwatch_es, to {path}" if path else "stopwatch_es, in memory": partial(run, path)
        for path in paths
    }


def make_lightning_variants(workload, **options):
    net = make_network(workload)

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = net

        def training_step(self, batch):
            workload.run_epoch()
            return self.net[-1].bias.sum()

        def validation_step(self, batch):
            self.log("val_loss", workload.curve[self.current_epoch])

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=1e-3)

    def fit(*callbacks):
        trainer = lightning.Trainer(max_epochs=len(workload.curve), callbacks=list(callbacks), **options)
        trainer.fit(module := Module(), DataLoader(torch.ones(1)), DataLoader(torch.ones(1)))
        return module

    def run_baseline():
        best = ModelCheckpoint(monitor="val_loss", filename="best")
        module = fit(LightningStopping("val_loss", patience=10), best, ModelCheckpoint())
        module.load_state_dict(torch.load(best.best_model_path)["state_dict"])

    variants = make_path_variants(
        [None, "best.pt"], lambda path: fit(lightning_adapter.EarlyStopping(path_to_save=path))
    )
    return {"none": fit, "built-in": run_baseline, **variants}


def make_transformers_variants(workload):
    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.net = make_network(workload)

        def forward(self, labels):
            if self.training:
                workload.run_epoch()
            return {"loss": self.net[-1].bias.sum(), "logits": labels}

    model, data = Model(), [{"labels": 0}]

    def fit(*callbacks, **options):
        values = iter(workload.curve)
        args = transformers.TrainingArguments(
            "out", eval_strategy="epoch", num_train_epochs=len(workload.curve), **options
        )
        trainer = transformers.Trainer(model, args, None, data, data, callbacks=list(callbacks))
        trainer.compute_metrics = lambda _: {"error": next(values)}
        trainer.train()

    def run_baseline():
        best = {"metric_for_best_model": "error", "greater_is_better": False, "load_best_model_at_end": True}
        fit(transformers.EarlyStoppingCallback(10), save_strategy="best", **best)

    stopping = partial(transformers_adapter.EarlyStopping, "error")
    variants = make_path_variants([None, "best.pt"], lambda path: fit(stopping(path_to_save=path)))
    return {"none": fit, "built-in": run_baseline, **variants}


def make_keras_variants(workload, path="best.weights.h5", save_paths=(None, "best.npz", "best.weights.h5")):
    class Model(keras.Model):
        def __init__(self, **options):
            super().__init__(**options)
            self.net = [keras.layers.Dense(workload.width) for _ in range(workload.layers)]

        def build(self, shape):
            for layer in self.net:
                layer.build((1, workload.width))

        def call(self, rows):
            return rows * self.net[-1].bias[0]

        def evaluate(self, *args, **options):
            return super().evaluate(*args, **options) | {"loss": workload.curve[len(self.history.epoch)]}

    model, rows = Model(), np.ones((1, 1))
    model.build(rows.shape)
    model.compile("sgd", "mse")

    def fit(*callbacks):
        work = keras.callbacks.LambdaCallback(on_epoch_begin=lambda *_: workload.run_epoch())
        model.fit(
            rows, rows, validation_data=(rows, rows), epochs=len(workload.curve), callbacks=[work, *callbacks]
        )

    def run_baseline():
        saver = keras.callbacks.ModelCheckpoint(
            path, save_best_only=True, save_weights_only=path.endswith(".h5")
        )
        fit(keras.callbacks.EarlyStopping(patience=10, restore_best_weights=True), saver)

    variants = make_path_variants(
        save_paths, lambda path: fit(keras_adapter.EarlyStopping(path_to_save=path))
    )
    return {"none": fit, "built-in": run_baseline, **variants}


def make_keras_archive_variants(workload):
    return make_keras_variants(workload, "best.keras", ["best.keras"])


def iterate_best_epochs(workload):
    """Run the epochs, and yield after each one that is a new best."""
    for epoch, value in enumerate(workload.curve):
        workload.run_epoch()
        if value < min(workload.curve[:epoch], default=np.inf):
            yield


def make_torch_variants(workload):
    model = make_network(workload).to("cuda" if torch.cuda.is_available() else "cpu")

    def run_baseline():
        for _ in iterate_best_epochs(workload):
            torch.save(model.state_dict(), "best.pt")
        model.load_state_dict(torch.load("best.pt"))

    def run_stopwatch(path):
        with EarlyStopping(path_to_save=path) as stopper:
            for value in workload.curve:
                workload.run_epoch()
                stopper.should_stop(value, model)

    return {
        "none": lambda: list(iterate_best_epochs(workload)),
        "torch.save": run_baseline,
        **make_path_variants([None, "best.pt"], run_stopwatch),
    }


def make_jax_variants(workload):
    shapes = {"kernel": (workload.width, workload.width), "bias": (workload.width,)}
    params = [{name: jax.numpy.ones(shape) for name, shape in shapes.items()} for _ in range(workload.layers)]

    def run_baseline():
        with orbax.StandardCheckpointer() as checkpointer:
            for _ in iterate_best_epochs(workload):
                checkpointer.save(os.path.abspath("best"), params, force=True)
            checkpointer.wait_until_finished()
            jax.block_until_ready(checkpointer.restore(os.path.abspath("best"), params))

    def run_stopwatch(path):
        with Monitor(saver=path and FileSaver(path)) as monitor:
            for value in workload.curve:
                workload.run_epoch()
                monitor.should_stop(value, params)
            jax.block_until_ready(monitor.load())

    return {
        "none": lambda: list(iterate_best_epochs(workload)),
        "orbax": run_baseline,
        **make_path_variants([None, "best.npz"], run_stopwatch),
    }
