"""scikit-learn through joblib, and XGBoost in its own format."""

from pathlib import Path

import joblib
import numpy as np
import pytest
import xgboost
from sklearn.linear_model import SGDRegressor

from stopwatch_es import FileSaver, Monitor, describe

GENERATOR = np.random.default_rng(0)
INPUTS = GENERATOR.normal(size=(200, 30))
TARGETS = INPUTS[:, 0] + GENERATOR.normal(size=200)


def test_joblib_file_holds_best_estimator():
    model = SGDRegressor(random_state=0)
    with Monitor(patience=3, saver=FileSaver("best.joblib", write=joblib.dump, read=joblib.load)) as monitor:
        while not monitor.stopped:
            model.partial_fit(INPUTS[:40], TARGETS[:40])
            monitor.should_stop(-model.score(INPUTS[40:], TARGETS[40:]), model)
    for best_model in (joblib.load("best.joblib"), monitor.load()):
        assert (
            -best_model.score(INPUTS[40:], TARGETS[40:])
            == describe("best.joblib").value
            < monitor.history[-1][1]
        )


@pytest.mark.parametrize("path", ["best.json", "best.ubj"])
def test_xgboost_file_holds_best_booster_in_format_of_suffix(path):
    train_data, validation_data = xgboost.DMatrix(INPUTS[:100], TARGETS[:100]), xgboost.DMatrix(INPUTS[100:])
    booster = xgboost.Booster({"nthread": 1}, [train_data])
    saver = FileSaver(
        path, write=xgboost.Booster.save_model, read=lambda path: xgboost.Booster(model_file=path)
    )
    with Monitor(patience=3, saver=saver) as monitor:
        for round_index in range(50):
            booster.update(train_data, round_index)
            if monitor.should_stop(np.mean((booster.predict(validation_data) - TARGETS[100:]) ** 2), booster):
                break
    for best_model in (xgboost.Booster(model_file=path), monitor.load()):
        assert (
            np.mean((best_model.predict(validation_data) - TARGETS[100:]) ** 2)
            == monitor.best
            < monitor.history[-1][1]
        )
    assert (Path(path).read_bytes()[:2] == b'{"') == path.endswith(".json")
