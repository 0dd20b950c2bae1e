"""Validation of arguments, done once at the public boundary."""

import math
import numbers
from collections.abc import Collection
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from fieldwise.core.errors import FieldwiseError
from fieldwise.core.tensors import to_host

type Array = NDArray[Any]


def as_real_array(values: ArrayLike, name: str) -> Array:
    """Return ``values`` as a boolean, integer or float array, without a copy if it is one."""
    try:
        array = to_host(values)
    except (ValueError, TypeError, RuntimeError) as error:
        raise FieldwiseError(
            f"{name} must be an array of numbers: {error}", parameter=name
        ) from error
    if array.dtype.kind not in "biuf":
        entries = "text" if array.dtype.kind in "SU" else array.dtype
        received = type(values).__name__ if array.ndim == 0 else f"an array of {entries}"
        raise FieldwiseError(
            f"{name} must be an array of real numbers, not {received}.", parameter=name
        )
    return array


def as_read_only(array: Array) -> Array:
    """Return a read-only view. Inputs all take this form, since Numba specializes on the flag."""
    view = array.view()
    view.flags.writeable = False
    return view


def find_first_index(condition: Array) -> tuple[int, ...]:
    """Return the index of the first true entry of ``condition``, for error messages."""
    return tuple(int(index) for index in np.unravel_index(condition.argmax(), condition.shape))


def validate_integer(value: Any, name: str, minimum: int = 0) -> int:
    if not (isinstance(value, numbers.Real) and float(value).is_integer() and value >= minimum):  # type: ignore[operator]
        raise FieldwiseError(
            f"{name} must be a whole number, {minimum} or more, not {value!r}.", parameter=name
        )
    return int(float(value))


def validate_non_negative(value: Any, name: str) -> float:
    if not (isinstance(value, numbers.Real) and 0 <= float(value) < math.inf):
        raise FieldwiseError(
            f"{name} must be a finite number, 0 or more, not {value!r}.", parameter=name
        )
    return float(value)


def validate_choice(value: Any, name: str, choices: Collection[str]) -> str:
    if not (isinstance(value, str) and value in choices):
        listed = ", ".join(map(repr, choices))
        raise FieldwiseError(f"{name} must be one of {listed}, not {value!r}.", parameter=name)
    return value
