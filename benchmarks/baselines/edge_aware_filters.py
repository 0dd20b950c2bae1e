"""Two ways to refine a segmentation without a CRF. Probabilities have their labels last."""

import itertools

import numba
import numpy as np
from scipy import ndimage, special

_PAMR_DILATIONS = (1, 2, 4, 8, 12, 24)
_PAMR_OFFSETS = np.array(
    [
        np.multiply(direction, dilation)
        for dilation in _PAMR_DILATIONS
        for direction in itertools.product((-1, 0, 1), repeat=2)
        if any(direction)
    ]
)


def refine_with_pamr(image, probabilities, n_iter=10):
    """Return labels from pixel-adaptive mask refinement (Araslanov and Roth 2020)."""
    margin = max(_PAMR_DILATIONS)
    padding = ((0, 0), (margin, margin), (margin, margin))
    height, width = image.shape[:2]
    guide = np.pad(np.moveaxis(np.atleast_3d(image), -1, 0).astype(np.float32), padding, "edge")
    origins = _PAMR_OFFSETS + margin
    weights = np.zeros((len(origins), height, width), np.float32)
    for channel in guide:
        neighbors = np.stack([channel[y : y + height, x : x + width] for y, x in origins])
        neighbors -= channel[margin:-margin, margin:-margin]
        # The deviation includes the center pixel once for each dilation.
        count = len(origins) + len(_PAMR_DILATIONS)
        variance = np.einsum("nyx,nyx->yx", neighbors, neighbors) / count
        variance -= (neighbors.sum(axis=0) / count) ** 2
        neighbors = np.abs(neighbors, out=neighbors)
        neighbors /= len(guide) * (0.1 * np.sqrt(variance) + 1e-8)
        weights -= neighbors
    weights = special.softmax(weights, axis=0)
    # Subnormal weights would slow the products down.
    weights[weights < 1e-12] = 0
    planes = np.moveaxis(probabilities, -1, 0).astype(np.float32, order="C")
    for _ in range(n_iter):
        planes = _average_neighbors(
            np.pad(planes + np.float32(1e-12), padding, "edge"), weights, origins
        )
    return planes.argmax(axis=0)


@numba.njit(nogil=True)
def _average_neighbors(padded, weights, origins):
    _, height, width = weights.shape
    out = np.zeros((len(padded), height, width), np.float32)
    for y, label, index in np.ndindex(height, len(padded), len(origins)):
        source = padded[label, y + origins[index, 0], origins[index, 1] :]
        target, row = out[label, y], weights[index, y]
        for x in range(width):
            target[x] += row[x] * source[x]
    return out


def refine_with_guided_filter(image, probabilities, radius=8, regularization=1e-3):
    """Return labels from a guided filter (He et al. 2010), with each channel scaled to [0, 1]."""

    def compute_box_mean(values):
        return ndimage.uniform_filter(values, 2 * radius + 1, axes=(0, 1))

    guide = np.atleast_3d(image).astype(np.float32)
    low, high = np.percentile(guide, [0.5, 99.5], axis=(0, 1)).astype(np.float32)
    guide = ((guide - low) / np.where(high > low, high - low, 1))[..., None]
    target = probabilities[:, :, None]
    guide_mean, target_mean = compute_box_mean(guide), compute_box_mean(target)
    covariance = compute_box_mean(guide * guide.mT) - guide_mean * guide_mean.mT
    cross_covariance = compute_box_mean(guide * target) - guide_mean * target_mean
    ridge = regularization * np.eye(guide.shape[2], dtype=np.float32)
    slope = np.linalg.solve(covariance + ridge, cross_covariance)
    intercept = target_mean - guide_mean.mT @ slope
    return (guide.mT @ compute_box_mean(slope) + compute_box_mean(intercept))[:, :, 0].argmax(-1)
