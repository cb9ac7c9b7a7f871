"""Makes each `checkpoint-N` directory sufficient to resume from, although the Trainer's state is only JSON.

If the Trainer's own files hold the best weights, the state has their checksums. Other checkpoints get
a file of them before the Trainer writes its state, and checkpoints with the same best hard-link that file.
"""

import tempfile
import zlib
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from transformers import Trainer
from transformers.trainer_utils import get_last_checkpoint

from stopwatch_es import CheckpointError, FileSaver, MemorySaver, Record
from stopwatch_es._state_dict import StateDict
from stopwatch_es.adapt import Fit
from stopwatch_es.adapt.binding import Model
from stopwatch_es.adapt.communicator import SyncPoint
from stopwatch_es.storage.atomic import link_or_copy
from stopwatch_es.storage.checkpoint_file import read_checkpoint
from stopwatch_es.weights.tree import Weights, map_leaves

from ..torch import EarlyStopping
from ..torch.distributed.sharded_checkpoint import (
    IN_MODEL,
    ModelLocation,
    ShardedCheckpoints,
    can_save_shards,
    has_best_weights,
    is_sharded_state,
)
from ..torch.distributed.shards import get_layouts, get_local_shards
from ..torch.formats import COPIER, TORCH_FORMAT
from . import private_api

PEFT_PREFIX = "base_model.model."
FSDP_MODEL_LOCATION = ModelLocation("pytorch_model_fsdp_0", "model.")


