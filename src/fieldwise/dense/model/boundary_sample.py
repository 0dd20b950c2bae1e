"""A bounded sample of line profiles across the boundaries between predicted labels.

It is all that estimation reads. A boundary is a pair of adjacent pixels with different labels. The
sample holds those with the lowest hash of their position in the untiled image, so samples of tiles
merge into the sample of the image.
"""

import itertools
import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from fieldwise.core.checks import Array
from fieldwise.core.tensors import convert_like, get_namespace, to_host
from fieldwise.dense.model.operations import ArrayOperations

MAX_PROFILES = 512
PROFILE_RADIUS = 64
"""The pixels on each side of a boundary. It lies between columns 63 and 64 of a profile."""
COLOR_DISTANCES = np.array([1, 2, 3, 4, 5, 6, 8, 11, 16, 23, 32, 45, 64])
"""Where the image is read on each side of a boundary. The adjacent pixel is at distance 1."""
EXCLUDED = -1
"""The label of a pixel that is masked, or outside the image."""
UNKNOWN = -2
"""The label of a pixel whose hard label is the ``ignore`` value."""

_STEPS = np.arange(1 - PROFILE_RADIUS, PROFILE_RADIUS + 1)
COLOR_COLUMNS = np.array([PROFILE_RADIUS - COLOR_DISTANCES, PROFILE_RADIUS - 1 + COLOR_DISTANCES])
"""The profile column of each of ``COLOR_DISTANCES``, before and after the boundary."""
MIN_LOGIT = -100.0
"""Lower logits, such as those of infinite energies, count as this value."""
HASH_MULTIPLIER = 0xBF58476D1CE4E5B9


class BoundarySample(NamedTuple):
    """NumPy arrays with one row for each profile, in the order of ``priorities``."""

    priorities: Array
    """The uint64 hash of the boundary's position."""
    axes: Array
    """The spatial axis along which the profile runs."""
    labels: Array
    """The argmax of the scores, ``EXCLUDED`` or ``UNKNOWN``: shape ``(n, 2 * PROFILE_RADIUS)``."""
    margins: Array
    """The logit of the label before the boundary minus that of the label after it."""
    colors: Array
    """The image at ``COLOR_COLUMNS``, or 0 where excluded: shape ``(n, 2, 13, n_channels)``."""
    is_isolated: Array
    """Whether one of the boundary's two pixels has no neighbor with the same label."""

    def select_rows(self, rows: Array) -> BoundarySample:
        """Return the profiles at the indices, or under the Boolean mask, ``rows``."""
        return BoundarySample(*(field[rows] for field in self))

    def pad_rows(self, n_rows: int) -> BoundarySample:
        """Return a sample of at least ``n_rows`` profiles. Added ones are all ``EXCLUDED``."""
        if (n_added := n_rows - len(self.axes)) <= 0:
            return self
        padded = BoundarySample(
            *(np.pad(field, [(0, n_added)] + [(0, 0)] * (field.ndim - 1)) for field in self)
        )
        padded.labels[len(self.axes) :] = EXCLUDED
        return padded


def merge_samples(samples: Iterable[BoundarySample]) -> BoundarySample:
    """Return the sample of the union of the regions of one or more ``samples``."""
    iterator = iter(samples)
    merged = next(iterator)
    for sample in iterator:
        merged = BoundarySample(*map(np.concatenate, zip(merged, sample, strict=True)))
        merged = merged.select_rows(np.argsort(merged.priorities, kind="stable")[:MAX_PROFILES])
    return merged


def sample_boundaries(
    logits: Any,
    image: Any,
    operations: ArrayOperations,
    mask: Array | None = None,
    offset: Sequence[int] | None = None,
    core: Sequence[slice] | None = None,
    unknown: Array | None = None,
) -> list[BoundarySample]:
    """Return a sample for each image of a batch of NumPy arrays or of tensors.

    Parameters
    ----------
    logits, image
        Shapes ``(batch_size, *grid, n_labels)`` and ``(batch_size, *grid, n_channels)``.
    mask, unknown
        Boolean NumPy arrays of shape ``grid``: the included pixels, and those without a label.
    offset, core
        For a tile, the index of its first pixel in the untiled image, and the window of ``grid``
        in which a boundary's first pixel must lie.
    """
    labels = operations.compute_argmax(logits)
    if unknown is not None:
        labels[:, convert_like(unknown, labels)] = UNKNOWN
    if mask is not None:
        labels[:, convert_like(~mask, labels)] = EXCLUDED
    shape = tuple(labels.shape)
    indices, axes = _find_boundaries(labels, mask is not None, core)
    image_indices, pixels = np.divmod(indices, math.prod(shape[1:]))
    priorities = _hash_positions(pixels, axes, shape[1:], offset or (0,) * len(shape[1:]))
    selections = [
        _select_lowest(priorities, np.flatnonzero(image_indices == index))
        for index in range(shape[0])
    ]
    rows = np.concatenate(selections)
    profiles = _read_profiles(logits, image, labels, indices[rows], axes[rows])
    sample = BoundarySample(priorities[rows], axes[rows], *profiles)
    bounds = itertools.pairwise(itertools.accumulate(map(len, selections), initial=0))
    return [BoundarySample(*(field[first:stop] for field in sample)) for first, stop in bounds]


