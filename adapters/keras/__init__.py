"""Early stopping as a Keras 3 callback, on any backend."""

from stopwatch_es._errors import require_extra
from stopwatch_es._pickling import set_public_module

with require_extra("keras"):
    from .binding import KerasBinding, restore
    from .callback import EarlyStopping
    from .saver import KerasSaver

__all__ = ["EarlyStopping", "KerasBinding", "KerasSaver", "restore"]
set_public_module(__name__)
