"""Every option is visible to editors, to mypy and to LightningCLI."""

import inspect
import pydoc
import sys
from pathlib import Path

import pytest
from keras.callbacks import EarlyStopping as KerasStopping
from lightning.pytorch import LightningModule
from lightning.pytorch.callbacks import EarlyStopping as LightningStopping
from lightning.pytorch.cli import LightningCLI
from torch import tensor
from transformers import EarlyStoppingCallback

from stopwatch_es import Monitor
from stopwatch_es.adapters import callback, keras, lightning, torch, transformers
from tests.core.adapt.helpers import run_fake_fit

ADAPTERS = [callback, keras, lightning, torch, transformers]


class EmptyModule(LightningModule):
    """A model for `LightningCLI`, which requires one."""


def get_defaults(stopper_class):
    """Return each parameter's default, and assert that all have one, which excludes `**options`."""
    parameters = inspect.signature(stopper_class).parameters.values()
    assert all(parameter.default is not parameter.empty for parameter in parameters)
    return {parameter.name: parameter.default for parameter in parameters}


@pytest.mark.parametrize("adapter", ADAPTERS, ids=lambda module: module.__name__)
def test_signature_lists_options_of_base_class(adapter):
    base_class = torch.EarlyStopping if adapter in (lightning, transformers) else Monitor
    expected = {
        name: value for name, value in get_defaults(base_class).items() if name not in ("mode", "model")
    }
    assert expected.items() <= get_defaults(adapter.EarlyStopping).items()
    with pytest.raises(TypeError, match=r"^EarlyStopping.*'patiense'"):
        adapter.EarlyStopping(patiense=3)


@pytest.mark.parametrize("adapter", ADAPTERS, ids=lambda module: module.__name__)
@pytest.mark.parametrize("name", get_defaults(Monitor))
def test_option_is_validated_by_monitor(adapter, name):
    with pytest.raises((TypeError, ValueError), match=f"^{name} must be"):
        adapter.EarlyStopping(**{name: "bad"})


@pytest.mark.parametrize("adapter", ADAPTERS, ids=lambda module: module.__name__)
def test_mode_rejects_none(adapter):
    with pytest.raises(ValueError, match=r"^mode must be"):
        adapter.EarlyStopping(mode=None)


def test_lightning_cli_passes_options(monkeypatch):
    monkeypatch.setattr(sys, "argv", ["train.py"])
    Path("run.yaml").write_text(
        "trainer:\n"
        "  callbacks:\n"
        "    - class_path: stopwatch_es.adapters.lightning.EarlyStopping\n"
        "      init_args: {monitor: val_acc, patience: 3, path_to_save: best.pt, verbose: true, target: 1}\n"
    )
    early_stopping = LightningCLI(
        EmptyModule, args=["-c", "run.yaml"], run=False
    ).trainer.early_stopping_callback
    assert (early_stopping.patience, early_stopping.stopper.mode, early_stopping.stopper.saver.path.name) == (
        3,
        "max",
        "best.pt",
    )


@pytest.mark.parametrize("stopper_class", [Monitor, *(adapter.EarlyStopping for adapter in ADAPTERS)])
def test_option_is_readable_and_read_only_unless_assignable(stopper_class):
    arguments = {
        "min_delta": 0.5,
        "baseline": 2.0,
        "warmup": 3,
        "min_evals": 4,
        "target": 0.0,
        "divergence": 9.0,
    }
    stopper = stopper_class(**arguments, relative=True, mode="max")
    expected = get_defaults(stopper_class) | arguments | {"relative": True, "mode": "max"}
    expected |= {"restore_best_weights": True} if "restore_best_weights" in expected else {}
    if stopper_class is lightning.EarlyStopping:
        expected |= {"stopping_threshold": 0.0, "divergence_threshold": 9.0, "check_finite": True}
    for name in expected.keys() - {"saver", "monitor"}:
        assert getattr(stopper, name) == expected[name]
    assignable_names = {"monitor", "restore_best_weights", "start_from_epoch"} | (
        {"verbose", "model"} if stopper_class is torch.EarlyStopping else set()
    )
    for name in expected.keys() - assignable_names:
        with pytest.raises(AttributeError, match=f"^{name} cannot be assigned"):
            setattr(stopper, name, 1)


DROP_IN_PAIRS = [
    (keras.EarlyStopping, KerasStopping),
    (lightning.EarlyStopping, LightningStopping),
    (transformers.EarlyStoppingCallback, EarlyStoppingCallback),
]


@pytest.mark.parametrize(("callback_class", "built_in_class"), DROP_IN_PAIRS)
def test_positional_arguments_match_built_in_callback(callback_class, built_in_class):
    parameters = inspect.signature(callback_class).parameters.values()
    positional = {
        parameter.name: parameter.default
        for parameter in parameters
        if parameter.kind is parameter.POSITIONAL_OR_KEYWORD
    }
    expected = {
        parameter.name: parameter.default
        for parameter in inspect.signature(built_in_class).parameters.values()
    }
    assert list(positional) == list(expected)
    assert positional == expected or built_in_class is not EarlyStoppingCallback


