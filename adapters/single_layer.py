"""Binary logistic regression by SGD in numpy, with early stopping."""

import inspect
import math
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any, Literal, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from stopwatch_es import Monitor
from stopwatch_es._checks import check_bool, check_finite, check_integer
from stopwatch_es.adapt.stopper import can_restore
from stopwatch_es.storage.checkpoint_file import StrPath, read_checkpoint
from stopwatch_es.storage.npz import NPZ_FORMAT

__all__ = ["SingleLayer"]

Array = NDArray[np.float64]
UpdateFunction = Callable[[Array], None]
HISTORY_ATTRIBUTES = ("losses", "val_losses", "w_history")
PROBABILITY_EPSILON = 1e-10  # how close to 0 and 1 a probability may get in the loss
MIN_LOGIT = -700.0  # exp(-z) overflows a little below this


class SingleLayer:
    """One sigmoid unit, trained on labels 0 and 1.

    Args:
        learning_rate: The step size, kept as `lr`.
        l1: The strength of the L1 penalty on `w`.
        l2: The strength of the L2 penalty on `w`.
        batch_size: The number of rows whose mean gradient makes one update.
        history: `w_history` holds the initial `w`, and `w` after each "epoch" or each "update".
        standardize: Whether to scale all input by the training columns' mean and standard deviation.
        random_state: Seeds this layer's own generator, which shuffles the rows each epoch.

    Examples:
        >>> x, y = [[-2.0], [-1.0], [1.0], [2.0]], [1, 1, 0, 0]
        >>> layer = SingleLayer().fit(x, y, x_val=[[-1.5], [1.5]], y_val=[1, 0], stopper=Monitor(patience=5))
        >>> layer.predict([[-3.0], [3.0]]).tolist()
        [1, 0]
    """

    w: Array
    b: float
    classes_ = np.array([0, 1])

    def __init__(
        self,
        learning_rate: float = 0.1,
        l1: float = 0.0,
        l2: float = 0.0,
        *,
        batch_size: int = 1,
        history: Literal["epoch", "update"] = "epoch",
        standardize: bool = False,
        random_state: int | None = 42,
    ) -> None:
        self.lr = check_finite("learning_rate", learning_rate, 0)
        self.l1 = check_finite("l1", l1, 0)
        self.l2 = check_finite("l2", l2, 0)
        self.batch_size = check_integer("batch_size", batch_size, 1)
        if history not in ("epoch", "update"):
            raise ValueError(f"history must be 'epoch' or 'update', got {history!r}")
        self.history = history
        self.standardize = check_bool("standardize", standardize)
        self.random_state = None if random_state is None else check_integer("random_state", random_state, 0)
        self.losses: list[float] = []
        self.val_losses: list[float] = []
        self.w_history: list[Array] = []

    @property
    def learning_rate(self) -> float:
        """The value of `lr`, under the name of its constructor parameter."""
        return self.lr

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        """Return the constructor's parameters, as scikit-learn requires.

        Args:
            deep: Unused, since there are no nested estimators.

        Returns:
            Each parameter's value by name.
        """
        return {name: getattr(self, name) for name in inspect.signature(type(self)).parameters}

    def set_params(self, **options: Any) -> Self:
        """Change parameters for the next fit.

        Args:
            **options: New values for the constructor's parameters.

        Returns:
            This layer.

        Raises:
            TypeError: If a name is unknown, or a value has the wrong type.
            ValueError: If a value is out of range.
        """
        checked = type(self)(**self.get_params() | options)
        vars(self).update(
            {name: value for name, value in vars(checked).items() if name not in HISTORY_ATTRIBUTES}
        )
        return self

    def __sklearn_is_fitted__(self) -> bool:
        """Return whether the layer has weights."""
        return hasattr(self, "w")

    def __sklearn_tags__(self) -> Any:
        """Declare the layer to scikit-learn as a binary classifier."""
        from sklearn.utils import ClassifierTags, Tags, TargetTags  # only scikit-learn calls this

        return Tags(
            "classifier", TargetTags(required=True), classifier_tags=ClassifierTags(multi_class=False)
        )

    def restore(self, path: StrPath) -> Self:
        """Load the weights `w`, the bias `b` and any input standardization from a checkpoint file.

        Args:
            path: The path or URL of the file that the saver of a fit's `stopper` wrote.

        Returns:
            This layer.

        Raises:
            CheckpointError: If the file is missing or corrupt.
            ValueError: If the file holds another model's weights.
        """
        best = read_checkpoint(path, NPZ_FORMAT)[0]
        if not (isinstance(best, dict) and best.keys() in ({"w", "b"}, {"w", "b", "mean", "scale"})):
            raise ValueError(f"{path} does not hold the weights of a SingleLayer")
        self.w = best.pop("w")
        self.b = best.pop("b")
        self._scaling: dict[str, Array] = best
        self._columns: list[object] | None = None
        return self

    def fit(
        self,
        x: ArrayLike,
        y: ArrayLike,
        epochs: int = 100,
        x_val: ArrayLike | None = None,
        y_val: ArrayLike | None = None,
        stopper: Monitor | None = None,
    ) -> Self:
        """Train logistic regression on `x` and `y` by SGD, starting from weights of 1 and a bias of 0.

        Args:
            x: The training features, of shape (rows, features).
            y: The training labels, 0 or 1.
            epochs: The maximum number of epochs.
            x_val: The validation features.
            y_val: The validation labels.
            stopper: A monitor, which is reset first. It observes the validation loss, or the validation
                accuracy if its mode is "max". The fit ends on the weights of its best epoch.

        Returns:
            This layer.

        Raises:
            TypeError: If `stopper` is not a `Monitor`.
            ValueError: If the data is invalid, `stopper` lacks validation data, or training diverges.
        """
        epochs = check_integer("epochs", epochs, 1)
        if (x_val is None) != (y_val is None):
            raise ValueError("give both x_val and y_val, or neither")
        if stopper is not None and not isinstance(stopper, Monitor):
            raise TypeError(f"stopper must be a Monitor, got {type(stopper).__name__}")
        if stopper is not None and x_val is None:
            raise ValueError("a stopper needs validation data: give x_val and y_val")
        rows = _check_rows("x", x)
        columns = _get_column_names(x)
        labels = _check_labels("y", y, len(rows))
        if x_val is not None and y_val is not None:
            val_rows = _check_rows("x_val", x_val, rows.shape[1], columns)
            val_labels = _check_labels("y_val", y_val, len(val_rows))
        if stopper is not None:
            stopper.reset()

        self._columns = columns
        self._scaling = {}
        if self.standardize:  # a constant column's deviation is rounding noise, not always 0
            self._scaling = {"mean": rows.mean(0), "scale": np.where(np.ptp(rows, 0) > 0, rows.std(0), 1.0)}
        rows = self._standardize_rows(rows)
        val_rows = rows if x_val is None else self._standardize_rows(val_rows)
        self.w = np.ones(rows.shape[1])
        self.b = 0.0
        self.losses = []
        self.val_losses = []
        self.w_history = [self.w.copy()]
        generator = np.random.RandomState(self.random_state)
        train_epoch = self._train_epoch_by_row if self.batch_size == 1 else self._train_epoch_by_batch
        update = self._make_update_function()

        with nullcontext() if stopper is None else stopper:
            for epoch in range(epochs):
                order = generator.permutation(len(rows))
                shuffled_labels = labels[order]
                self.losses.append(
                    self._compute_loss(train_epoch(rows, order, shuffled_labels, update), shuffled_labels)
                )
                if self.history == "epoch":
                    self.w_history.append(self.w.copy())
                if x_val is not None:
                    z = val_rows @ self.w + self.b
                    self.val_losses.append(self._compute_loss(z, val_labels))
                if stopper is not None:
                    value = self.val_losses[-1] if stopper.mode == "min" else np.mean((z > 0) == val_labels)
                    if stopper.should_stop(value, {"w": self.w, "b": self.b, **self._scaling}, epoch):
                        break
        if stopper is not None and can_restore(stopper):
            best = stopper.load()
            self.w = best["w"]
            self.b = best["b"]
        if not np.isfinite(self.w).all():
            del self.w
            raise ValueError("training diverged; lower learning_rate or l2, or standardize the input")
        return self

    def _train_epoch_by_row(
        self, rows: Array, order: NDArray[np.integer], labels: Array, update: UpdateFunction
    ) -> Array:
        """Train one epoch with one update per row, and return each row's logit before its update.

        `labels` are already permuted by `order`. `_train_epoch_by_batch` gives the same result, but
        one-element arrays are several times slower than floats.
        """
        w = self.w
        b = self.b
        logits = []
        step = np.empty(())  # numpy multiplies by this faster than by a float
        for index, label in zip(order.tolist(), labels.tolist(), strict=True):
            row = rows[index]
            z = float(row.dot(w)) + b
            step[()] = scaled_error = self.lr * (
                1 / (1 + math.exp(-z if z > MIN_LOGIT else -MIN_LOGIT)) - label
            )
            update(row * step)
            b -= scaled_error
            logits.append(z)
        self.b = b
        return np.array(logits)

    def _train_epoch_by_batch(
        self, rows: Array, order: NDArray[np.integer], labels: Array, update: UpdateFunction
    ) -> Array:
        """Run one epoch of mini-batch SGD, and return each row's logit before its batch's update.

        `order` is a permutation of the indices of `rows`. `labels` and the result are in that order.
        `update` subtracts a step from `w` in place.
        """
        logits = np.empty(len(rows))
        for start in range(0, len(rows), self.batch_size):
            batch_slice = slice(start, start + self.batch_size)
            batch = rows.take(order[batch_slice], axis=0)
            logits[batch_slice] = z = batch.dot(self.w) + self.b
            w_step, b_step = _compute_gradients(batch, (self.activation(z) - labels[batch_slice]) * self.lr)
            update(w_step)
            self.b -= b_step
        return logits

    def _make_update_function(self) -> UpdateFunction:
        """Return a function that subtracts its argument and the L1 and L2 gradients from `w`, in place.

        The argument is the loss gradient times the learning rate, which also scales the L1 and L2 gradients.
        """
        w = self.w
        records_updates = self.history == "update"
        l1_step = np.full_like(w, self.lr * self.l1)
        l2_decay = np.full_like(w, 1 - self.lr * self.l2)

        def update(step: Array) -> None:
            """Subtract `step` and the L1 and L2 terms from `w`, and record `w` if `history` is "update"."""
            nonlocal w
            if self.l1:
                step += np.sign(w) * l1_step
            if self.l2:
                w *= l2_decay
            w -= step
            if records_updates:
                self.w_history.append(w.copy())

        return update

    def _compute_loss(self, z: Array, labels: Array) -> float:
        """Return the mean binary cross-entropy of the logits `z`, plus the L1 and L2 penalties on `w`."""
        a = np.clip(self.activation(z), PROBABILITY_EPSILON, 1 - PROBABILITY_EPSILON)
        return float(-np.mean(np.log(np.where(labels, a, 1 - a)))) + self.reg_loss()

    def _standardize_rows(self, rows: Array) -> Array:
        """Return `(rows - mean) / scale` with the training data's statistics, or `rows` if there are none."""
        return (rows - self._scaling["mean"]) / self._scaling["scale"] if self._scaling else rows

    def _check_is_fitted(self) -> None:
        if not hasattr(self, "w"):
            raise ValueError("this SingleLayer is not fitted yet; call fit() first")

    def _prepare_input(self, x: ArrayLike) -> Array:
        """Validate `x` against the training data's columns, and apply the training data's scaling."""
        self._check_is_fitted()
        return self._standardize_rows(_check_rows("x", x, len(self.w), self._columns, allow_1d=True))

    def forpass(self, x: ArrayLike) -> Any:
        """Return the logits `x @ w + b`, which is the forward pass without the sigmoid.

        Args:
            x: One row of features, or an array of shape (rows, features).

        Returns:
            The logit `x @ w + b` of each row.

        Raises:
            ValueError: If the layer is not fitted, or the input is invalid.
        """
        return self._prepare_input(x) @ self.w + self.b

    def activation(self, z: ArrayLike) -> Any:
        """Apply the sigmoid function.

        Args:
            z: One logit or an array of them.

        Returns:
            The probabilities, in the shape of `z`.
        """
        return 1 / (1 + np.exp(-np.maximum(z, MIN_LOGIT)))

    def backprop(self, x: ArrayLike, err: ArrayLike) -> tuple[Array, float]:
        """Return the gradients of the mean cross-entropy for `w` and `b`, without L1 and L2 penalties.

        Args:
            x: One row of features, or an array of shape (rows, features).
            err: Each row's predicted probability minus its label.

        Returns:
            The gradients for `w` and for `b`.

        Raises:
            ValueError: If the layer is not fitted, or the input is invalid.
        """
        rows = np.atleast_2d(self._prepare_input(x))
        errors = np.ravel(err)
        if len(errors) != len(rows):
            raise ValueError(f"err must have one value for each of the {len(rows)} rows, got {len(errors)}")
        return _compute_gradients(rows, errors)

    def reg_loss(self) -> float:
        """Compute the regularization loss.

        Returns:
            The sum of the L1 and L2 penalties on the current `w`.

        Raises:
            ValueError: If the layer is not fitted.
        """
        self._check_is_fitted()
        return float(self.l1 * np.abs(self.w).sum() + self.l2 / 2 * self.w.dot(self.w))

    def predict(self, x: ArrayLike) -> Any:
        """Predict class labels.

        Args:
            x: One row of features, or an array of shape (rows, features).

        Returns:
            Each row's label, 0 or 1.

        Raises:
            ValueError: If the layer is not fitted, or the input is invalid.
        """
        return (self.forpass(x) > 0).astype(int)

    def predict_proba(self, x: ArrayLike) -> Array:
        """Predict class probabilities.

        Args:
            x: One row of features, or an array of shape (rows, features).

        Returns:
            Each row's probabilities of label 0 and of label 1, in two columns as in scikit-learn.

        Raises:
            ValueError: If the layer is not fitted, or the input is invalid.
        """
        positive = self.activation(self.forpass(x))
        return np.stack([1 - positive, positive], axis=-1)

    def score(self, x: ArrayLike, y: ArrayLike) -> float:
        """Compute the accuracy.

        Args:
            x: One row of features, or an array of shape (rows, features).
            y: The true labels, 0 or 1.

        Returns:
            The fraction of rows whose label is predicted correctly.

        Raises:
            ValueError: If the layer is not fitted, or the input is invalid.
        """
        predicted = np.atleast_1d(self.predict(x))
        return float(np.mean(predicted == _check_labels("y", y, len(predicted))))