class Checkpoints:
    """Saves a run's state and best weights with the Trainer's checkpoints, and loads them on resume."""

    def __init__(self, fit: Fit) -> None:
        self._fit = fit
        self._file_name = f"best-{fit.file_name}.pt"
        self._last_write: tuple[Record, Path] | None = None
        self._shards = ShardedCheckpoints(fit)

    def save_state(self, trainer: Trainer, directory: Path, is_best_step: bool) -> tuple[StateDict, bool]:
        """Write the best weights into the checkpoint `directory`, and return the callback's state.

        Write nothing if its model files already have those weights. All ranks must call this.

        Args:
            trainer: The Trainer that is saving the checkpoint.
            directory: The checkpoint, in which the Trainer has already saved its model.
            is_best_step: Whether the checkpoint is from the step of the best value.

        Returns:
            The state for `trainer_state.json`, and whether the checkpoint's model has the best weights.
        """
        stopper = self._fit.stopper
        if private_api.has_sharded_checkpoints(trainer) and can_save_shards(stopper):
            return self._save_sharded_state(trainer, directory, is_best_step)
        state = self._fit.get_checkpoint_state(None)
        state["saver"] = dict(state["saver"])  # a custom saver may have returned its internal dict
        weights = state["saver"].pop("weights", None)
        is_best = False
        with stopper.communicator.synchronize_errors(SyncPoint.STATE_DICT):
            if stopper.communicator.is_rank_zero and stopper.kept and is_best_step:
                best_weights = weights or stopper.view_weights()
                saved_weights = _read_model_files(best_weights, directory, _list_weight_files(directory))
                is_best = COPIER.is_equal(best_weights, saved_weights)
                del saved_weights  # the checksum reads the files again, which would be a third copy
            if (
                stopper.communicator.is_rank_zero
                and stopper.kept
                and (weights or isinstance(stopper.saver, FileSaver))
            ):
                state["weights_in"] = "model" if is_best else "file"
                if is_best:
                    (directory / self._file_name).unlink(missing_ok=True)  # left by an earlier run
                    state["weights_checksums"] = {
                        name: _compute_checksum(directory / name) for name in _list_weight_files(directory)
                    }
                else:
                    self._write_best_weights(weights, directory / self._file_name, _get_best_record(state))
        is_best = stopper.communicator.broadcast_object(is_best)
        if is_best_step and stopper.kept and not is_best:  # the Trainer may have renamed the keys
            is_best = has_best_weights(stopper, self._fit.model)
        return state, is_best

    def _save_sharded_state(
        self, trainer: Trainer, directory: Path, is_best_step: bool
    ) -> tuple[StateDict, bool]:
        """Write each rank's shards of the best weights into the checkpoint `directory`, without a gather.

        Return the callback's state, and whether the checkpoint's model has the best weights. `is_best_step`
        is whether the checkpoint is from the step of the best value.
        """
        saved_model = private_api.get_sharded_model_state(trainer) if is_best_step else None
        state = self._fit.get_state_without_weights() | self._shards.save_best(directory, saved_model)
        self._shards.remove_stale_shards(directory, state)
        is_best = state["weights_in"] == IN_MODEL
        return state, is_best or (is_best_step and has_best_weights(self._fit.stopper, self._fit.model))

    def get_final_state(self) -> StateDict:
        """Return the state after `train()`, for `Trainer.save_state()`, which stores only JSON.

        If the best weights were restored, `save_model()` writes them, so the state refers to its files.
        """
        if isinstance(self._fit.stopper.saver, MemorySaver):
            state = self._fit.get_state_without_weights()
            return state | ({"weights_in": "model"} if self._fit.has_restored else {"kept": False})
        state = self._fit.state_dict()
        return state | {"saver": {key: value for key, value in state["saver"].items() if key != "weights"}}

    def _write_best_weights(self, weights: Weights, path: Path, record: Record) -> None:
        """Write `weights`, or the saver's if None, to `path`. Link the last file with the same `record`."""
        if self._last_write is not None and self._last_write[0] == record and self._last_write[1].exists():
            link_or_copy(self._last_write[1], path)
        else:
            saver = FileSaver(path, if_exists="overwrite")
            saver.attach(TORCH_FORMAT)
            saver.save(weights or self._fit.stopper.view_weights(), record)
        self._last_write = (record, path)

    def load_state(self, state: StateDict, directory: Path, model: Model) -> None:
        """Resume the run from `state` and the best weights in `directory`. All ranks must call this."""
        if is_sharded_state(state):
            self._shards.load_best(state, directory, model, FSDP_MODEL_LOCATION)
            return
        stopper = self._fit.stopper
        live_weights = stopper.binding.capture(model) if state.get("weights_in") == "model" else None
        with stopper.communicator.synchronize_errors(SyncPoint.LOAD_STATE_DICT):
            if stopper.communicator.is_rank_zero and "weights_in" in state:
                weights = self._read_best_weights(state, directory, live_weights)
                state = {**state, "saver": {**state["saver"], "weights": weights}}
            elif stopper.communicator.is_rank_zero and state.get("file") and not self._fit.options.has_saver:
                state = _migrate_release_0_1_state(state, directory)
        self._fit.load_state_dict(state)

    def _read_best_weights(self, state: StateDict, directory: Path, live_weights: Weights) -> Weights:
        """Return the best weights from the checkpoint `directory`, verified against the stored `state`.

        If `live_weights`, the model's state dict, is given, read its keys from the Trainer's model files.
        Otherwise read `best-<monitor>.pt`. Raise `CheckpointError` if a file is missing or does not match.

        For a finished run, return unsharded `live_weights` as they are: the Trainer has loaded them from
        `directory`, and the initial evaluation verifies them.
        """
        if state.get("expected_start") is None:
            # After Ctrl-C, `save_state()` writes the last checkpoint's state to that checkpoint's parent.
            directory = Path(get_last_checkpoint(directory) or directory)  # type: ignore[no-untyped-call]
        elif live_weights is not None and not get_layouts(live_weights):
            return live_weights
        if live_weights is not None:
            checksums = state.get("weights_checksums", {})  # absent up to release 0.4.0
            _verify_checksums(directory, checksums)
            file_names = list(checksums) or _list_weight_files(directory)
            if (weights := _read_model_files(get_local_shards(live_weights), directory, file_names)) is None:
                raise CheckpointError(
                    f"cannot resume: {directory} lacks some of this model's best weights. Resume with the "
                    "model that saved this checkpoint"
                )
            return weights
        if not (path := directory / self._file_name).exists():
            raise CheckpointError(
                f"cannot resume: {path}, the best weights, is missing. Restore the file, or resume "
                "from another checkpoint"
            )
        weights, record = read_checkpoint(path, TORCH_FORMAT)
        if record != _get_best_record(state):
            raise CheckpointError(
                f"cannot resume: {path} belongs to another run. Restore the original file, or resume from "
                "another checkpoint"
            )
        return weights


