"""Early stopping that keeps the true best weights, in any training loop.

`_rule.py` decides, `_monitor.py` binds each decision to a saver, and `_state_dict.py` stores the state.
"""

import sys

from ._errors import CheckpointError, NoCheckpointError
from ._migration import RemovedModuleFinder
from ._monitor import Monitor
from ._pickling import set_public_module
from ._rule import Reason
from .report.replay import replay
from .savers.base import Saver
from .savers.file import FileSaver
from .savers.memory import MemorySaver
from .savers.top_k import TopKSaver
from .storage.checkpoint_file import describe
from .storage.format import Format
from .storage.record import Record

__version__ = "0.5.0"

__all__ = [
    "CheckpointError",
    "FileSaver",
    "Format",
    "MemorySaver",
    "Monitor",
    "NoCheckpointError",
    "Reason",
    "Record",
    "Saver",
    "TopKSaver",
    "describe",
    "replay",
]
set_public_module(__name__)
sys.meta_path.append(RemovedModuleFinder())
