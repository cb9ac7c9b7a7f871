"""The callback under the name, arguments and defaults of `transformers.EarlyStoppingCallback`."""

from datetime import timedelta

from torch.distributed import ProcessGroup

from stopwatch_es import Saver
from stopwatch_es._rule import DEFAULT_OPTIONS
from stopwatch_es.adapt.arguments import document_options, get_arguments
from stopwatch_es.adapt.fit_state import AutoMode
from stopwatch_es.storage.checkpoint_file import StrPath

from ..torch.trainer_callback import DEFAULT_TIMEOUT_SECONDS, TorchStopper
from .callback import EarlyStopping


@document_options(TorchStopper)
class EarlyStoppingCallback(EarlyStopping):
    """Replaces `transformers.EarlyStoppingCallback`, and ends `train()` on the best weights.

    Args:
        early_stopping_patience: The Trainer's name for `patience`.
        early_stopping_threshold: The Trainer's name for `min_delta`.
    """

    def __init__(
        self,
        early_stopping_patience: int | None = 1,
        early_stopping_threshold: float | None = 0.0,
        *,
        monitor: str | None = None,
        mode: AutoMode = "auto",
        patience: int | None = 1,
        min_delta: float = 0.0,
        relative: bool = DEFAULT_OPTIONS.relative,
        baseline: float | None = DEFAULT_OPTIONS.baseline,
        warmup: int = DEFAULT_OPTIONS.warmup,
        min_evals: int = DEFAULT_OPTIONS.min_evals,
        target: float | None = DEFAULT_OPTIONS.target,
        divergence: float | None = DEFAULT_OPTIONS.divergence,
        verbose: bool | int = 0,
        restore_best_weights: bool | None = None,
        strict: bool = True,
        judge_start: bool = False,
        path_to_save: StrPath | None = None,
        saver: Saver | None = None,
        trainable_only: bool | None = None,
        distributed: bool = True,
        group: ProcessGroup | None = None,
        timeout: float | timedelta = DEFAULT_TIMEOUT_SECONDS,
    ) -> None:
        options = get_arguments(locals())
        del options["early_stopping_patience"], options["early_stopping_threshold"]
        options["patience"] = early_stopping_patience if patience == 1 else patience
        options["min_delta"] = early_stopping_threshold or min_delta
        super().__init__(**options)


# A resume looks callbacks up by class name. Under the name `EarlyStoppingCallback`, it could replace this one
# with a new instance, built from the stored state of `transformers.EarlyStoppingCallback`.
EarlyStoppingCallback.__name__ = "EarlyStopping"
