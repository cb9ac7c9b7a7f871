"""A weak reference that accepts any object."""

import weakref
from collections.abc import Callable
from typing import Any, override


class WeakReference:
    """Returns its target when called, or None once the target has been collected.

    An object that does not support weak references, such as a dict, is referenced strongly.
    """

    def __init__(self, target: object = None) -> None:
        try:
            self._get_target: Callable[[], object] = weakref.ref(target)
        except TypeError:
            self._get_target = lambda: target

    def __call__(self) -> Any:
        """Return the target, or None."""
        return self._get_target()

    @override
    def __reduce__(self) -> tuple[object, ...]:
        return WeakReference, ()