@pytest.mark.parametrize(
    ("classes", "arguments"),
    list(
        zip(
            DROP_IN_PAIRS,
            [
                ("val_loss", 0.5, 3, 1, "max", 0.1, True, 2),
                ("f1", 0.5, 3, True, "max", False, True, 9.0, 1.0, True, True),
                (3, 0.5),
            ],
            strict=True,
        )
    ),
)
def test_attributes_match_built_in_callback(classes, arguments):
    early_stopping, built_in = (stopper_class(*arguments) for stopper_class in classes)
    for name, value in vars(built_in).items():
        if name[0] != "_":
            actual = getattr(early_stopping, name)
            assert (
                value is None
                or name in ("best_epoch", "best")
                or (type(actual), actual) == (type(value), value)
            ), name


@pytest.mark.parametrize(
    ("stopper_class", "options"),
    [
        (lightning.EarlyStopping, {"stopping_threshold": 1, "target": 1}),
        (lightning.EarlyStopping, {"divergence_threshold": 1, "divergence": 2}),
        (transformers.EarlyStoppingCallback, {"early_stopping_patience": 1, "patience": None}),
        (transformers.EarlyStoppingCallback, {"early_stopping_threshold": 0.0, "min_delta": 0.1}),
    ],
)
def test_option_accepts_either_alias_but_not_both(stopper_class, options):
    with pytest.raises(TypeError, match="are one option"):
        stopper_class(**options)
    _, canonical_name = options
    assert [getattr(stopper_class(**{name: 3}), canonical_name) for name in options] == [3, 3]


@pytest.mark.parametrize("mode", ["min", "max"])
def test_lightning_check_finite_stops_on_nan(mode):
    early_stopping = lightning.EarlyStopping(
        "val_loss", mode=mode, check_finite=True, stopping_threshold=None
    )
    assert [early_stopping.stopper.should_stop(value) for value in (1, float("nan"))] == [False, True]
    assert (early_stopping.best_score.item(), early_stopping.divergence_threshold) == (1, None)


@pytest.mark.parametrize("adapter", ADAPTERS, ids=lambda module: module.__name__)
@pytest.mark.parametrize(
    ("name", "canonical_name"),
    [("filepath", "path_to_save"), ("path", "path_to_save"), ("delta", "min_delta")],
)
def test_option_of_other_library_raises_with_hint(adapter, name, canonical_name):
    with pytest.raises(TypeError, match=f"no {name}=; use {canonical_name}="):
        adapter.EarlyStopping(**{name: 1})


@pytest.mark.parametrize(
    "stopper_class", [*(adapter.EarlyStopping for adapter in ADAPTERS), transformers.EarlyStoppingCallback]
)
def test_help_documents_every_argument(stopper_class):
    help_text = pydoc.plain(pydoc.render_doc(stopper_class))
    assert [
        name
        for name in get_defaults(stopper_class)
        if f" {name}: " not in stopper_class.__doc__ or f"{name}: None" in help_text
    ] == []


def test_top_level_import_error_names_adapter_modules():
    with pytest.raises(ImportError, match=r"stopwatch_es\.adapters\.torch.*keras.*lightning.*transformers"):
        from stopwatch_es import EarlyStopping  # noqa: F401
    assert not hasattr(sys.modules["stopwatch_es"], "EarlyStopping")


def test_keras_2_model_raises():
    with pytest.raises(TypeError, match="needs Keras 3"):
        keras.EarlyStopping().set_model(type("Model", (), {"__module__": "tf_keras.src.engine.training"})())


def test_keras_wait_and_best_weights_follow_fit():
    early_stopping = keras.EarlyStopping()
    assert early_stopping.best_weights is None
    run_fake_fit(early_stopping, [2, 1, 3])
    assert (early_stopping.wait, early_stopping.best_weights[0][0]) == (1, 1)


@pytest.mark.parametrize("values", [[], [2, 3], [0], [2, 10], [float("nan")]])
def test_lightning_stopping_reason_matches_built_in_callback(values):
    built_in = LightningStopping("val_loss", patience=1, stopping_threshold=1, divergence_threshold=9)
    early_stopping = lightning.EarlyStopping(patience=1, target=1, divergence=9)
    for value in values:
        built_in._evaluate_stopping_criteria(tensor(value)), early_stopping.stopper.should_stop(value)
    assert early_stopping.stopping_reason is built_in.stopping_reason


@pytest.mark.parametrize(
    ("adapter", "formats"),
    [(keras, ".keras, .weights.h5 or .npz"), (callback, ".npz"), (lightning, ".pt or .safetensors")],
)
def test_suffix_error_lists_supported_formats(adapter, formats):
    with pytest.raises(ValueError, match=f"use {formats}, or pass"):
        adapter.EarlyStopping(path_to_save="best.h5")


def test_lightning_ckpt_path_raises_unless_file_exists():
    with pytest.raises(ValueError, match="best_model_path"):
        lightning.EarlyStopping(path_to_save="best.ckpt")
    torch.EarlyStopping(path_to_save="best.ckpt").should_stop(1, {"w": tensor(1)})
    assert lightning.EarlyStopping(path_to_save="best.ckpt").saver.path.exists()
