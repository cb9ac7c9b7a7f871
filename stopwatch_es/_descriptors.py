"""A descriptor for read-only attributes."""

from operator import attrgetter


class ReadOnlyAttribute[Value]:
    """Exposes the attribute at a dotted `path`, such as "stopper.counter", and rejects assignment."""

    def __init__(self, path: str) -> None:
        self._get_value = attrgetter(path)

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, instance: object, owner: type | None = None) -> Value:
        return self if instance is None else self._get_value(instance)  # type: ignore[return-value]

    def __set__(self, instance: object, value: Value) -> None:
        raise AttributeError(f"{self._name} cannot be assigned; pass options to the constructor")
