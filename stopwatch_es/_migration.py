"""Loads the pickles of releases 0.3.0 and 0.4.0, which hold private classes and their attributes.

`pickle` imports each class by its old path. So an import of a removed module succeeds, but yields only
placeholders that collect stored data. No old import works through them.
"""

from importlib import import_module
from importlib.machinery import ModuleSpec
from types import ModuleType, SimpleNamespace
from typing import Any, override

from ._pickling import PACKAGE, PickleState
from ._state_dict import dump_state
from .storage.record import Record
from .weights.tree import map_leaves

REMOVED_MODULES = """
    weights.like savers.files savers.npz savers.saver savers.stored savers.writer
    adapt.marks adapt.team adapt.validation adapt.weak
    adapters.torch.files adapters.torch.samples adapters.torch.distributed.ranks
    adapters.torch.distributed.group_saver
    adapters.keras.files adapters.keras.hooks adapters.lightning.afterwards adapters.lightning.hooks
    adapters.transformers.hooks adapters.transformers.look_alike
"""
MOVED_CLASSES = {
    "Saver",
    "FileSaver",
    "TopKSaver",
    "SafetensorsSaver",
    "KerasSaver",
    "EarlyStopping",
    "EarlyStoppingCallback",
}
LIBRARY_BY_LEAF_SPEC = {"Home": None, "_NumpyHome": "numpy", "_JaxHome": "jax", "_TorchHome": "torch"}
METADATA_KEYS = ("format", "run", "serial", "mode", "value", "step", "crc")
FIT_STATE_KEYS = ("judged_at", "best_epoch", "best_metrics", "saw_swap", "definition", "awaits_start")

# For each class or module, the old attributes that are now keys of its pickle state, as `attribute:key`.
# An attribute without a key is dropped. Any that is not listed belongs to a user's subclass.
ATTRIBUTES = {
    "Saver": "format:format attached:attached like:like",
    "MemorySaver": "_best:weights _record:record _spare",
    "DiskSaver": """_folder:directory _k:k _their_write:write _their_read:read _run:run _stamps:files
        _writer _background _newest""",
    "FileSaver": "path:path _name:unresolved_path _if_exists:if_exists",
    "KerasSaver": "_memory:memory _through",
    "Monitor": """_options:options _saver:saver _expects_weights:expects_weights _state:state _kept:kept
        _history:history _in_block _saving""",
    "Stopper": """binding:binding _path:path_to_save verbose:verbose _distributed:distributed _group:group
        _timeout:timeout _format _team _model _judged _outline _structure _ranks _counted_processes
        _loop_is_known""",
    "Fit": """stopper:stopper monitor:monitor mode_is_open:framework_knows_mode verbose:verbose strict:strict
        judge_start:judge_start has_saver:has_saver steps_are_epochs:steps_are_epochs number:name_suffix
        restore_best_weights:restore_best_weights wish_to_restore:restore_best_weights marks:marks
        _gave_way:restore_disabled resuming:resuming finished:finished should_stop:should_stop
        stopped_epoch:stopped_epoch judged_at:judged_at best_epoch:best_epoch saw_swap:saw_swap running
        validation _validation _model _held _began _judging _has_joined _turn""",
    "Callback": "fit:fit",
    "TorchTrainerCallback": "_given_monitor:monitor _optimizers _place _trainer",
    "adapters.callback": """start_from_epoch:start_from_epoch _reported _weak_model _held_model
        _awaits_first_epoch""",
    "adapters.keras": """_backup _backed_up_epochs _epoch _validated _lacks_validation _data _evaluation
        _had_stopped""",
    "adapters.lightning": """_threshold:divergence_threshold _at_epoch_end:check_on_train_epoch_end
        _rank_zero_only:log_rank_zero_only _owed_epoch:owed_epoch _owed_value:owed_value _stage _before_epoch
        _validated_at _guard _comes_from_validation _best_is_saved _started_at _before_validation _best_path
        _checks_finite _may_swap_first _first_path _older""",
    "adapters.transformers": "_checkpoints _scheduled _due _owes_save _had_stopped _ignored_keys _reported",
}


class StoredObject:
    """A placeholder for an object of a removed class. It has the stored `arguments` and attributes."""

    arguments: tuple[Any, ...]
    write = read = _write = None  # the pickles look these up as bound methods

    def __new__(cls, *arguments: object) -> Any:
        """Return a placeholder that stores `arguments`, or a real `Record` if `cls` stands for that class."""
        if cls.__name__ == "Record":
            return tuple.__new__(Record, arguments)
        placeholder = super().__new__(cls)
        if arguments:
            placeholder.arguments = arguments
        return placeholder

    @override
    def __init_subclass__(cls) -> None:
        """Give the current base classes to a user's subclass that cloudpickle has stored by value."""
        if StoredObject not in cls.__bases__:
            cls.__bases__ = tuple(map(_get_current_class, cls.__bases__))

    def __setstate__(self, attributes: PickleState) -> None:
        """Store `attributes` or, for one of `MOVED_CLASSES`, become that class and migrate them."""
        if (current_class := _get_current_class(type(self))) is type(self):
            vars(self).update(attributes)
        else:
            self.__class__ = current_class
            self.__setstate__(attributes)


