"""Times candidates in alternation, so that changes in the machine's load affect all of them equally."""

import itertools
import statistics
import time


def time_interleaved(candidates, rounds=9, calls=1, after_each=lambda: None):
    """Return each candidate's median seconds per call, after two warm-up rounds. `after_each` is untimed."""
    times = {name: [] for name in candidates}
    for _ in range(2 + rounds):
        for name, candidate in candidates.items():
            start = time.perf_counter()
            for _ in range(calls):
                candidate()
            times[name].append((time.perf_counter() - start) / calls)
            after_each()
    return {name: statistics.median(seconds[2:]) for name, seconds in times.items()}


def print_timings(title, times, *references):
    """Print each of `times`, and its ratio to each of `references`."""
    print(f"\n{title}")
    for name, seconds in times.items():
        scale, unit = (1e3, "ms") if seconds >= 1e-3 else (1e6, "µs")
        ratios = ", ".join(
            f"{seconds / times[reference]:.3g} x {reference}" for reference in references if reference != name
        )
        print(f"  {name:34}{seconds * scale:9.2f} {unit}   {ratios}", flush=True)


def make_improving_metric():
    """Return a function that returns a lower value on each call."""
    return itertools.count(0.0, -1.0).__next__
