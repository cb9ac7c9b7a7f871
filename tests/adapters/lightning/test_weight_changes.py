"""Features that swap, prune, unfreeze or calibrate weights around a validation."""

import pytest
import torch
from lightning.pytorch import Callback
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
)


@pytest.mark.parametrize("is_first", [False, True])
@pytest.mark.parametrize("feature", WEIGHT_FEATURES)
def test_restore_ends_on_best_with_feature_that_modifies_weights(feature, is_first):
    trainer, module, callback = check_fit([WEIGHT_FEATURES[feature]], is_first)
    assert callback.best < callback.stopper.history[-1][1]
    if feature != "EMA around each batch":  # there the module itself puts its last average into each batch
        assert trainer.validate(module, val_loader, verbose=False)[0]["val_loss"] == pytest.approx(
            callback.best, rel=1e-5
        )
    assert compute_score(module) == pytest.approx(callback.best, rel=1e-5)


def test_layer_unfrozen_after_best_raises_at_next_validation():
    class LateUnfreezing(Callback):
        def on_train_epoch_start(self, trainer, module):
            module.net[0].requires_grad_(callback.stopper.counter > 0)

    trainer, module, callback = prepare_fit(
        [lambda: Configuration([LateUnfreezing()], options={"trainable_only": True})]
    )
    with pytest.raises(ValueError, match="trainable_only=False"):
        trainer.fit(module, train_loader, val_loader)
    assert callback.stopper.counter == 1


@pytest.mark.parametrize(
    "feature", ["nothing", "EMA callback", *WEIGHT_FEATURES.keys() & {"WeightAveraging"}]
)
@pytest.mark.parametrize("entry_type", ["buffer", "large buffer", "parameter", "late buffer", "extra state"])
def test_calibrated_entry_is_saved_with_its_new_value(entry_type, feature):
    class Calibrating:
        def __init__(self):
            super().__init__()
            self.extra_value = None
            if entry_type == "parameter":
                self.offset = nn.Parameter(torch.zeros(3), requires_grad=False)
            else:
                size = 9999 if entry_type == "large buffer" else 3
                self.register_buffer("offset", None if entry_type == "late buffer" else torch.zeros(size))

        def on_validation_epoch_end(self):
            super().on_validation_epoch_end()
            if entry_type == "extra state":
                self.extra_value = self.current_epoch + 100
            elif self.offset is not None:
                self.offset.data[1] = self.current_epoch + 100
            elif not self.trainer.sanity_checking:
                self.offset = torch.full((3,), 100.0)

    class ExtraState:
        def get_extra_state(self):
            return {"extra_value": self.extra_value}

        def set_extra_state(self, state):
            self.extra_value = state["extra_value"]

    if entry_type == "late buffer" and feature == "WeightAveraging":
        pytest.skip("WeightAveraging cannot average a buffer that is assigned late")
    mixins = [Calibrating, ExtraState] if entry_type == "extra state" else [Calibrating]
    for epochs in (1, 15):
        limit = Configuration(mixins=mixins, trainer={"max_epochs": epochs})
        _, module, callback = check_fit([WEIGHT_FEATURES[feature], lambda limit=limit: limit])
        assert (module.extra_value or module.offset[1]) == callback.best_epoch + 100


def test_weight_edit_after_validation_is_not_saved():
    class Editing:
        def on_validation_epoch_end(self):
            super().on_validation_epoch_end()
            self.net[0].weight.data[5, 3] += 1

    check_fit(
        [lambda: Configuration(mixins=[Editing]), lambda: configure_logging_hook("on_validation_epoch_end")]
    )


@pytest.mark.parametrize("size", [4, 9999])
@pytest.mark.parametrize(
    "dtype", [torch.float32, torch.bfloat16, torch.float8_e4m3fn, torch.bool, torch.complex64]
)
def test_buffer_rounded_by_swap_is_saved_as_validated(dtype, size):
    class Rounding:
        def __init__(self):
            super().__init__()
            self.register_buffer("statistic", torch.zeros(size, dtype=torch.float64))
            self.register_buffer("constant", torch.ones(size).to(dtype))

        def on_validation_start(self):
            self.statistic.fill_(-1)

        def on_train_batch_end(self, *args):
            self.statistic.fill_(0.1)

        def on_validation_epoch_end(self):
            super().on_validation_epoch_end()
            self.statistic.copy_(torch.tensor(0.1, dtype=torch.bfloat16 if size == 4 else torch.float32))

    module = check_fit([lambda: Configuration(mixins=[Rounding], trainer={"max_epochs": 2})])[1]
    assert set(module.statistic.tolist()) == {-1}


def test_weight_swap_is_detected_in_on_validation_model_eval():
    swapper = WeightSwapper("on_validation_model_eval", "on_validation_model_train")

    class FinalSwap:
        def on_train_end(self):
            swapper.handle_hook("on_validation_model_eval", self.trainer, self)

    check_fit([lambda: Configuration(mixins=[swapper.make_mixin(), FinalSwap])])
