import numpy as np
import pandas as pd
import pytest
from sklearn.base import clone
from sklearn.datasets import load_breast_cancer
from sklearn.model_selection import GridSearchCV, StratifiedKFold, cross_val_score, train_test_split
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from benchmarks.plain_sgd import fit_plain_sgd
from stopwatch_es import FileSaver, Monitor
from stopwatch_es.adapters.single_layer import SingleLayer

x, y = load_breast_cancer(return_X_y=True)
x_rest, x_test, y_rest, y_test = train_test_split(x, y, stratify=y, test_size=0.2, random_state=42)
x_train, x_val, y_train, y_val = train_test_split(
    x_rest, y_rest, stratify=y_rest, test_size=0.2, random_state=42
)


def standardize_rows(rows, reference=x_train):
    return (rows - reference.mean(0)) / reference.std(0)


def test_scores_match_textbook():
    unscaled_layer, layer = (
        SingleLayer().fit(x_train, y_train),
        SingleLayer().fit(standardize_rows(x_train), y_train),
    )
    scores = [
        unscaled_layer.score(x_val, y_val),
        *(
            layer.score(rows, y_val)
            for rows in (x_val, standardize_rows(x_val, x_val), standardize_rows(x_val))
        ),
    ]
    assert np.round(scores, 4).tolist() == [0.9121, 0.3736, 0.9670, 0.9670]
    assert round(layer.score(standardize_rows(x_test), y_test), 4) == 0.9649


@pytest.mark.parametrize("standardize", [False, True])
def test_stopper_ends_fit_on_best_weights(standardize):
    prepare = np.asarray if standardize else standardize_rows
    layer, monitor = SingleLayer(standardize=standardize), Monitor(patience=10)
    for _ in range(2):  # a second fit starts afresh
        layer.fit(prepare(x_train), y_train, 100, prepare(x_val), y_val, monitor)
        assert (len(layer.losses), len(layer.val_losses), monitor.best_step) == (30, 30, 19)
    assert (layer.w == layer.w_history[20]).all()
    assert round(layer.score(prepare(x_val), y_val), 4) == 0.9890
    assert round(layer.score(prepare(x_test), y_test), 4) == 0.9825


def test_stopper_with_mode_max_restores_best_accuracy_after_last_epoch():
    monitor = Monitor(mode="max", patience=None, saver=FileSaver("best.npz"))
    layer = SingleLayer(standardize=True).fit(x_train, y_train, 40, x_val, y_val, monitor)
    assert layer.score(x_val, y_val) == monitor.best > monitor.history[-1][1]
    with np.load("best.npz") as file:
        z = (x_val - file["mean"]) / file["scale"] @ file["w"] + file["b"]
    assert (z == layer.forpass(x_val)).all()


@pytest.mark.parametrize("rows", [x_train, standardize_rows(x_train)], ids=["raw", "scaled"])
@pytest.mark.parametrize("penalties", [{}, {"l1": 0.01}, {"l2": 0.01}, {"l1": 0.001, "l2": 0.02}], ids=str)
def test_fit_matches_reference_sgd(rows, penalties):
    random_state = np.random.get_state()[1].copy()
    layer = SingleLayer(history="update", **penalties).fit(rows, y_train, epochs=5)
    w, b, losses = fit_plain_sgd(rows, y_train, epochs=5, **penalties)
    np.testing.assert_allclose([*layer.w, layer.b, *layer.losses], [*w, b, *losses], rtol=1e-7)
    assert len(layer.w_history) == 1 + 5 * 364
    assert (np.random.get_state()[1] == random_state).all()


def test_batch_update_uses_mean_gradient():
    rows, w, b = standardize_rows(x_train), np.ones(30), 0.0
    for batch in np.split(np.random.RandomState(42).permutation(364), [300]):
        error = 1 / (1 + np.exp(-(rows[batch] @ w + b))) - y_train[batch]
        w, b = w - 0.1 * ((rows[batch] * error[:, None]).mean(0) + 0.5 * w), b - 0.1 * error.mean()
    layer = SingleLayer(batch_size=300, l2=0.5).fit(rows, y_train, epochs=1)
    np.testing.assert_allclose([*layer.w, layer.b], [*w, b])


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_fit_raises_on_divergence():
    with pytest.raises(ValueError, match="diverged"):
        SingleLayer(l2=50).fit(x_train, y_train, epochs=5)


