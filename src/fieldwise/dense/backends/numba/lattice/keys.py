"""Dense 32-bit keys for the vertices of a lattice whose features span a small box.

With c the step counts along the d + 1 axes, digit k = c[0] + ... + c[k] - (k + 1) c[k + 1] is an
integer proportional to feature k. Given the later digits, digit k is fixed modulo k + 2. A linear
function of c therefore numbers the vertices in the box without gaps, the last digit slowest.
"""

import math
from typing import NamedTuple

import numpy as np

from fieldwise.core.checks import Array
from fieldwise.dense.model.features import Features
from fieldwise.dense.model.permutohedral import compute_axis_steps

_KEY_COUNT = 2**32


class DenseKeys(NamedTuple):
    steps: list[int]
    """The change of the key for one step along each axis."""
    minimum: int
    """A lower bound on the keys of the vertices and of their neighbors."""
    extent: int
    """An upper bound on the difference between two such keys."""


def compute_dense_keys(bounds: Array) -> DenseKeys:
    """Number the vertices for features within ``bounds``, of shape (2, dimensions)."""
    dimensions = bounds.shape[1]
    strides: list[int] = []
    coefficients = [0.0]
    minimum = extent = 0.0
    for k, (low, high) in enumerate(bounds.T.tolist()):
        # The smallest change of digit k must change the key by more than all earlier digits can.
        if k < dimensions - 1:
            strides.append(math.floor(extent - k * coefficients[-1]) + 1)
            coefficients.append((strides[-1] + k * coefficients[-1]) / (k + 2))
        else:
            steps = [math.floor(extent + sum(coefficients)) + 1]
            coefficients.append(steps[0] - sum(coefficients))
        # A vertex lies within one step of its point, and its neighbors are looked up too.
        scale, margin = math.sqrt(2 / 3 * (k + 1) * (k + 2)), 2 * (k + 1) + 0.5
        minimum += coefficients[-1] * (low * scale - margin)
        extent += coefficients[-1] * ((high - low) * scale + 2 * margin)
        if extent >= _KEY_COUNT:
            return DenseKeys([], 0, _KEY_COUNT)
    for stride in strides:
        steps.append(steps[-1] - stride)
    return DenseKeys([*steps, -sum(steps)], math.floor(minimum), math.ceil(extent))


def select_axis_steps(features: Features) -> Array:
    """Return the key step of each axis, shape (n_corners, n_words).

    Keys are one uint32 if that can tell all vertices apart, and otherwise words of uint64.
    """
    keys = compute_dense_keys(features.bounds)
    if keys.extent < _KEY_COUNT and features.precision is np.float32:
        return wrap_keys([[step] for step in keys.steps])
    return compute_axis_steps(features.bounds)


def wrap_keys(keys: object) -> Array:
    """Convert integers of either sign to uint32, modulo 2³²."""
    return np.array(keys, np.int64).astype(np.uint32)
