"""SingleLayer, beside a plain numpy loop and scikit-learn."""

from functools import partial

from sklearn.datasets import load_breast_cancer, make_classification
from sklearn.linear_model import SGDClassifier

from stopwatch_es.adapters.single_layer import SingleLayer

from .plain_sgd import fit_plain_sgd
from .timing import print_timings, time_interleaved


def benchmark_single_layer():
    x, y = load_breast_cancer(return_X_y=True)
    x = (x - x.mean(0)) / x.std(0)

    def make_classifier(epochs):
        return SGDClassifier("log_loss", max_iter=epochs, tol=None, random_state=0)

    for penalties in ({}, {"l1": 0.001, "l2": 0.001}):
        candidates = {
            "plain loop": partial(fit_plain_sgd, x, y, 20, **penalties),
            "SGDClassifier": partial(make_classifier(20).fit, x, y),
            "SingleLayer": partial(SingleLayer(**penalties).fit, x, y, 20),
        }
        print_timings(
            f"20 epochs of breast cancer, a row at a time {penalties or ''}",
            time_interleaved(candidates),
            "plain loop",
            "SGDClassifier",
        )

    x, y = make_classification(220_000, 100, random_state=0)
    layer, baseline = SingleLayer(batch_size=256), make_classifier(10)
    candidates = {
        "SGDClassifier": partial(baseline.fit, x[20_000:], y[20_000:]),
        "SingleLayer": partial(layer.fit, x[20_000:], y[20_000:], 10),
    }
    times = {name: seconds / 10 for name, seconds in time_interleaved(candidates, rounds=3).items()}
    print_timings(
        "An epoch of 200,000 x 100 (a tenth of a 10-epoch fit), batch_size=256", times, "SGDClassifier"
    )
    for name, fitted in {"SGDClassifier": baseline, "SingleLayer": layer}.items():
        print(f"  held-out accuracy of {name}: {fitted.score(x[:20_000], y[:20_000]):.4f}")
