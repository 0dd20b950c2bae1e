"""pydensecrf's matrices, which here are NumPy arrays: float32, in Fortran order."""

from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import ArrayLike

from fieldwise.core.checks import Array, as_read_only, as_real_array
from fieldwise.core.errors import FieldwiseError
from fieldwise.core.jit import kernel, static
from fieldwise.core.jit.vector import any_lane, lane_indices, put, reduce_max, reduce_min, where
from fieldwise.dense.backends.numba.blocks import get_row_width, load_row

# On longer rows NumPy is as fast.
_MAX_KERNEL_LABELS = 64


class _Buffer(np.ndarray[Any, Any]):
    """An array whose arithmetic results are plain arrays, as they are in pydensecrf."""

    _n_axes: ClassVar[int]

    def __new__(cls, values: ArrayLike | None = None) -> Self:
        array = (
            np.empty((0,) * cls._n_axes) if values is None else as_real_array(values, cls.__name__)
        )
        if array.ndim != cls._n_axes:
            raise FieldwiseError(
                f"a {cls.__name__} is {cls._n_axes}-D, so reshape this array of {array.shape}."
            )
        return np.array(array, np.float32, order="F").view(cls)

    def __array_wrap__(self, array: Any, context: Any = None, return_scalar: bool = False) -> Any:
        return np.asarray(array)[()]

    def argmax(self, axis: Any = None, out: Any = None, **options: Any) -> Any:
        array = np.asarray(self)
        has_label_rows = array.ndim == 2 and array.flags.f_contiguous and array.dtype == np.float32
        if (
            has_label_rows
            and axis == 0
            and out is None
            and not options
            and 0 < len(array) <= _MAX_KERNEL_LABELS
        ):
            return _compute_row_argmax(array.T)
        return array.argmax(axis, out, **options)


class MatrixXf(_Buffer):
    """Marginals, shaped (labels, points)."""

    _n_axes = 2


class VectorXf(_Buffer):
    _n_axes = 1


matrixXf, vectorXf = MatrixXf, VectorXf


def _compute_row_argmax(rows: Array) -> Array:
    """Return ``rows.argmax(axis=1)`` for contiguous float32 ``rows``."""
    width, labels = get_row_width(rows.shape[1]), np.empty(len(rows), np.intp)
    # A vector load of the last rows would be out of bounds.
    n_vectorized = max(len(rows) - width // rows.shape[1] - 1, 0)
    _find_argmax(as_read_only(rows), labels[:n_vectorized], static(width))
    labels[n_vectorized:] = rows[n_vectorized:].argmax(axis=1)
    return labels


@kernel
def _find_argmax(rows: Array, labels: Array, width: int) -> None:
    for point in range(len(labels)):
        q = load_row(rows, point, width, -np.inf)
        # As in NumPy, the first NaN is the maximum.
        is_maximum = q != q if any_lane(q != q) else q == reduce_max(q)
        put(labels, point, reduce_min(where(is_maximum, lane_indices(width), width)))
