"""Runs every example."""

import os
import random
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch

from tests.support import ROOT, run_python

EXAMPLES = ROOT / "examples"


@pytest.mark.parametrize("name", sorted({path.name for path in EXAMPLES.glob("*.py")} - {"breast_cancer.py"}))
def test_example_stops_and_restores_best_weights(name):
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--nproc-per-node", 2] * ("ddp" in name)
    output = run_python(*torchrun, EXAMPLES / name).stdout
    best_values = re.findall(r"stopped \(patience\) after \d+ values: best (\S+) at", output)
    assert best_values == re.findall(r"restored model (\S+)", output)
    assert len(best_values) == (2 if name == "torch_digits.py" else 1)
    assert not set(best_values) & set(re.findall(r"last epoch (\S+),", output))


def test_breast_cancer_example_prints_results_and_plots():
    output = run_python(EXAMPLES / "breast_cancer.py").stdout
    assert re.findall(r"0\.\d{4}", output)[:6] == [
        "0.9121",
        "0.3736",
        "0.9670",
        "0.9670",
        "0.9890",
        "0.6923",
    ]
    assert "after 30 epochs, keeps epoch 19" in output
    assert "Test accuracy 0.9825 (SingleLayer without stopping: 0.9649)" in output
    assert Path("breast_cancer.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("args", [[], ["best.pt"]], ids=["memory", "file"])
def test_resume_after_kills_matches_uninterrupted_run(args):
    def run_to_completion():
        output = run_python(EXAMPLES / "torch_resume.py", *args).stdout.splitlines()[-2:]
        checkpoint = torch.load("checkpoint.pt", weights_only=True)
        best_weights = (
            torch.load(args[0], weights_only=True) if args else checkpoint["stopper"]["saver"]["weights"]
        )
        return output, checkpoint["epoch"], {key: value.tolist() for key, value in best_weights.items()}

    expected = run_to_completion()
    os.mkdir("killed")
    os.chdir("killed")
    generator, return_codes = random.Random(0), []
    for _ in range(3):
        with subprocess.Popen(
            [sys.executable, EXAMPLES / "torch_resume.py", *args], stdout=subprocess.PIPE
        ) as process:
            for _ in range(generator.randint(3, 12)):
                process.stdout.readline()
            time.sleep(generator.uniform(0, 0.01))
            process.kill()
        return_codes.append(process.returncode)
    assert -signal.SIGKILL in return_codes and set(return_codes) <= {0, -signal.SIGKILL}
    assert run_to_completion() == expected
    assert list(Path().glob("best*")) == [Path(name) for name in args]


def test_patience_benchmark_weights_sources_equally():
    runs = [("a", "[2, 3, 1, 1]"), ("b", "[1, null, 3, 4]"), ("b", "[1, 2, 0.99, 4]")]
    Path("curves").write_text(
        "".join(f'{{"source": "{source}", "mode": "min", "values": {values}}}\n' for source, values in runs)
    )
    assert "| 1 | 50% | 75% | 50% |" in run_python("-m", "benchmarks.patience", "curves").stdout
