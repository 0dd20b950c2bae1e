"""The constants and exact vertex keys of the permutohedral lattice, shared by all back ends.

A vertex is a count of steps along each of the d + 1 lattice axes, and its key is linear in those
counts, modulo 2⁶⁴. So a neighbor's key is one addition away. The first word of a key is scrambled
and depends on all the others, so that it alone can be hashed.
"""

import math
import random

import numpy as np

from fieldwise.core.checks import Array

NORMALIZATIONS = {"symmetric": (0.5, 0.5), "none": (0, 0), "after": (1, 0), "before": (0, 1)}
"""The powers (α, β) in K = diag(d)^-α K̂ diag(d)^-β, where d = K̂ 1."""
FILTERS = ("lattice", "exact")

_WORD_MODULUS = 2**64
# Odd, so multiplication by it is invertible; near 2⁶⁴/φ, so it spreads a run of keys evenly.
HASH_MULTIPLIER = 0x9E3779B97F4A7C15


def compute_axis_steps(bounds: Array) -> Array:
    """Return the increment of each key word per step along each lattice axis.

    ``bounds`` has the minimum and the maximum of each feature.
    """
    return compute_key_steps(bounds, n_images=1)[:-1]


def compute_key_steps(bounds: Array, n_images: int) -> Array:
    """Return the rows of ``compute_axis_steps``, then the increment per image of a batch.

    With c the counts, digit k = c[0] + ... + c[k] - (k + 1) c[k + 1] is an integer proportional
    to feature k. The digits are packed by mixed radix into as many words as they need.
    """
    dimensions = bounds.shape[1]
    words, digit_weight = [[0] * (dimensions + 1) + [1]], n_images
    for k, span in enumerate((bounds[1] - bounds[0]).tolist()):
        # A vertex lies within a step of its point, and we also look up that vertex's neighbors.
        radix = math.ceil(span * math.sqrt(2 / 3 * (k + 1) * (k + 2))) + 4 * (k + 1)
        if digit_weight * radix > _WORD_MODULUS:
            words.append([0] * (dimensions + 2))
            digit_weight = 1
        for axis in range(k + 1):
            words[-1][axis] += digit_weight
        words[-1][k + 1] -= (k + 1) * digit_weight
        digit_weight *= radix
    # Mixing in the other words leaves the first one recoverable, so keys stay exact.
    mixers = [
        HASH_MULTIPLIER,
        *(random.Random(word).getrandbits(64) for word in range(1, len(words))),
    ]
    words[0] = [
        sum(map(int.__mul__, mixers, steps, strict=True)) for steps in zip(*words, strict=True)
    ]
    return (np.array(words, object).T % _WORD_MODULUS).astype(np.uint64, order="C")


def compute_elevation_scales(dimensions: int, dtype: np.dtype) -> Array:
    """Return factors that make the lattice's blur a Gaussian of unit variance in each feature."""
    spacing = float(dtype.type(math.sqrt(2 / 3) * (dimensions + 1)))
    return np.array([1 / math.sqrt((k + 1) * (k + 2)) * spacing for k in range(dimensions)], dtype)


def get_unnormalized_scale(n_corners: int) -> float:
    """Return the factor on an unnormalized lattice. Every normalization would cancel it."""
    return 1 / (1 + 2.0 ** (1 - n_corners))
