"""The reduction of a sample of boundaries to a few statistics for each image.

All shapes are fixed and nothing branches on values, so the same code runs on NumPy arrays and, for
a whole batch and without synchronization, on a torch device.
"""

from typing import Any, NamedTuple

import numpy as np

from fieldwise.core.checks import Array
from fieldwise.core.tensors import convert_like, get_namespace, is_tensor
from fieldwise.dense.model.boundary_sample import (
    COLOR_COLUMNS,
    EXCLUDED,
    PROFILE_RADIUS,
    UNKNOWN,
    BoundarySample,
)
from fieldwise.dense.model.features import MAX_DIMENSIONS

_CENTER = slice(PROFILE_RADIUS - 1, PROFILE_RADIUS + 1)
# Profiles along axes that are this much coarser than the finest one are not used.
_MAX_SPACING_RATIO = 1.5
# The stride of bilinearly upsampled scores over their ratio of variation to curvature, at lag 2.
_STRIDE_PER_VARIATION_RATIO = 3.3
# Color differences are clipped at this multiple of the contrast, so that outliers count little.
_MAX_RELATIVE_DIFFERENCE = 3.0
# Indices into ``COLOR_DISTANCES``.
_NEAR, _MIDDLE, _FAR, _N_ADJACENT = 1, 3, 4, 6
# A sharp edge is one step with this fraction of the contrast, and of the variation around it.
_MIN_EDGE_CONTRAST, _MIN_EDGE_VARIATION = 0.5, 0.4
# Added to the divisor of ``isolated_step_ratio``, which would be 0 in a noise-free image.
_MIN_DISTANT_STEP = 0.1
# A line has a second boundary within the first distance, and no third one within the second.
_MAX_LINE_WIDTH, _MIN_LINE_CLEARANCE = 4, 10


class BoundaryStatistics(NamedTuple):
    """Arrays with a leading batch axis, or one image's entries of them. Lengths are in pixels."""

    n_profiles: Any
    """The number of profiles used. If it is 0, the other fields are meaningless."""
    pixel_size: Any
    """The spacing along the profiles used, relative to the finest spacing."""
    is_partial: Any
    """Whether most boundaries border on unknown hard labels. Then only those are used."""
    run_length: Any
    """The median distance over which the scores are constant, on the shorter or unknown side."""
    slope: Any
    """The median change of the margin from one side of a boundary to the other."""
    stride: Any
    """The stride from which the scores would have been interpolated, given their curvature."""
    boundary_fraction: Any
    """The fraction of the scores' variation that lies on boundaries: 1 for hard labels."""
    jump_fraction: Any
    """The fraction of it that lies between two flat pieces: 1 after nearest-neighbor upsampling."""
    isolated_fraction: Any
    """The fraction of boundaries that border on an isolated pixel."""
    boundary_density: Any
    """The fraction of adjacent pixels along the profiles that have different labels."""
    line_fraction: Any
    """Of the boundaries without an isolated pixel, the fraction that border on a thin line."""
    roughness: Any
    """The mean change of the margin away from boundaries, over ``slope``: 0 for sharp scores."""
    alignment: Any
    """The image's contrast on the boundaries over that 3 pixels away, in the best channel."""
    isolated_step_ratio: Any
    """The color difference between the two pixels of a boundary, over that between adjacent pixels
    2 to 6 pixels away, where ``is_isolated``."""
    displaced_fraction: Any
    """The fraction of profiles with a sharp image edge 1 to 5 pixels away from the boundary."""
    contrast: Any
    """The median color difference across boundaries, for each of ``COLOR_DISTANCES`` and each
    channel. It is 0 where few pairs of pixels have different labels."""
    texture: Any
    """The mean color difference between adjacent pixels beside the boundaries, for each channel."""
    interior_variation: Any
    """The median color difference between consecutive ``COLOR_DISTANCES``, on the side where it is
    larger, for each channel. Unlike ``texture``, it ignores edges that few profiles cross there.
    It is inf where no profile is long enough."""
    center: Any
    """The median color at the boundaries."""
    covariance: Any
    """If a kernel cannot take all channels, the second moments of their normalized differences
    across boundaries. Otherwise it has the shape ``(0, 0)``."""


