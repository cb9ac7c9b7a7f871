"""The collective operations of the processes that stop together."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from enum import Enum
from typing import NamedTuple

from .._checks import check_real
from ..weights.tree import Weights
from .binding import Model


class SyncPoint(Enum):
    """The call that a collective operation belongs to, so that ranks in different calls detect it."""

    SHOULD_STOP = "should_stop()"
    VALIDATION = "the end of a validation"
    LOAD = "load() or restore()"
    STATE_DICT = "state_dict()"
    LOAD_STATE_DICT = "load_state_dict()"
    END = "the end of the run"


class RankEvaluation(NamedTuple):
    """One rank's part of an evaluation."""

    value: float | None
    step: int
    evaluation_count: int
    has_model: bool
    find_mismatch: Callable[[], str | None]  # lazy, since a new best does not need it

    def get_value(self) -> float:
        """Return the metric `value` as a float, or raise `TypeError` if it is None."""
        return check_real("value", self.value)


class Communicator:
    """The collectives of a single process. In a subclass for several ranks, all must make the same calls."""

    is_rank_zero = True
    """Whether this process prints, and stores the state."""

    def synchronize_errors(self, sync_point: SyncPoint) -> AbstractContextManager[object]:
        """Return a context manager that raises an error from any rank's `with` body on all ranks.

        `sync_point` names the calling operation, so that ranks in different operations raise too.
        """
        return nullcontext()

    def reduce_evaluation(self, make_evaluation: Callable[[], RankEvaluation]) -> RankEvaluation:
        """Return this rank's `make_evaluation()`, with the mean value of all ranks and rank zero's step."""
        return make_evaluation()

    def reduce_any(self, flag: bool) -> bool:
        """Return whether `flag` is True on any rank."""
        return flag

    def broadcast_object[Message](self, message: Message) -> Message:
        """Return rank zero's `message` on all ranks."""
        return message

    def capture_weights(self, get_weights: Callable[[], Weights], model: Model) -> Weights:
        """Return `get_weights()`, or raise if the ranks' copies of `model` have different parameters."""
        return get_weights()
