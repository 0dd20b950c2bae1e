"""The sample of label boundaries and its statistics, for a whole batch on the device.

``model.boundary_sample`` defines the sample, and lists only the boundaries that exist. Here every
shape is fixed, so nothing synchronizes until the result is downloaded.
"""

import itertools
import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from fieldwise.core.checks import Array
from fieldwise.core.tensors import convert_like, to_host
from fieldwise.dense.backends.torch.features import to_floats
from fieldwise.dense.model.boundary_sample import (
    COLOR_COLUMNS,
    EXCLUDED,
    HASH_MULTIPLIER,
    MAX_PROFILES,
    MIN_LOGIT,
    PROFILE_RADIUS,
    UNKNOWN,
    BoundarySample,
)
from fieldwise.dense.model.estimation import Estimates, derive_estimates
from fieldwise.dense.model.statistics import BoundaryStatistics, measure_statistics

# Torch has no uint64 arithmetic, so the hash is computed in int64.
_SIGNED_MULTIPLIER = int(np.uint64(HASH_MULTIPLIER).view(np.int64))
_SIGN_BIT = -(2**63)
_CENTER = slice(PROFILE_RADIUS - 1, PROFILE_RADIUS + 1)


def estimate_batch(logits: Tensor, images: Tensor, spacing: Array) -> list[Estimates]:
    """Return the estimates of each image. Both tensors have shape (images, *grid, columns)."""
    statistics = measure_statistics(sample_profiles(logits, images), spacing)
    fields = [to_host(field) for field in statistics]
    return [
        derive_estimates(BoundaryStatistics(*image_fields), spacing)
        for image_fields in zip(*fields, strict=True)
    ]


def download_samples(sample: BoundarySample) -> list[BoundarySample]:
    """Convert the result of ``sample_profiles`` to an unpadded NumPy sample for each image."""
    priorities, *fields = map(to_host, sample)
    images = (
        BoundarySample(*image) for image in zip(priorities.view(np.uint64), *fields, strict=True)
    )
    return [image.select_rows(image.labels[:, PROFILE_RADIUS] != EXCLUDED) for image in images]


def sample_profiles(
    logits: Tensor,
    images: Tensor,
    mask: Array | None = None,
    offset: Sequence[int] | None = None,
    core: Sequence[slice] | None = None,
    unknown: Array | None = None,
) -> BoundarySample:
    """Return ``sample_boundaries`` as tensors with a batch axis, padded with excluded profiles."""
    labels, grid = logits.argmax(-1).short(), tuple(logits.shape[1:-1])
    if unknown is not None:
        labels.masked_fill_(convert_like(unknown, labels), UNKNOWN)
    if mask is not None:
        labels.masked_fill_(convert_like(~mask, labels), EXCLUDED)
    is_boundary = _find_boundaries(labels, mask is not None, core).flatten(1)
    # Flipping the sign bit makes signed order equal unsigned order.
    hashes = _hash_positions(grid, offset or (0,) * len(grid), labels.device) ^ _SIGN_BIT
    candidates = torch.where(is_boundary, hashes, ~_SIGN_BIT)
    priorities, indices = candidates.topk(min(MAX_PROFILES, len(hashes)), largest=False)
    axes, pixels = indices // math.prod(grid), indices % math.prod(grid)
    profiles = _read_profiles(logits, images, labels, pixels, axes, is_boundary.gather(1, indices))
    return BoundarySample(priorities ^ _SIGN_BIT, axes, *profiles)  # type: ignore[arg-type]