def measure_statistics(sample: BoundarySample, spacing: Array) -> BoundaryStatistics:
    """Reduce ``sample``, whose fields have a leading batch axis and one or more profiles.

    Profiles whose labels are all ``EXCLUDED`` are padding. ``priorities`` is not read.
    """
    namespace, labels, margins = get_namespace(sample.labels), sample.labels, sample.margins
    exists = labels[..., PROFILE_RADIUS] != EXCLUDED
    sizes = convert_like(spacing / spacing.min(), margins)[sample.axes]
    relative_size = namespace.amin(namespace.where(exists, sizes, np.inf), -1)
    is_used = exists & (sizes <= _MAX_SPACING_RATIO * relative_size[:, None])
    is_unknown = labels[..., _CENTER] == UNKNOWN
    borders_unknown = is_unknown[..., 0] | is_unknown[..., 1]
    is_partial = 2 * (borders_unknown & is_used).sum(-1) > is_used.sum(-1)
    is_used &= borders_unknown == is_partial[:, None]

    is_valid = (labels >= 0) & is_used[..., None]
    changes = abs(margins[..., 1:] - margins[..., :-1])
    is_boundary = labels[..., 1:] != labels[..., :-1]
    is_flat = (changes == 0) & ~is_boundary
    has_pair = is_valid[..., 1:] & is_valid[..., :-1]
    changes = changes * has_pair
    before, after = _measure_runs(is_flat)
    unknown_runs = namespace.where(is_unknown[..., 0], before, after)
    runs = namespace.where(borders_unknown, unknown_runs, namespace.minimum(before, after))
    jumps = changes[..., 1:-1] * (is_flat[..., 2:] & is_flat[..., :-2])
    slope = _compute_median(changes[..., PROFILE_RADIUS - 1], is_used)
    # A change is interior if no boundary lies within two pixels of it.
    is_plain = has_pair & ~is_boundary
    is_plain = is_plain[..., :-2] & is_plain[..., 1:-1] & is_plain[..., 2:]
    is_interior = is_plain[..., :-2] & is_plain[..., 2:]
    interior_change = _divide_sums(changes[..., 2:-2] * is_interior, is_interior)
    # Networks interpolate either logits or probabilities. A lag of 2 tolerates bfloat16.
    logits, is_valid = margins[..., ::2], is_valid[..., ::2]
    strides = [_measure_stride(values, is_valid) for values in (logits, namespace.tanh(logits / 2))]
    with np.errstate(over="ignore", invalid="ignore", divide="ignore"):
        color_statistics = _measure_colors(sample, is_used, len(spacing))
    return BoundaryStatistics(
        is_used.sum(-1),
        relative_size,
        is_partial,
        _compute_median(runs, is_used),
        slope,
        namespace.maximum(*strides),
        _divide_sums(changes * is_boundary, changes),
        _divide_sums(jumps, changes[..., 1:-1]),
        (sample.is_isolated & is_used).sum(-1) / is_used.sum(-1).clip(min=1),
        _divide_sums(is_boundary & has_pair, has_pair),
        _compute_mean(_is_line(is_boundary & has_pair) * 1.0, is_used & ~sample.is_isolated),
        interior_change / (slope + 1e-6),
        *color_statistics,
    )


def _measure_runs(is_flat: Any) -> tuple[Any, Any]:
    """Return the number of pixels with equal scores before, and after, the central boundary."""
    namespace = get_namespace(is_flat)
    distances = convert_like(np.arange(1, PROFILE_RADIUS, dtype=np.uint8), is_flat)
    sides = namespace.flip(is_flat[..., : PROFILE_RADIUS - 1], (-1,)), is_flat[..., PROFILE_RADIUS:]
    before, after = (
        namespace.amin(namespace.where(side, PROFILE_RADIUS, distances), -1) * 1.0 for side in sides
    )
    return before, after


def _is_line(is_boundary: Any) -> Any:
    """Return whether the central boundary of each profile is one side of a thin line."""
    near_count, far_count = (
        is_boundary[..., PROFILE_RADIUS - 1 - radius : PROFILE_RADIUS + radius].sum(-1)
        for radius in (_MAX_LINE_WIDTH, _MIN_LINE_CLEARANCE)
    )
    return (near_count == 2) & (far_count == 2)


def _measure_stride(values: Any, is_valid: Any) -> Any:
    """Return a multiple of the total variation of ``values`` over that of their gradient."""
    gradients, has_gradient = (
        values[..., 1:] - values[..., :-1],
        is_valid[..., 1:] & is_valid[..., :-1],
    )
    curvatures = abs(gradients[..., 1:] - gradients[..., :-1])
    curvatures = curvatures * (has_gradient[..., 1:] & has_gradient[..., :-1])
    stride = _STRIDE_PER_VARIATION_RATIO * _divide_sums(abs(gradients) * has_gradient, curvatures)
    # Scores that are linear over a whole profile have no larger stride than its length.
    namespace = get_namespace(values)
    return namespace.minimum(stride, 2.0 * namespace.amax(is_valid.sum(-1), -1))


