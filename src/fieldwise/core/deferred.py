"""Values that are computed when they are first read."""

import threading
from collections.abc import Callable
from typing import Any


class Deferred:
    """The result of ``compute()``, which runs at most once, on the first call of ``evaluate``.

    A copy or a pickle of a ``Deferred`` is a copy of its value.
    """

    def __init__(self, compute: Callable[[], Any]) -> None:
        self._compute: Callable[[], Any] | None = compute
        self._value: Any = None
        self._lock = threading.Lock()

    def evaluate(self) -> Any:
        with self._lock:
            if self._compute is not None:
                self._value = self._compute()
                # This releases the inputs that the function holds.
                self._compute = None
        return self._value

    def __reduce__(self) -> tuple[Callable[[Any], Any], tuple[Any]]:
        return evaluate, (self.evaluate(),)


def evaluate(value: Any) -> Any:
    """Return the value of a ``Deferred``. Any other ``value`` is returned as it is."""
    return value.evaluate() if isinstance(value, Deferred) else value


class DeferredField:
    """A dataclass field that accepts a ``Deferred``, and evaluates it when the field is read."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, instance: object | None, owner: type) -> Any:
        if instance is None:
            # This tells dataclasses that the field has no default.
            raise AttributeError(self._name)
        return evaluate(vars(instance)[self._name])

    def __set__(self, instance: object, value: Any) -> None:
        vars(instance)[self._name] = value
