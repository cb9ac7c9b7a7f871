"""Every use of Keras's private API."""

import inspect
from typing import Any

import keras

from stopwatch_es._rule import Mode
from stopwatch_es.weights.arrays import is_jax

MODE_BY_DIRECTION: dict[str, Mode] = {"down": "min", "up": "max"}


def find_calling_fit(
    callback: keras.callbacks.Callback,
) -> tuple[keras.callbacks.CallbackList | None, dict[str, Any]]:
    """Find the `CallbackList` that is calling `on_train_begin`, and the local variables of `fit`.

    The result is `(None, {})` if the user calls the hook directly.
    """
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_code.co_name == "on_train_begin" and frame.f_back is not None:
            callbacks = frame.f_locals.get("self")
            if isinstance(callbacks, keras.callbacks.CallbackList) and callback in callbacks.callbacks:
                return callbacks, dict(frame.f_back.f_locals)
        frame = frame.f_back
    return None, {}


def get_evaluate_arguments(fit_locals: dict[str, Any]) -> dict[str, Any] | None:
    """Return the arguments with which `fit` calls `evaluate`, or None if it has no validation data."""
    if fit_locals.get("validation_data") is None or "val_x" not in fit_locals:
        return None
    sizes = {
        "batch_size": fit_locals["validation_batch_size"] or fit_locals["batch_size"],
        "steps": fit_locals["validation_steps"],
    }
    return {
        "x": fit_locals["val_x"],
        "y": fit_locals["val_y"],
        "sample_weight": fit_locals["val_sample_weight"],
        **sizes,
    }


def get_seed_states(model: keras.Model) -> list[keras.Variable]:
    """Return the state variables of the layers' random generators, such as a `Dropout`'s."""
    return [variable for variable in model.variables if variable.name == "seed_generator_state"]


def get_global_seed_state() -> keras.Variable:
    """Return the state variable of the generator that unseeded random operations use.

    The first call creates the generator, which draws a number from Python's `random`.
    """
    return keras.src.random.seed_generator.global_seed_generator().state


def is_deleted_variable(variable: keras.Variable) -> bool:
    """Return whether a variable has no value.

    On JAX, Ctrl-C during a step deletes the values of all variables that were donated to that step.
    """
    value = variable._value if isinstance(variable, keras.Variable) else variable.value
    return value is None or (is_jax(value) and value.is_deleted())


def flatten_layers(model: object) -> list[keras.Layer]:
    """Return `model` and all its nested layers, or an empty list if it is not a Keras layer."""
    return list(model._flatten_layers()) if isinstance(model, keras.Layer) else []


def get_metric_mode(model: keras.Model, name: str) -> tuple[Mode | None, bool]:
    """Return ("min", "max" or None, whether Keras defines the metric) for the compiled metric `name`."""
    metric = _index_metrics_by_name(getattr(model, "metrics", [])).get(name)
    if isinstance(getattr(metric, "_fn", None), keras.losses.Loss):
        return "min", True
    mode = MODE_BY_DIRECTION.get(getattr(metric, "_direction", ""))
    return mode, type(metric).__module__.startswith("keras.")


def _index_metrics_by_name(metrics: list[keras.Metric], prefix: str = "") -> dict[str, keras.Metric]:
    """Map each logged name to its metric. In a multi-output model, the output's name is a prefix."""
    metric_by_name = {}
    for metric in metrics:
        metric_by_name[metric.name] = metric_by_name[prefix + metric.name] = metric
        output_name = getattr(metric, "output_name", None)
        nested_metrics = getattr(metric, "_flat_metrics", None) or getattr(metric, "metrics", [])
        metric_by_name.update(
            _index_metrics_by_name(
                list(filter(None, nested_metrics)), f"{output_name}_" if output_name else prefix
            )
        )
    return metric_by_name
