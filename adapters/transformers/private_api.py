"""All uses of the Trainer's private API. If a release changes it, the error names what is missing."""

import inspect
import weakref
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import transformers
from transformers import Trainer

type Method = Callable[..., object]


def _make_missing_api_error(description: str) -> RuntimeError:
    """Return an error that says that the installed transformers lacks the API in `description`."""
    return RuntimeError(
        f"stopwatch_es cannot find {description} in transformers {transformers.__version__}. Its callback "
        "needs a transformers.Trainer; see the manual for the releases that it is tested with"
    )


def find_train_call() -> tuple[Trainer, Path, list[str] | None]:
    """Return the calling Trainer, its `resume_from_checkpoint` directory and its `ignore_keys_for_eval`."""
    frame = inspect.currentframe()
    while frame is not None:
        if "resume_from_checkpoint" in frame.f_code.co_varnames:
            variables = frame.f_locals
            if isinstance(variables.get("self"), Trainer):
                return (
                    variables["self"],
                    Path(variables["resume_from_checkpoint"] or ""),
                    variables["ignore_keys_for_eval"],
                )
        frame = frame.f_back
    raise _make_missing_api_error("the call of Trainer.train()")


class _MethodWrapper:
    """Replaces a method of one Trainer with `wrapper(trainer, method, *args, **kwargs)`."""

    def __init__(self, trainer: Trainer, name: str, wrapper: Method) -> None:
        self._trainer = weakref.ref(trainer)
        self._name = name
        self._wrapper = wrapper
        self.previous_override = vars(trainer).get(name)  # an instance attribute that other code has set

    def __call__(self, *args: object, **kwargs: object) -> object:
        """Call the wrapper with the Trainer, the method that it replaces, and the call's arguments."""
        trainer = self._trainer()
        method = self.previous_override or partial(getattr(type(trainer), self._name), trainer)
        return self._wrapper(trainer, method, *args, **kwargs)


def _wrap_method(trainer: Trainer, name: str, wrapper: Method) -> None:
    """Replace the method `name` of `trainer` by `wrapper(trainer, original_method, *args, **kwargs)`."""
    if not hasattr(trainer, name):
        raise _make_missing_api_error(f"Trainer.{name}")
    unwrap_methods(trainer, [name])
    setattr(trainer, name, _MethodWrapper(trainer, name, wrapper))


def unwrap_methods(trainer: Trainer, names: Iterable[str] = ()) -> None:
    """Remove this module's wrappers from the methods in `names`, or by default from all methods."""
    for name in names or list(vars(trainer)):
        if isinstance(wrapper := vars(trainer).get(name), _MethodWrapper):
            delattr(trainer, name)
            if wrapper.previous_override is not None:
                setattr(trainer, name, wrapper.previous_override)


def register_checkpoint_hook(trainer: Trainer, hook: Callable[[Trainer, Path], None]) -> None:
    """Wrap `trainer.save_model` to call `hook(trainer, directory)` after it saves a checkpoint's model.

    That is before the Trainer saves its state. No public hook runs at that point. This one runs on all ranks,
    and also under Ray Tune.
    """

    def save_model(
        trainer: Trainer, method: Method, output_dir: str | None = None, *args: object, **kwargs: object
    ) -> None:
        """Call the original `method`, and then `hook` if `output_dir` is this step's checkpoint."""
        method(output_dir, *args, **kwargs)
        directory = Path(output_dir or "")
        output_directory = Path(trainer.args.output_dir or "")
        is_trainer_save = kwargs.get("_internal_call") or directory.parent == output_directory
        if is_trainer_save and directory.name == f"checkpoint-{trainer.state.global_step}":
            hook(trainer, directory)

    _wrap_method(trainer, "save_model", save_model)


def has_sharded_checkpoints(trainer: Trainer) -> bool:
    """Return whether each rank writes its own part of a checkpoint, to a shared file system."""
    if trainer.args.save_on_each_node:
        return False
    if trainer.is_fsdp_enabled:
        return "SHARDED_STATE_DICT" in str(trainer.accelerator.state.fsdp_plugin.state_dict_type)
    return bool(trainer.is_deepspeed_enabled)


def get_sharded_model_state(trainer: Trainer) -> Mapping[str, object] | None:
    """Return the state dict that FSDP2 is about to save, or None if a checkpoint gets a different one.

    For a PEFT model the keys are renamed, and DeepSpeed has a format of its own.
    """
    from accelerate.utils import is_peft_model  # type: ignore[import-untyped]
    from torch.distributed.checkpoint.state_dict import get_model_state_dict

    model: Any = trainer.model
    return None if trainer.is_deepspeed_enabled or is_peft_model(model) else get_model_state_dict(model)


def register_evaluation_end_hook(trainer: Trainer, hook: Callable[[Trainer, bool], None]) -> None:
    """Call `hook(trainer, is_interrupted)` after each evaluation of the training loop, even if it raises.

    No public hook runs after an evaluation that an error or Ctrl-C has interrupted.
    """

    def run_evaluation(trainer: Trainer, method: Method, *args: object, **kwargs: object) -> object:
        """Return the result of the original `method`, and call `hook` afterward, even if it raises."""
        is_interrupted = True
        try:
            metrics = method(*args, **kwargs)
            is_interrupted = False
            return metrics
        finally:
            hook(trainer, is_interrupted)

    _wrap_method(trainer, "_evaluate", run_evaluation)


def skip_next_epoch(trainer: Trainer) -> None:
    """Make the next epoch run no steps, since no public hook can end training before its first step."""

    def skip_epoch(trainer: Trainer, *args: object, **kwargs: object) -> None:
        """Run no training steps, and restore the original `_run_epoch` for later epochs."""
        unwrap_methods(trainer, ["_run_epoch"])

    _wrap_method(trainer, "_run_epoch", skip_epoch)
