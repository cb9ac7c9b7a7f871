"""A fake Keras-like model, and a loop that drives a callback on it."""

from functools import partial

import numpy as np

from stopwatch_es.adapt import Fit, Stopper, WeightsBinding


class FakeModel:
    def __init__(self):
        self.w, self.reads, self.stop_training = np.zeros(1), 0, False

    def get_weights(self):
        self.reads += 1
        return [self.w]  # live, as a hand-written model's often are

    def set_weights(self, weights):
        (self.w,) = weights


def run_fake_fit(callback, curve, start=0):
    """Run one fit. None in the curve is an epoch without validation. The weights are the epoch."""
    callback.set_model(model := FakeModel())
    callback.on_train_begin()
    for epoch, value in enumerate(curve, start):
        model.w[:] = epoch
        callback.on_epoch_end(epoch, {"loss": 0.0} | ({} if value is None else {"val_loss": value}))
        if model.stop_training:
            break
    callback.on_train_end()
    return model


PATIENCE = 2


def make_fit(monitor="val_loss", **options):
    return Fit(partial(Stopper, WeightsBinding()), monitor, patience=PATIENCE, **options)
