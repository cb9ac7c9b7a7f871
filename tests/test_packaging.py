"""The package as users install it, outside the checkout and with numpy alone."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import stopwatch_es
from tests.support import ROOT, run_python

SMOKE_TEST_SCRIPT = """
import importlib, importlib.util, sys
before = set(sys.modules)
from stopwatch_es import FileSaver, Monitor
Monitor().should_stop(1.0, {"w": [1.0]})
loaded = {name.split(".")[0] for name in set(sys.modules) - before}
assert loaded - sys.stdlib_module_names == {"stopwatch_es"}

from stopwatch_es.adapters import callback, single_layer
monitor = Monitor(patience=2, saver=FileSaver("best.npz"))
layer = single_layer.SingleLayer().fit([[1], [-1]], [1, 0], 50, [[1]], [0], monitor)
assert monitor.stopped and (layer.w == layer.w_history[1]).all()
assert single_layer.__file__.startswith(sys.prefix) and importlib.util.find_spec("adapters") is None

for extra in ("torch", "keras", "lightning", "transformers", "plot"):
    try:
        monitor.plot() if extra == "plot" else importlib.import_module("stopwatch_es.adapters." + extra)
    except ImportError as error:
        assert f"stopwatch_es[{extra}]" in str(error) and "checkout" not in str(error), error
    else:
        raise AssertionError(extra)
"""


def run_command(*command):
    """Run `command` without `PYTHONPATH`, assert that it succeeds, and return its standard output."""
    env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    process = subprocess.run(command, capture_output=True, text=True, env=env)
    assert process.returncode == 0, process.stdout + process.stderr
    return process.stdout


@pytest.mark.parametrize("source", ["wheel", "sdist", "git"])
def test_installed_package_runs_and_type_checks(source, tmp_path):
    shutil.copytree(
        ROOT, "clone", ignore=shutil.ignore_patterns(".*", "__pycache__", "*.egg-info", "build", "dist")
    )
    if source == "git":
        for git_arguments in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "Copy"]):
            run_command(
                "git",
                "-C",
                "clone",
                "-c",
                "user.name=test",
                "-c",
                "user.email=test@example.invalid",
                *git_arguments,
            )
        target = f"git+{(tmp_path / 'clone').as_uri()}"
    else:
        run_command(sys.executable, "-m", "build", f"--{source}", "--outdir", "dist", "clone")
        (target,) = Path("dist").iterdir()
    run_command(sys.executable, "-m", "venv", "env")
    run_command("env/bin/python", "-m", "pip", "install", target, f"numpy=={np.__version__}")
    run_command("env/bin/python", "-c", SMOKE_TEST_SCRIPT)
    assert run_command("env/bin/stopwatch-es", "--version").split() == [
        "stopwatch-es",
        stopwatch_es.__version__,
    ]
    Path("log.csv").write_text("val_loss\n2\n1\n")
    assert '"best": 1.0' in run_command("env/bin/stopwatch-es", "replay", "log.csv", "--json")

    Path("typed.py").write_text(
        "from stopwatch_es import FileSaver, Monitor\n"
        "from stopwatch_es.adapters.callback import EarlyStopping\n"
        "from stopwatch_es.adapters import keras, lightning, torch, transformers\n"
        "reveal_type((Monitor(saver=FileSaver('x')).best, EarlyStopping().best_epoch))\n"
        + "".join(  # --strict fails on an `ignore` that is not needed
            f"{name}.EarlyStopping(patiense=3)  # type: ignore[call-arg]\n"
            for name in ("keras", "lightning", "torch", "transformers")
        )
    )
    mypy_output = run_command(
        sys.executable, "-m", "mypy", "--strict", "--python-executable", "env/bin/python", "typed.py"
    )
    assert "tuple[float | None, int | None]" in mypy_output.replace("builtins.", "")


def test_adapters_import_from_checkout_root():
    os.chdir(ROOT)
    assert run_python(
        "-c", "import stopwatch_es.adapters.callback as c; print(c.__file__)"
    ).stdout.strip() == str(ROOT / "adapters/callback.py")
