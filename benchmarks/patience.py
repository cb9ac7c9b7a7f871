"""Prints the table of docs/patience.md.

    python -m benchmarks.patience CURVES.jsonl

Each line of the file is a run: its `source`, its `mode` and its `values` (null where not finite).
Every source has the same weight, however many runs it has.
"""

import json
import math
import sys
from collections import defaultdict
from statistics import fmean

from stopwatch_es.report.sweep import Sweep, summarize_sweeps

PATIENCES = (1, 3, 5, 10, 20, 50)
LARGE_DISTANCE = 0.05  # as a fraction of the best value's magnitude


def compute_fractions(sweeps):
    """Yield for each patience the fractions of epochs run, of missed best values, and of large misses."""
    for index, summary in enumerate(summarize_sweeps(sweeps)):
        large_miss_fraction = fmean(
            sweep.get_distance_from_best(sweep.outcomes[index]) > LARGE_DISTANCE * abs(sweep.best)
            for sweep in sweeps
        )
        yield 1 - summary.saved_fraction, summary.missed_count / len(sweeps), large_miss_fraction


def main(path):
    sources = defaultdict(list)
    with open(path, encoding="utf-8") as file:
        for run in map(json.loads, file):
            values = [math.nan if value is None else value for value in run["values"]]
            sweep = Sweep(values, range(len(values)), PATIENCES, run["mode"], min_delta=0)
            if sweep.best is not None:
                sources[run["source"]].append(sweep)
    print(f"{sum(map(len, sources.values()))} runs from {len(sources)} sources\n")
    print(f"| patience | epochs run | best missed | missed by over {LARGE_DISTANCE:.0%} |")
    print("| ---: | ---: | ---: | ---: |")
    for patience, *by_source in zip(PATIENCES, *map(compute_fractions, sources.values()), strict=True):
        print(f"| {patience} |", *(f"{fmean(column):.0%} |" for column in zip(*by_source, strict=True)))


if __name__ == "__main__":
    main(sys.argv[1])
