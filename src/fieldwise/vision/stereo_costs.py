"""Matching costs of a rectified stereo pair, from census codes and brightness."""

import itertools
from typing import NamedTuple

import numpy as np

from fieldwise.core.checks import Array

_CENSUS_RADIUS = 2
_MAX_CENSUS_COST = 14
_MAX_BRIGHTNESS_COST = 10
_UNMATCHED_COST = 9
"""The cost of a match with a pixel that is outside the image or invalid."""


class View(NamedTuple):
    """The features of one image. Each has shape ``(height, width)``."""

    codes: Array
    """uint32: a bit for each nearby pixel that is darker, which is invariant to exposure."""
    brightness: Array
    """int16, with the same mean in both views."""
    valid: Array

    def select(self, index: tuple[slice | Array, ...]) -> View:
        return View(*(feature[index] for feature in self))


def compute_views(images: list[Array], valid: list[Array]) -> list[View]:
    """Return the features of uint8 ``images`` of shape ``(height, width, n_channels)``."""
    grays = [image.mean(axis=2, dtype=np.float32) for image in images]
    means = [gray[mask].mean() for gray, mask in zip(grays, valid, strict=True)]
    return [
        View(_compute_census(gray), (gray + (means[0] - mean)).astype(np.int16), mask)
        for gray, mean, mask in zip(grays, means, valid, strict=True)
    ]


def _compute_census(gray: Array) -> Array:
    (height, width), padded = gray.shape, np.pad(gray, _CENSUS_RADIUS, "edge")
    codes: Array = np.zeros(gray.shape, np.uint32)
    for row, column in itertools.product(range(2 * _CENSUS_RADIUS + 1), repeat=2):
        codes = codes << 1 | (padded[row : row + height, column : column + width] < gray)
    return codes


def compute_matching_costs(reference: View, other: View, disparities: range) -> Array:
    """Return the cost of matching column x of ``reference`` with column x - d of ``other``.

    The result is uint8 of shape ``(height, len(disparities), width)``.
    """
    height, width = reference.codes.shape
    costs = np.full((height, len(disparities), width), _UNMATCHED_COST, np.uint8)
    for label, disparity in enumerate(disparities):
        start, end = max(disparity, 0), width + min(disparity, 0)
        first = reference.select(np.s_[:, start:end])
        second = other.select(np.s_[:, start - disparity : end - disparity])
        census = np.minimum(np.bitwise_count(first.codes ^ second.codes), _MAX_CENSUS_COST)
        brightness = np.minimum(
            np.abs(first.brightness - second.brightness) >> 1, _MAX_BRIGHTNESS_COST
        )
        np.copyto(
            costs[:, label, start:end],
            census + brightness,
            casting="unsafe",
            where=first.valid & second.valid,
        )
    return costs
