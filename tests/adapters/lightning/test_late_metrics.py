"""Metrics that are logged after the last validation batch."""

import contextlib

import pytest
import torch
from torch import nn

from tests.adapters.lightning.network_helpers import (
    WEIGHT_FEATURES,
    Configuration,
    WeightSwapper,
    check_fit,
    compute_score,
    configure_logging_hook,
    prepare_fit,
    train_loader,
    val_loader,
    x,
    y,
)
from tests.adapters.regression_data import TRAIN_ROW_COUNT


@pytest.mark.parametrize(
    ("name", "runs_forward"),
    [("val_error", False), ("holdout_error", False), ("probe_error", True), ("val_error", True)],
)
def test_late_metric_keeps_scored_weights_after_average_is_swapped_out(name, runs_forward):
    class LateLogging:
        def on_train_epoch_end(self):
            self.log(name, compute_score(self) if runs_forward else sum(self.losses) / len(self.losses))

    trainer, module, callback = prepare_fit(
        [
            WEIGHT_FEATURES["EMA callback"],
            lambda: Configuration(mixins=[LateLogging], options={"monitor": name}),
        ]
    )
    is_ambiguous = runs_forward and name == "val_error"
    with (
        pytest.raises(ValueError, match="which weights scored it")
        if is_ambiguous
        else contextlib.nullcontext()
    ):
        trainer.fit(module, train_loader, val_loader)
    assert (
        trainer.current_epoch == 0
        if is_ambiguous
        else compute_score(module) == pytest.approx(callback.best, rel=1e-5)
    )
    assert not nn.modules.module._global_forward_pre_hooks


@pytest.mark.parametrize("swapped_back_by", ["on_validation_end", "on_validation_epoch_end"])
def test_late_metric_from_validation_epoch_end_keeps_scored_weights_or_raises(swapped_back_by):
    class Measuring:
        def on_validation_epoch_end(self):
            self.log("val_error", compute_score(self))

    average = WeightSwapper(
        "on_validation_start", swapped_back_by
    ).make_callback()  # its hooks come before the module's
    trainer, module, callback = prepare_fit(
        [lambda: Configuration([average], [Measuring], options={"monitor": "val_error"})]
    )
    if swapped_back_by == "on_validation_end":
        trainer.fit(module, train_loader, val_loader)
        assert compute_score(module) == pytest.approx(callback.best, rel=1e-5)
    else:
        with pytest.raises(ValueError, match="which weights scored it"):
            trainer.fit(module, train_loader, val_loader)


@pytest.mark.filterwarnings("ignore:.*global hooks")
def test_late_metric_works_with_fullgraph_compile():
    class Compiled:
        def on_validation_epoch_end(self):
            super().on_validation_epoch_end()
            torch.compile(self.net, backend="eager", fullgraph=True)(
                x[: self.global_step + 1].to(self.device)
            )

    check_fit(
        [
            lambda: Configuration(mixins=[Compiled], trainer={"max_epochs": 2}),
            lambda: configure_logging_hook("on_validation_epoch_end"),
        ]
    )


def test_late_metric_does_not_prevent_pickling_model():
    class Exporting:
        def on_validation_epoch_end(self):
            torch.save(self.net, "model.pt")
            super().on_validation_epoch_end()

    configuration = Configuration(mixins=[Exporting], trainer={"max_epochs": 2})
    check_fit([lambda: configuration, lambda: configure_logging_hook("on_validation_epoch_end")])
    assert not torch.load("model.pt", weights_only=False)[0]._forward_pre_hooks


def test_late_metric_keeps_weight_edit_made_after_validation():
    class Editing:
        def on_train_epoch_end(self):
            with torch.no_grad():
                self.net[0].weight[0, 1] += 1  # the fingerprint does not include this index
            self.log("probe_error", compute_score(self))

    trainer, module, callback = prepare_fit(
        [lambda: Configuration(mixins=[Editing], options={"monitor": "probe_error"})]
    )
    trainer.fit(module, train_loader, val_loader)
    assert compute_score(module) == pytest.approx(callback.best, rel=1e-5)


def test_late_metric_ignores_snapshot_of_mid_epoch_validation():
    class Probing:
        def on_train_epoch_end(
            self,
        ):  # it computes the loss without calling a layer, so no forward pass is detected
            first, _, last = self.net
            hidden = torch.relu(x[TRAIN_ROW_COUNT:].to(self.device) @ first.weight.T + first.bias)
            errors = hidden @ last.weight.T + last.bias - y[TRAIN_ROW_COUNT:].to(self.device)
            self.log("probe_error", (errors**2).mean())

        def training_step(self, batch, index=None):
            first, _, last = self.net
            hidden = torch.relu(nn.functional.linear(batch[0], first.weight, first.bias))
            return nn.functional.mse_loss(nn.functional.linear(hidden, last.weight, last.bias), batch[1])

    configuration = Configuration(
        mixins=[Probing], trainer={"val_check_interval": 3}, options={"monitor": "probe_error"}
    )
    trainer, module, callback = prepare_fit([lambda: configuration])
    trainer.fit(module, train_loader, val_loader)
    assert compute_score(module) == pytest.approx(callback.best, rel=1e-5)
