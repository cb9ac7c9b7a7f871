"""Lightning's classes, from `lightning` and from `pytorch_lightning`. Neither accepts the other's."""

from contextlib import suppress
from enum import Enum
from importlib import import_module
from math import isfinite
from types import ModuleType
from typing import TYPE_CHECKING, Any

from stopwatch_es import Monitor


def _import_callback_modules() -> list[ModuleType]:
    """Return the `callbacks` module of each installed package, or raise `ModuleNotFoundError`."""
    modules = []
    for package in ("lightning.pytorch", "pytorch_lightning"):
        with suppress(ImportError):
            modules.append(import_module(f"{package}.callbacks"))
    return modules or [import_module("lightning.pytorch.callbacks")]  # raises the error that names the cause


CALLBACK_MODULES = _import_callback_modules()
LIGHTNING_NAME_BY_STOP_REASON = {
    None: "NOT_STOPPED",
    "patience": "PATIENCE_EXHAUSTED",
    "target": "STOPPING_THRESHOLD",
    "divergence": "DIVERGENCE_THRESHOLD",
}


def get_callback_classes(name: str) -> tuple[type[Any], ...]:
    """Return the callback class `name` from each package that has it. An unused package may be too old."""
    return tuple(getattr(module, name) for module in CALLBACK_MODULES if hasattr(module, name))


if TYPE_CHECKING:
    from lightning.pytorch import Callback, LightningModule, Trainer
    from lightning.pytorch import Callback as BuiltinEarlyStopping
    from lightning.pytorch.callbacks import ModelCheckpoint
else:
    # These four are for annotations only, which `inspect.signature` evaluates.
    _package = import_module(CALLBACK_MODULES[0].__name__.removesuffix(".callbacks"))
    Callback = _package.Callback
    LightningModule = _package.LightningModule
    Trainer = _package.Trainer
    ModelCheckpoint = _package.callbacks.ModelCheckpoint

    class BuiltinEarlyStopping(*get_callback_classes("EarlyStopping")):
        """A subclass of the `EarlyStopping` of each installed package."""


def import_submodule(module: LightningModule, name: str) -> ModuleType:
    """Import the submodule `name` of the package that `module` is built on."""
    base = next(cls for cls in reversed(type(module).__mro__) if cls.__name__ == "LightningModule")
    return import_module(base.__module__.replace("core.module", name))


def is_overridden(hook_name: str, module: LightningModule) -> bool:
    """Return whether `module` overrides the hook `hook_name` of `LightningModule`."""
    return bool(import_submodule(module, "utilities.model_helpers").is_overridden(hook_name, module))


def get_stopping_reason(stopper: Monitor) -> Enum:
    """Convert `stopper.reason` to an `EarlyStoppingReason`, that of `lightning` if both are installed."""
    name = LIGHTNING_NAME_BY_STOP_REASON[stopper.reason]
    if stopper.reason == "divergence" and not all(isfinite(value) for _, value in stopper.history[-1:]):
        name = "NON_FINITE_METRIC"
    reasons: type[Enum] = CALLBACK_MODULES[0].early_stopping.EarlyStoppingReason
    return reasons[name]


__all__ = [
    "BuiltinEarlyStopping",
    "Callback",
    "LightningModule",
    "ModelCheckpoint",
    "Trainer",
    "get_callback_classes",
    "get_stopping_reason",
    "import_submodule",
    "is_overridden",
]
