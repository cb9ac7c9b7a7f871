"""DDP, with the same loop as on one process. Each rank validates on its own rows; all stop together.

torchrun --standalone --nproc-per-node 2 torch_ddp.py
"""

import torch
import torch.distributed as dist
from torch import nn

from stopwatch_es.adapters.torch import EarlyStopping


def main():
    torch.manual_seed(dist.get_rank())
    x = torch.randn(300, 20)
    y = x[:, :3].sum(1, keepdim=True) + torch.randn(300, 1)
    model = nn.parallel.DistributedDataParallel(
        nn.Sequential(nn.Linear(20, 128), nn.ReLU(), nn.Linear(128, 1))
    )
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)

    @torch.no_grad()
    def validate():
        return nn.functional.mse_loss(model(x[100:]), y[100:])

    with EarlyStopping(patience=5, path_to_save="best.pt") as stopper:
        for epoch in range(500):
            optimizer.zero_grad()
            nn.functional.mse_loss(model(x[:100]), y[:100]).backward()
            optimizer.step()
            if stopper.should_stop(validate(), model, epoch):
                break

    total = validate().double()
    dist.all_reduce(total)
    if dist.get_rank() == 0:
        print(stopper)
        print(f"restored model {total / dist.get_world_size():.6g}")


dist.init_process_group("gloo")
main()
dist.barrier()  # exiting straight after an all_reduce can abort in gloo
dist.destroy_process_group()
