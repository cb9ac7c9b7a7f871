"""SingleLayer's update rule as a plain numpy loop: the tests' reference, and the benchmark's baseline."""

import numpy as np


def fit_plain_sgd(x, y, epochs, lr=0.1, l1=0.0, l2=0.0):
    w, b, losses, random = np.ones(x.shape[1]), 0.0, [], np.random.RandomState(42)
    for _ in range(epochs):
        total = 0.0
        for i in random.permutation(len(x)):
            a = 1 / (1 + np.exp(-max(x[i] @ w + b, -700)))
            w -= lr * (x[i] * (a - y[i]) + l1 * np.sign(w) + l2 * w)
            b -= lr * (a - y[i])
            a = np.clip(a, 1e-10, 1 - 1e-10)
            total -= y[i] * np.log(a) + (1 - y[i]) * np.log(1 - a)
        losses.append(total / len(x) + l1 * np.sum(np.abs(w)) + l2 / 2 * np.sum(w**2))
    return w, b, losses