def test_textbook_methods_return_exact_values():
    layer = SingleLayer(l1=1, l2=2).fit([[0, 0], [1, 1]], [0, 1], epochs=1)
    layer.w, layer.b = np.array([1.0, -2.0]), 1.0
    assert (layer.forpass([3, 2]), layer.reg_loss(), layer.activation(-1e9) < 1e-300) == (0, 8, True)
    assert layer.predict_proba([[3, 2], [999, 0]]).tolist() == [[0.5, 0.5], [0, 1]]
    gradient, bias_gradient = layer.backprop([3, 2], 0.5)
    assert (gradient.tolist(), bias_gradient) == ([1.5, 1], 0.5)
    with pytest.raises(ValueError, match="one value for each of the 2 rows"):
        layer.backprop([[3, 2], [1, 1]], 0.5)


def test_fit_accepts_lists_data_frames_and_constant_column():
    rows = np.c_[x_train, np.full(364, 0.1)]
    frame = pd.DataFrame(rows).add_prefix("x")
    inputs = [(rows, y_train), (rows.tolist(), y_train.tolist()), (frame, pd.Series(y_train == 1))]
    layers = [SingleLayer(standardize=True).fit(*pair, epochs=5) for pair in inputs]
    assert all((layer.w == layers[0].w).all() for layer in layers)
    assert layers[2].score(frame.assign(x30=0.1001), y_train) > 0.95
    with pytest.raises(ValueError, match="columns, in their order"):
        layers[2].predict(frame.iloc[:, ::-1])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"x": [[1.0], [np.nan]]}, r"x has NaN or infinity, first at \[1, 0\]"),
        ({"x": [["a"], ["b"]]}, "real numbers"),
        ({"x": [1.0, 2.0]}, "rows, features"),
        ({"y": [0, 1, 1]}, "one label for each row"),
        ({"y": [-1, 1]}, "labels 0 and 1, got -1"),
        ({"x_val": [[1.0, 2.0]], "y_val": [1]}, "have 1 features"),
        ({"x_val": [[1.0]]}, "both"),
        ({"stopper": Monitor()}, "needs validation data"),
    ],
)
def test_invalid_input_leaves_layer_unfitted(change, message):
    layer = SingleLayer()
    with pytest.raises(ValueError, match=message):
        layer.fit(**{"x": [[1.0], [2.0]], "y": [0, 1]} | change)
    with pytest.raises(ValueError, match="not fitted"):
        layer.predict([[1.0]])


def test_scikit_learn_accepts_layer_as_classifier():
    x, y = load_breast_cancer(return_X_y=True)
    pipeline = make_pipeline(StandardScaler(), SingleLayer(batch_size=64, l1=0))
    folds = StratifiedKFold(2).split(x, y)
    expected_scores = [
        SingleLayer(batch_size=64, standardize=True).fit(x[rest], y[rest]).score(x[val], y[val])
        for rest, val in folds
    ]
    assert cross_val_score(pipeline, x, y, cv=2).tolist() == expected_scores
    grid = {"singlelayer__learning_rate": np.array([0, 0.1]), "singlelayer__standardize": np.array([False])}
    search = GridSearchCV(pipeline, grid, scoring="roc_auc", cv=2, error_score="raise").fit(x, y)
    best = search.best_estimator_[-1]
    assert best.lr == 0.1 and search.score(x, y) > 0.98
    assert clone(best).get_params() == best.get_params() and not hasattr(clone(best), "w")
    with pytest.raises(ValueError, match="l2 must be"):
        best.set_params(l2=-1)


@pytest.mark.parametrize("standardize", [False, True])
def test_restore_loads_best_file_into_new_layer(standardize):
    x, y = load_breast_cancer(return_X_y=True)
    stopper = Monitor(saver=FileSaver("best.npz"))
    layer = SingleLayer(standardize=standardize, batch_size=64).fit(x, y, 5, x[:99], y[:99], stopper)
    np.testing.assert_equal(SingleLayer().restore("best.npz").forpass(x), layer.forpass(x))
    Monitor(saver=FileSaver("other.npz")).should_stop(1, [np.ones(2)])
    with pytest.raises(ValueError, match="does not hold the weights of a SingleLayer"):
        layer.restore("other.npz")
