"""The callback under `lightning` and under `pytorch_lightning`."""

import lightning
import pytest
import pytorch_lightning

from stopwatch_es.adapters.lightning import EarlyStopping
from tests.adapters.lightning.network_helpers import (
    QUIET_OPTIONS,
    compute_score,
    make_module,
    train_loader,
    val_loader,
)
from tests.support import run_python


@pytest.mark.parametrize(
    ("installed", "missing"), [("pytorch_lightning", "lightning"), ("lightning", "pytorch_lightning")]
)
def test_import_works_with_either_package(installed, missing):
    run_python(
        "-c",
        f"import sys; sys.modules[{missing!r}] = None\n"
        f"from {installed} import Trainer\n"
        "from stopwatch_es.adapters.lightning import EarlyStopping\n"
        "assert Trainer(callbacks=(callback := EarlyStopping())).early_stopping_callback is callback",
    )


def test_fit_works_under_pytorch_lightning():
    callback, module = EarlyStopping(patience=2), make_module(package=pytorch_lightning)
    all_callbacks = [pytorch_lightning.callbacks.WeightAveraging(), callback]
    (trainer := pytorch_lightning.Trainer(max_epochs=9, callbacks=all_callbacks, **QUIET_OPTIONS)).fit(
        module, train_loader, val_loader
    )
    assert compute_score(module) == pytest.approx(callback.best, rel=1e-5)
    assert (
        trainer.early_stopping_callback
        is callback
        is lightning.Trainer(callbacks=callback).early_stopping_callback
    )
