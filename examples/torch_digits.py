"""A torch network that overfits a few noisy digits, stopped and restored: by loss, then by F1."""

import torch
from sklearn.datasets import load_digits
from sklearn.metrics import f1_score
from torch import nn

from stopwatch_es.adapters.torch import EarlyStopping

torch.manual_seed(0)
digits = load_digits()
x, y = torch.tensor(digits.data / 16, dtype=torch.float32), torch.tensor(digits.target)
x_train, y_train, x_val, y_val = x[:400], y[:400].clone(), x[400:], y[400:]
y_train[::4] = torch.randint(10, (100,))  # wrong labels, for the network to memorize


@torch.no_grad()
def loss(model):
    return nn.functional.cross_entropy(model.eval()(x_val), y_val).item()


@torch.no_grad()
def f1(model):
    return f1_score(y_val, model.eval()(x_val).argmax(1), average="macro")


for metric, mode in [(loss, "min"), (f1, "max")]:
    model = nn.Sequential(nn.Linear(64, 256), nn.BatchNorm1d(256), nn.ReLU(), nn.Linear(256, 10))
    optimizer = torch.optim.Adam(model.parameters(), lr=2e-3)
    with EarlyStopping(patience=10, mode=mode) as stopper:
        for epoch in range(200):
            model.train()
            for batch in torch.randperm(400).split(50):
                optimizer.zero_grad()
                nn.functional.cross_entropy(model(x_train[batch]), y_train[batch]).backward()
                optimizer.step()
            last = metric(model)
            if stopper.should_stop(last, model, epoch):
                break
    print(f"{metric.__name__}: {stopper}")
    print(f"  last epoch {last:.6g}, restored model {metric(model):.6g}")