def _measure_colors(sample: BoundarySample, is_used: Any, n_axes: int) -> tuple[Any, ...]:
    """Return the fields of ``BoundaryStatistics`` from ``alignment`` on."""
    namespace = get_namespace(is_used)
    # Both have the axes (image, side, distance, channel, profile).
    colors = _move_profiles_last(sample.colors)
    labels = sample.labels[..., convert_like(COLOR_COLUMNS, is_used)]
    labels = _move_profiles_last(labels)[..., None, :]
    is_valid = (labels != EXCLUDED) & is_used[:, None, None, None]

    differences = colors[:, 0] - colors[:, 1]
    has_pair = is_valid[:, 0] & is_valid[:, 1]
    is_across = has_pair & (labels[:, 0] != labels[:, 1])
    magnitudes = abs(differences)
    contrast = _compute_median(magnitudes, is_across)
    # In a noise-free image, most differences are 0 if the boundaries are displaced.
    contrast = namespace.where(contrast > 0, contrast, _compute_mean(magnitudes, is_across))
    is_reliable = 4 * is_across.sum(-1) >= is_used.sum(-1)[:, None, None]
    contrast = namespace.where(is_reliable & namespace.isfinite(contrast), contrast, 0)

    scale = namespace.amax(contrast[:, :_N_ADJACENT], 1)[..., None]
    scale = namespace.where(scale > 0, scale, np.inf)

    def normalize(values: Any) -> Any:
        limit = _MAX_RELATIVE_DIFFERENCE
        scales = scale.reshape(len(scale), *[1] * (values.ndim - 3), -1, 1)
        # Unlike clip, these functions also replace NaN.
        limits = convert_like(np.array([-limit, limit]), values)
        return namespace.fmin(namespace.fmax(values / scales, limits[0]), limits[1])

    on_boundary = _compute_mean(normalize(magnitudes[:, _NEAR]), has_pair[:, _NEAR])
    off_boundary = 0
    for side in range(2):
        side_magnitudes = normalize(abs(colors[:, side, _FAR] - colors[:, side, _NEAR]))
        has_side_pair = is_valid[:, side, _FAR] & is_valid[:, side, _NEAR]
        off_boundary += _compute_mean(side_magnitudes, has_side_pair) / 2
    alignment = namespace.amax(on_boundary / (off_boundary + 0.01), -1)

    inner, outer = np.s_[: _N_ADJACENT - 1], np.s_[1:_N_ADJACENT]
    steps = normalize(colors[:, :, outer] - colors[:, :, inner])
    steps = steps * (is_valid[:, :, outer] & is_valid[:, :, inner])
    texture = _compute_mean(abs(steps).mean((1, 2)), is_used[:, None])
    texture = namespace.where(namespace.isfinite(scale[..., 0]), texture * scale[..., 0], 0)
    steps = namespace.sqrt((steps * steps).sum(-2))
    central_steps = namespace.sqrt((normalize(differences[:, 0]) ** 2).sum(-2))
    variation = steps.sum((1, 2)) + central_steps
    n_varying = namespace.isfinite(scale).sum(1)
    largest = namespace.amax(steps, (1, 2))
    is_displaced = largest**2 > _MIN_EDGE_CONTRAST**2 * n_varying
    is_displaced &= largest > _MIN_EDGE_VARIATION * variation
    displaced_fraction = _compute_mean(is_displaced * 1.0, is_used)

    is_isolated = sample.is_isolated & is_used
    distant_step = _compute_mean(steps[:, :, 1:].mean((1, 2)), is_isolated)
    distant_step += _MIN_DISTANT_STEP * n_varying[:, 0].clip(min=1) ** 0.5

    n_projected = colors.shape[-2] if colors.shape[-2] + n_axes > MAX_DIMENSIONS else 0
    normalized = (normalize(differences[:, _MIDDLE]) * has_pair[:, _MIDDLE])[:, :n_projected]
    covariance = namespace.einsum("bin,bjn->bij", normalized, normalized)
    center = _compute_median(colors[:, 0, 0], is_valid[:, 0, 0])
    return (
        alignment,
        _compute_mean(central_steps, is_isolated) / distant_step,
        displaced_fraction,
        contrast,
        texture,
        _measure_interior_variation(colors, is_valid),
        center,
        covariance,
    )


def _move_profiles_last(values: Any) -> Any:
    """Move axis 1 last, in memory too: reductions along a contiguous axis are faster."""
    moved = get_namespace(values).moveaxis(values, 1, -1)
    return moved.flatten().reshape(moved.shape)


def _measure_interior_variation(colors: Any, is_valid: Any) -> Any:
    """Reduce ``colors``, with the axes (image, side, distance, channel, profile)."""
    namespace = get_namespace(colors)
    has_pair = is_valid[:, :, 1:] & is_valid[:, :, :-1]
    steps = namespace.where(has_pair, abs(colors[:, :, 1:] - colors[:, :, :-1]), 0)
    # One side may be constant padding, which says nothing about the other side's noise.
    larger_steps = namespace.maximum(steps[:, 0], steps[:, 1])
    return _compute_median(larger_steps, has_pair[:, 0] | has_pair[:, 1])


def _divide_sums(numerators: Any, denominators: Any) -> Any:
    """Return the ratio of the sums over the last two axes."""
    return numerators.sum((-2, -1)) / (denominators.sum((-2, -1)) + 1e-20)


def _compute_mean(values: Any, is_valid: Any) -> Any:
    """Return the mean of the valid entries along the last axis, or 0 if there are none."""
    return get_namespace(values).where(is_valid, values, 0).sum(-1) / is_valid.sum(-1).clip(min=1)


def _compute_median(values: Any, is_valid: Any) -> Any:
    """Return the upper median of the valid entries along the last axis; inf if there are none."""
    padded = get_namespace(values).where(is_valid, values, np.inf)
    middle = (is_valid.sum(-1) // 2)[..., None]
    if is_tensor(values):
        return padded.sort(-1).values.take_along_dim(middle, -1)[..., 0]
    return np.take_along_axis(np.sort(padded), middle, -1)[..., 0]
