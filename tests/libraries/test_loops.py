"""Hand-written training loops with Accelerate, Fabric, PEFT, XGBoost and LightGBM."""

import accelerate
import lightgbm
import lightning
import peft
import pytest
import torch
import xgboost

from stopwatch_es import FileSaver, Monitor
from stopwatch_es.adapters.torch import EarlyStopping

pytestmark = pytest.mark.filterwarnings("ignore")
INPUTS = torch.randn(90, 20, generator=torch.Generator().manual_seed(0))
TARGETS = INPUTS[:, :3].sum(1, keepdim=True) + torch.randn(90, 1, generator=torch.Generator().manual_seed(1))


@pytest.mark.parametrize("library", ["accelerate", "Fabric", "peft"])
def test_wrapped_model_ends_on_best_weights(library):
    torch.manual_seed(0)
    model, backward = torch.nn.Sequential(torch.nn.Linear(20, 1)), torch.Tensor.backward
    if library == "peft":
        model = peft.get_peft_model(model, peft.LoraConfig(target_modules=["0"]))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    if library != "peft":
        runtime = (
            accelerate.Accelerator(cpu=True)
            if library == "accelerate"
            else lightning.Fabric(accelerator="cpu")
        )
        model, optimizer = (runtime.prepare if library == "accelerate" else runtime.setup)(model, optimizer)
        backward = runtime.backward
    with EarlyStopping(patience=5) as stopper:
        while not stopper.should_stop((model(INPUTS[:30]) - TARGETS[:30]).square().mean(), model):
            optimizer.zero_grad()
            backward((model(INPUTS[30:]) - TARGETS[30:]).square().mean())
            optimizer.step()
    assert (model(INPUTS[:30]) - TARGETS[:30]).square().mean().item() == stopper.best and len(
        stopper.load()
    ) == 2


def test_xgboost_file_has_best_round_count():
    train_data, validation_data = (
        xgboost.DMatrix(INPUTS[rows].numpy(), TARGETS[rows].numpy()) for rows in (slice(30, None), slice(30))
    )
    booster = xgboost.Booster({}, [train_data])
    saver = FileSaver(
        "best.ubj", write=xgboost.Booster.save_model, read=lambda path: xgboost.Booster(model_file=path)
    )
    with Monitor(patience=3, saver=saver) as monitor:
        for round_index in range(100):
            booster.update(train_data, round_index)
            if monitor.should_stop(
                ((booster.predict(validation_data) - validation_data.get_label()) ** 2).mean(), booster
            ):
                break
    assert xgboost.Booster(model_file="best.ubj").num_boosted_rounds() == monitor.best_step + 1


def test_lightgbm_dart_loads_best_booster():
    """DART's later rounds rescale the earlier trees, so truncating the last booster would not work."""

    def compute_error(booster):
        return ((booster.predict(INPUTS[:30].numpy()) - TARGETS[:30, 0].numpy()) ** 2).mean()

    options = {"boosting": "dart", "min_data_in_leaf": 3, "verbose": -1}
    booster = lightgbm.Booster(options, lightgbm.Dataset(INPUTS[30:].numpy(), TARGETS[30:, 0].numpy()))
    saver = FileSaver(
        "best.txt", write=lightgbm.Booster.save_model, read=lambda path: lightgbm.Booster(model_file=path)
    )
    monitor = Monitor(patience=20, saver=saver)
    for _ in range(500):
        booster.update()
        if monitor.should_stop(compute_error(booster), booster):
            break
    assert compute_error(monitor.load()) == monitor.best < compute_error(booster)
