"""Collectives between the ranks of a process group.

They run on a separate gloo group, whatever the user's backend. So they need no GPU, they have their own
timeout, and a call on only one rank cannot be paired with another rank's gradient reduction.
"""

import atexit
import pickle
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, cast
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist

from stopwatch_es import NoCheckpointError
from stopwatch_es.adapt.communicator import SyncPoint

_gloo_groups: WeakKeyDictionary[Any, dict[timedelta, Any]] = WeakKeyDictionary()
# A group can outlive destroy_process_group(), and a gloo thread that is still running when the interpreter
# shuts down aborts the process. Dropping a connection joins its threads.
atexit.register(_gloo_groups.clear)

SYNC_POINTS = list(SyncPoint)
MAX_PAYLOAD_LENGTH = 6  # the numbers that a rank can add to `synchronize_errors`
SAME_CALLS_HINT = (
    "Every rank must make the same calls; for code that runs on one rank only, pass distributed=False."
)


class Connection:
    """A gloo connection between the ranks of `group`, or of the default group if that is None."""

    def __init__(self, group: dist.ProcessGroup | None, timeout: timedelta) -> None:
        self._group = group
        self._timeout = timeout
        self.rank = dist.get_rank(group)
        self.size = dist.get_world_size(group)
        if self.rank < 0:
            raise ValueError(
                f"rank {dist.get_rank()} is not a member of the stopper's group; use the stopper only on the "
                "ranks of group="
            )

    def _run_collective(self, collective: Callable[[dist.ProcessGroup], dist.Work]) -> None:
        """Run `collective` on the gloo group, which is created on first use, and wait for it."""
        if not dist.is_initialized():
            raise NoCheckpointError("the process group is gone; call this before destroy_process_group()")
        group: Any = dist.group.WORLD if self._group is None else self._group
        gloo_groups = _gloo_groups.setdefault(group, {})
        try:
            if self._timeout not in gloo_groups:
                prefix = f"stopwatch_es/{self._timeout}"
                store = dist.PrefixStore(prefix, group.get_group_store())  # type: ignore[attr-defined]
                gloo_groups[self._timeout] = dist.ProcessGroupGloo(store, self.rank, self.size, self._timeout)
            collective(gloo_groups[self._timeout]).wait()
        except RuntimeError as error:
            raise RuntimeError(
                f"rank {self.rank} got no answer from the other ranks: one has died, or did not join within "
                f"timeout={self._timeout.total_seconds():g} seconds. {SAME_CALLS_HINT}"
            ) from error

    @contextmanager
    def synchronize_errors(self, sync_point: SyncPoint) -> Iterator[list[Any]]:
        """Return a context manager that re-raises any rank's exception from its body on all ranks.

        Its exit runs one all-gather, and raises if the ranks passed different `sync_point` labels. Numbers
        that the caller appends to the yielded list are then replaced by one such list from each rank.
        """
        payload: list[Any] = []
        local_error = None
        try:
            yield payload
        except Exception as error:
            local_error = error
        row = [
            SYNC_POINTS.index(sync_point),
            local_error is not None,
            *payload,
            *[0] * (MAX_PAYLOAD_LENGTH - len(payload)),
        ]
        local_row = torch.tensor(row, dtype=torch.float64, device="cpu")
        gathered_rows = local_row.new_empty(self.size, len(row))
        self._run_collective(lambda gloo_group: gloo_group.allgather([list(gathered_rows)], [local_row]))
        rows = gathered_rows.tolist()
        if len(sync_point_names := {SYNC_POINTS[int(row[0])].value for row in rows}) > 1:
            raise RuntimeError(
                f"the ranks are at different points: {', '.join(sorted(sync_point_names))}. {SAME_CALLS_HINT}"
            )
        if failed_ranks := [rank for rank, row in enumerate(rows) if row[1]]:
            portable_error: Any = local_error and _get_portable_error(local_error)
            error_type, message = self.broadcast_object(portable_error, failed_ranks[0])
            raise local_error or error_type(f"on rank {failed_ranks[0]}: {message}")
        payload[:] = [row[2 : 2 + len(payload)] for row in rows]

    def broadcast(self, tensor: torch.Tensor, source_rank: int = 0) -> None:
        """Fill a contiguous CPU `tensor` of any dtype with the values that it has on `source_rank`."""
        if tensor.numel():
            # A tensor of one element counts as contiguous whatever its stride, which `view` would reject.
            data = tensor.detach().as_strided((tensor.numel(),), (1,)).view(torch.uint8)
            self._run_collective(lambda gloo_group: gloo_group.broadcast(data, source_rank))

    def gather(self, shard: torch.Tensor, shard_sizes: list[int]) -> torch.Tensor:
        """Return the concatenation of each rank's one-dimensional `shard` on rank 0, in host memory.

        `shard_sizes` has the number of elements on each rank. The other ranks receive an empty tensor.
        """
        received_sizes = [size * shard.itemsize if self.rank == 0 else 0 for size in shard_sizes]
        sent_sizes = [shard.nbytes] + [0] * (self.size - 1)
        result = torch.empty(sum(received_sizes) // shard.itemsize, dtype=shard.dtype, device="cpu")
        received, sent = result.view(torch.uint8), shard.cpu().view(torch.uint8)
        self._run_collective(
            lambda gloo_group: gloo_group.alltoall_base(received, sent, received_sizes, sent_sizes)
        )
        return result

    def broadcast_object[Message](self, message: Message, source_rank: int = 0) -> Message:
        """Return the `message` of `source_rank` on every rank."""
        data = bytearray(pickle.dumps(message) if self.rank == source_rank else b"")
        size = torch.tensor([len(data)], device="cpu")
        self.broadcast(size, source_rank)
        data = data or bytearray(int(size))
        self.broadcast(torch.frombuffer(data, dtype=torch.uint8), source_rank)
        return message if self.rank == source_rank else cast("Message", pickle.loads(data))


def _get_portable_error(error: Exception) -> tuple[type[Exception], str]:
    """Return the closest base class of `error` that any rank can build from a message, and its message."""
    for error_type in type(error).__mro__:
        if error_type.__module__.startswith(("builtins", "stopwatch_es")) and not issubclass(
            error_type, UnicodeError
        ):
            break
    return RuntimeError if error_type is Exception else error_type, str(error)