def _get_best_record(state: StateDict) -> Record:
    """Return the best value, its step and the mode in the callback's `state` as a `Record`."""
    return Record(state["best"], state["best_step"], state["mode"], True)


def _list_weight_files(directory: Path) -> list[str]:
    """Return the paths of a checkpoint's model and adapter files, relative to `directory`."""
    paths = [*directory.glob("*model*.safetensors"), *directory.glob("*/adapter_model.safetensors")]
    return [path.relative_to(directory).as_posix() for path in sorted(paths)]


def _compute_checksum(path: Path) -> int | None:
    """Return the CRC-32 of the tensors in a safetensors file, or None if it is missing or corrupt."""
    try:
        tensors = load_file(path)
    except FileNotFoundError, SafetensorError:
        return None
    checksum = 0
    for name, tensor in sorted(tensors.items()):
        checksum = zlib.crc32(name.encode(), checksum)
        checksum = zlib.crc32(tensor.reshape(-1).view(torch.uint8).numpy().data, checksum)
    return checksum


def _verify_checksums(directory: Path, checksums: Mapping[str, int]) -> None:
    """Raise `CheckpointError` if a file in `directory` lacks the CRC-32 that `checksums` has for its name."""
    for name, expected in checksums.items():
        if _compute_checksum(directory / name) != expected:
            raise CheckpointError(
                f"cannot resume: {directory / name} held the best weights, but is missing or does not match "
                "its stored checksum. Restore the original file, or load the model and call train() without "
                "resume_from_checkpoint"
            )


def _read_model_files(template: Weights, directory: Path, file_names: list[str]) -> Weights:
    """Read the Trainer's saved tensors under the keys of `template`, or return None if any is missing.

    The files hold tied weights only once, so the tensors are matched by their identity in `template`.
    """
    tensors_by_identity = {}
    with suppress(KeyError, SafetensorError):
        for file in map(directory.joinpath, file_names):
            tensors = {key.removeprefix(PEFT_PREFIX): value for key, value in load_file(file).items()}
            adapter = "default" if file.parent == directory else file.parent.name
            for key, value in template.items():
                name = key.removeprefix(PEFT_PREFIX)
                if file.name.startswith("adapter"):  # PEFT omits these parts of a key
                    parts = name.split(".")
                    name = ".".join(part for part in parts if part not in (adapter, "modules_to_save"))
                if name in tensors:
                    tensors_by_identity[COPIER.get_identity(value) or key] = tensors[name]
        return map_leaves(
            lambda path, leaf: tensors_by_identity[COPIER.get_identity(leaf) or path[0]], template
        )
    return None


def _migrate_release_0_1_state(state: StateDict, directory: Path) -> StateDict:
    """Convert a state of release 0.1 to the current format, including its best weights.

    That release kept one file in `output_dir`, which may since have been moved or given a numeric suffix.
    """
    stored_path = Path(state["file"])
    if not state["kept"]:
        return state
    for search_directory in (directory.parent, stored_path.parent, directory):
        for path in sorted(search_directory.glob(f"{stored_path.stem}*.pt")):
            with tempfile.TemporaryDirectory() as temporary_directory, suppress(CheckpointError):
                temporary_path = Path(temporary_directory, "best.pt")
                link_or_copy(path, temporary_path)  # the original's directory may be read-only
                stopper = EarlyStopping(None, temporary_path, mode=state["mode"], distributed=False)
                stopper.load_state_dict(state)
                epoch = state["best_epoch"] if stopper.best_step == state["best_step"] else None
                return {**stopper.state_dict(), "saver": {"weights": stopper.load()}, "best_epoch": epoch}
    raise CheckpointError(
        f"cannot resume: this run's {stored_path.name} is not in {directory.parent} or "
        f"{stored_path.parent}. Move the file to one of these directories"
    )
