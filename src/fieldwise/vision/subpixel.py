"""Sub-pixel refinement of integer disparities.

Each pixel estimates its disparity from its brightness residual and gradient (Lucas and Kanade
1981). The estimates are averaged over the nearby pixels of the same surface, weighted by their
squared gradients. Where the image has no texture, the average smooths the integer steps.
"""

import numpy as np
from scipy import ndimage

from fieldwise.core.checks import Array
from fieldwise.core.jit import kernel
from fieldwise.core.jit import vector as v
from fieldwise.vision.stereo_costs import View

_RADIUS = 4
_LANES = 8
_MIN_WEIGHT = 0.5
"""The weight of the integer disparity, in squared gray levels per pixel."""
_MAX_WEIGHT = 2.0
"""This limit stops a strong edge from dominating its window."""
_MAX_OFFSET = 0.6
_HIGH_PASS_SIGMA = 1.0


def refine_disparities(left: View, right: View, disparities: Array, matched: Array) -> Array:
    """Return float32 disparities near the integer ones. Only ``matched`` pixels use the images."""
    height, width = disparities.shape
    columns = np.clip(np.arange(width) - disparities, 0, width - 1)
    left_values, left_gradients = _filter_view(left)
    right_values, right_gradients = (
        np.take_along_axis(feature, columns, axis=1) for feature in _filter_view(right)
    )
    gradients = (left_gradients + right_gradients) / 2 * matched
    squares = gradients**2 + np.float32(_MIN_WEIGHT)
    offsets = np.clip((right_values - left_values) * gradients / squares, -1, 1)
    # The padding has weight 0, and covers the window and a last partial vector.
    planes = np.pad(
        np.stack([disparities, offsets, np.minimum(squares, _MAX_WEIGHT)], dtype=np.float32),
        [(0, 0), (_RADIUS, _RADIUS), (_RADIUS, _RADIUS + _LANES)],
    )
    result = np.empty((height, width + _LANES), np.float32)
    _average_offsets(planes, result)
    return disparities.astype(np.float32) + result[:, :width].clip(-_MAX_OFFSET, _MAX_OFFSET)


def _filter_view(view: View) -> tuple[Array, Array]:
    """Return the high-pass brightness, which omits differences in shading, and its x-derivative."""
    brightness = view.brightness.astype(np.float32)
    detail = brightness - ndimage.gaussian_filter(brightness, _HIGH_PASS_SIGMA)
    return detail, ndimage.correlate1d(detail, [-0.5, 0, 0.5], axis=1)


@kernel
def _average_offsets(planes: Array, out: Array) -> None:
    """Average the estimates in each window whose integer disparity is within 1 of the center's."""
    for row in range(out.shape[0]):
        for column in range(0, out.shape[1] - _LANES, _LANES):
            center = v.load(planes, (0, row + _RADIUS, column + _RADIUS), _LANES)
            total = total_weight = v.full(_LANES, 0, planes)
            for y in range(row, row + 2 * _RADIUS + 1):
                for x in range(column, column + 2 * _RADIUS + 1):
                    step = v.load(planes, (0, y, x), _LANES) - center
                    weight = v.where(abs(step) <= 1, v.load(planes, (2, y, x), _LANES), 0)
                    total += weight * (step + v.load(planes, (1, y, x), _LANES))
                    total_weight += weight
            v.store(out, (row, column), total / total_weight)
