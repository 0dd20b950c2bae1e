"""Resampling of coarse scores to the pixels of an image, with masks and infinite scores.

Scores and pixels are squares that tile the same extent, as in Pillow and in torch's
``align_corners=False``.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from fieldwise.core.checks import Array
from fieldwise.core.tensors import convert_like, get_namespace, to_host
from fieldwise.dense.model.operations import ArrayOperations, BandedMatrix, cast_array
from fieldwise.dense.model.scores import ENERGIES, LOGITS, UNDERFLOW_GAP


class Resampler:
    """The map from the cells of ``score_grid`` to the pixels of ``grid``.

    A cell covers ``strides`` pixels. For a tile, ``offset`` and ``score_offset`` are the indices of
    its first pixel and of its first cell in the untiled arrays.
    """

    def __init__(
        self,
        score_grid: Sequence[int],
        grid: Sequence[int],
        strides: Sequence[float],
        offset: Sequence[int] | None = None,
        score_offset: Sequence[int] | None = None,
    ) -> None:
        self._score_grid, self._is_downsampling = tuple(score_grid), min(strides) < 1
        origin = (0,) * len(grid)
        axes = zip(score_grid, grid, strides, offset or origin, score_offset or origin, strict=True)
        self._positions = [
            ((np.arange(size) + start + 0.5) / stride - 0.5 - first_cell).clip(0, n_cells - 1)
            for n_cells, size, stride, start, first_cell in axes
        ]
        self._nearest_cells = [np.floor(axis + 0.5).astype(np.int64) for axis in self._positions]

    def take_nearest(self, values: Any) -> Any:
        """Return, for each pixel, the entry of ``values`` at the cell that contains it."""
        for axis, cells in reversed(list(enumerate(self._nearest_cells))):
            values = values[*[slice(None)] * axis, convert_like(cells, values)]
        return values

    def find_covered_cells(self, pixels: Array, operations: ArrayOperations) -> Array:
        """Return which cells contain a pixel at which the Boolean array ``pixels`` is true."""
        counts = pixels.astype(np.float32)
        for axis, cells in enumerate(self._nearest_cells):
            matrix = BandedMatrix(cells[:, None], np.ones((len(cells), 1)))
            counts = operations.multiply_axis(
                counts, matrix.transpose(self._score_grid[axis]), axis
            )
        return np.asarray(counts > 0)

    def interpolate_scores(
        self, scores: Any, kind: int, mask: Array | None, operations: ArrayOperations
    ) -> Any:
        """Interpolate ``scores``, of shape ``(*score_grid, n_scores)``, linearly into float32.

        A cell that is masked entirely, or partly and holds NaN, affects no pixel inside ``mask``.
        """
        namespace, scores = get_namespace(scores), cast_array(scores, np.float32)
        with np.errstate(invalid="ignore", over="ignore"):
            if kind == LOGITS and namespace.isinf(scores).any():
                scores = _replace_infinite_logits(scores)
            resampled = self.interpolate(scores, operations)
            if mask is not None:
                resampled = self._exclude_masked_cells(resampled, scores, mask, operations)
        if kind == ENERGIES and namespace.isinf(scores).any():
            # Between cells that allow different labels, interpolation forbids all of them.
            is_infeasible = namespace.isinf(resampled).all(-1)[..., None]
            resampled = namespace.where(is_infeasible, self.take_nearest(scores), resampled)
        return resampled

    def _exclude_masked_cells(
        self, resampled: Any, scores: Any, mask: Array, operations: ArrayOperations
    ) -> Any:
        namespace = get_namespace(scores)
        is_masked = self.find_covered_cells(~mask, operations)
        is_valid = self.find_covered_cells(mask, operations)
        if self._is_downsampling:
            is_valid |= ~is_masked
        is_valid &= ~(is_masked & to_host(namespace.isnan(scores).any(-1)))
        is_valid = is_valid[..., None]
        weights = self.interpolate(is_valid.astype(np.float32), operations)
        is_affected = self.interpolate((~is_valid).astype(np.float32), operations) > 0
        pixels = np.nonzero(mask & is_affected[..., 0] & (weights[..., 0] > 0))
        if len(pixels[0]):
            valid_scores = namespace.where(convert_like(is_valid, scores), scores, 0)
            index = tuple(convert_like(axis, scores) for axis in pixels)
            sums = self.interpolate(valid_scores, operations)[index]
            resampled[index] = sums / convert_like(weights[pixels], scores)
        return resampled

    def interpolate(self, values: Any, operations: ArrayOperations) -> Any:
        """Return float ``values`` of shape ``(*score_grid, n_columns)``, interpolated linearly."""
        # The first axis comes last, since it has the longest contiguous rows.
        for axis, matrix in reversed(self._build_matrices()):
            values = operations.multiply_axis(values, matrix, axis)
        return values

    def interpolate_transpose(self, values: Any, operations: ArrayOperations) -> Any:
        """Apply the transpose of ``interpolate`` to ``values`` of shape ``(*grid, n_columns)``."""
        for axis, matrix in self._build_matrices():
            values = operations.multiply_axis(
                values, matrix.transpose(self._score_grid[axis]), axis
            )
        return values

    def _build_matrices(self) -> list[tuple[int, BandedMatrix]]:
        """Return each axis and its matrix, without identities unless all of them are."""
        matrices, resampled = [], []
        for axis, positions in enumerate(self._positions):
            cells = np.stack([np.floor(positions), np.ceil(positions)], 1).astype(np.int64)
            # No weight is 0, since 0 times an infinite energy is NaN.
            fractions = np.where(positions % 1, np.minimum(positions % 1, 1 - 1e-7), 0.5)
            matrices.append((axis, BandedMatrix(cells, np.stack([1 - fractions, fractions], 1))))
            if not np.array_equal(positions, np.arange(self._score_grid[axis])):
                resampled.append(matrices[-1])
        return resampled or matrices[:1]


def _replace_infinite_logits(logits: Any) -> Any:
    """Return ``logits`` with each infinite lead or lag replaced by ``UNDERFLOW_GAP``."""
    namespace = get_namespace(logits)
    if logits.shape[-1] == 1:
        return namespace.where(namespace.isinf(logits), logits.clip(-1, 1) * UNDERFLOW_GAP, logits)
    maxima = namespace.amax(logits, -1)[..., None]
    leads = namespace.where(logits == maxima, 0.0, namespace.full_like(logits, -UNDERFLOW_GAP))
    lags = namespace.where(logits == -np.inf, maxima - UNDERFLOW_GAP, logits)
    # A cell that forbids every label is invalid, as is one with NaN.
    return namespace.where(maxima == np.inf, leads, lags)
