"""All use of Lightning's private API. Each access is direct, so it raises if a release has moved it."""

import inspect
import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from .packages import (
    Callback,
    LightningModule,
    ModelCheckpoint,
    Trainer,
    get_callback_classes,
    import_submodule,
)

type Hook = Callable[[Trainer, LightningModule], None]

# Attributes that Trainer does not declare


def is_fast_dev_run(trainer: Trainer) -> bool:
    """Return whether `trainer` was created with `fast_dev_run`."""
    return bool(trainer.fast_dev_run)  # type: ignore[attr-defined]


def get_callbacks(trainer: Trainer) -> list[Callback]:
    """Return the callbacks of `trainer`, in the order in which they receive hooks."""
    return trainer.callbacks  # type: ignore[attr-defined, no-any-return]


def set_callbacks(trainer: Trainer, callbacks: list[Callback]) -> None:
    """Replace the list of callbacks. A hook that is being dispatched continues with the old list."""
    trainer.callbacks = callbacks  # type: ignore[attr-defined]


# Callbacks


def find_callbacks(trainer: Trainer, class_name: str) -> list[Any]:
    """Return the callbacks that are instances of the class `class_name` of either Lightning package."""
    classes = get_callback_classes(class_name)
    return [callback for callback in get_callbacks(trainer) if isinstance(callback, classes)]


def prepend_validation_end_hook(trainer: Trainer, hook: Hook) -> None:
    """Add a callback that calls `hook` before the `on_validation_end` of every other callback."""
    callback = get_callback_classes("LambdaCallback")[0](on_validation_end=hook)
    set_callbacks(trainer, [callback, *get_callbacks(trainer)])


def remove_validation_end_hook(trainer: Trainer, hook: Hook) -> None:
    """Undo `prepend_validation_end_hook`."""
    callbacks = get_callbacks(trainer)
    set_callbacks(trainer, [callback for callback in callbacks if callback.on_validation_end != hook])


def remove_logging_methods(callback: Callback) -> None:
    """Remove the module's bound `log` and `log_dict`, which Lightning assigns to each callback."""
    for name in ("log", "log_dict"):
        vars(callback).pop(name, None)


def get_averaged_modules(trainer: Trainer) -> list[nn.Module]:
    """Return the copies that `WeightAveraging` loads into the module at the end, and into checkpoints."""
    return [callback._average_model.module for callback in find_callbacks(trainer, "WeightAveraging")]


# Progress of the fit


def get_batch_count(trainer: Trainer) -> int:
    """Return the number of training batches so far. Unlike `global_step`, it counts accumulated ones."""
    progress: Any = trainer.fit_loop.epoch_loop.batch_progress.total
    return int(progress.processed)


def is_validation_due(trainer: Trainer) -> bool:
    """Return whether a validation is running or about to start, so that a resume from now would skip it."""
    loop: Any = trainer.fit_loop.epoch_loop
    is_batch_ending = loop.batch_progress.total.completed < get_batch_count(trainer)
    return bool(
        trainer.validating or (is_batch_ending and loop._should_check_val_fx(trainer.fit_loop._data_fetcher))
    )


