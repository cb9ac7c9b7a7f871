"""Early stopping for torch loops, on one process or many."""

from stopwatch_es._errors import require_extra
from stopwatch_es._pickling import set_public_module

with require_extra("torch"):
    from .binding import restore
    from .formats import SafetensorsSaver
    from .stopper import EarlyStopping

__all__ = ["EarlyStopping", "SafetensorsSaver", "restore"]
set_public_module(__name__)
