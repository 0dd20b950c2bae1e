"""The array operations that estimation and preprocessing need from a back end."""

from typing import Any, NamedTuple

import numpy as np

from fieldwise.core.checks import Array
from fieldwise.core.tensors import convert_like, get_namespace, is_tensor


class BandedMatrix(NamedTuple):
    """A sparse matrix with the same number of stored entries in each row."""

    indices: Array
    """The column of each entry: int64, shape ``(n_rows, n_taps)``, non-decreasing in each row."""
    weights: Array
    """The value of each entry: float64, in the shape of ``indices``."""

    def transpose(self, n_columns: int) -> BandedMatrix:
        """Return the transpose, given this matrix's number of columns."""
        rows, taps = np.nonzero(self.weights)
        order = np.argsort(self.indices[rows, taps], kind="stable")
        rows, taps = rows[order], taps[order]
        columns = self.indices[rows, taps]
        positions = np.arange(len(columns)) - np.searchsorted(columns, columns)
        shape = n_columns, positions.max(initial=0) + 1
        indices, weights = np.zeros(shape, np.int64), np.zeros(shape)
        indices[columns, positions] = rows
        weights[columns, positions] = self.weights[rows, taps]
        return BandedMatrix(np.maximum.accumulate(indices, axis=1), weights)


class ArrayOperations:
    """Reference implementations for NumPy arrays and torch tensors, which autograd can trace.

    A back end overrides them for speed.
    """

    def allocate_like(self, rows: Any) -> Any:
        """Return back-end rows with the shape of ``rows``. Only their padding is initialized."""
        return get_namespace(rows).zeros_like(rows)

    def compute_argmax(self, logits: Any) -> Any:
        """Return the index of the first maximum along the last axis, as signed integers."""
        return logits.argmax(-1)

    def compute_softmax(self, rows: Any) -> Any:
        """Return new back-end rows with the softmax of each of the back-end ``rows``."""
        namespace = get_namespace(rows)
        powers = namespace.exp(rows - namespace.amax(rows, 1)[:, None])
        return powers / powers.sum(1)[:, None]

    def multiply_axis(
        self,
        values: Any,
        matrix: BandedMatrix,
        axis: int,
        *,
        addend: Any = None,
        addend_scale: float = 1.0,
        out: Any = None,
    ) -> Any:
        """Return ``matrix`` applied along ``axis`` of ``values``, plus ``addend_scale * addend``.

        ``values`` holds float32 or float64. ``out`` is contiguous, and may be ``addend``.
        """
        indices, weights = (convert_like(array.T, values) for array in matrix)
        leading, trailing = (slice(None),) * axis, (1,) * (values.ndim - axis - 1)
        product = 0 if addend is None else addend_scale * addend
        for tap_indices, tap_weights in zip(indices, weights, strict=True):
            product = product + values[*leading, tap_indices] * tap_weights.reshape(-1, *trailing)
        if out is None:
            return product
        out[...] = product
        return out


def cast_array(values: Any, dtype: type) -> Any:
    """Return an array or a tensor in the NumPy ``dtype``, without a copy if it has that dtype."""
    if is_tensor(values):
        return values.to(getattr(get_namespace(values), np.dtype(dtype).name))
    return np.ascontiguousarray(values, dtype)
