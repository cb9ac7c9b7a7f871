"""The pickled form of the public classes, which does not depend on their private attributes."""

import sys
from functools import wraps
from typing import Any, override

PACKAGE = "stopwatch_es"  # also the key of an object's own state in its pickle
VERSION = 1

type PickleState = dict[str, Any]


class Picklable:
    """Pickles an object as its options and state under explicit keys, which are part of the stored format.

    The attributes that a user's subclass adds are pickled as usual.
    """

    def _get_pickle_state(self) -> PickleState:
        """Return the options and state to pickle, from which `_set_pickle_state` rebuilds this object."""
        return {}

    def _set_pickle_state(self, state: PickleState) -> None:
        """Initialize this object from `state`, in place of `__init__` and without touching any file."""

    @override
    def __init_subclass__(cls, **options: object) -> None:
        """Make a subclass's own `__setstate__` receive plain attributes, whichever release pickled them."""
        super().__init_subclass__(**options)
        if (set_state := vars(cls).get("__setstate__")) is None:
            return

        @wraps(set_state)
        def convert_and_set_state(self: Picklable, stored: object) -> None:
            """Apply this package's part of `stored`, and pass all attributes to the subclass's method."""
            if isinstance(stored, dict):
                user_attributes = self._apply_package_state(stored)
                stored = vars(self) | user_attributes
            set_state(self, stored)

        cls.__setstate__ = convert_and_set_state  # type: ignore[method-assign]

    @override
    def __getstate__(self) -> PickleState | tuple[PickleState, PickleState]:
        """Return a subclass's attributes and slots, with `_get_pickle_state()` under the key `PACKAGE`."""
        package_classes: list[Any] = [
            cls for cls in type(self).__mro__ if cls.__module__.partition(".")[0] == PACKAGE
        ]
        internal_names = {
            name for cls in package_classes for name in (*vars(cls), *cls.__static_attributes__)
        }
        user_attributes = {name: value for name, value in vars(self).items() if name not in internal_names}
        attributes = user_attributes | {PACKAGE: {"version": VERSION, **self._get_pickle_state()}}
        default_state = object.__getstate__(self)  # a pair if a subclass has slots
        return (attributes, default_state[1]) if isinstance(default_state, tuple) else attributes

    def __setstate__(self, stored: PickleState | tuple[PickleState | None, PickleState]) -> None:
        """Rebuild this object from the result of `__getstate__`, of this release or an earlier one."""
        attributes, slots = stored if isinstance(stored, tuple) else (stored, {})
        vars(self).update(self._apply_package_state(attributes or {}))
        for name, value in slots.items():
            setattr(self, name, value)

    def _apply_package_state(self, stored: PickleState) -> PickleState:
        """Initialize this object from the package's entries in `stored`, and return the other entries."""
        from ._migration import migrate_attributes  # it imports this module

        attributes = dict(stored)
        state = attributes.pop(PACKAGE, None) or migrate_attributes(self, attributes)
        if state is not None:  # a subclass's own `__getstate__` may have returned `vars(self)`
            if state["version"] > VERSION:
                raise ValueError(
                    f"this pickle has format version {state['version']}, newer than {VERSION}; "
                    "upgrade stopwatch_es"
                )
            self._set_pickle_state(state)
        return attributes


def is_pickling_for_child_process() -> bool:
    """Return whether multiprocessing is pickling the arguments of a new process in this thread."""
    context = sys.modules.get("multiprocessing.context")
    return context is not None and context.get_spawning_popen() is not None


def set_public_module(module_name: str) -> None:
    """Set `__module__` of each class in the module's `__all__` to `module_name`, which pickles then store."""
    module = sys.modules[module_name]
    for name in module.__all__:
        if isinstance(cls := getattr(module, name), type):
            cls.__module__ = module_name
