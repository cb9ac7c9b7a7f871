"""Early stopping as a Lightning callback, under `lightning`, `pytorch_lightning` or both."""

from stopwatch_es._errors import require_extra
from stopwatch_es._pickling import set_public_module

with require_extra("lightning"):
    from .callback import EarlyStopping

__all__ = ["EarlyStopping"]
set_public_module(__name__)
