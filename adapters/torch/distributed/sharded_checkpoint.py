"""Stores the best weights in a framework's sharded checkpoint, without a gather.

Each rank writes its shards into a `torch.distributed.checkpoint` (DCP) directory inside the checkpoint, which
any number of ranks can read. DCP pickles its metadata and has no checksums, like the checkpoint around it.
"""

import os
import pickle
import re
import shutil
import warnings
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn

from stopwatch_es import CheckpointError, Record
from stopwatch_es._state_dict import StateDict, StoredState
from stopwatch_es.adapt import Fit, Stopper
from stopwatch_es.adapt.communicator import SyncPoint
from stopwatch_es.weights.tree import Weights

from ..copy_plan import is_dense
from ..formats import COPIER
from ..module_capture import METADATA_KEY, capture_module
from ..stateful import read_excluded_keys
from .flat_shards import FlatLayout
from .saver import DistributedSaver
from .shards import Layouts, get_layouts, get_local_shards

# The values of the stored key `weights_in`.
IN_OWN_DIRECTORY = "shards"
IN_MODEL = "model_shards"
RECORD_KEY = "stopwatch_es.record"


class ModelLocation(NamedTuple):
    """Where a framework's checkpoint stores its model in DCP's format."""

    subdirectory: str
    key_prefix: str


def is_sharded_state(state: StoredState) -> bool:
    """Return whether the best weights of `state` must be read from its sharded checkpoint."""
    return state.get("weights_in") in (IN_OWN_DIRECTORY, IN_MODEL)


def can_save_shards(stopper: Stopper) -> bool:
    """Return whether each rank of the job stores its own shards of the best weights, as dense tensors.

    Only then can `torch.distributed.checkpoint` write them without a gather or a pickle.
    """
    saver = stopper.active_saver
    if not (isinstance(saver, DistributedSaver) and saver.layouts and torch.distributed.is_initialized()):
        return False
    group = getattr(stopper, "group", None)
    has_all_ranks = torch.distributed.get_world_size(group) == torch.distributed.get_world_size()
    return has_all_ranks and all(map(is_dense, saver.view_shards().values()))


def has_best_weights(stopper: Stopper, model: nn.Module) -> bool:
    """Return whether the weights of `model` equal the best weights. All ranks must call this."""
    live_weights = stopper.binding.capture(model)
    saver, communicator = stopper.active_saver, stopper.communicator
    if not (isinstance(saver, DistributedSaver) and (layouts := get_layouts(live_weights))):
        is_equal = communicator.is_rank_zero and COPIER.is_equal(stopper.view_weights(), live_weights)
        return communicator.broadcast_object(is_equal)
    if saver.layouts:
        best_shards = saver.view_shards()
    else:
        best_shards = get_local_shards(saver.fetch_weights(model, is_read_only=True))
    live_shards = get_local_shards(live_weights)
    if not communicator.is_rank_zero:  # a restore uses the unsharded entries of rank 0
        best_shards, live_shards = (
            {key: shards.get(key) for key, *_ in layouts} for shards in (best_shards, live_shards)
        )
    return not communicator.reduce_any(not COPIER.is_equal(best_shards, live_shards))


