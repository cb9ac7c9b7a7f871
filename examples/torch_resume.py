"""A run that survives being killed. Start it again, and it ends as an uninterrupted run would have.

python torch_resume.py            # the best weights are stored in checkpoint.pt
python torch_resume.py best.pt    # they are stored in a separate file
"""

import os
import sys

import torch
from torch import nn

from stopwatch_es.adapters.torch import EarlyStopping

torch.manual_seed(0)
x = torch.randn(600, 20)
y = x[:, :3].sum(1, keepdim=True) + torch.randn(600, 1)
model = nn.Sequential(nn.Linear(20, 256), nn.ReLU(), nn.Linear(256, 1))
optimizer = torch.optim.Adam(model.parameters(), lr=2e-4)
stopper = EarlyStopping(patience=10, path_to_save=sys.argv[1] if len(sys.argv) > 1 else None)
components = {"model": model, "optimizer": optimizer, "stopper": stopper}

epoch = 0
if os.path.exists("checkpoint.pt"):
    checkpoint = torch.load("checkpoint.pt", weights_only=True)
    for name, component in components.items():
        component.load_state_dict(checkpoint[name])
    epoch = checkpoint["epoch"]

while epoch < 500 and not stopper.stopped:
    torch.manual_seed(epoch)  # the same batches, resumed or not
    for batch in torch.randperm(200).split(20):
        optimizer.zero_grad()
        nn.functional.mse_loss(model(x[batch]), y[batch]).backward()
        optimizer.step()
    stopper.should_stop(nn.functional.mse_loss(model(x[200:]), y[200:]), model, epoch)
    print(f"epoch {epoch}", flush=True)
    epoch += 1
    # Your own checkpoint needs an atomic write too.
    torch.save(
        {"epoch": epoch} | {name: component.state_dict() for name, component in components.items()}, "next.pt"
    )
    os.replace("next.pt", "checkpoint.pt")

stopper.restore(model)
print(stopper)
print(f"restored model {nn.functional.mse_loss(model(x[200:]), y[200:]).item():.6g}")
