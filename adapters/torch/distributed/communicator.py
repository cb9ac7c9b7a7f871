"""The collectives with which the ranks of a process group reach the same decision."""

import math
import statistics
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from typing import override

from stopwatch_es.adapt.binding import Model
from stopwatch_es.adapt.communicator import Communicator, RankEvaluation, SyncPoint
from stopwatch_es.weights.tree import Weights

from ..fingerprints import Fingerprint
from ..module_capture import is_flat_parameter, is_sharded
from ..stateful import get_parameters
from ..zero3 import get_partition_count, is_zero3_parameter
from .connection import SAME_CALLS_HINT, Connection


class ProcessGroupCommunicator(Communicator):
    """The collectives of the ranks on `connection`."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self.is_rank_zero = connection.rank == 0

    @override
    def synchronize_errors(self, sync_point: SyncPoint) -> AbstractContextManager[object]:
        return self._connection.synchronize_errors(sync_point)

    @override
    def reduce_evaluation(self, make_evaluation: Callable[[], RankEvaluation]) -> RankEvaluation:
        """Return this rank's evaluation, with the mean of the ranks' values and the step of rank 0."""
        with self._connection.synchronize_errors(SyncPoint.SHOULD_STOP) as rows:
            evaluation = make_evaluation()
            mismatch = evaluation.find_mismatch()
            rows += [
                evaluation.value is not None,
                evaluation.value or 0.0,
                *map(float, evaluation[1:4]),
                bool(mismatch),
            ]
        _, _, steps, counts, has_model, mismatches = zip(*rows, strict=True)
        if len(set(counts)) > 1:
            raise RuntimeError(
                f"the ranks' stoppers have observed different numbers of values: {list(map(int, counts))}. "
                f"{SAME_CALLS_HINT}"
            )
        if len(set(has_model)) > 1:
            raise ValueError("some ranks passed a model to should_stop() and others did not; pass it on all")
        values = [value for has_value, value, *_ in rows if has_value]
        if any(mismatches):
            mismatch = mismatch or "the model does not match in another process"
        return evaluation._replace(
            value=_compute_mean(values), step=int(steps[0]), find_mismatch=lambda: mismatch
        )

    @override
    def reduce_any(self, flag: bool) -> bool:
        with self._connection.synchronize_errors(SyncPoint.VALIDATION) as rows:
            rows.append(flag)
        return any(row[0] for row in rows)

    @override
    def broadcast_object[Message](self, message: Message) -> Message:
        return self._connection.broadcast_object(message)

    @override
    def capture_weights(self, get_weights: Callable[[], Weights], model: Model) -> Weights:
        """Return `get_weights()`, and raise if the ranks' unsharded parameters differ."""
        with self._connection.synchronize_errors(SyncPoint.SHOULD_STOP) as rows:
            weights = get_weights()
            parameters = get_parameters(model)
            self._check_partition_counts(parameters)
            replicated = [
                parameter
                for parameter in parameters
                if not (is_sharded(parameter) or is_flat_parameter(parameter))
            ]
            rows += Fingerprint(replicated).compute_weighted_sum()
        first_total, first_scale = rows[0]
        if not all(abs(total - first_total) <= 1e-7 * max(scale, first_scale) for total, scale in rows):
            raise ValueError(
                "the ranks have different parameters, and a restore would give rank 0's to all. For "
                "independent models, pass distributed=False or a group=; for a manually sharded one, pass no "
                "model or, to a callback, restore_best_weights=False"
            )
        return weights

    def _check_partition_counts(self, parameters: Iterable[object]) -> None:
        """Raise unless ZeRO-3 has partitioned its `parameters` over all ranks.

        Under tensor or expert parallelism, each subgroup has other values under the same key.
        """
        for count in map(get_partition_count, filter(is_zero3_parameter, parameters)):
            if count != self._connection.size:
                raise ValueError(
                    f"ZeRO-3 has partitioned a parameter over {count} of the ranks, but the stopper's group "
                    f"has {self._connection.size}. For independent models, pass each one's ranks as group=; "
                    "under tensor or expert parallelism, pass no model or, to a callback, "
                    "restore_best_weights=False"
                )


def _compute_mean(values: list[float]) -> float | None:
    """Return the mean of `values`, NaN or an infinity if any is not finite, or None if there are none."""
    if not values:
        return None
    if not all(map(math.isfinite, values)):
        return sum(values)
    return statistics.mean(values)  # exact: it cannot overflow, and equal values give that same value
