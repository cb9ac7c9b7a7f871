"""Every saver, format and callback holds at most two copies of the weights in host memory.

Each group runs in a process whose malloc returns large blocks to the operating system immediately.
"""

import json
import sys
from functools import partial
from importlib.metadata import version

import numpy as np
import pytest

from stopwatch_es import Monitor, TopKSaver
from tests.support import measure_peak_memory, run_python, use_temporary_directory

WIDTH = 1024
LAYER_COUNT = 8
WEIGHT_BYTES = 4 * WIDTH * WIDTH * LAYER_COUNT
CURVE = [5.0, 4.0, 6.0, 3.0, 2.0, 6.0, 6.0]


def measure_copies(run_training, factories, baseline=lambda: None):
    """Return each stopper's peak resident memory above that of `baseline`, in copies of the weights."""

    def measure_peak(make_stopper):
        with use_temporary_directory():
            return measure_peak_memory(lambda: run_training(make_stopper()))

    for make_stopper in [baseline, *factories.values()]:  # warm up imports and caches
        measure_peak(make_stopper)
    baseline_bytes = measure_peak(baseline)
    return {
        name: (measure_peak(make_stopper) - baseline_bytes) / WEIGHT_BYTES
        for name, make_stopper in factories.items()
    }


def make_factories(stopper_class, *paths):
    return {str(path): partial(stopper_class, path_to_save=path) for path in paths}


def make_model():
    import torch

    return torch.nn.Sequential(*(torch.nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(LAYER_COUNT)))


def run_loop(weights, stopper):
    if stopper:
        with stopper:
            for value in CURVE:
                stopper.should_stop(value, weights)
        stopper.load()


def measure_torch_loops():
    import torch

    from stopwatch_es.adapters.torch import EarlyStopping

    class ExtraStateModel(torch.nn.Sequential):
        def get_extra_state(self):
            return {"dtype": torch.float32}

        def set_extra_state(self, state):
            pass

    factories = make_factories(EarlyStopping, None, "best.pt", "best.safetensors")
    if version("safetensors").startswith("0.4."):  # it makes a copy of its own for each write
        del factories["best.safetensors"]
    factories["top-k"] = lambda: EarlyStopping(saver=TopKSaver("top", 2))
    return measure_copies(
        partial(run_loop, {"model": ExtraStateModel(*make_model())}), {"a dict": factories["best.pt"]}
    ) | measure_copies(partial(run_loop, make_model()), factories)


def measure_top_k_average():
    def run_training(saver):
        if saver:
            monitor = Monitor(saver=saver)
            for value in (3, 2, 1):
                monitor.should_stop(value, table)
            saver.average()

    table = {"table": np.ones(WEIGHT_BYTES // 4, "float32")}
    return measure_copies(run_training, {"one table": lambda: TopKSaver("top", 3)})


def measure_lightning_fits():
    import lightning
    import torch

    from stopwatch_es.adapters.lightning import EarlyStopping

    class Module(lightning.LightningModule):
        def training_step(self, batch):
            return self.net(batch).sum()

        def validation_step(self, batch):
            self.log("val_loss", CURVE[self.current_epoch])

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0)

    def run_training(callback):
        (module := Module()).net = net
        data = torch.utils.data.DataLoader(torch.ones(1, WIDTH))
        lightning.Trainer(max_epochs=len(CURVE), callbacks=callback, accelerator="cpu").fit(
            module, data, data
        )
        net.zero_grad()

    net = make_model()
    return measure_copies(run_training, make_factories(EarlyStopping, None, "best.pt"))


def measure_transformers_runs():
    import torch
    import transformers

    from stopwatch_es.adapters.transformers import EarlyStopping

    class Model(torch.nn.Sequential):
        def forward(self, inputs, labels):
            return {"loss": (logits := super().forward(inputs)).sum(), "logits": logits}

    def run_training(callback):
        options = {"eval_strategy": "epoch", "save_strategy": "epoch", "optim": "sgd", "report_to": []}
        args = transformers.TrainingArguments("out", num_train_epochs=len(CURVE), use_cpu=True, **options)
        data, curve = [{"inputs": torch.ones(WIDTH), "labels": torch.ones(1)}], iter(CURVE)
        trainer = transformers.Trainer(
            model, args, None, data, data, callbacks=[callback] if callback else []
        )
        trainer.compute_metrics = lambda _: {"wer": next(curve)}
        trainer.train()

    model = Model(*make_model())
    return measure_copies(run_training, make_factories(partial(EarlyStopping, "wer"), None, "best.pt"))


def measure_keras_fits():
    import keras

    from stopwatch_es.adapters.keras import EarlyStopping

    def run_training(callback):
        curve = keras.callbacks.LambdaCallback(
            on_epoch_end=lambda epoch, logs: logs.update(val_loss=CURVE[epoch])
        )
        callbacks = [curve, callback] if callback else [curve]
        model.fit(inputs, inputs, validation_data=(inputs, inputs), epochs=4, callbacks=callbacks, verbose=0)

    inputs = np.ones((1, WIDTH), "float32")
    model = keras.Sequential(
        [keras.Input((WIDTH,)), *(keras.layers.Dense(WIDTH) for _ in range(LAYER_COUNT))]
    )
    model.compile("adam", "mse")
    copy_counts = measure_copies(run_training, make_factories(EarlyStopping, None, "best.npz"))
    for name in ("best.keras", "best.weights.h5"):  # relative to what Keras needs to write these
        make_model_checkpoint = partial(
            keras.callbacks.ModelCheckpoint, name, save_weights_only=name.endswith(".h5")
        )
        copy_counts |= measure_copies(
            run_training, make_factories(EarlyStopping, name), baseline=make_model_checkpoint
        )
    return copy_counts


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
@pytest.mark.parametrize(
    "measure_group",
    [
        measure_torch_loops,
        measure_top_k_average,
        measure_lightning_fits,
        measure_transformers_runs,
        measure_keras_fits,
    ],
)
def test_peak_memory_is_at_most_two_copies(measure_group):
    script = f"import json, {__name__} as cases; print('\\n', json.dumps(cases.{measure_group.__name__}()))"
    copy_counts = json.loads(run_python("-c", script, MALLOC_MMAP_THRESHOLD_="65536").stdout.splitlines()[-1])
    assert {name: copy_count for name, copy_count in copy_counts.items() if not 0.5 < copy_count < 2.35} == {}
