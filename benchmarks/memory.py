"""Peak memory."""

import contextlib
import multiprocessing

import psutil

from stopwatch_es.adapters.torch import EarlyStopping

from .models import make_wide_network


def _measure_peak_copies(layers, path, in_context):
    """Return the increase in peak resident size from saving and restoring, in model sizes.

    Call it in a new process, since the peak cannot be reset.
    """
    model, stopper = make_wide_network(layers), EarlyStopping(path_to_save=path)
    before = psutil.Process().memory_info().rss
    with stopper if in_context else contextlib.nullcontext():
        for value in range(12):
            stopper.should_stop(-value, model)
    with open("/proc/self/status") as status:
        peak = next(int(line.split()[1]) * 1024 for line in status if line.startswith("VmHWM"))
    return (peak - before) / (layers * 1e7)


def benchmark_memory():
    print("\nPeak memory beside the model, in copies of the weights, at 100 MB and 1,000 MB (Linux only)")
    modes = {"in memory": (False, True), "blocking file": (True, False), "background file": (True, True)}
    for name, (uses_file, in_context) in modes.items() if psutil.LINUX else ():
        copies = []
        for layers in (10, 100):
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                copies.append(
                    pool.apply(
                        _measure_peak_copies,
                        (layers, f"{name}{layers}.pt" if uses_file else None, in_context),
                    )
                )
        print(f"  {name:34}{copies[0]:9.2f} {copies[1]:9.2f}")
