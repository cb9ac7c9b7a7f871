"""Times stopwatch_es and its alternatives, and prints medians and ratios.

    python -m benchmarks.speed [SECTION...]

Files go to a temporary directory; set TMPDIR to time another disk. ONLY selects rows of whole runs, as in
ONLY="lightning idle".
"""

import logging
import os
import sys
import tempfile
import warnings


def main():
    os.environ.setdefault("KERAS_BACKEND", "jax")
    os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"
    warnings.simplefilter("ignore")
    from . import growth, memory, saving, single_layer, validations, whole_run

    logging.disable(logging.WARNING)
    sections = {
        "whole_runs": whole_run.benchmark_whole_runs,
        "validations": validations.benchmark_validations,
        "growth": growth.benchmark_growth,
        "torch_models": saving.benchmark_torch_models,
        "other_formats": saving.benchmark_other_formats,
        "remote": saving.benchmark_remote,
        "pytrees": saving.benchmark_pytrees,
        "misses": saving.benchmark_non_improving,
        "cuda": saving.benchmark_cuda,
        "memory": memory.benchmark_memory,
        "single_layer": single_layer.benchmark_single_layer,
    }
    if unknown := set(sys.argv[1:]) - sections.keys():
        raise SystemExit(f"no section {min(unknown)}; there are: {', '.join(sections)}")
    original_directory = os.getcwd()
    for name in sys.argv[1:] or sections:
        with tempfile.TemporaryDirectory() as directory:
            os.chdir(directory)
            sections[name]()
            os.chdir(original_directory)


if __name__ == "__main__":
    main()
