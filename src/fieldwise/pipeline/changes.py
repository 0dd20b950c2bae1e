"""What refinement changed: the pixels that it relabeled, and the area of each class."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from fieldwise.api.refine import refine
from fieldwise.core.checks import Array
from fieldwise.dense.model.axes import Shape
from fieldwise.dense.model.parameters import Parameters
from fieldwise.io.rasters.base import SCORE_ROLES


@dataclass(frozen=True, eq=False)
class LabelChanges:
    """Pixel counts that add up over tiles. Unknown and masked pixels are not counted."""

    counts: Array
    """int64 of shape ``(4, n_labels)``, whose rows hold per label: the area before, the area after,
    the relabeled pixels and the pixels that were compared."""

    def __add__(self, other: LabelChanges) -> LabelChanges:
        return LabelChanges(self.counts + other.counts)


def compute_initial_labels(arguments: Mapping[str, Any], grid: Shape, threads: int) -> Array:
    """Return the labels on ``grid`` that the ``arguments`` of ``refine`` give with no CRF."""
    if (labels := select_best_labels(arguments, grid)) is not None:
        return labels
    return refine(**arguments, parameters=Parameters((), max_iter=0), threads=threads).labels


def select_best_labels(arguments: Mapping[str, Any], grid: Shape) -> Array | None:
    """Return ``compute_initial_labels`` if that is an argmax of the scores, or else None."""
    kind = next(name for name in ("labels", *SCORE_ROLES) if name in arguments)
    scores, axis = arguments[kind], arguments["label_axis"]
    if kind == "labels":
        return scores.reshape(grid) if scores.size == math.prod(grid) else None
    if axis is None or arguments["multilabel"] or arguments["background"] is not None:
        return None
    planes = np.moveaxis(scores, axis, 0)
    if len(planes) == 1 or planes.shape[1:] != grid:
        return None
    if planes.strides[0] == planes.itemsize:
        return np.asarray((np.argmin if kind == "energies" else np.argmax)(scores, axis))
    return _find_best_plane(planes, is_minimum=kind == "energies")


def _find_best_plane(planes: Array, is_minimum: bool) -> Array:
    """Return the argmax or argmin along axis 0, for which NumPy would transpose the whole array."""
    is_better, select_best = (np.less, np.minimum) if is_minimum else (np.greater, np.maximum)
    # NumPy has no vector loops for float16.
    best = planes[0].astype(np.float32 if planes.dtype == np.float16 else planes.dtype)
    indices = np.zeros_like(best, np.min_scalar_type(len(planes)))
    for index in np.arange(1, len(planes), dtype=indices.dtype):
        plane = planes[index].astype(best.dtype, copy=False)
        np.maximum(indices, is_better(plane, best) * index, out=indices)
        select_best(best, plane, out=best)
    return indices.astype(np.int32)


def count_changes(
    before: Array, after: Array, n_labels: int, mask: Array | None, label_axis: int | None = None
) -> LabelChanges:
    """Compare two labelings within ``mask``. A negative label in ``before`` is unknown.

    With a ``label_axis``, they hold 0 or 1 for each label, as with ``multilabel``.
    """
    if label_axis is not None:
        index = ... if mask is None else mask
        old, new = (
            np.moveaxis(labels, label_axis, -1)[index].reshape(-1, n_labels) != 0
            for labels in (before, after)
        )
        sums = [rows.sum(axis=0) for rows in (old, new, old != new)]
        return LabelChanges(np.array([*sums, np.full(n_labels, len(old))], np.int64))
    # Labels are constant over long runs of pixels, so runs are counted in place of pixels.
    old, new = before.ravel(), after.ravel()
    is_start = np.r_[True, (old[1:] != old[:-1]) | (new[1:] != new[:-1])]
    if mask is not None:
        mask = mask.ravel()
        is_start[1:] |= mask[1:] != mask[:-1]
    starts = np.flatnonzero(is_start)
    lengths = np.diff(starts, append=len(old)) * (1 if mask is None else mask[starts])
    old, new = old[starts], new[starts]
    is_known = old >= 0
    old, new, known_lengths = old[is_known], new[is_known], lengths[is_known]
    old_area, new_area, lost = (
        np.bincount(labels, weights, n_labels)
        for labels, weights in (
            (old, known_lengths),
            (new, known_lengths),
            (old, known_lengths * (old != new)),
        )
    )
    return LabelChanges(np.array([old_area, new_area, lost, old_area], np.int64))