class ShardedCheckpoints:
    """Saves one fit's best shards into checkpoints, and loads them. All ranks must make each call."""

    def __init__(self, fit: Fit) -> None:
        self._fit = fit
        self._record: Record | None = None
        self._directories: list[Path] = []  # that have been given the weights of `_record`

    def save_best(self, checkpoint_directory: Path, saved_model: Mapping[str, object] | None) -> StateDict:
        """Write each rank's shards of the best weights into a subdirectory of `checkpoint_directory`.

        Write nothing if `saved_model` already equals them. Call it only if `can_save_shards` returns True.

        Args:
            checkpoint_directory: The framework's checkpoint, which need not exist yet.
            saved_model: The state dict that the framework saves there with DCP, or None if it is unknown.

        Returns:
            The entries to add to the callback's state, as strict JSON.
        """
        stopper: Any = self._fit.stopper
        saver: DistributedSaver = stopper.active_saver
        excluded_keys = sorted(read_excluded_keys(saver.view_shards())[None])
        entries: StateDict = {"left_out": excluded_keys} if excluded_keys else {}
        if saved_model is not None and self._is_best_in_model(saver, saved_model):
            return entries | {"weights_in": IN_MODEL}

        record = Record(stopper.best, stopper.best_step, stopper.mode, True)
        directory = self._get_directory(checkpoint_directory, record.step)
        if record != self._record:
            self._record, self._directories = record, []
        with stopper.communicator.synchronize_errors(SyncPoint.STATE_DICT):
            is_linked = stopper.communicator.is_rank_zero and self._link_or_clear(directory)
        if not stopper.communicator.broadcast_object(is_linked):
            _write_shards(directory, saver, record)
        self._directories = [directory, *(path for path in self._directories if path != directory)]
        return entries | {"weights_in": IN_OWN_DIRECTORY}

    def remove_stale_shards(self, checkpoint_directory: Path, state: StoredState) -> None:
        """On rank 0, delete the checkpoint's best-weights directories that `state` does not refer to."""
        if not (self._fit.stopper.communicator.is_rank_zero and checkpoint_directory.is_dir()):
            return
        current_step = state["best_step"] if state.get("weights_in") == IN_OWN_DIRECTORY else None
        for path in checkpoint_directory.iterdir():
            match = re.fullmatch(rf"best-{re.escape(self._fit.file_name)}-step(-?\d+)", path.name)
            if match and int(match[1]) != current_step:
                shutil.rmtree(path)

    def _get_directory(self, checkpoint_directory: Path, step: int) -> Path:
        """Return the subdirectory of `checkpoint_directory` for the best weights saved at `step`."""
        return checkpoint_directory.absolute() / f"best-{self._fit.file_name}-step{step}"

    def _is_best_in_model(self, saver: DistributedSaver, saved_model: Mapping[str, object]) -> bool:
        """Return whether the state dict `saved_model` equals the best weights of `saver` on all ranks."""
        communicator = self._fit.stopper.communicator
        best_shards = saver.view_shards()
        saved = {key: saved_model.get(key) for key in best_shards}
        saved_shards = get_local_shards(saved)
        sharded_keys = [key for key in best_shards if (key,) in saver.layouts]
        is_equal = get_layouts(saved) == saver.layouts and all(
            COPIER.is_equal(best_shards[key], saved_shards[key]) for key in reversed(sharded_keys)
        )
        if communicator.reduce_any(not is_equal):
            return False
        other_keys = [key for key in best_shards if (key,) not in saver.layouts]
        expected = communicator.broadcast_object([_compute_checksum(best_shards[key]) for key in other_keys])
        return not communicator.reduce_any(expected != [_compute_checksum(saved[key]) for key in other_keys])

    def _link_or_clear(self, directory: Path) -> bool:
        """Hard-link an earlier checkpoint's files of the best weights into `directory`, and return True.

        If that is impossible, delete `directory` and return False: `torch.distributed.checkpoint` writes in
        place, which would modify other checkpoints that link to its files.
        """
        self._directories = list(filter(_is_complete, self._directories))
        if directory in self._directories:
            return True
        if directory.exists():
            shutil.rmtree(directory)
        if not self._directories:
            return False
        try:
            shutil.copytree(self._directories[0], directory, copy_function=os.link)
        except OSError:  # the file system has no hard links
            shutil.rmtree(directory, ignore_errors=True)
            return False
        return True

    def load_best(
        self, state: StoredState, checkpoint_directory: Path, model: nn.Module, location: ModelLocation
    ) -> None:
        """Load the callback's `state` and the best weights from `checkpoint_directory` into the fit.

        The weights are sharded as `model` is now. `location` says where the checkpoint stores its own model,
        which is read if it has the best weights.
        """
        stopper = self._fit.stopper
        record = Record(state["best"], state["best_step"], state["mode"], True)
        directory = self._get_directory(checkpoint_directory, record.step)
        template = _capture_template(model, state.get("left_out", []))
        layouts = get_layouts(template)
        with stopper.communicator.synchronize_errors(SyncPoint.LOAD_STATE_DICT):
            shards = stopper.stage_weights(template)
            is_reader = bool(layouts) or stopper.communicator.is_rank_zero
            if is_reader and state["weights_in"] == IN_MODEL:
                model_directory = checkpoint_directory / location.subdirectory
                _read_shards(model_directory, shards, layouts, location.key_prefix)
            elif is_reader:
                _verify_record(directory, record)
                _read_shards(directory, shards, layouts)
        self._fit.load_state_dict({**state, "saver": {"weights": {} if layouts else shards}})
        if layouts:
            stopper.active_saver.save(shards, record)
        self._record = record
        self._directories = [directory] if state["weights_in"] == IN_OWN_DIRECTORY else []


def _capture_template(model: nn.Module, excluded_keys: list[str]) -> Weights:
    """Return the live weights of `model` without `excluded_keys`, which were frozen at the best step."""
    template = capture_module(model, trainable_only=False)
    for key in excluded_keys:
        template.pop(key, None)
    if excluded_keys:
        template._metadata[METADATA_KEY] = {"left_out": list(excluded_keys)}
    return template


