"""The exceptions that report invalid input."""

import importlib
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType


class FieldwiseError(ValueError):
    """The input is invalid or ambiguous. The message names the cause and what to change.

    Attributes
    ----------
    parameter : str or None
        The name of the keyword argument to change, if the error concerns exactly one.
    """

    def __init__(self, message: str, *, parameter: str | None = None) -> None:
        super().__init__(message)
        self.parameter = parameter


class TooLargeError(FieldwiseError):
    """The job does not fit in the available memory, or exceeds a documented limit."""


class MissingExtraError(FieldwiseError, ImportError):
    """The feature needs an optional package that is not installed."""


@contextmanager
def prefix_errors(source: object) -> Iterator[None]:
    """Prefix ``source``, such as a path, to the message of a ``FieldwiseError`` from the block."""
    try:
        yield
    except FieldwiseError as error:
        raise type(error)(f"{source}: {error}", parameter=error.parameter) from error


def import_extra(module: str, extra: str) -> ModuleType:
    """Import ``module``, or raise ``MissingExtraError`` naming the ``extra`` that provides it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise MissingExtraError(
            f"The optional package {error.name} is not installed. "
            f'In your fieldwise checkout, run: pip install ".[{extra}]"'
        ) from error