def get_validations_per_epoch(trainer: Trainer) -> float:
    """Return the mean number of validations per epoch, or 0 if there are none or they are time-based."""
    batch_count, interval = trainer.num_training_batches, trainer.val_check_batch
    if not (trainer.enable_validation and interval):
        return 0
    if trainer.check_val_every_n_epoch is None:
        return batch_count / interval
    return (1 if batch_count == interval else batch_count // interval) / trainer.check_val_every_n_epoch


def is_epoch_ending(trainer: Trainer) -> bool:
    """Return whether the epoch's last batch has been trained on."""
    loop = trainer.fit_loop.epoch_loop
    return loop._is_training_done and loop.batch_progress.total.ready == get_batch_count(trainer)


def compute_epoch_metrics(trainer: Trainer) -> dict[str, Tensor]:
    """Reduce the metrics that training steps have logged with `on_epoch=True`. No checkpoint stores them."""
    return trainer.fit_loop.epoch_loop._results.metrics(on_step=False)["callback"]


# Validation


def set_up_validation_loaders(trainer: Trainer) -> None:
    """Request the fit's validation loaders now, as Lightning does if the first epoch validates."""
    trainer.validating = True
    trainer.fit_loop.epoch_loop.val_loop.setup_data()
    trainer.training = True


def get_validation_loaders(trainer: Trainer) -> list[object]:
    """Return the fit's validation loaders, or an empty list until Lightning has requested them."""
    combined_loader = trainer.fit_loop.epoch_loop.val_loop._combined_loader
    return [] if combined_loader is None else list(combined_loader.flattened)


def run_validation(trainer: Trainer) -> None:
    """Run a validation of the fit, from its first batch."""
    trainer.validating = True
    _run_validation_loop(trainer)


def run_sanity_check(trainer: Trainer) -> None:
    """Run a validation of the fit on all its batches, with `trainer.sanity_checking` set."""
    call_hooks = import_submodule(trainer.lightning_module, "trainer.call")._call_callback_hooks
    step_limit, trainer.num_sanity_val_steps = trainer.num_sanity_val_steps, math.inf
    trainer.sanity_checking = True
    try:
        call_hooks(trainer, "on_sanity_check_start")
        _run_validation_loop(trainer, lambda: call_hooks(trainer, "on_sanity_check_end"))
    finally:
        trainer.num_sanity_val_steps = step_limit


def _run_validation_loop(trainer: Trainer, on_end: Callable[[], None] = lambda: None) -> None:
    """Run the fit's validation loop, call `on_end`, and switch `trainer` back to training."""
    loop = trainer.fit_loop.epoch_loop.val_loop
    loop.restarting = False
    loop.run()
    on_end()
    trainer.training = True
    if loop._has_run:  # otherwise Lightning would treat every later epoch as finished
        loop._has_run = False


# The start of training


class _TrainStartHook:
    """Replaces `strategy.on_train_start` for one call, and runs `action` after it."""

    def __init__(self, trainer: Trainer, action: Callable[[], None]) -> None:
        self._strategy: Any = trainer.strategy
        self._action = action
        self._instance_override = vars(self._strategy).get("on_train_start")

    def __call__(self) -> None:
        """Uninstall this hook, call the strategy's own `on_train_start`, and then run the action."""
        self.uninstall()
        self._strategy.on_train_start()
        self._action()

    def install(self) -> None:
        """Replace the strategy's `on_train_start` with this object."""
        self._strategy.on_train_start = self

    def uninstall(self) -> None:
        """Restore the `on_train_start` that the strategy had before `install`."""
        if self._instance_override is None:
            del self._strategy.on_train_start
        else:
            self._strategy.on_train_start = self._instance_override


def call_after_train_start(trainer: Trainer, action: Callable[[], None]) -> None:
    """Call `action` once after the strategy's `on_train_start`, which follows every other such hook."""
    _TrainStartHook(trainer, action).install()


def cancel_train_start_actions(trainer: Trainer) -> None:
    """Undo `call_after_train_start` for a fit that has failed before the action."""
    while isinstance(hook := trainer.strategy.on_train_start, _TrainStartHook):
        hook.uninstall()


# ModelCheckpoint


def get_last_saved_step(checkpointer: ModelCheckpoint) -> int:
    """Return the `global_step` of the latest checkpoint that `checkpointer` has saved."""
    return checkpointer._last_global_step_saved


def can_save_between_validations(checkpointer: ModelCheckpoint) -> bool:
    """Return whether `checkpointer` saves by step or time, and so ranks by an earlier validation's value."""
    return bool(checkpointer._every_n_train_steps or checkpointer._train_time_interval)


def has_version_counter(checkpointer: ModelCheckpoint) -> bool:
    """Return whether `checkpointer` appends a version to a file name instead of overwriting the file."""
    return bool(checkpointer._enable_version_counter)


def save_checkpoint(
    trainer: Trainer, checkpointer: ModelCheckpoint, path: str, edit: Callable[[dict[str, Any]], None]
) -> None:
    """Save a checkpoint to `path` with `checkpointer`, calling `edit` on its dict after all other hooks.

    `checkpointer` does not count this as its latest save, which `save_last="link"` would link to.
    """
    connector = trainer._checkpoint_connector
    dump_checkpoint: Callable[..., dict[str, Any]] = connector.dump_checkpoint

    def dump_and_edit_checkpoint(*args: object, **kwargs: object) -> dict[str, Any]:
        """Return Lightning's checkpoint dict, after `edit` has modified it in place."""
        edit(checkpoint := dump_checkpoint(*args, **kwargs))
        return checkpoint

    latest_save = checkpointer._last_global_step_saved, checkpointer._last_checkpoint_saved
    with _override_method(connector, "dump_checkpoint", dump_and_edit_checkpoint):
        checkpointer._save_checkpoint(trainer, path)
    checkpointer._last_global_step_saved, checkpointer._last_checkpoint_saved = latest_save


@contextmanager
def _override_method(instance: object, name: str, method: object) -> Iterator[None]:
    """Set the attribute `name` of `instance` to `method` for the duration of the `with` statement."""
    instance_override = vars(instance).get(name)
    setattr(instance, name, method)
    try:
        yield
    finally:
        if instance_override is None:
            delattr(instance, name)
        else:
            setattr(instance, name, instance_override)


# Sharded checkpoints


def has_sharded_checkpoints(trainer: Trainer) -> bool:
    """Return whether a checkpoint is a directory of which each rank writes a part."""
    strategies = import_submodule(trainer.lightning_module, "strategies")
    strategy: Any = trainer.strategy
    if isinstance(strategy, strategies.ModelParallelStrategy):
        return bool(strategy._save_distributed_checkpoint)
    return isinstance(strategy, strategies.DeepSpeedStrategy)


def find_saving_trainer(callback: Callback) -> Trainer | None:
    """Return the Trainer whose `save_checkpoint` has called the running `state_dict` of `callback`, or None.

    Lightning calls the same method as a user does, so only the call stack distinguishes them.
    """
    frame = inspect.currentframe()
    frame = frame and frame.f_back
    while frame is not None and frame.f_locals.get("self") is callback:  # also a subclass's override
        frame = frame.f_back
    if frame is None or frame.f_code.co_name != "_call_callbacks_state_dict":
        return None
    trainer: Trainer = frame.f_locals["trainer"]
    while frame is not None:
        if frame.f_code.co_name == "save_checkpoint" and frame.f_locals.get("self") is trainer:
            break
        frame = frame.f_back
    return None if frame is None else trainer


def wrap_next_save(
    trainer: Trainer, make_context: Callable[[dict[str, Any], Path], AbstractContextManager[object]]
) -> None:
    """Run the strategy's next save inside `make_context(checkpoint, path)`, since no hook gets the path."""
    strategy = trainer.strategy
    override = ExitStack()

    def save_checkpoint(checkpoint: dict[str, Any], filepath: str | Path, *args: Any, **kwargs: Any) -> None:
        """Remove this override, and call the strategy's own method inside `make_context`."""
        override.close()
        with make_context(checkpoint, Path(strategy.broadcast(filepath))):
            strategy.save_checkpoint(checkpoint, filepath, *args, **kwargs)

    override.enter_context(_override_method(strategy, "save_checkpoint", save_checkpoint))


# Spawn-based strategies


def has_multiprocessing_launcher(trainer: Trainer) -> bool:
    """Return whether the fit runs in child processes only, as with `ddp_spawn` and `ddp_fork`."""
    launchers = import_submodule(trainer.lightning_module, "strategies.launchers.multiprocessing")
    return isinstance(trainer.strategy.launcher, launchers._MultiProcessingLauncher)


def add_launcher_result(trainer: Trainer, key: str, result: object) -> None:
    """Add `result` to what this child process pickles for the main process before it exits."""
    launcher: Any = trainer.strategy.launcher
    get_extra_results = launcher.get_extra_results
    launcher.get_extra_results = lambda trainer: get_extra_results(trainer) | {key: result}