def _compute_checksum(leaf: object) -> tuple[object, ...] | None:
    """Return the dtype, shape and CRC-32 of a dense tensor, or None for any other leaf."""
    if not is_dense(leaf):
        return None
    tensor = leaf.detach().cpu().resolve_conj().resolve_neg().contiguous()
    data = tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8)
    return str(leaf.dtype), tuple(leaf.shape), zlib.crc32(data.numpy().data)


def _encode_record(record: Record) -> torch.Tensor:
    """Return the metric value and the step of `record` as a float64 tensor of two elements."""
    return torch.tensor([record.value, record.step], dtype=torch.float64, device="cpu")


def _wrap_shards(shards: Weights, layouts: Layouts) -> dict[str, Any]:
    """Return `shards` as CPU tensors that carry their `layouts`, for `torch.distributed.checkpoint`.

    For a mesh of accelerators, the results are copies.
    """
    entries = dict(shards)
    for key, shard in shards.items():
        if isinstance(layout := layouts.get((key,)), FlatLayout):
            entries[key] = _wrap_flat_shard(shard, layout)
        elif layout is not None:
            entries[key] = layout.wrap_shard(shard).cpu()
    return entries


def _wrap_flat_shard(shard: torch.Tensor, layout: FlatLayout) -> Any:
    """Return a view of `shard` that implements DCP's `CheckpointableTensor` for the flattened tensor."""
    entry: Any = shard.detach()
    entry.global_shape = (layout.shape.numel(),)
    # DCP deduplicates by offset. An empty shard starts at the tensor's end, so it replaces no other.
    entry.global_offsets = ((layout.get_range().start,),)
    entry.local_offsets = ((0,),)
    entry.local_sizes = (tuple(shard.shape),)
    return entry


def _write_shards(directory: Path, saver: DistributedSaver, record: Record) -> None:
    """Write each rank's shards of the best weights, and the value and step of `record`, to `directory`."""
    from torch.distributed.checkpoint.default_planner import DefaultSavePlanner
    from torch.distributed.checkpoint.filesystem import FileSystemWriter
    from torch.distributed.checkpoint.state_dict_saver import save

    saver.flush()  # the copies that `_wrap_shards` and DCP may make replace the spare buffer
    entries = _wrap_shards(saver.view_shards(), saver.layouts) | {RECORD_KEY: _encode_record(record)}
    planner = DefaultSavePlanner(dedup_save_to_lowest_rank=True)  # the buffers must be those of rank 0
    save(entries, storage_writer=FileSystemWriter(directory), planner=planner)


def _is_complete(directory: Path) -> bool:
    """Return whether every file that the distributed checkpoint in `directory` lists exists."""
    from torch.distributed.checkpoint.filesystem import FileSystemReader

    try:
        metadata = FileSystemReader(directory).read_metadata()
    except OSError, EOFError, pickle.UnpicklingError:
        return False
    names = {chunk.relative_path for chunk in metadata.storage_data.values()}
    return all((directory / name).is_file() for name in names)


def _read_entries(directory: Path, entries: dict[str, Any]) -> None:
    """Read the tensors of `entries` in place from the distributed checkpoint in `directory`."""
    from torch.distributed.checkpoint.api import CheckpointException
    from torch.distributed.checkpoint.filesystem import FileSystemReader
    from torch.distributed.checkpoint.state_dict_loader import load

    if not _is_complete(directory):
        raise CheckpointError(
            f"cannot resume: {directory}, the best weights, is missing or incomplete. Restore the directory, "
            "or resume from another checkpoint"
        )
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch.distributed is disabled")
            load(entries, storage_reader=FileSystemReader(directory), no_dist=True)
    except CheckpointException as error:  # not a subclass of Exception
        cause, _ = next(iter(error.failures.values()))
        raise CheckpointError(
            f"cannot resume: the best weights in {directory} are corrupt or do not match the model: {cause}"
        ) from error


def _verify_record(directory: Path, record: Record) -> None:
    """Raise `CheckpointError` if the metric value and step in `directory` differ from those of `record`."""
    stored_record = torch.zeros(2, dtype=torch.float64, device="cpu")
    _read_entries(directory, {RECORD_KEY: stored_record})
    if not torch.equal(stored_record, _encode_record(record)):
        raise CheckpointError(
            f"cannot resume: {directory} belongs to another run. Restore the original directory, or resume "
            "from another checkpoint"
        )


def _read_shards(directory: Path, shards: Weights, layouts: Layouts, key_prefix: str = "") -> None:
    """Read this rank's `shards` in place from `directory`, whose keys start with `key_prefix`.

    `layouts` describes `shards`, and may differ from the sharding that was written.
    """
    entries = _wrap_shards(shards, layouts)
    _read_entries(directory, {key_prefix + key: entry for key, entry in entries.items()})
    for key, entry in get_local_shards(entries).items():
        if entry.data_ptr() != shards[key].data_ptr():
            shards[key].copy_(entry)