def _find_boundaries(labels: Tensor, has_mask: bool, core: Sequence[slice] | None) -> Tensor:
    """Return whether each pixel and its successor differ, in the shape (images, axes, *grid)."""
    grid = labels.shape[1:]
    is_boundary = labels.new_zeros(len(labels), len(grid), *grid, dtype=torch.bool)
    for axis, size in enumerate(grid):
        first, second = (labels.narrow(axis + 1, start, size - 1) for start in (0, 1))
        differs = first != second
        if has_mask:
            differs &= (first != EXCLUDED) & (second != EXCLUDED)
        is_boundary[:, axis].narrow(axis + 1, 0, size - 1).copy_(differs)
    if core is not None:
        is_in_core = np.zeros(grid, np.bool_)
        is_in_core[*core] = True
        is_boundary &= convert_like(is_in_core, labels)
    return is_boundary


def _hash_positions(grid: tuple[int, ...], offset: Sequence[int], device: torch.device) -> Tensor:
    """Return the flat hashes of all positions, in the order (axes, *grid)."""
    hashes = torch.arange(1, len(grid) + 1, device=device)[:, None, None]
    for size, start in zip(grid[::-1], offset[::-1], strict=True):
        coordinates = torch.arange(start, start + size, device=device)[:, None]
        hashes = (hashes * _SIGNED_MULTIPLIER + coordinates).view(len(grid), 1, -1)
        hashes ^= (hashes >> 29) & (2**35 - 1)
    hashes = hashes.flatten() * _SIGNED_MULTIPLIER
    return (hashes ^ ((hashes >> 32) & (2**32 - 1))) * _SIGNED_MULTIPLIER


def _read_profiles(
    logits: Tensor, images: Tensor, labels: Tensor, pixels: Tensor, axes: Tensor, exists: Tensor
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Return the last four fields of ``BoundarySample``, for the boundaries after ``pixels``."""
    grid, device = np.array(labels.shape[1:]), labels.device
    axis_table = convert_like(np.stack([grid, grid.prod() // grid.cumprod()], 1), labels)
    sizes, strides = axis_table[axes].split(1, -1)
    image_indices = torch.arange(len(labels), device=device)[:, None, None]
    positions = pixels[..., None] // strides % sizes
    steps = torch.arange(1 - PROFILE_RADIUS, PROFILE_RADIUS + 1, device=device)
    clamped_steps = steps.clamp(-positions, sizes - 1 - positions)
    pixels = pixels[..., None] + clamped_steps * strides
    points = pixels + image_indices * int(grid.prod())
    profile_labels = labels.take(points).where(
        (clamped_steps == steps) & exists[..., None], EXCLUDED
    )
    is_included = profile_labels != EXCLUDED

    sides = profile_labels[..., None, _CENTER].clamp(min=0)
    scores = logits.take(points[..., None] * logits.shape[-1] + sides).clamp_(min=MIN_LOGIT)
    margins = (scores[..., 0] - scores[..., 1]).float() * is_included

    columns = convert_like(COLOR_COLUMNS, labels)
    by_pixel = to_floats(images.reshape(len(images), -1, images.shape[-1]))
    colors = by_pixel[image_indices[..., None], pixels[..., columns]]
    colors = colors.where(is_included[..., columns, None], 0)
    is_isolated = _is_isolated(labels, points[..., _CENTER], axis_table).any(-1)
    return profile_labels, margins, colors, is_isolated


def _is_isolated(labels: Tensor, points: Tensor, axis_table: Tensor) -> Tensor:
    """Return whether no neighbor of each of ``points``, diagonal ones included, has its label."""
    sizes, strides = axis_table.T
    identity = np.eye(len(axis_table), dtype=np.int64)
    units = [*identity, *-identity]
    diagonals = [a + b for a, b in itertools.combinations(units, 2) if (a + b).any()]
    steps = convert_like(np.array(units + diagonals), labels)
    coordinates = (points[..., None] // strides % sizes)[..., None, :] + steps
    is_inside = ((coordinates >= 0) & (coordinates < sizes)).all(-1)
    neighbors = labels.take(points[..., None] + is_inside * (steps * strides).sum(1))
    return ~(is_inside & (neighbors == labels.take(points)[..., None])).any(-1)
