"""Keras 3, on whichever backend KERAS_BACKEND names."""

import keras
import numpy as np

from stopwatch_es.adapters.keras import EarlyStopping

keras.utils.set_random_seed(0)
x = np.random.normal(size=(400, 20)).astype("float32")
y = x[:, :3].sum(axis=1) + np.random.normal(size=400).astype("float32")

layers = [keras.Input((20,)), keras.layers.Dense(128, "relu"), keras.layers.Dense(1)]
model = keras.Sequential(layers)
model.compile(keras.optimizers.Adam(0.01), "mse")
callback = EarlyStopping(patience=5, verbose=1, path_to_save="best.npz")
model.fit(x[:100], y[:100], validation_data=(x[100:], y[100:]), epochs=200, callbacks=[callback], verbose=0)
print(callback.stopper)

# The file loads into a new model with numpy alone.
fresh = keras.models.clone_model(model)
fresh.compile(loss="mse")
with np.load("best.npz") as file:
    fresh.set_weights([file[name] for name in file.files])
print(f"restored model {fresh.evaluate(x[100:], y[100:], verbose=0):.6g}")
