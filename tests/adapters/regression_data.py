"""What the three tables share: data that a small network overfits."""

import numpy as np

random = np.random.default_rng(0)
x = random.normal(size=(96, 8)).astype("float32")
y = (x[:, :2].sum(1, keepdims=True) + random.normal(size=(96, 1))).astype("float32")
TRAIN_ROW_COUNT = 32  # rows; the rest validate
