"""The fused kernels of the concave update: one for each iteration, and one for its gradient."""

import triton
import triton.language as tl

from fieldwise.dense.backends.triton.layout import TILE, RowLayout, get_lane_offsets
from fieldwise.dense.backends.triton.splat_slice import slice_lanes, splat_tile


@triton.jit
def _sum_messages(
    slices: tl.tuple, weights: tl.tensor, lanes: tl.tensor, columns: tl.tensor, layout: RowLayout
):
    """Return the sum of ``slices``, each times its row of Potts ``weights``."""
    total = tl.zeros((layout.height, layout.block), tl.float32)
    for term in tl.static_range(len(slices)):
        weight = tl.load(weights + term * layout.block + columns)
        total += weight * slice_lanes(slices[term], lanes, columns, layout)
    return total


@triton.jit
def update_kernel(
    unary: tl.tensor,
    lane_points: tl.tensor,
    slices: tl.tuple,
    weights: tl.tensor,
    marginals: tl.tensor,
    labels: tl.tensor,
    splats: tl.tuple,
    layout: RowLayout,
    LOG: tl.constexpr,
):
    """Add the messages in ``slices`` to ``unary``, take the softmax, and splat it into ``splats``.

    The last iteration has no ``splats``. Its ``marginals`` are unpadded, and are logs if LOG.
    """
    STRIDE: tl.constexpr = layout.width if len(splats) > 0 else layout.n_labels
    columns = tl.arange(0, layout.block)[None, :]
    is_label = columns < layout.n_labels
    for first_lane in range(0, TILE, layout.height):
        lanes = first_lane + tl.arange(0, layout.height)[:, None]
        points = tl.load(lane_points + get_lane_offsets(0, lanes)).to(tl.int64)
        inside = points >= 0
        logits = tl.load(unary + points * layout.n_labels + columns, inside & is_label, 0)
        logits += _sum_messages(slices, weights, lanes, columns, layout)
        logits = tl.where(is_label, logits, -float("inf"))
        logits -= tl.max(logits, 1, keep_dims=True)
        powers = tl.exp(logits)
        total = tl.sum(powers, 1, keep_dims=True)
        result = logits - tl.log(total) if LOG else powers * (1 / total)
        tl.store(marginals + points * STRIDE + columns, result, inside & (columns < STRIDE))
        if labels is not None:
            candidates = tl.where(powers == 1, columns, layout.block)
            tl.store(labels + points, tl.min(candidates, 1, keep_dims=True), inside)
    # The splat reads rows of `marginals` that other threads of this program have stored.
    tl.debug_barrier()
    for term in tl.static_range(len(splats)):
        splat_tile(splats[term], marginals, 1.0, layout)


@triton.jit
def backward_kernel(
    marginals: tl.tensor,
    lane_points: tl.tensor,
    seed: tl.tensor,
    slices: tl.tuple,
    weights: tl.tensor,
    grad_logits: tl.tensor,
    grad_unary: tl.tensor,
    bound: tl.tensor,
    layout: RowLayout,
):
    """Store the gradient of one iteration's logits, and raise ``bound`` to its largest magnitude.

    The last iteration has the log-marginals and their gradient ``seed``, and initializes
    ``grad_unary``. The others take the marginals' gradient from ``slices``, and add to it.
    """
    columns = tl.arange(0, layout.block)[None, :]
    max_magnitude = tl.zeros((layout.height, layout.block), tl.float32)
    for first_lane in range(0, TILE, layout.height):
        lanes = first_lane + tl.arange(0, layout.height)[:, None]
        points = tl.load(lane_points + get_lane_offsets(0, lanes)).to(tl.int64)
        offsets, mask = (
            points * layout.n_labels + columns,
            (points >= 0) & (columns < layout.n_labels),
        )
        padded, is_stored = (
            points * layout.width + columns,
            (points >= 0) & (columns < layout.width),
        )
        if seed is not None:
            q = tl.exp(tl.load(marginals + offsets, mask, -float("inf")))
            gradient = tl.load(seed + offsets, mask, 0)
            gradient -= q * tl.sum(gradient, 1, keep_dims=True)
            tl.store(grad_unary + offsets, gradient, mask)
        else:
            q = tl.load(marginals + padded, is_stored, 0)
            gradient = _sum_messages(slices, weights, lanes, columns, layout)
            gradient = q * (gradient - tl.sum(q * gradient, 1, keep_dims=True))
            # Each address has one writer, so this is deterministic. It saves a load.
            tl.atomic_add(grad_unary + offsets, gradient, mask, sem="relaxed")
        tl.store(grad_logits + padded, gradient, is_stored)
        max_magnitude = tl.maximum(max_magnitude, tl.abs(gradient))
    tl.atomic_max(bound, tl.max(max_magnitude), sem="relaxed")
