"""A hand-written model and fit loop with Keras's callback protocol, and no framework."""

import numpy as np

from stopwatch_es.adapters.callback import EarlyStopping


class LinearModel:
    def __init__(self, features):
        self.w = np.zeros(features)
        self.stop_training = False

    def get_weights(self):
        return [self.w]

    def set_weights(self, weights):
        (self.w,) = weights

    def evaluate(self, x, y):
        return np.mean((x @ self.w - y) ** 2)

    def fit(self, x, y, validation_data, epochs, callback):
        self.stop_training = False
        callback.set_model(self)
        callback.on_train_begin()
        for epoch in range(epochs):
            self.w -= 0.1 * (x @ self.w - y) @ x / len(x)
            logs = {"loss": self.evaluate(x, y), "val_loss": self.evaluate(*validation_data)}
            callback.on_epoch_end(epoch, logs)
            if self.stop_training:
                break
        callback.on_train_end()


random = np.random.default_rng(0)
x = random.normal(size=(300, 40))
y = x[:, :10].sum(axis=1) + 2 * random.normal(size=300)

model, callback = LinearModel(40), EarlyStopping(patience=5, verbose=1)
model.fit(x[:60], y[:60], validation_data=(x[60:], y[60:]), epochs=500, callback=callback)
print(callback.stopper)
print(f"restored model {model.evaluate(x[60:], y[60:]):.6g}")