def _compute_gradients(rows: Array, errors: Array) -> tuple[Array, float]:
    """Return the mean gradients for `w` and `b`, given each row's prediction error."""
    errors = errors / len(rows)
    return errors.dot(rows), float(errors.sum())


def _check_real_array(name: str, data: ArrayLike) -> Array:
    """Return `data` as a float64 array, or raise a `ValueError` naming `name` if not real and finite."""
    try:
        if np.iscomplexobj(data):
            raise TypeError("it is complex")
        numbers = np.asarray(data, dtype=np.float64, order="C")
    except (TypeError, ValueError) as error:
        raise ValueError(f"{name} must be a rectangular array of real numbers: {error}") from None
    if not np.isfinite(numbers).all():
        first_index = np.argwhere(~np.isfinite(numbers))[0].tolist()
        raise ValueError(f"{name} has NaN or infinity, first at {first_index}")
    return numbers


def _get_column_names(data: object) -> list[object] | None:
    """Return the column names of a data frame, or None if `data` has no `columns`."""
    return list(data.columns) if hasattr(data, "columns") else None


def _check_rows(
    name: str,
    data: ArrayLike,
    feature_count: int | None = None,
    columns: list[object] | None = None,
    allow_1d: bool = False,
) -> Array:
    """Return `data` as a float64 array of shape (rows, features), or raise a `ValueError` naming `name`.

    If given, `feature_count` and the column names `columns` must match. `allow_1d` also accepts a single row.
    """
    rows = _check_real_array(name, data)
    if rows.ndim not in ((1, 2) if allow_1d else (2,)) or rows.size == 0:
        raise ValueError(f"{name} must have shape (rows, features), with neither size 0, got {rows.shape}")
    if feature_count is not None and rows.shape[-1] != feature_count:
        raise ValueError(
            f"{name} has shape {rows.shape}, but the training rows have {feature_count} features"
        )
    if columns is not None and _get_column_names(data) not in (None, columns):
        raise ValueError(f"{name} must have the training rows' columns, in their order: {columns}")
    return rows


def _check_labels(name: str, data: ArrayLike, row_count: int) -> Array:
    """Return `data` as a flat array of `row_count` labels, 0 or 1, or raise a `ValueError` naming `name`."""
    labels = _check_real_array(name, data)
    if labels.shape not in ((row_count,), (row_count, 1)):
        raise ValueError(f"{name} must have shape ({row_count},), one label for each row, got {labels.shape}")
    if (invalid_labels := labels[(labels != 0) & (labels != 1)]).size:
        raise ValueError(f"{name} must hold only the labels 0 and 1, got {invalid_labels[0]:g}")
    return labels.ravel()
