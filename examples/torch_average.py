"""Averages the three best epochs, and uses the mean only if it validates better than the best one."""

import torch
from torch import nn

from stopwatch_es import TopKSaver
from stopwatch_es.adapters.torch import EarlyStopping

torch.manual_seed(0)
x = torch.randn(1400, 20)
y = x[:, :3].sum(1, keepdim=True) + torch.randn(1400, 1)
train, val, test = slice(400), slice(400, 900), slice(900, None)
model = nn.Sequential(nn.Linear(20, 64), nn.ReLU(), nn.Linear(64, 1))
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)


def compute_loss(rows):
    return nn.functional.mse_loss(model(x[rows]), y[rows])


saver = TopKSaver("checkpoints", k=3)
with EarlyStopping(patience=10, saver=saver) as stopper:
    for epoch in range(500):
        for batch in torch.randperm(400).split(16):
            optimizer.zero_grad()
            compute_loss(batch).backward()
            optimizer.step()
        if stopper.should_stop(compute_loss(val), model, epoch):
            break
print(stopper)
print(f"restored model {compute_loss(val):.6g}")
print(f"best epoch: validation {compute_loss(val):.3f}, test {compute_loss(test):.3f}")

model.load_state_dict(saver.average())
print(f"mean of 3: validation {compute_loss(val):.3f}, test {compute_loss(test):.3f}")
if compute_loss(val) >= stopper.best:
    stopper.restore(model)