def _get_current_class(cls: type) -> Any:
    """Return the public class that `cls` is a placeholder for, or else `cls` itself."""
    if not (issubclass(cls, StoredObject) and cls.__name__ in MOVED_CLASSES):
        return cls
    package = cls.__module__.rpartition(".")[0].removesuffix(".savers")
    return getattr(import_module(package), cls.__name__)


def make_placeholder(module_name: str, name: str) -> type[StoredObject]:
    """Return a `StoredObject` subclass that lets `pickle` load the removed class or function `name`."""
    if name.startswith("__"):
        raise AttributeError(f"module {module_name!r} has no attribute {name!r}")
    return type(name, (StoredObject,), {"__module__": module_name})


class RemovedModuleFinder:
    """An entry of `sys.meta_path` that serves placeholders for the `REMOVED_MODULES`."""

    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        """Return a spec that this finder loads if `name` is in `REMOVED_MODULES`, or else None."""
        package, _, module_name = name.partition(".")
        is_removed = package == PACKAGE and module_name in REMOVED_MODULES.split()
        return ModuleSpec(name, self) if is_removed else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        """Let the import system create an empty module."""

    def exec_module(self, module: ModuleType) -> None:
        """Give `module` a `__getattr__` that returns a `StoredObject` subclass for any name."""
        vars(module)["__getattr__"] = lambda name: make_placeholder(module.__name__, name)


def migrate_attributes(instance: object, attributes: PickleState) -> PickleState | None:
    """Convert the pickled `attributes` of release 0.3 or 0.4 to a state for `instance._set_pickle_state`.

    The converted entries are removed from `attributes`. If no such release wrote them, return None.
    """
    classes = [cls for cls in type(instance).__mro__ if cls.__module__.startswith(PACKAGE)]
    class_names = [cls.__name__ for cls in classes]
    module_names = [cls.__module__.removeprefix(f"{PACKAGE}.") for cls in classes]
    if not _is_from_old_release(attributes):
        return None
    state: PickleState = {"version": 1}
    for entry in " ".join(ATTRIBUTES.get(name, "") for name in class_names + module_names).split():
        attribute, _, key = entry.partition(":")
        if attribute in attributes:
            state[key] = attributes.pop(attribute)
    if "Saver" in class_names:
        return _convert_saver(state)
    if "Monitor" in class_names:
        return _convert_monitor(state)
    if "Fit" in class_names:
        return _convert_fit(state)
    options = ("divergence_threshold", "check_on_train_epoch_end", "owed_epoch", "owed_value")
    return dict.fromkeys(options) | {"log_rank_zero_only": False} | state


def _is_from_old_release(attributes: PickleState) -> bool:
    """Return whether release 0.3 or 0.4 pickled `attributes`, given the classes and names in them."""
    has_placeholder = any(isinstance(value, StoredObject) for value in attributes.values())
    return has_placeholder or not attributes.keys().isdisjoint(["_in_block", "_given_monitor"])


def _convert_saver(state: PickleState) -> PickleState:
    """Convert a `Saver`'s state from a 0.3 or 0.4 pickle to the form that `_set_pickle_state` reads."""

    def convert_leaf_spec(path: object, leaf: object) -> object:
        """Convert an old pickle's description of one array to a namespace. Return other leaves as is."""
        if not isinstance(leaf, StoredObject):
            return leaf
        return SimpleNamespace(library=LIBRARY_BY_LEAF_SPEC[type(leaf).__name__], **vars(leaf))

    state = {
        "format": None,
        "attached": False,
        "like": None,
        "write": None,
        "read": None,
        "record": None,
    } | state
    if isinstance(state["format"], StoredObject | None):
        is_torch = type(state["format"]).__name__ == "TorchFormat"
        owner = (
            import_module(f"{PACKAGE}.adapters.torch").EarlyStopping
            if is_torch
            else import_module(PACKAGE).Monitor
        )
        state["format"] = owner.format
    files = [dict(zip(METADATA_KEYS, stamp.arguments, strict=True)) for stamp in state.get("files", ())]
    return state | {
        "like": map_leaves(convert_leaf_spec, state["like"]),
        "weights": state["weights"].weights if state.get("weights") else None,
        "files": [{PACKAGE: 1} | fields for fields in files],
    }


def _convert_monitor(state: PickleState) -> PickleState:
    """Convert a `Monitor`'s state from a 0.3 or 0.4 pickle to the form that `_set_pickle_state` reads."""
    options = state["options"]
    return state | {
        "options": options._asdict(),
        "state": dump_state(options.mode, state["state"], state["kept"], {}),
        "trainable_only": getattr(state.get("binding"), "trainable_only", None),
    }


def _convert_fit(state: PickleState) -> PickleState:
    """Convert a `Fit`'s state from a 0.3 or 0.4 pickle to the form that `_set_pickle_state` reads."""
    if "marks" in state:
        fit_state = dict(zip(FIT_STATE_KEYS, state["marks"].arguments, strict=True))
    else:
        fit_state = {key: state[key] for key in FIT_STATE_KEYS if key in state}
    if state["finished"] and state["restore_best_weights"] is not False:
        fit_state["expected_start"] = state["stopper"].best
    defaults = {"judge_start": False, "steps_are_epochs": False, "name_suffix": "", "restore_disabled": False}
    mode = "auto" if state["framework_knows_mode"] else state["stopper"].mode
    return defaults | state | {"mode": mode, "state": fit_state}