def _find_boundaries(
    labels: Any, has_mask: bool, core: Sequence[slice] | None
) -> tuple[Array, Array]:
    """Return the flat index of the first pixel of each boundary, and its spatial axis."""
    namespace, n_axes = get_namespace(labels), labels.ndim - 1
    is_boundary = namespace.zeros((n_axes, *labels.shape), dtype=bool, device=labels.device)
    for axis in range(n_axes):
        first, second = ((*[slice(None)] * (axis + 1), part) for part in np.s_[:-1, 1:])
        differs = labels[first] != labels[second]
        if has_mask:
            differs &= (labels[first] != EXCLUDED) & (labels[second] != EXCLUDED)
        is_boundary[axis][first] = differs
    if core is not None:
        is_in_core = np.zeros(labels.shape[1:], np.bool_)
        is_in_core[*core] = True
        is_boundary &= convert_like(is_in_core, labels)
    flat_indices = to_host(namespace.where(is_boundary.reshape(-1))[0])
    axes, indices = np.divmod(flat_indices, math.prod(labels.shape))
    return indices, axes


def _hash_positions(
    pixels: Array, axes: Array, grid: Sequence[int], offset: Sequence[int]
) -> Array:
    """Hash each boundary's axis and untiled coordinates, by multiplication and xorshift."""
    multiplier = np.uint64(HASH_MULTIPLIER)
    hashes = axes.astype(np.uint64) + np.uint64(1)
    for size, start in zip(grid[::-1], offset[::-1], strict=True):
        quotients = pixels // size
        hashes = hashes * multiplier + (pixels - quotients * size + start).astype(np.uint64)
        hashes ^= hashes >> np.uint64(29)
        pixels = quotients
    hashes *= multiplier
    return (hashes ^ (hashes >> np.uint64(32))) * multiplier


def _select_lowest(priorities: Array, rows: Array) -> Array:
    """Return up to ``MAX_PROFILES`` of ``rows`` with the lowest priorities, in ascending order."""
    if len(rows) > MAX_PROFILES:
        rows = rows[np.argpartition(priorities[rows], MAX_PROFILES)[:MAX_PROFILES]]
    return rows[np.argsort(priorities[rows])]


def _read_profiles(
    logits: Any, image: Any, labels: Any, indices: Array, axes: Array
) -> tuple[Array, Array, Array, Array]:
    """Return the last four fields of ``BoundarySample``, for the boundaries at ``indices``."""
    shape = np.array(labels.shape)
    strides = np.append(np.cumprod(shape[:0:-1])[::-1], 1)[1:]
    positions = (indices // strides[axes] % shape[1:][axes])[:, None]
    steps = _STEPS.clip(-positions, shape[1:][axes, None] - 1 - positions)
    pixels = indices[:, None] + steps * strides[axes, None]
    profile_labels = np.where(steps == _STEPS, _gather(labels, pixels), EXCLUDED).astype(np.int16)

    center = slice(PROFILE_RADIUS - 1, PROFILE_RADIUS + 1)
    sides = np.maximum(profile_labels[:, center], 0).T[..., None]
    scores = np.maximum(_gather(logits, pixels * logits.shape[-1] + sides), MIN_LOGIT)
    margins = (scores[0] - scores[1]).astype(np.float32) * (profile_labels != EXCLUDED)

    coordinates = np.unravel_index(pixels[:, COLOR_COLUMNS], labels.shape)
    colors = to_host(image[tuple(convert_like(array, labels) for array in coordinates)])
    is_included = profile_labels[:, COLOR_COLUMNS, None] != EXCLUDED
    colors = np.where(is_included, colors, 0).astype(np.result_type(colors, np.float32))

    is_isolated = _is_isolated(labels, pixels[:, center], profile_labels[:, center], strides)
    return profile_labels, margins, colors, is_isolated.any(axis=1)


def _is_isolated(labels: Any, pixels: Array, pixel_labels: Array, strides: Array) -> Array:
    """Return whether no neighbor of each of ``pixels``, diagonal ones included, has its label."""
    grid = np.array(labels.shape[1:])
    unit_steps = np.vstack([np.eye(len(grid), dtype=int), -np.eye(len(grid), dtype=int)])
    diagonals = [a + b for a, b in itertools.combinations(unit_steps, 2) if (a + b).any()]
    steps = np.vstack([unit_steps, *diagonals])
    is_inside = np.ones((*pixels.shape, len(steps)), np.bool_)
    for size, stride, axis_steps in zip(grid, strides, steps.T, strict=True):
        coordinates = (pixels // stride % size)[..., None] + axis_steps
        is_inside &= (coordinates >= 0) & (coordinates < size)
    neighbors = _gather(labels, pixels[..., None] + is_inside * (steps @ strides))
    return ~(is_inside & (neighbors == pixel_labels[..., None])).any(axis=-1)


def _gather(values: Any, flat_indices: Array) -> Array:
    return to_host(values.take(convert_like(flat_indices, values)))
