"""Early stopping as a callback of the transformers Trainer."""

from stopwatch_es._errors import require_extra
from stopwatch_es._pickling import set_public_module

with require_extra("transformers"):
    from .callback import EarlyStopping
    from .drop_in import EarlyStoppingCallback

__all__ = ["EarlyStopping", "EarlyStoppingCallback"]
set_public_module(__name__)
