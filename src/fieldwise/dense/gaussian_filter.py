"""Gaussian filtering in feature space."""

import numpy as np
from numpy.typing import ArrayLike

from fieldwise.core.checks import Array, as_real_array, find_first_index, validate_choice
from fieldwise.core.errors import FieldwiseError
from fieldwise.core.threads import resolve_thread_count
from fieldwise.dense.backends.numba.backend import NumbaBackend
from fieldwise.dense.model.domain import Domain
from fieldwise.dense.model.limits import require_inference_memory
from fieldwise.dense.model.permutohedral import FILTERS, NORMALIZATIONS


def gaussian_filter(
    values: ArrayLike,
    features: ArrayLike,
    *,
    normalization: str = "none",
    transpose: bool = False,
    filter: str = "lattice",
    threads: int | None = None,
) -> Array:
    """Sum ``values`` over all points j with weights K[i, j] = exp(-‖fᵢ - fⱼ‖² / 2), in linear time.

    Parameters
    ----------
    values : array_like, shape (...) or (..., n_channels)
        One value or one vector for each point.
    features : array_like, shape (..., d)
        The features of each point, already divided by their sigmas. d is from 1 to 16.
    normalization : {"none", "after", "before", "symmetric"}
        With degrees D = K 1, ``"after"`` divides the result by D, which makes it a weighted mean;
        ``"before"`` divides the values by D; ``"symmetric"`` divides both by √D.
    transpose : bool
        Apply the exact transpose of the filter. The lattice is only approximately symmetric.
    filter : {"lattice", "exact"}
        ``"lattice"`` approximates K in float32 [1]. ``"exact"`` takes quadratic time, in float64.
    threads : int, optional
        By default, every core. The result does not depend on it.

    Returns
    -------
    ndarray
        The filtered values, in the shape of ``values``.

    Raises
    ------
    FieldwiseError
        If the shapes disagree, or ``values`` or ``features`` is not finite.
    TooLargeError
        If the filter does not fit in the available memory.

    Examples
    --------
    >>> fw.gaussian_filter([0, 1, 5], [[0], [0], [100]], normalization="after").round(3)
    array([0.5, 0.5, 5. ], dtype=float32)

    References
    ----------
    [1] Adams, Baek and Davis (2010), doi:10.1111/j.1467-8659.2009.01645.x.
    """
    array, points = as_real_array(values, "values"), as_real_array(features, "features")
    validate_choice(normalization, "normalization", NORMALIZATIONS)
    validate_choice(filter, "filter", FILTERS)
    threads, grid = resolve_thread_count(threads), points.shape[:-1]
    if points.ndim < 2 or grid not in (array.shape, array.shape[:-1]):
        raise FieldwiseError(
            f"values has shape {array.shape} and features {points.shape}. Expected the shapes "
            "(...) or (..., channels), and (..., d)."
        )
    dtype = np.float64 if filter == "exact" else np.float32
    if array.size == 0:
        return np.zeros(array.shape, dtype)
    domain = Domain(grid)
    require_inference_memory(grid, array.size // domain.n_points, 1, copies=2)
    if not max(-float(array.min()), float(array.max())) <= np.finfo(dtype).max ** 0.75:
        index = find_first_index(~(np.abs(array) <= np.finfo(dtype).max ** 0.75))
        raise FieldwiseError(
            f"values has {array[index]} at {index}, which cannot be summed. Replace or rescale it."
        )
    point_features = domain.build_explicit_features(points).check_dimension_count()
    operator = NumbaBackend(threads).create_filter(filter, point_features, normalization, False)
    rows = array.reshape(domain.n_points, -1)
    return operator.apply(rows, threads, transpose).reshape(array.shape)
