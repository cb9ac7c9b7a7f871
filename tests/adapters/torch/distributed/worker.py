"""The program that torchrun starts on every rank.

    python -m tests.adapters.torch.distributed.worker MODULE:FUNCTION...

Each rank has its own working directory, as on separate hosts.
"""

import os
import pkgutil
import sys
from pathlib import Path

import torch.distributed as dist


def run_scenarios(qualified_names):
    """Run each scenario in `rank<N>/<function name>`, and create the file `passed` there if it succeeds."""
    scenarios = [pkgutil.resolve_name(name) for name in qualified_names]  # imports precede the process group
    dist.init_process_group("gloo")
    rank_directory = Path(f"rank{dist.get_rank()}").resolve()
    for scenario in scenarios:
        os.makedirs(rank_directory / scenario.__name__)
        os.chdir(rank_directory / scenario.__name__)
        scenario()
        dist.barrier()
        Path("passed").touch()
    dist.destroy_process_group()


if __name__ == "__main__":
    run_scenarios(sys.argv[1:])
